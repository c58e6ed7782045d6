"""What `convert` would write, for `report`, whose own figures cover every matrix of a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..checkpoints import plans
from ..checkpoints.choices import DEFAULT_TARGET, Choices
from ..checkpoints.sources import Checkpoint
from .text import byte_size, counted, table


class Forecast(NamedTuple):
    recipe: str | None = None  # in full, since a format's bare name means the dialect's arithmetic
    layers: int = 0
    written_bytes: int = 0
    refusal: str | None = None


def forecast(
    checkpoint: Checkpoint, recipe: str, include: Sequence[str], exclude: Sequence[str]
) -> Forecast:
    """Plan a conversion to the default dialect, without doing it."""
    try:
        asked = Choices(DEFAULT_TARGET, recipe, None, include, exclude, False, None, None)
        plan = plans.plan(checkpoint, asked)
    except ValueError as error:
        return Forecast(refusal=str(error).partition("; expected")[0])
    size = sum(entry.nbytes for step in plan.steps for entry in step.entries)
    return Forecast(plan.recipe, len(plan.layers), size)


def forecast_table(forecasts: Mapping[str, Forecast]) -> str:
    if not forecasts:
        return ""
    rows = [("convert --recipe", "would write")]
    for name, (recipe, layers, size, refusal) in forecasts.items():
        result = f"{byte_size(size)}, with {counted(layers, 'layer')} in {recipe}"
        rows.append((name, f"nothing: {refusal}" if refusal else result))
    lines = [table(rows)]
    if other := [f.recipe for f in forecasts.values() if f.recipe and f.recipe not in forecasts]:
        lines.append(f"Its arithmetic is the dialect's own; --recipe {other[-1]} measures that.")
    return "\n".join(lines)
