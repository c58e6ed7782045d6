"""One block worked through, up to the step at which the observed bytes leave a recipe."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..casts import rules, scales
from ..casts.recipes import Recipe
from .evidence import Evidence, Mismatches, Sample
from .hypotheses import Hypothesis, without_choice

_ELEMENTS_PER_ROW = 8


@dataclasses.dataclass(frozen=True)
class Reproducer:
    """One block's inputs, with its expected and observed bytes and the step at which they part.

    Scales and codes are given as bits. `inputs` are exact, and follow any Hadamard transform.
    """

    case: str
    dtype: str
    place: str
    line: int
    block: int
    amax: float
    tensor_amax: float | None  # the line's, if each has its own tensor scale
    inputs: list[float]
    expected_scale: int
    observed_scale: int
    expected_codes: list[int]
    observed_codes: list[int]
    step: str  # "tensor scale", "block scale", "rounding" or "packing"
    detail: str

    def __str__(self) -> str:
        tensor = "" if self.tensor_amax is None else f", tensor amax {number(self.tensor_amax)}"
        text = [
            f"One block, {self.place} ({self.dtype}, amax {number(self.amax)}{tensor}):",
            f"  scale     expected {self.expected_scale:#04x}, observed {self.observed_scale:#04x}",
        ]
        inputs = [number(value) for value in self.inputs]
        pairs = list(zip(self.expected_codes, self.observed_codes, strict=True))
        rows = {
            "input": inputs,
            "expected": [f"{expected:#x}" for expected, _ in pairs],
            "observed": [f"{'*' * (expected != seen)}{seen:#x}" for expected, seen in pairs],
        }
        width = max(5, *map(len, inputs)) + 1
        for start in range(0, len(inputs), _ELEMENTS_PER_ROW):
            for label, cells in rows.items():
                shown = cells[start : start + _ELEMENTS_PER_ROW]
                text.append(f"  {label:8}" + "".join(cell.rjust(width) for cell in shown))
        return "\n".join([*text, f"They part at the {self.step}: {self.detail}."])


def number(value: Any) -> str:
    """The shortest text that reads back as the same float32."""
    return str(np.float32(value))


def reproducer(
    evidence: Evidence, plain: Hypothesis, account: Hypothesis, mismatches: Mismatches
) -> Reproducer:
    """Work through the first block whose scale and codes are both wrong, or else any wrong one."""
    both = mismatches.scales & (mismatches.codes > 0)
    index = int((both if both.any() else mismatches.blocks).argmax())
    geometry, recipe = evidence.geometry, plain.recipe
    line, block = divmod(index, geometry.blocks)
    start = block * recipe.block
    count = min(recipe.block, geometry.length - start)
    run = f"{start}:{start + count}"
    place = f"{line}, {run}" if geometry.direction == "row" else f"{run}, {line}"

    sample = Sample(evidence, slice(index, index + 1))
    expected_scale, factor = sample.expected_scales(plain)
    observed_scale = sample.observed_scales(plain.layout)
    expected = sample.expected_codes(recipe, factor)[0, :count]
    observed = sample.observed_codes(plain.order)[0, :count]
    amax = sample.statistics(recipe)[0][0]
    tensor_amax = evidence.line_amax[line] if recipe.per_line else evidence.tensor_amax
    tensor = _factors(sample, recipe, "own")
    used = _factors(sample, account.recipe, account.tensor_source)

    if tensor and used and tensor != used:
        step = "tensor scale"
        detail = (
            f"the factors are g = {number(tensor[0])} and d = {number(tensor[1])}, but "
            f"the bytes follow g = {number(used[0])} and d = {number(used[1])}"
        )
    elif sample.statistics(recipe)[1][0]:
        step = "block scale"
        detail = (
            f"a block that holds NaN or Inf gets the scale {_scale(recipe, expected_scale)} and "
            "codes of zero"
        )
    elif expected_scale[0] != observed_scale[0]:
        step = "block scale"
        origin = _origin_of_scale(sample, plain, expected_scale)
        detail = f"{origin}, but the scale is {_scale(recipe, observed_scale)}"
    elif (
        plain.order != account.order
        and not sample.compare(plain._replace(order=account.order))[1].any()
    ):
        step, detail = "packing", "the codes are right, but in other places"
    else:
        at = int((expected != observed).argmax())
        x = sample.x[0, at : at + 1]
        scaled = scales.apply_factor(recipe, x, factor, evidence.dtype)
        sign = "/" if rules.APPLY[recipe.apply].divides else "*"
        step = "rounding"
        detail = (
            f"element {at} is {number(x[0])} {sign} {number(factor[0])} = {number(scaled[0])}"
            f"{', a tie,' if _is_tie(recipe, scaled) else ','} which gives "
            f"{_code(recipe, expected[at])}, but the code is {_code(recipe, observed[at])}"
        )
    return Reproducer(
        case=evidence.name,
        dtype=evidence.dtype.name,
        place=f"{evidence.name}[{place}]",
        line=line,
        block=block,
        amax=float(amax),
        tensor_amax=None if tensor is None else float(tensor_amax),
        inputs=sample.x[0, :count].tolist(),
        expected_scale=int(expected_scale[0]),
        observed_scale=int(observed_scale[0]),
        expected_codes=expected.tolist(),
        observed_codes=observed.tolist(),
        step=step,
        detail=detail,
    )


def _factors(sample: Sample, recipe: Recipe, source: str) -> tuple[np.float32, ...] | None:
    """Return g and d for a sample of one block."""
    tensor = sample.tensor(recipe, source)
    return tensor and tuple(np.ravel(factor)[0] for factor in tensor[1:])


def _origin_of_scale(sample: Sample, hypothesis: Hypothesis, expected: NDArray[Any]) -> str:
    recipe = hypothesis.recipe
    rule = f"{recipe.scale_rule} turns amax {number(sample.statistics(recipe)[0][0])} into"
    if recipe.candidates == "one":
        return f"{rule} {_scale(recipe, expected)}"
    unchosen = without_choice(recipe)
    first, _ = sample.expected_scales(hypothesis._replace(recipe=unchosen))
    weighted = "" if sample.importance(hypothesis) is None else "weighted "
    return (
        f"{rule} {_scale(recipe, first)}, and the candidate with the least {weighted}"
        f"{recipe.norm} error is {_scale(recipe, expected)}"
    )


def _is_tie(recipe: Recipe, scaled: NDArray[Any]) -> bool:
    encode = recipe.element.encode
    return bool(encode(scaled, "away")[0] != encode(scaled, "toward_zero")[0])


def _code(recipe: Recipe, code: Any) -> str:
    values = recipe.element.values
    return f"{code:#x} ({number(values[code]) if code < len(values) else 'no such code'})"


def _scale(recipe: Recipe, bits: NDArray[Any]) -> str:
    if recipe.scale_format == "e8m0" and bits[0] != scales.E8M0_NAN:
        return f"{bits[0]:#04x} (2^{int(bits[0]) - 127})"
    stored = bits.view(np.float32) if recipe.scale_format == "float32" else bits
    return f"{bits[0]:#04x} ({number(scales.scale_values(recipe, stored)[0])})"
