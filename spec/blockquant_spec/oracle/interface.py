"""`explain` for bytes that exist, and `check` for a function that makes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments
from .._support.float_mode import in_default_float_mode
from ..casts import recipes
from ..casts.formats import FORMATS
from ..casts.geometry import DIRECTIONS, Geometry
from ..casts.recipes import Recipe
from ..records.quantized import Quantized
from .diagnosis import diagnose
from .evidence import Evidence, Options
from .matching import exact_recipes
from .probes import DTYPES, probes
from .report import Report


class Answer(NamedTuple):
    x: Any
    output: tuple[Any, Any, Any]  # data, scales, tensor_scale
    given: tuple[Any, ...] = (None, None, None)  # amax, encode_scale, decode_scale


def explain(
    x: Any,
    data: Any,
    scales: Any,
    recipe: str | Recipe,
    tensor_scale: Any = None,
    *,
    direction: str = "row",
    scale_layout: str | None = None,
    amax: Any = None,
    encode_scale: Any = None,
    decode_scale: Any = None,
    hadamard_signs: int | None = None,
) -> Report:
    """Name the recipes that turn x into these bytes, or else how they depart from the nearest.

    `recipe` gives the format; every recipe of that format is tried. `tensor_scale` is the one
    that came with the bytes. A scale that their maker was told to use goes in `amax`,
    `encode_scale` or `decode_scale`. Any scale layout is recognised unless one is named.
    """
    answer = Answer(x, (data, scales, tensor_scale), (amax, encode_scale, decode_scale))
    recipe = recipes.recipe(recipe)
    return explain_cases({"x": answer}, {}, recipe, direction, scale_layout, hadamard_signs)


def check(
    their_quantize: Callable[[Any], Any],
    recipe: str | Recipe,
    *,
    dtypes: Sequence[Any] = DTYPES,
    device: Any = None,
    direction: str = "row",
    scale_layout: str | None = None,
) -> Report:
    """Run a quantize function on inputs that tell recipes apart, and explain its bytes.

    It gets a numpy matrix, or a torch tensor if `device` names a torch device. It returns
    (data, scales), (data, scales, tensor_scale) or a Quantized, and raises to refuse an input.
    """
    if not callable(their_quantize):
        raise TypeError(f"their_quantize is a {type(their_quantize).__name__}; expected a function")
    recipe = recipes.recipe(recipe)
    _check_options(recipe, direction, scale_layout)
    inputs = probes(recipe, dtypes, direction)
    answers, errors = {}, {}
    for name, x in inputs.items():
        argument = x.copy() if device is None else _torch_tensor(x, device)
        try:
            result = their_quantize(argument)
        except Exception as error:
            errors[name] = error
        else:
            answers[name] = Answer(x, _output(result))
    if not answers:
        first = next(iter(errors.values()))
        raise ValueError(
            f"their_quantize refused every input, first with {_first_line(first)}"
        ) from first
    refusals = {name: _first_line(error) for name, error in errors.items()}
    return explain_cases(answers, refusals, recipe, direction, scale_layout)


@in_default_float_mode
@np.errstate(all="ignore")
def explain_cases(
    answers: Mapping[str, Answer],
    refusals: Mapping[str, str],
    recipe: Recipe,
    direction: str,
    scale_layout: str | None,
    hadamard_signs: int | None = None,
) -> Report:
    """One report for all tensors. Among several, those with tails or extremes are judged apart."""
    _check_options(recipe, direction, scale_layout)

    def evidence_of(name: str) -> Evidence:
        x, output, given = answers[name]
        (scale,) = cast_arguments.given_scales(recipe, 1, *given)
        options = Options(direction, scale_layout, scale, hadamard_signs)
        return Evidence(name, x, output, recipe, options)

    if len(answers) == 1 and not refusals:
        ((name, answer),) = answers.items()
        evidence = evidence_of(name)
        report = diagnose([evidence])
        if "unexplained" in report.differences and report.map.mismatches.blocks.mean() > 0.5:
            report.notes.extend(_other_readings(answer, evidence))
        return report
    ordinary: list[Evidence] = []
    edge_cases: list[Evidence] = []
    misshapen = {}
    for name, answer in answers.items():
        try:
            evidence = evidence_of(name)
        except (ValueError, TypeError) as error:
            # A kernel may pad a partial block in a way of its own.
            shape = answer.x.shape
            if not shape or shape[-1 if direction == "row" else 0] % recipe.block == 0:
                raise type(error)(f"{name}: {error}") from None
            misshapen[name] = str(error)
        else:
            (edge_cases if evidence.is_edge_case else ordinary).append(evidence)
    if not ordinary:
        reason = next(iter((*misshapen.items(), *refusals.items())), None)
        raise ValueError(
            "no case of whole blocks in the ordinary range was answered; expected at least one"
            + (f" ({reason[0]}: {reason[1]})" if reason else "")
        )
    report = diagnose(ordinary, edge_cases, refusals)
    report.edge_cases |= misshapen
    return report


def _other_readings(answer: Answer, evidence: Evidence) -> Iterator[str]:
    """When nearly all is wrong, the question may be: another direction, or another format."""
    recipe, options = evidence.geometry.recipe, evidence.options
    questions = [(recipe, direction) for direction in DIRECTIONS if direction != options.direction]
    questions += [
        (recipe.replace(element=element), options.direction)
        for element in FORMATS.values()
        if element.bits == recipe.element.bits and element != recipe.element
    ]
    for other, direction in questions:
        try:
            reread = Evidence(
                "x", answer.x, answer.output, other, options._replace(direction=direction)
            )
        except (ValueError, TypeError):
            continue
        if exact := exact_recipes([reread]):
            names = ", ".join(
                match.recipe.name for match in exact if match.recipe.name in recipes.RECIPES
            )
            yield f"In direction {direction!r}, these are the bytes of {names or other}."


def _check_options(recipe: Recipe, direction: str, scale_layout: str | None) -> None:
    Geometry(recipe, 0, 0, direction, "linear" if scale_layout is None else scale_layout)


def _output(result: Any) -> tuple[Any, Any, Any]:
    if isinstance(result, Quantized):
        result = (result.data, result.scales, result.tensor_scale)
    if not cast_arguments.is_pair(result) or len(result) not in (2, 3):
        size = f" of {len(result)}" if cast_arguments.is_pair(result) else ""
        raise TypeError(
            f"their_quantize returned a {type(result).__name__}{size}; expected (data, scales) or "
            "(data, scales, tensor_scale)"
        )
    # The function may write its next result into the same buffers.
    data, scales, tensor_scale = (_copy(array) for array in (*result, None)[:3])
    return data, scales, tensor_scale


def _copy(array: Any) -> Any:
    if hasattr(array, "clone"):
        return array.clone()
    return array.copy() if hasattr(array, "copy") else array


def _torch_tensor(x: NDArray[Any], device: Any) -> Any:
    import torch

    return torch.tensor(x.view(np.uint8), device=device).view(getattr(torch, x.dtype.name))


def _first_line(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
