"""Measures how far a quantized model's predictions are from its source's."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from blockquant_spec._support.floats import FloatType, float_type

from .._io.texts import Progress, Text
from ..checkpoints.loaders.runtime import check_is_installed, running
from ..checkpoints.sources import Checkpoint, open_checkpoint
from ..dispatch import open_device
from ..errors import CheckpointError
from .kinds import KindCost, Suggestion, kinds_of, suggestion

if TYPE_CHECKING:
    from .models import Model


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. A figure without "source" in its name is the quantized model's.

    Attributes:
        tokens: How many tokens were predicted, which is all but the first of each window.
        context: The most tokens in a window.
        dtype: The type in which both models ran.
        formats: How many layers have each format.
        rounded_inputs: How many layers had their inputs quantized too.
        source_bytes: The size of the source's tensors.
        nbytes: The size of the tensors.
        source_perplexity: The source's perplexity.
        perplexity: The exponential of the mean of -log q(the next token).
        kl: The mean over tokens of the sum of p log(p / q), in nats, where p is the source's.
        kl_error: The standard error of that mean.
        top1_agreement: The share of tokens at which both find the same next token most likely.
        layers: If they were asked for, the kinds of layer, with the most costly first.
        suggestion: With those, the rules to try next.
        notes: What else the user should know, such as the lesser faults that `inspect` finds.
    """

    tokens: int
    context: int
    dtype: str
    formats: dict[str, int]
    rounded_inputs: int
    source_bytes: int
    nbytes: int
    source_perplexity: float
    perplexity: float
    kl: float
    kl_error: float
    top1_agreement: float
    layers: list[KindCost] | None
    suggestion: Suggestion | None
    notes: list[str]


def evaluate(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str],
    layers: bool = False,
    weights_only: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    dtype: FloatType | None = None,
    revision: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    progress: Progress = None,
) -> Evaluation:
    """Run two language models over a text, and compare their predictions of each next token.

    Both are held in memory, decoded. The text is read a piece at a time.

    Args:
        source: The model to compare with, and whose tokenizer is used: a folder or a hub name.
        destination: The quantized model, in any dialect that `convert` reads, or a dense one.
        text: A UTF-8 file of at least 256 tokens.
        layers: Whether to measure each kind of layer alone too, which takes a run for each.
        weights_only: Whether to leave layers' inputs as they are, whatever a config declares.
        context: The tokens in a window. The default is 512, or the model's limit if that is less.
        max_tokens: How much of the text to use. The default is all of it.
        dtype: The type to run in. The default is float32 on the CPU, and bfloat16 on a GPU.
        revision: The branch, tag or commit of `source`, if that is a hub name.
        device: Where the models run: "cpu", "cuda" or "cuda:N".
        threads: The most CPU threads to use.
        progress: Called with the tokens that are done, and an estimate of all that there are.

    Returns:
        An `Evaluation`.
    """
    words = Text(text, context, max_tokens)
    dtype_name = None if dtype is None else float_type(dtype, "dtype").name
    check_is_installed("evaluate")
    open_device(device, "torch")
    checkpoints = open_checkpoint(source, revision), open_checkpoint(destination)
    with running(threads):
        from .activations import Activations
        from .comparison import compare
        from .models import Model

        original, quantized = (Model(checkpoint, device, dtype_name) for checkpoint in checkpoints)
        _check_are_comparable(original, quantized, layers)
        kinds = kinds_of(quantized.checkpoint, quantized.layers) if layers else []
        windows = original.windows(words, progress)
        original.load(threads)
        quantized.load(threads)
        activations = None if weights_only else Activations(quantized, threads)
        score, by_kind = compare(original, quantized, activations, kinds, windows)

    total = sum(each.kl for each in by_kind)
    costs = [k.cost(each.kl, each.kl_error, total) for k, each in zip(kinds, by_kind, strict=True)]
    costs.sort(key=lambda cost: -cost.kl)
    return Evaluation(
        tokens=score.tokens,
        context=original.context_for(words),
        dtype=original.dtype,
        formats=dict(Counter(layer.format for layer in quantized.layers)),
        rounded_inputs=activations.layers if activations else 0,
        source_bytes=_size(original.checkpoint),
        nbytes=_size(quantized.checkpoint),
        source_perplexity=score.perplexities[0],
        perplexity=score.perplexities[1],
        kl=score.kl,
        kl_error=score.kl_error,
        top1_agreement=score.agreements / score.tokens,
        layers=costs if layers else None,
        suggestion=suggestion(costs) if layers else None,
        notes=list(dict.fromkeys(note for each in checkpoints for note in each.notes)),
    )


def _check_are_comparable(original: "Model", quantized: "Model", by_layer: bool) -> None:
    first, second = original.checkpoint.path, quantized.checkpoint.path
    for model in (original, quantized):
        if not model.predicts_next_token:
            raise CheckpointError(
                f"{model.checkpoint.path} is not a decoder-only language model, so it has no "
                "prediction of the next token to compare"
            )
    if original.vocabulary != quantized.vocabulary:
        raise CheckpointError(
            f"{first} has {original.vocabulary} tokens and {second} has {quantized.vocabulary}; "
            "expected a model and its quantized copy"
        )
    if by_layer and not quantized.layers:
        raise CheckpointError(f"{second} has no quantized layer to rank")
    if by_layer and original.shapes != quantized.shapes:
        raise CheckpointError(f"{first} and {second} differ in their layers, so none can be ranked")


def _size(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in checkpoint.tensors.values())
