"""What each value of a recipe's rules does, in words that follow "it should"."""

from collections.abc import Mapping
from typing import Any

_RATIO = "the amax over the largest element"

GLOSSES: Mapping[str, Mapping[Any, str]] = {
    "scale_rule": {
        "floor": "round the amax down to a power of two",
        "floor_log": "round the amax down to a power of two, by a float32 logarithm",
        "ceil": "round the amax up to a power of two",
        "even": "round the amax to the elements' precision, and then down to a power of two",
        "even1": "round the amax to one fraction bit, and then down to a power of two",
        "rfloor": f"round {_RATIO} down to a power of two",
        "rceil": f"round {_RATIO} up to a power of two",
        "rceil_log": f"round {_RATIO} up to a power of two, by a float32 logarithm",
        "rceil_reciprocal": "multiply the amax by the largest element's reciprocal, and round up",
        "a*(g*r)": "fold the largest element's reciprocal into the encode factor first",
        "(a*r)*g": "multiply the amax by the largest element's reciprocal first",
        "(a/max)*g": f"multiply {_RATIO} by the encode factor",
        "(a/max)/d": f"divide {_RATIO} by the decode factor",
        "a/(max*d)": "divide the amax once, by the largest element times the decode factor",
        "power_of_two": "round the block's multiplier down to a power of two",
        "free": "keep every bit of the block's multiplier",
    },
    "tensor_rule": {
        "amax": "store the tensor's amax",
        "range/amax": "store an encode factor, from one division",
        "(1/amax)*range": "store an encode factor, from the amax's reciprocal",
        "amax/range": "store a decode factor",
    },
    "apply": {
        "x*m": "multiply elements by the block's multiplier",
        "x*(1/(s*d))": "multiply elements by the decoded scale's reciprocal",
        "x*(1/(s*d or 1e8))": "multiply elements by the decoded scale's reciprocal, or by 1e-8",
        "x*(g/s)": "multiply elements by the encode factor over the scale",
        "x*bf16(g/s)": "multiply elements by the encode factor over the scale, in bfloat16",
        "x/(s*d)": "divide elements by the decoded scale",
        "x/(s/g)": "divide elements by the scale over the encode factor",
    },
    "square": {False: "give each block a scale", True: "give each square of blocks one scale"},
    "min_scale": {
        0.0: "let a scale be zero",
        2.0**-9: "keep scales at or above E4M3's least subnormal",
        2.0**-6: "keep scales at or above E4M3's least normal number",
    },
    "zero_scale": {
        "keep": "keep a scale of zero",
        "one": "replace a scale of zero by 1",
        "eighth": "replace a scale that rounds to zero by 1/8",
    },
    "work_dtype": {
        "float32": "compute in float32",
        "input": "round intermediate results to the input's dtype",
    },
    "ties": {
        "even": "round ties to the even code",
        "away": "round ties away from zero",
        "toward_zero": "round ties toward zero",
    },
    "zero_sign": {
        "keep": "give a zero code its value's sign",
        "negative_input": "give a zero code its value's sign, but take an input of -0 as +0",
        "negative": "give a zero code the sign bit only for a value below zero",
        "not_positive": "give a zero code the sign bit unless its value is above zero",
        "never": "give no zero code the sign bit",
    },
}
