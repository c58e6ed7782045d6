"""`explain` for bytes that exist, and `check` for a function that makes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, checks
from .._support.arrays import Array
from .._support.float_mode import in_default_float_mode
from .._support.floats import FloatType
from ..casts import recipes
from ..casts.formats import FORMATS
from ..casts.geometry import DIRECTIONS, Direction, Geometry
from ..casts.layouts import ScaleLayoutName
from ..casts.recipes import Recipe
from ..records.quantized import Quantized
from .diagnosis import diagnose
from .evidence import Evidence, Options
from .matching import exact_recipes
from .probes import DTYPES, probe_importance, probes
from .report import Report

_Arguments = ParamSpec("_Arguments")


class Answer(NamedTuple):
    """One input, with what someone's quantizer made of it."""

    x: Array
    output: tuple[Array, Array, Array]  # data, scales, tensor_scale
    given: tuple[Any, ...] = (None, None, None)  # amax, encode_scale, decode_scale
    importance: Array = None


class _Explainer(Protocol[_Arguments]):
    @overload
    def __call__(self, x: Array, q: Quantized, /, *rest: Any, **options: Any) -> Report: ...
    @overload
    def __call__(self, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> Report: ...


def takes_quantized(function: Callable[_Arguments, Report]) -> _Explainer[_Arguments]:
    """Let a function of (x, data, scales, recipe, ...) also be called on (x, q, ...)."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Report:
        if len(arguments) > 1 and isinstance(q := arguments[1], Quantized):
            names = ["recipe", "tensor_scale", "direction", "scale_layout", "hadamard_signs"]
            options = {name: getattr(q, name) for name in names[len(arguments) - 2 :]} | options
            arguments = (arguments[0], q.data, q.scales, *arguments[2:])
        return function(*arguments, **options)

    return call


@takes_quantized
def explain(
    x: Array,
    data: Array,
    scales: Array,
    recipe: str | Recipe,
    tensor_scale: Array = None,
    *,
    direction: Direction = "row",
    scale_layout: ScaleLayoutName | None = None,
    amax: Array = None,
    encode_scale: Array = None,
    decode_scale: Array = None,
    hadamard_signs: int | None = None,
    importance: Array = None,
) -> Report:
    """Name the recipes that turn x into these bytes, or else how they depart from the nearest.

    `explain(x, q)` takes a Quantized in the place of `data` and `scales`. It also supplies the
    recipe, tensor scale, direction, scale layout and Hadamard signs, unless those are given.

    Args:
        x: The tensor that was quantized. Arrays may be of any framework, on any device.
        data: The packed codes, as uint8 or as the format's own one-byte dtype.
        scales: The block scales.
        recipe: The recipe that is expected. Every recipe of its format is tried.
        tensor_scale: The tensor scale that came with the bytes, if any, or one for each line.
        direction: The direction in which x was quantized.
        scale_layout: The layout that the scales must have. By default, any is recognised.
        amax: The tensor's amax, if the quantizer was told to use one.
        encode_scale: The encode factor, if it was told to use one.
        decode_scale: The decode factor, if it was told to use one.
        hadamard_signs: The signs of the Hadamard transform, or None if there was none.
        importance: The weights of the search for scales, if the quantizer was given any.

    Returns:
        The report. Print it to read it.
    """
    given = (amax, encode_scale, decode_scale)
    answer = Answer(x, (data, scales, tensor_scale), given, importance)
    recipe = recipes.recipe(recipe)
    return explain_cases({"x": answer}, {}, recipe, direction, scale_layout, hadamard_signs)


def check(
    their_quantize: Callable[..., Any],
    recipe: str | Recipe,
    *,
    dtypes: Sequence[FloatType] = DTYPES,
    device: Any = None,
    direction: Direction = "row",
    scale_layout: ScaleLayoutName | None = None,
    importance: bool = False,
) -> Report:
    """Run a quantize function on inputs that tell recipes apart, and explain its bytes.

    Args:
        their_quantize: Takes a matrix, and returns (data, scales), (data, scales, tensor_scale) or
            a Quantized. It raises to refuse an input.
        recipe: The recipe that is expected. Every recipe of its format is tried.
        dtypes: The input types to try.
        device: A torch device, to pass torch tensors on it. By default, inputs are numpy arrays.
        direction: The direction in which the function quantizes.
        scale_layout: The layout that the scales must have. By default, any is recognised.
        importance: Whether to check a weighted search. The function then takes a second argument,
            a float32 weight for each position along the block axis.

    Returns:
        One report for all inputs, with edge cases and refusals listed apart.
    """
    if not callable(their_quantize):
        raise TypeError(f"their_quantize is a {type(their_quantize).__name__}; expected a function")
    recipe = recipes.recipe(recipe)
    _check_options(recipe, direction, scale_layout)
    checks.choice("importance", importance, (False, True))
    inputs = probes(recipe, dtypes, direction)
    answers, errors = {}, {}
    for name, x in inputs.items():
        weights = probe_importance(recipe, x, direction) if importance else None
        arrays = [x] if weights is None else [x, weights]
        arguments = [a.copy() if device is None else _torch_tensor(a, device) for a in arrays]
        try:
            result = their_quantize(*arguments)
        except Exception as error:
            errors[name] = error
        else:
            answers[name] = Answer(x, _output(result), importance=weights)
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
    """Make one report for all tensors. Among several, edge cases are judged apart from the rest."""
    _check_options(recipe, direction, scale_layout)

    def evidence_of(name: str) -> Evidence:
        x, output, given, importance = answers[name]
        (scale,) = cast_arguments.given_scales(recipe, 1, *given)
        options = Options(direction, scale_layout, scale, hadamard_signs, importance)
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
    """Try the other directions and the other formats of this width, for when most blocks differ."""
    recipe, options = evidence.geometry.recipe, evidence.options
    readings: list[tuple[Recipe, str]] = [
        (recipe, direction) for direction in DIRECTIONS if direction != options.direction
    ]
    readings += [
        (recipe.replace(element=element), options.direction)
        for element in FORMATS.values()
        if element.bits == recipe.element.bits and element != recipe.element
    ]
    for other, direction in readings:
        try:
            changed = options._replace(direction=direction)
            reread = Evidence("x", answer.x, answer.output, other, changed)
        except (ValueError, TypeError):
            continue
        if exact := exact_recipes([reread]):
            found = [match.recipe.name for match in exact]
            names = ", ".join(name for name in found if name in recipes.RECIPES)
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
    # The arrays are copied, since the function may write its next result into the same buffers.
    return _copy(result[0]), _copy(result[1]), _copy(result[2]) if len(result) == 3 else None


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
