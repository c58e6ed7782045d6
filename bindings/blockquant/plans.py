"""How a GPU runs a call: the scheduler's plans, and the cards that they are made for."""

import dataclasses
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from blockquant_spec._support import checks

from ._native.call import overridden
from ._native.library import CData, Struct, check, ffi, lib

_KERNELS = (None, "rows", "tiles", "gather")
_SWITCHES = (None, False, True)
_INT32_LIMIT = 1 << 31

_new_card = Struct("bq_card")
_new_plan = Struct("bq_plan")


def _check_switch(name: str, value: Any, expected: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected {expected}")


@dataclass(frozen=True)
class Card:
    """What the scheduler knows of a GPU. `Card.A100`, `Card.H100` and `Card.B200` are ready made.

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


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a GPU runs a call, for its `plan=`. Results never depend on it.

    The scheduler fills in the fields that are None, if the kernel has them. docs/scheduler.md
    gives the values that each kernel takes.

    Attributes:
        kernel: "rows" or "gather", which read global memory, or "tiles", through shared memory.
        tile_rows: The rows of the input in a tile.
        tile_cols: The columns of the input in a tile.
        threads: The threads of a thread block.
        chunks_per_thread: The 16-byte chunks that each thread handles.
        vector_bytes: The width of a load: 16, or the size of one element.
        tma_load: Whether TMA loads the tiles.
        tma_store: Whether TMA stores them.
    """

    kernel: Literal["rows", "tiles", "gather"] | None = None
    tile_rows: int | None = None
    tile_cols: int | None = None
    threads: int | None = None
    chunks_per_thread: int | None = None
    vector_bytes: int | None = None
    tma_load: bool | None = None
    tma_store: bool | None = None

    def __post_init__(self) -> None:
        checks.choice("kernel", self.kernel, _KERNELS)
        for name, value in self._settings().items():
            if name.startswith("tma_"):
                _check_switch(name, value, "True, False or None")
            elif name != "kernel":
                object.__setattr__(self, name, checks.integer(name, value, _INT32_LIMIT, 1))

    def replace(self, **fields: Any) -> "Plan":
        """Copy the plan with some fields changed.

        Args:
            **fields: The new values. None gives a field back to the scheduler.

        Returns:
            The new `Plan`.
        """
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{name}={v!r}' for name, v in self._settings().items())})"

    def _settings(self) -> dict[str, Any]:
        return {name: value for name in _CODES if (value := getattr(self, name)) is not None}


# For each field of bq_plan, the values that its enum stands for, or None if it is a number.
_CODES: dict[str, Any] = {field.name: None for field in dataclasses.fields(Plan)}
_CODES |= {"kernel": _KERNELS, "tma_load": _SWITCHES, "tma_store": _SWITCHES}


def plan_for(
    call: Callable[..., Any], /, *arguments: Any, card: Card | None = None, **options: Any
) -> Plan:
    """Ask the scheduler how it would run `call(*arguments, **options)`. Nothing is run.

    Args:
        call: A quantization or a transpose, such as `quantize` or `transpose_fused`.
        *arguments: Its positional arguments. The arrays are not read, and may be on the CPU.
        card: The GPU to plan for. It defaults to this machine's first.
        **options: Its keywords. With `prepare=True`, a fused call is also compiled into the disk
            cache.

    Returns:
        The `Plan`, with every field that its kernel has filled in.
    """
    card = Card.of() if card is None else card
    if not isinstance(card, Card):
        raise TypeError(f"card is a {type(card).__name__}; expected a Card, such as Card.H100")
    offer_packaged_nvrtc()
    planned = _new_plan()
    with overridden(card=_new_card(**dataclasses.asdict(card)), planned=planned):
        call(*arguments, **options)
    if not planned.kernel:
        raise ValueError(f"{call!r} has no plan; quantization and transposes do")
    numbers = {name: getattr(planned, name) for name in _CODES}
    fields: dict[str, Any] = {
        name: _CODES[name][n] if _CODES[name] else n or None for name, n in numbers.items()
    }
    return Plan(**fields)


def plan_struct(plan: Plan | None) -> CData:
    """Return a pointer to a plan's bq_plan, which lasts as long as the process."""
    if plan is None:
        return ffi.NULL
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; expected a Plan or None")
    return _struct_of(plan)


@cache
def _struct_of(plan: Plan) -> CData:
    fields = plan._settings().items()
    return _new_plan(
        **{name: _CODES[name].index(value) if _CODES[name] else value for name, value in fields}
    )


@cache
def offer_packaged_nvrtc() -> None:
    """Tell the library where pip has put NVRTC, if it has."""
    for root in sys.path:
        directory = os.path.abspath(os.path.join(root, "nvidia", "cu13", "lib"))
        if os.path.exists(os.path.join(directory, "libnvrtc.so.13")):
            check(lib.bq_set_nvrtc_directory(os.fsencode(directory)))
            return
