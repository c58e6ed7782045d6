"""Recipes: every choice that decides the bytes, as one immutable record.

In the formulas, `a` is a block's amax, `max` the element format's largest value, `r` the float32
nearest 1/max, `g` and `d` the tensor's encode and decode factors, and `s` the rounded block scale.
"""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from .._support import checks
from .formats import E2M1, E2M3, E3M2, E4M3, E5M2, FORMATS, INT8, ElementFormat

# Each scale rule, with the format of the scale that it yields. scales.py defines them.
SCALE_RULES = {
    "floor": "e8m0",
    "floor_log": "e8m0",
    "ceil": "e8m0",
    "even": "e8m0",
    "even1": "e8m0",
    "rfloor": "e8m0",
    "rceil": "e8m0",
    "rceil_log": "e8m0",
    "rceil_reciprocal": "e8m0",
    "a*(g*r)": "e4m3",
    "(a*r)*g": "e4m3",
    "(a/max)*g": "e4m3",
    "(a/max)/d": "e4m3",
    "a/(max*d)": "e4m3",
    "power_of_two": "float32",
    "free": "float32",
}

# Each way to turn the tensor's amax into a tensor scale, with the kind of number that is stored.
TENSOR_RULES = {
    None: None,
    "amax": "amax",
    "range/amax": "encode",
    "(1/amax)*range": "encode",
    "amax/range": "decode",
}

# The accepted values of each field. The C enums number them in this order.
CHOICES: Mapping[str, tuple[Any, ...]] = {
    "element": tuple(FORMATS.values()),
    "block": (16, 32, 64, 128),
    "scale_rule": tuple(SCALE_RULES),
    "square": (False, True),
    "tensor_rule": tuple(TENSOR_RULES),
    "apply": (
        "x*m",
        "x*(1/(s*d))",
        "x*(1/(s*d or 1e8))",
        "x*(g/s)",
        "x*bf16(g/s)",
        "x/(s*d)",
        "x/(s/g)",
    ),
    "min_scale": (0.0, 2.0**-9, 2.0**-6),
    "zero_scale": ("keep", "one", "eighth"),
    "ties": ("even", "away", "toward_zero"),
    "zero_sign": ("keep", "negative_input", "negative", "not_positive", "never"),
    "work_dtype": ("float32", "input"),
    "non_finite": ("nan_block", "saturate"),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One exact way to quantize. docs/numerics.md explains each field."""

    name: str
    element: ElementFormat
    block: int
    scale_rule: str
    square: bool = False  # one scale for a block x block tile
    tensor_rule: str | None = None
    apply: str = "x*m"
    min_scale: float = 0.0
    zero_scale: str = "keep"
    ties: str = "even"
    zero_sign: str = "keep"
    work_dtype: str = "float32"
    non_finite: str = "nan_block"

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
        if not two_level and (self.min_scale, self.zero_scale) != (0.0, "keep"):
            raise ValueError(
                f"min_scale and zero_scale are for E4M3 scales; scale_rule is {self.scale_rule!r}"
            )

    def __str__(self) -> str:
        return self.name

    @property
    def scale_format(self) -> str:
        """One of "e8m0", "e4m3" and "float32"."""
        return SCALE_RULES[self.scale_rule]

    @property
    def tensor_scale_kind(self) -> str | None:
        """What `tensor_scale` holds: "amax", "encode", "decode", or None if there is none."""
        return TENSOR_RULES[self.tensor_rule]

    def replace(self, **changes: Any) -> "Recipe":
        """Compose a recipe from this one. Unless given a name, it is named after the changes."""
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
    torchao_modes = {"floor": "floor", "ceil": "ceil", "even": "even", "rceil": "rceil_log"}

    def mx_recipe(name: str, scale_rule: str, **fields: Any) -> Recipe:
        return Recipe(
            name, mx[name.partition(":")[0].removesuffix("_2d")], 32, scale_rule, **fields
        )

    def nvfp4(name: str, scale_rule: str, tensor_rule: str, apply: str, **fields: Any) -> Recipe:
        return Recipe(name, E2M1, 16, scale_rule, tensor_rule=tensor_rule, apply=apply, **fields)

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
    ]
    # fmt: on


RECIPES: Mapping[str, Recipe] = MappingProxyType({row.name: row for row in _named_recipes()})


def recipe(name: str | Recipe) -> Recipe:
    """Look a recipe up by name. A Recipe is returned as it is."""
    if isinstance(name, Recipe):
        return name
    if not isinstance(name, str):
        raise TypeError(f"recipe is {name!r}; expected a name such as 'nvfp4', or a Recipe")
    checks.choice("recipe", name, RECIPES)
    return RECIPES[name]
