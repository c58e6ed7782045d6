"""Converts a checkpoint, one shard after another."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from blockquant_spec import Recipe, __version__
from blockquant_spec._support import checks
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import FloatType, float_type

from .._io.tensor_files import durable_file, write_tensors
from ..dispatch import open_device
from ..errors import CheckpointError
from . import plans
from .configs import MODELOPT_FILE, SECTION, config_files, declared_method
from .dialects import COMPRESSED_TENSORS, DENSE, MODELOPT, quantized_layers
from .file_names import CONFIG_FILE, index_name, shard_names
from .inspection import INVALID_TENSOR_SCALE, NAN_SCALE, dialect_of, findings
from .patterns import Patterns
from .plans import ConversionPlan
from .ranks import Ranks
from .sources import Checkpoint, open_checkpoint
from .staging import Staging
from .steps import Pieces, Step, Worker

TARGETS = (COMPRESSED_TENSORS, MODELOPT, DENSE)
PROVENANCE_VERSION = 1

Shards = dict[str, list[Step]]
Progress = Callable[[int, int], object] | None


@dataclass(frozen=True)
class Conversion:
    """What `convert` did.

    Attributes:
        action: "quantized", "repacked" or "decoded".
        recipe: The recipe that was used, or the format that was repacked or decoded.
        layers: The names of the modules that were converted.
        skipped: For each tensor that was not quantized, the reason.
        notes: What else the user should know, such as a loader that misreads the result.
        source_bytes: The size of the source's tensors.
        written_bytes: The size of the tensors that were written.
    """

    action: Literal["quantized", "repacked", "decoded"]
    recipe: str
    layers: list[str]
    skipped: dict[str, str]
    notes: list[str]
    source_bytes: int
    written_bytes: int


@in_default_float_mode
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: Literal["compressed-tensors", "modelopt", "dense"] = "compressed-tensors",
    recipe: str | Recipe | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    quantize_head: bool = False,
    dtype: FloatType | None = None,
    revision: str | None = None,
    force: bool = False,
    device: str = "cpu",
    framework: Literal["torch", "cupy"] | None = None,
    threads: int | None = None,
    distributed: bool = False,
    progress: Progress = None,
) -> Conversion:
    """Quantize a dense checkpoint, or repack or decode a quantized one.

    The destination appears whole or not at all. A fault in the files raises `CheckpointError`.

    Args:
        source: A model folder, a safetensors file, or a hub name such as "owner/model".
        destination: A new folder or, for a source of one file, a new *.safetensors.
        to: The dialect to write: "compressed-tensors", "modelopt", or "dense" to decode.
        recipe: "nvfp4" (the default), "mxfp4", "mxfp6_e2m3" or "mxfp8", computed as the dialect's
            own library does; or a full name such as "mxfp4:ocp", or a `Recipe`.
        include: Patterns of the only weights to quantize: globs, or regexes after "re:".
        exclude: Patterns of weights to leave as they are. They win over `include`.
        quantize_head: Whether to quantize the output head too, if it is not tied.
        dtype: The type of decoded weights. It defaults to the config's, or to bfloat16.
        revision: The branch, tag or commit of a hub name.
        force: Whether to replace a destination that is a checkpoint or an empty folder.
        device: Where the kernels run: "cpu", "cuda" or "cuda:N".
        framework: What holds a GPU's memory. It defaults to the first that sees a GPU.
        threads: The most CPU threads to use.
        distributed: Whether the ranks of torch.distributed's default group divide the shards among
            them. Every rank then makes the same call.
        progress: Called with the bytes that this rank has written, and the bytes that it will.

    Returns:
        A `Conversion`, which says what was done.
    """
    ranks = Ranks(distributed)
    destination = Path(destination)
    staging = Staging(destination, force)
    is_one_file = destination.suffix == ".safetensors"

    def prepare() -> tuple[Checkpoint, ConversionPlan, Worker]:
        request = _Request(to, recipe, Patterns(include, exclude), quantize_head, dtype)
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if distributed else 0
        worker = Worker(open_device(device, framework, local_rank), threads)
        staging.check_is_free()
        checkpoint = open_checkpoint(source, revision)
        staging.check_keeps_source(checkpoint)
        if is_one_file and checkpoint.path.is_dir():
            raise CheckpointError(f"{destination} names one file, but {source} is a whole model")
        return checkpoint, request.plan(checkpoint), worker

    checkpoint, plan, worker = ranks.on_all(prepare)
    shards = _output_shards(checkpoint, plan)
    configs = config_files(checkpoint, plan.scheme, plan.dtype)
    metadata = _metadata(checkpoint, plan, configs if is_one_file else {})
    companions, _ = checkpoint.other_files()
    plan.notes += checkpoint.notes_on_files()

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
        ranks.on_all(write)
        ranks.on_first(finish)
    except OSError as error:
        if str(error.filename).startswith(str(staging.folder)):
            file = "" if is_one_file else Path(error.filename).relative_to(staging.folder)
            error.filename = str(destination / file)
        raise
    finally:
        staging.close()

    sizes = sum(tensor.nbytes for tensor in checkpoint.tensors.values()), _size(plan.steps)
    return Conversion(plan.action, plan.recipe, plan.layers, plan.skipped, plan.notes, *sizes)


@dataclass
class _Request:
    """The user's choices. They are checked at once, so that a slip costs no download."""

    to: str
    recipe: str | Recipe | None
    patterns: Patterns
    quantize_head: bool
    dtype: Any

    def __post_init__(self) -> None:
        checks.choice("to", self.to, TARGETS)
        if self.to == DENSE and self.recipe is not None:
            raise ValueError(f"a recipe was given, but {DENSE!r} decodes whatever the source holds")
        if self.to != DENSE and self.dtype is not None:
            raise ValueError(f"a dtype was given, but only {DENSE!r} takes one")
        if self.dtype is not None:
            self.dtype = float_type(self.dtype, "dtype").name
        if self.recipe is not None:
            plans.layout_and_recipe(self.to, self.recipe)

    def plan(self, source: Checkpoint) -> ConversionPlan:
        declared_method(source)
        layers = quantized_layers(source)
        if not layers and self.to != DENSE:
            layout, recipe = plans.layout_and_recipe(self.to, self.recipe or "nvfp4")
            return plans.quantizing(source, layout, recipe, self.patterns, self.quantize_head)

        formats = {layer.layout.format for layer in layers}
        is_other_recipe = self.recipe is not None and formats != {self.recipe}
        if layers and (is_other_recipe or self.patterns or self.quantize_head):
            raise CheckpointError(
                f"{source.path} is already quantized ({dialect_of(layers)}, {min(formats)}), so "
                f"its recipe and layers cannot be chosen; decode it with --to {DENSE} first"
            )
        faults = findings(source, layers)
        for fault in faults:
            if fault.kind in (NAN_SCALE, INVALID_TENSOR_SCALE):
                raise CheckpointError(str(fault))
        if self.to == DENSE:
            plan = plans.decoding(source, layers, self.dtype)
        else:
            plan = plans.repacking(source, layers, self.to)
        for kind, count in Counter(fault.kind for fault in faults).items():
            plan.notes.append(f"the source has {count} x {kind}; see `blockquant inspect`")
        return plan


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
        if str(relative) not in (CONFIG_FILE, MODELOPT_FILE):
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
