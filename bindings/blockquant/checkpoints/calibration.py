"""Runs a model over a text, to learn which inputs of each layer matter, and how large they get."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from .._io.texts import Progress, Text
from ..dispatch import open_device
from ..errors import CheckpointError
from .choices import Choices
from .experts import block_of
from .loaders.runtime import check_is_installed, running
from .plans import ConversionPlan
from .ranks import Ranks
from .sources import Checkpoint


@dataclass
class Calibration:
    """What a text has shown of the layers' inputs.

    Attributes:
        tokens: How many tokens the model read.
        importance: Each input channel's mean square, by a layer's name and its `Band.expert`.
        input_amax: The largest input of each layer that gets a static scale, by its name.
        idle_experts: For each block of experts, those to which no token was routed.
        idle_layers: The other modules that no token reached.
    """

    tokens: int = 0
    importance: dict[tuple[str, int], NDArray[np.float32]] = field(default_factory=dict)
    input_amax: dict[str, float] = field(default_factory=dict)
    idle_experts: dict[str, list[int]] = field(default_factory=dict)
    idle_layers: list[str] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        yield f"calibrated on {self.tokens} tokens"
        if self.idle_experts:
            blocks = (f"{block} {_spans(idle)}" for block, idle in self.idle_experts.items())
            yield (
                "these experts saw no token, so they are not calibrated; a longer or more varied "
                f"text may reach them: {'; '.join(blocks)}"
            )
        if idle := self.idle_layers:
            others = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
            yield f"no token reached {idle[0]}{others}, where the search is therefore unweighted"


def text_for(
    asked: Choices,
    path: str | os.PathLike[str] | None,
    context: int | None,
    max_tokens: int | None,
    device: str,
    ranks: Ranks,
) -> Text | None:
    """Check `convert`'s options for calibration, and on the first rank open the text."""
    if path is None:
        given = {"--activations static": asked.static_inputs or None}
        for option, value in (given | {"--context": context, "--max-tokens": max_tokens}).items():
            if value is not None:
                raise ValueError(f"{option} needs a text to run the model on; add --calibrate")
        return None
    layouts = [asked.layout, *(rule.layout for rule in asked.rules)]
    if not (asked.static_inputs or any(layout and layout.searches for layout in layouts)):
        raise ValueError(
            "--calibrate would change nothing; it needs a recipe that searches, such as "
            "--recipe nvfp4:search or mxfp4:search, or else --activations static"
        )
    if ranks.rank:
        return None
    text = Text(path, context, max_tokens)
    check_is_installed("--calibrate")
    open_device(device, "torch")
    return text


def run(
    source: Checkpoint,
    plan: ConversionPlan,
    text: Text,
    device: str,
    threads: int | None,
    progress: Progress,
) -> Calibration:
    """Measure the inputs of the layers that a plan searches, or gives a static input scale."""
    if not (plan.searched or plan.measured):
        raise CheckpointError(
            f"--calibrate would change nothing, since no layer of {source.path} is searched; a "
            "layer that already has the format keeps its codes"
        )
    with running(threads):
        from ..quality.inputs import measure_inputs
        from ..quality.models import Model

        model = Model(source, device, None)
        windows = model.windows(text, progress)
        model.load(threads)
        seen = measure_inputs(model, windows)

    result = Calibration(text.tokens)
    idle_experts = defaultdict(set)
    for layer in plan.searched:
        for expert, _ in layer.matrices():
            places = model.places_of(layer, expert)
            found = (seen.get(place.parameter, {}).get(place.expert) for place in places)
            inputs = next(filter(None, found), None)
            if inputs and len(inputs.squares) == layer.shape[-1]:
                result.importance[layer.name, expert] = inputs.importance()
            elif places and (block := block_of(layer.module)):
                idle_experts[block].add(places[0].expert)
            elif layer.module not in result.idle_layers:
                result.idle_layers.append(layer.module)
    result.idle_experts = {block: sorted(idle) for block, idle in idle_experts.items()}

    for layer in plan.measured:
        # A stack's experts share the largest, since one that saw few tokens would clip the next.
        stacks = (seen.get(place.parameter, {}) for place in model.places_of(layer, 0))
        maxima = [float(inputs.amax) for stack in stacks for inputs in stack.values()]
        if not maxima:
            raise CheckpointError(
                f"no token reached {layer.module}, so it can have no static input scale; leave it "
                "dense with --exclude"
            )
        result.input_amax[layer.name] = max(maxima)
    return result


def _spans(numbers: Sequence[int]) -> str:
    """Spell sorted numbers as in "0, 3-5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
