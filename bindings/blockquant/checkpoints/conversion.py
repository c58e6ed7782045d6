"""Converts a checkpoint, one shard after another."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from blockquant_spec import Recipe, __version__
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import FloatType

from .._io.tensor_files import durable_file, write_tensors
from .._io.texts import Text
from ..dispatch import open_device
from ..errors import CheckpointError
from . import calibration, plans
from .choices import Choices
from .configs import CONFIG_FILES, config_files
from .dialects import SECTION, Pieces
from .experts import FORM_KEY, recorded
from .file_names import CONFIG_FILE, index_name, shard_names
from .layers import Worker
from .loaders.advice import Loading, advise
from .plans import ConversionPlan
from .ranks import Ranks
from .sources import Checkpoint, open_checkpoint
from .staging import Staging
from .steps import Step

PROVENANCE_VERSION = 1

_SUFFIXES_OF_FILES = (".gguf", ".ggml", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".zip")

Shards = dict[str, list[Step]]
Progress = Callable[[int, int], object] | None


@dataclass(frozen=True)
class Conversion:
    """What `convert` did.

    Attributes:
        action: "quantized", "repacked" or "decoded".
        recipe: The recipes that were used, or the formats that were repacked or decoded, with
            commas between them.
        layers: The names of the modules that were converted.
        skipped: For each tensor that was not quantized, the reason.
        notes: What else the user should know, such as a loader that misreads the result.
        source_bytes: The size of the source's tensors.
        written_bytes: The size of the tensors that were written.
        loading: How to load the result.
    """

    action: Literal["quantized", "repacked", "decoded"]
    recipe: str
    layers: list[str]
    skipped: dict[str, str]
    notes: list[str]
    source_bytes: int
    written_bytes: int
    loading: Loading = field(default_factory=Loading)

    def __setstate__(self, state: dict[str, object]) -> None:
        # The first release's pickles have no `loading`.
        vars(self).update({"loading": Loading()} | state)


@in_default_float_mode
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = "compressed-tensors",
    recipe: str | Recipe | None = None,
    rules: Mapping[str, str | Recipe] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    quantize_head: bool = False,
    activations: Literal["dynamic", "static"] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    dtype: FloatType | None = None,
    revision: str | None = None,
    force: bool = False,
    device: str = "cpu",
    framework: Literal["torch", "cupy"] | None = None,
    threads: int | None = None,
    distributed: bool = False,
    progress: Progress = None,
    calibration_progress: Progress = None,
) -> Conversion:
    """Quantize a checkpoint, move it to another dialect or format, or decode it.

    The destination appears whole or not at all. A fault in the files raises `CheckpointError`.

    Args:
        source: A model folder, a safetensors file, or a hub name such as "owner/model".
        destination: A new folder or, for a source of one file, a new *.safetensors.
        to: The dialect to write: "compressed-tensors", "modelopt", "fp8" or "gpt-oss"; or
            "dense" to decode.
        recipe: A format such as "nvfp4", "mxfp4", "mxfp8", "fp8" or "int4", computed as the
            dialect's own library does; or a full name such as "mxfp4:ocp", or a `Recipe`. By
            default a quantized layer keeps its codes if the dialect can hold them, and any other
            gets the dialect's first format.
        rules: The recipe, or "dense", for the weights that match each pattern. The first wins.
        include: Patterns of the only weights to quantize: globs, or regexes after "re:".
        exclude: Patterns of weights to write dense. They win over `include`.
        quantize_head: Whether to quantize the output head too, if it is not tied.
        activations: "dynamic" declares that loaders quantize the inputs of MX and FP8 layers too.
            "static" adds NVFP4 layers, with the input scales that `calibrate` finds.
        calibrate: A UTF-8 text over which the model is run, so that a recipe that searches, such
            as "nvfp4:search", can weigh each input channel. It needs torch and transformers.
        context: The tokens in a window of that text. The default is 512.
        max_tokens: How much of that text to use. The default is all of it.
        dtype: The type of decoded weights. It defaults to the config's, or to bfloat16.
        revision: The branch, tag or commit of a hub name.
        force: Whether to replace a destination that is a checkpoint or an empty folder.
        device: Where the kernels run: "cpu", "cuda" or "cuda:N".
        framework: What holds a GPU's memory. It defaults to the first that sees a GPU.
        threads: The most CPU threads to use.
        distributed: Whether the ranks of torch.distributed's default group divide the shards among
            them. Every rank then makes the same call.
        progress: Called with the bytes that this rank has written, and the bytes that it will.
        calibration_progress: Called with the tokens that the model has read, and an estimate of
            all that there are.

    Returns:
        A `Conversion`, which says what was done.
    """
    ranks = Ranks(distributed)
    destination = Path(destination)
    staging = Staging(destination, force)
    is_one_file = destination.suffix == ".safetensors"

    def prepare() -> tuple[Checkpoint, ConversionPlan, Worker, Text | None]:
        asked = Choices(to, recipe, rules, include, exclude, quantize_head, activations, dtype)
        text = calibration.text_for(asked, calibrate, context, max_tokens, device, ranks)
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if distributed else 0
        worker = Worker(open_device(device, framework, local_rank), threads)
        staging.check_is_free()
        checkpoint = open_checkpoint(source, revision)
        staging.check_keeps_source(checkpoint)
        if is_one_file and checkpoint.path.is_dir():
            raise CheckpointError(f"{destination} names one file, but {source} is a whole model")
        return checkpoint, plans.plan(checkpoint, asked), worker, text

    checkpoint, plan, worker, text = ranks.on_all(prepare)
    shards = _output_shards(checkpoint, plan)
    configs = config_files(checkpoint, plan.scheme, plan.dtype)
    metadata = _metadata(checkpoint, plan, configs if is_one_file else {})
    companions, _ = checkpoint.other_files()
    entries = [entry for step in plan.steps for entry in step.entries]
    loading, warnings = advise(checkpoint, plan.scheme, entries, destination)
    plan.notes += [*checkpoint.notes_on_files(), *warnings]

    def measure() -> calibration.Calibration | None:
        if text is None:
            return None
        return calibration.run(checkpoint, plan, text, device, threads, calibration_progress)

    def write() -> None:
        _write_shards(staging.folder, _share(shards, ranks), metadata, worker, progress)

    def finish() -> None:
        if not is_one_file:
            _copy(companions, checkpoint.path, staging.folder)
            _write_json_files(staging.folder, shards, configs, checkpoint.stem)
        checkpoint.check_is_unchanged()
        staging.publish(staging.folder / min(shards) if is_one_file else staging.folder)

    try:
        ranks.on_first(staging.open)
        # Only the first rank has the text, so that every shard is weighed by the same numbers.
        if found := ranks.gathered(ranks.on_all(measure))[0]:
            worker.importance, worker.input_amax = found.importance, found.input_amax
            plan.notes += found.notes()
        ranks.on_all(write)
        ranks.on_first(finish)
    except OSError as error:
        if str(error.filename).startswith(str(staging.folder)):
            file = "" if is_one_file else Path(error.filename).relative_to(staging.folder)
            error.filename = str(destination / file)
        raise
    finally:
        staging.close()

    plan.notes += _remarks(ranks.gathered(dict(worker.remarks)))
    if destination.suffix.lower() in _SUFFIXES_OF_FILES:
        plan.notes.append(f"{destination} is a folder of safetensors, whatever its name suggests")
    sizes = sum(tensor.nbytes for tensor in checkpoint.tensors.values()), _size(plan.steps)
    return Conversion(
        plan.action, plan.recipe, plan.layers, plan.skipped, plan.notes, *sizes, loading
    )


def _remarks(by_rank: list[dict[str, list[str]]]) -> list[str]:
    """Turn what the workers found out about layers into notes."""
    notes = []
    for remark in sorted({remark for remarks in by_rank for remark in remarks}):
        modules = [module for remarks in by_rank for module in remarks.get(remark, ())]
        others = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
        notes.append(f"{min(modules)}{others} {remark}")
    return notes


def _output_shards(source: Checkpoint, plan: ConversionPlan) -> Shards:
    """Group the steps into one output shard for each of the source, in the order of its bytes."""
    by_source: dict[Path, list[Step]] = {}
    names: set[str] = set()
    for step in sorted(plan.steps, key=lambda step: (step.source.path, step.source.offset)):
        by_source.setdefault(step.source.path, []).append(step)
        for entry in step.entries:
            if entry.name in names:
                raise CheckpointError(f"{source.path} would give two tensors named {entry.name}")
            names.add(entry.name)
    return dict(zip(shard_names(source.stem, len(by_source)), by_source.values(), strict=True))


def _share(shards: Shards, ranks: Ranks) -> Shards:
    """Return this rank's shards. Largest first, each goes to the rank that has least to do."""
    loads, mine = [0] * ranks.count, set()
    for name in sorted(shards, key=lambda name: -_size(shards[name])):
        rank = loads.index(min(loads))
        loads[rank] += _size(shards[name])
        if rank == ranks.rank:
            mine.add(name)
    return {name: steps for name, steps in shards.items() if name in mine}


