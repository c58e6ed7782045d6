"""Recipes: every choice that decides the bytes, as one immutable record.

A rule's name is a key of a table in rules.py. In the names that are formulas, `a` is a block's
amax, `max` the element format's largest value, `r` the float32 nearest 1/max, `g` and `d` the
tensor's encode and decode factors, and `s` the rounded block scale.
"""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, get_args

from .._support import checks
from . import rules
from .formats import E2M1, E2M3, E3M2, E4M3, E5M2, FORMATS, INT8, ElementFormat, Ties
from .rules import ScaleFormat, TensorScaleKind

ZeroScale = Literal["keep", "one", "eighth"]
ZeroSign = Literal["keep", "negative_input", "negative", "not_positive", "never"]
WorkDtype = Literal["float32", "input"]
NonFinite = Literal["nan_block", "saturate"]

# The format of each scale rule's scales, and the kind of number that each tensor rule stores.
SCALE_RULES = {name: rule.scale_format for name, rule in rules.SCALE.items()}
TENSOR_RULES: dict[str | None, TensorScaleKind | None] = {None: None}
TENSOR_RULES |= {name: rule.kind for name, rule in rules.TENSOR.items()}

# The accepted values of each field. The C enums number them in this order.
CHOICES: Mapping[str, tuple[Any, ...]] = {
    "element": tuple(FORMATS.values()),
    "block": (16, 32, 64, 128),
    "scale_rule": tuple(SCALE_RULES),
    "square": (False, True),
    "tensor_rule": tuple(TENSOR_RULES),
    "apply": tuple(rules.APPLY),
    "min_scale": (0.0, 2.0**-9, 2.0**-6),
    "zero_scale": get_args(ZeroScale),
    "ties": get_args(Ties),
    "zero_sign": get_args(ZeroSign),
    "work_dtype": get_args(WorkDtype),
    "non_finite": get_args(NonFinite),
    "candidates": tuple(rules.CANDIDATES),
    "norm": tuple(rules.NORM),
    "bound": (448, 256),
    "per_line": (False, True),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One exact way to quantize. docs/numerics.md defines each value of each field.

    Attributes:
        name: What the recipe is called. It decides no byte.
        element: The format of the codes.
        block: How many elements share a scale: 16, 32, 64 or 128.
        scale_rule: How a block's amax becomes its scale. This also decides the scale's format.
        square: Whether one scale serves a tile of block x block elements.
        tensor_rule: How the tensor's amax becomes the tensor scale. Only E4M3 scales have one.
        apply: The formula that brings an element into the format's range.
        min_scale: The least E4M3 scale.
        zero_scale: What replaces an E4M3 scale of zero.
        ties: Where an element halfway between two codes goes.
        zero_sign: When a zero code has its sign bit set.
        work_dtype: Whether intermediate results are rounded to the input's dtype.
        non_finite: Whether NaN or Inf marks its whole block as NaN, or saturates.
        candidates: The scales that each block tries, of which the one with the least error is kept.
        norm: Whether that error adds squared or absolute differences.
        bound: The E4M3 scale that the tensor scale gives to the block with the tensor's amax.
        per_line: Whether each line has a tensor scale of its own.
    """

    name: str
    element: ElementFormat
    block: int
    scale_rule: str
    square: bool = False
    tensor_rule: str | None = None
    apply: str = "x*m"
    min_scale: float = 0.0
    zero_scale: ZeroScale = "keep"
    ties: Ties = "even"
    zero_sign: ZeroSign = "keep"
    work_dtype: WorkDtype = "float32"
    non_finite: NonFinite = "nan_block"
    candidates: str = "one"
    norm: str = "squared"
    bound: int = 448
    per_line: bool = False

    def __post_init__(self) -> None:
        for field, accepted in CHOICES.items():
            checks.choice(field, getattr(self, field), accepted)
        two_level = self.scale_format == "e4m3"
        for field, unused in (("tensor_rule", None), ("apply", "x*m")):
            if (getattr(self, field) == unused) == two_level:
                raise ValueError(
                    f"{field} is {getattr(self, field)!r} with scale_rule {self.scale_rule!r}; "
                    f"it must be {unused!r} exactly when the scales are not E4M3"
                )
        if not two_level and (self.min_scale, self.zero_scale, self.bound) != (0.0, "keep", 448):
            raise ValueError(
                "bound, min_scale and zero_scale are for E4M3 scales; scale_rule is "
                f"{self.scale_rule!r}"
            )
        if self.candidates == "one" and self.norm != "squared":
            raise ValueError(f"norm is {self.norm!r}, but one candidate needs no error")
        if self.candidates != "one":
            self._check_needs(f"candidates {self.candidates!r}", of_amax=not self.searches)
        if self.per_line:
            self._check_needs("per_line", of_amax=True)

    def _check_needs(self, feature: str, of_amax: bool) -> None:
        needs = {
            "E2M1 elements": self.element == E2M1,
            "one-byte scales": self.scale_format != "float32",
            "blocks of 16 or 32": self.block <= 32,
            "blocks that are not square": not (self.square and self.per_line),
            "squares to be of 16": not self.square or self.block == 16,
            "the tensor_rule 'amax'": self.tensor_rule == "amax" or not of_amax,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(f"{feature} needs {unmet[0]}")

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        # Recipes are keys of caches, and hashing every field takes five times as long.
        return hash(self.name)

    @property
    def scale_format(self) -> ScaleFormat:
        """The format of the block scales: "e8m0", "e4m3" or "float32"."""
        return SCALE_RULES[self.scale_rule]

    @property
    def tensor_scale_kind(self) -> TensorScaleKind | None:
        """What `tensor_scale` holds: "amax", "encode", "decode", or None if there is none."""
        return TENSOR_RULES[self.tensor_rule]

    @property
    def full_range(self) -> float:
        """What a tensor scale brings the tensor's amax to: 2688 for NVFP4."""
        return self.bound * self.element.max_value

    @property
    def searches(self) -> bool:
        """Whether blocks search a window of scales, whose errors `importance` can weigh."""
        return bool(rules.CANDIDATES[self.candidates])

    def replace(self, **changes: Any) -> "Recipe":
        """Compose a recipe from this one.

        Args:
            **changes: New values of fields. Without a `name`, the result is named after them.

        Returns:
            A new recipe, which the spec and every kernel take in the place of a name.
        """
        listing = ", ".join(f"{field}={value}" for field, value in changes.items())
        name = changes.pop("name", f"{self.name}[{listing}]" if changes else self.name)
        return dataclasses.replace(self, name=name, **changes)


def _named_recipes() -> list[Recipe]:
    mx = {
        "mxfp8": E4M3,
        "mxfp8_e5m2": E5M2,
        "mxfp6_e2m3": E2M3,
        "mxfp6_e3m2": E3M2,
        "mxfp4": E2M1,
        "mxint8": INT8,
    }
    torchao_modes = {
        "floor": "floor",
        "ceil": "ceil",
        "even": "even",
        "rceil": "rceil_log",
        "rceil-exact": "rceil",
    }

    def mx_recipe(name: str, scale_rule: str, **fields: Any) -> Recipe:
        element = mx[name.partition(":")[0].removesuffix("_2d")]
        return Recipe(name, element, 32, scale_rule, **fields)

    def nvfp4(name: str, scale_rule: str, tensor_rule: str, apply: str, **fields: Any) -> Recipe:
        return Recipe(name, E2M1, 16, scale_rule, tensor_rule=tensor_rule, apply=apply, **fields)

    def four_over_six(name: str, **fields: Any) -> Recipe:
        fields = {"candidates": "4over6", "norm": "absolute", "bound": 256} | fields
        return nvfp4(name, "(a/max)*g", "amax", "x*(1/(s*d))", non_finite="saturate", **fields)

    # fmt: off
    return [
        # TransformerEngine
        mx_recipe("mxfp8", "rceil_reciprocal", non_finite="saturate"),
        mx_recipe("mxfp8_e5m2", "rceil_reciprocal", non_finite="saturate"),
        mx_recipe("mxfp8_2d", "rceil_reciprocal", square=True, non_finite="saturate"),
        mx_recipe("mxfp8:fast", "rceil_reciprocal", zero_sign="negative_input"),
        nvfp4("nvfp4", "a*(g*r)", "amax", "x*(1/(s*d))", non_finite="saturate"),
        nvfp4("nvfp4_2d", "a*(g*r)", "amax", "x*(1/(s*d))", square=True, non_finite="saturate"),
        nvfp4("nvfp4:fast", "a*(g*r)", "amax", "x*bf16(g/s)", zero_sign="negative_input"),
        Recipe("fp8_1x128", E4M3, 128, "power_of_two", non_finite="saturate"),
        Recipe("fp8_128x128", E4M3, 128, "power_of_two", square=True, non_finite="saturate"),
        Recipe("fp8_1x128:fp32", E4M3, 128, "free"),
        Recipe("fp8_128x128:fp32", E4M3, 128, "free", square=True),
        # nvFuser
        nvfp4("nvfp4:nvfuser", "(a/max)*g", "range/amax", "x*(1/(s*d))"),
        # OCP MX v1.0
        *(mx_recipe(name, "floor") for name in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxint8")),
        *(mx_recipe(f"{name}:ocp", "floor") for name in mx),
        # torchao
        *(mx_recipe(f"{name}:torchao-{mode}", rule)
          for name in mx if name != "mxint8" for mode, rule in torchao_modes.items()),
        nvfp4("nvfp4:torchao", "(a/max)/d", "amax/range", "x*(g/s)", min_scale=2.0**-6),
        # ModelOpt
        mx_recipe("mxfp4:modelopt", "rceil_log", ties="toward_zero", zero_sign="not_positive"),
        mx_recipe("mxfp8:modelopt", "rceil_log"),
        nvfp4("nvfp4:modelopt", "a/(max*d)", "amax/range", "x/(s*d)",
              min_scale=2.0**-9, zero_scale="one", zero_sign="negative"),
        # compressed-tensors
        mx_recipe("mxfp4:compressed-tensors", "even1", zero_sign="negative", work_dtype="input"),
        mx_recipe("mxfp8:compressed-tensors", "even1", zero_sign="negative", work_dtype="input"),
        mx_recipe("mxfp6_e2m3:compressed-tensors", "even", work_dtype="input"),
        nvfp4("nvfp4:compressed-tensors", "(a/max)*g", "(1/amax)*range", "x/(s/g)",
              zero_scale="eighth", zero_sign="negative", work_dtype="input"),
        # GGUF, and the references that ship with Triton and vLLM
        mx_recipe("mxfp4:gguf", "floor_log", ties="toward_zero", zero_sign="never"),
        mx_recipe("mxfp4:triton-ref", "rceil", ties="away"),
        mx_recipe("mxfp8:triton-ref", "rceil"),
        nvfp4("nvfp4:vllm-ref", "(a*r)*g", "(1/amax)*range", "x*(1/(s*d or 1e8))",
              zero_sign="negative"),
        # TransformerEngine's four-over-six, and its NVFP4 with a tensor scale for each row
        four_over_six("nvfp4:4over6"),
        four_over_six("nvfp4:4over6-mse", norm="squared"),
        four_over_six("nvfp4:4over6-448", bound=448),
        four_over_six("nvfp4:4over6-mse-448", norm="squared", bound=448),
        four_over_six("nvfp4_2d:4over6", square=True),
        nvfp4("nvfp4_per_row", "a*(g*r)", "amax", "x*(1/(s*d))", non_finite="saturate",
              per_line=True),
        four_over_six("nvfp4_per_row:4over6", per_line=True),
        # The default recipes, with a search around each block's scale
        nvfp4("nvfp4:search", "a*(g*r)", "amax", "x*(1/(s*d))", non_finite="saturate",
              candidates="-9..6"),
        mx_recipe("mxfp4:search", "floor", candidates="-4..1"),
    ]
    # fmt: on


RECIPES: Mapping[str, Recipe] = MappingProxyType({row.name: row for row in _named_recipes()})


def recipe(name: str | Recipe) -> Recipe:
    """Look a recipe up by name.

    Args:
        name: A key of `RECIPES`, such as "nvfp4", or a Recipe.

    Returns:
        The recipe of that name, or the Recipe that was given.
    """
    if isinstance(name, Recipe):
        return name
    if not isinstance(name, str):
        raise TypeError(f"recipe is {name!r}; expected a name such as 'nvfp4', or a Recipe")
    return checks.lookup("recipe", name, RECIPES)
