"""How a GPU runs a call: the planner's plans, and the cards that they are made for."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from blockquant_spec._support import checks

from ._native.call import overridden
from ._native.library import CData, Struct, check, ffi, lib

_SWITCHES = (None, False, True)
_INT32_LIMIT = 1 << 31

_new_card = Struct("bq_card")
_Plan = TypeVar("_Plan", bound="_PlanFields")


def _check_switch(name: str, value: Any, expected: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected {expected}")


@dataclass(frozen=True)
class Card:
    """What the planner knows of a GPU. `Card.A100`, `Card.H100` and `Card.B200` are ready made.

    Attributes:
        capability: The compute capability, such as 90 for sm_90.
        has_tma: Whether the card has the Tensor Memory Accelerator, and the library uses it.
        multiprocessors: The number of streaming multiprocessors.
        shared_per_block: The most bytes of shared memory that a thread block can have.
    """

    capability: int
    has_tma: bool
    multiprocessors: int
    shared_per_block: int

    A100: ClassVar["Card"]
    H100: ClassVar["Card"]
    B200: ClassVar["Card"]

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name == "has_tma":
                _check_switch(name, value, "True or False")
            else:
                checks.integer(name, value, _INT32_LIMIT, 1)

    @classmethod
    def of(cls, device: int = 0) -> "Card":
        """Describe a GPU of this machine.

        Args:
            device: Its CUDA ordinal.

        Returns:
            Its `Card`.
        """
        card = _new_card()
        check(lib.bq_describe_card(checks.integer("device", device, _INT32_LIMIT), card))
        return cls(card.capability, bool(card.has_tma), card.multiprocessors, card.shared_per_block)


Card.A100 = Card(80, False, 108, 163 << 10)
Card.H100 = Card(90, True, 132, 227 << 10)
Card.B200 = Card(100, True, 148, 227 << 10)


@dataclass(frozen=True, repr=False)
class _PlanFields:
    """A plan whose fields are those of a C struct, where zero leaves a choice to the planner."""

    _struct: ClassVar[Struct]
    _enums: ClassVar[dict[str, tuple[Any, ...]]]  # the values of each field that is not a number

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            if name not in self._enums:
                object.__setattr__(self, name, checks.integer(name, value, _INT32_LIMIT, 1))
            elif self._enums[name] is _SWITCHES:
                _check_switch(name, value, "True, False or None")
            else:
                checks.choice(name, value, self._enums[name])

    def replace(self: _Plan, **fields: Any) -> _Plan:
        """Copy the plan with some fields changed.

        Args:
            **fields: The new values. None gives a field back to the planner.

        Returns:
            The new plan.
        """
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({settings})"

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def _of(cls: type[_Plan], struct: CData) -> _Plan:
        numbers = {field.name: getattr(struct, field.name) for field in dataclasses.fields(cls)}
        return cls(
            **{
                name: cls._enums[name][n] if name in cls._enums else n or None
                for name, n in numbers.items()
            }
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(_PlanFields):
    """How a GPU runs a call, for its `plan=`. Results never depend on it.

    The planner fills in the fields that are None, if the kernel has them. docs/scheduler.md
    gives the values that each kernel takes.

    Attributes:
        kernel: "rows" or "gather", which read global memory, or "tiles", "direct" or "resident",
            through shared memory.
        tile_rows: The rows of the input in a tile.
        tile_cols: The columns of the input in a tile.
        threads: The threads of a thread block.
        chunks_per_thread: The 16-byte chunks that each thread handles.
        vector_bytes: The width of a load: 16, or the size of one element.
        tma_load: Whether TMA loads the tiles.
        tma_store: Whether TMA stores them.
    """

    kernel: Literal["rows", "tiles", "gather", "direct", "resident"] | None = None
    tile_rows: int | None = None
    tile_cols: int | None = None
    threads: int | None = None
    chunks_per_thread: int | None = None
    vector_bytes: int | None = None
    tma_load: bool | None = None
    tma_store: bool | None = None

    _struct: ClassVar = Struct("bq_plan")
    _enums: ClassVar = {
        "kernel": (None, "rows", "tiles", "gather", "direct", "resident"),
        "tma_load": _SWITCHES,
        "tma_store": _SWITCHES,
    }


@dataclass(frozen=True, kw_only=True, repr=False)
class MatmulPlan(_PlanFields):
    """How a GPU divides a product, for `matmul`'s `plan=`. Results never depend on it.

    The planner fills in the fields that are None. docs/matmul.md gives the values that each kernel
    takes.

    Attributes:
        kernel: "mma", on any card, or on Hopper "wgmma" or "skinny".
        x_rows: The rows of x that a thread block takes.
        weight_rows: The rows of the weights that it takes.
        teams: The groups of its warps, which take different segments of K at once.
        cluster: What a pair of thread blocks shares: "none", the segments of one tile of the result
            ("split_k"), or the loads of x ("multicast").
    """

    kernel: Literal["mma", "wgmma", "skinny"] | None = None
    x_rows: int | None = None
    weight_rows: int | None = None
    teams: int | None = None
    cluster: Literal["none", "split_k", "multicast"] | None = None

    _struct: ClassVar = Struct("bq_matmul_plan")
    _enums: ClassVar = {
        "kernel": (None, "mma", "wgmma", "skinny"),
        "cluster": (None, "none", "split_k", "multicast"),
    }


def plan_for(
    call: Callable[..., Any], /, *arguments: Any, card: Card | None = None, **options: Any
) -> Any:
    """Ask the planner how it would run `call(*arguments, **options)`. Nothing is run.

    Args:
        call: A quantization, a transpose or `matmul`.
        *arguments: Its positional arguments. The arrays are not read, and may be on the CPU.
        card: The GPU to plan for. It defaults to this machine's first.
        **options: Its keywords. With `prepare=True`, a fused call is also compiled into the disk
            cache.

    Returns:
        The `Plan`, or for `matmul` the `MatmulPlan`, with every field of its kernel filled in.
    """
    card = Card.of() if card is None else card
    if not isinstance(card, Card):
        raise TypeError(f"card is a {type(card).__name__}; expected a Card, such as Card.H100")
    offer_packaged_nvrtc()
    planned = {kind: kind._struct() for kind in (Plan, MatmulPlan)}
    described = _new_card(**dataclasses.asdict(card))
    with overridden(card=described, planned=planned[Plan], planned_matmul=planned[MatmulPlan]):
        call(*arguments, **options)
    for kind, struct in planned.items():
        if struct.kernel:
            return kind._of(struct)
    raise ValueError(f"{call!r} has no plan; quantization, transposes and matmul do")


def plan_struct(plan: _PlanFields | None, kind: type[_PlanFields] = Plan) -> CData:
    """Return a pointer to a plan's C struct, which lasts as long as the process."""
    if plan is None:
        return ffi.NULL
    if not isinstance(plan, kind):
        raise TypeError(f"plan is a {type(plan).__name__}; expected a {kind.__name__} or None")
    return _struct_of(plan)


@cache
def _struct_of(plan: _PlanFields) -> CData:
    fields, enums = plan._settings().items(), plan._enums
    return plan._struct(
        **{name: enums[name].index(value) if name in enums else value for name, value in fields}
    )


@cache
def offer_packaged_nvrtc() -> None:
    """Tell the library where pip has put NVRTC, if it has."""
    for (folder, major), root in itertools.product((("cu13", 13), ("cuda_nvrtc", 12)), sys.path):
        directory = os.path.abspath(os.path.join(root, "nvidia", folder, "lib"))
        if os.path.exists(os.path.join(directory, f"libnvrtc.so.{major}")):
            check(lib.bq_set_nvrtc_directory(os.fsencode(directory)))
            return