def _metadata(source: Checkpoint, plan: ConversionPlan, configs: dict[str, Any]) -> dict[str, str]:
    """Return each shard's metadata. A lone file keeps its quantization_config there too."""
    metadata = {"format": "pt"} | source.metadata
    metadata.pop(SECTION, None)
    metadata.pop(FORM_KEY, None)
    if plan.form:
        metadata[FORM_KEY] = recorded(plan.form)
    if SECTION in configs.get(CONFIG_FILE, {}):
        metadata[SECTION] = json.dumps(configs[CONFIG_FILE][SECTION])
    provenance = {"version": PROVENANCE_VERSION, "blockquant": __version__}
    provenance |= {"action": plan.action, "recipe": plan.recipe}
    return metadata | {"blockquant": json.dumps(provenance)}


def _write_shards(
    folder: Path, shards: Shards, metadata: dict[str, str], worker: Worker, progress: Progress
) -> None:
    written, total = 0, sum(map(_size, shards.values()))

    def pieces(steps: list[Step]) -> Pieces:
        nonlocal written
        for step in steps:
            for name, piece in step.pieces(worker):
                yield name, piece
                written += piece.nbytes
                if progress:
                    progress(written, total)

    for name, steps in shards.items():
        entries = [entry for step in steps for entry in step.entries]
        write_tensors(folder / name, entries, pieces(steps), metadata)


def _copy(files: list[Path], source: Path, folder: Path) -> None:
    for path in files:
        relative = path.relative_to(source)
        if str(relative) not in CONFIG_FILES:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") as original, durable_file(folder / relative) as copy:
                shutil.copyfileobj(original, copy)


def _write_json_files(folder: Path, shards: Shards, configs: dict[str, Any], stem: str) -> None:
    documents = dict(configs)
    if len(shards) > 1:
        weight_map = {
            entry.name: name
            for name, steps in shards.items()
            for step in steps
            for entry in step.entries
        }
        documents[index_name(stem)] = {
            "metadata": {"total_size": sum(map(_size, shards.values()))},
            "weight_map": dict(sorted(weight_map.items())),
        }
    for name, document in documents.items():
        with durable_file(folder / name) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")


def _size(steps: list[Step]) -> int:
    return sum(entry.nbytes for step in steps for entry in step.entries)
