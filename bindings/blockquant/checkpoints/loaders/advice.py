"""Tells the user how to load a converted checkpoint, and which loaders will fail on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..._io.tensor_files import FLOAT_DTYPES, Entry
from ..dialects import Scheme
from ..experts import model_type_of
from ..sources import Checkpoint
from . import faults, servers
from .outline import outline_of

_AT_ONCE = "quantization_config=transformers.CompressedTensorsConfig(dequantize=True)"
_DECODE = "decode it with `--to dense`"


@dataclass(frozen=True)
class Loading:
    """How to load a converted checkpoint.

    Attributes:
        call: A Python expression that loads it, after `import transformers`. It is None if the
            result is dense, and so loads as its kind always has, or if no such call works.
        remarks: What other loaders make of it, or why there is no call.
    """

    call: str | None = None
    remarks: list[str] = field(default_factory=list)


def advise(
    source: Checkpoint, scheme: Scheme | None, entries: Iterable[Entry], destination: Path
) -> tuple[Loading, list[str]]:
    """Return how to load a result, and notes: where a plain `from_pretrained` fails on it, and
    what could not be checked."""
    if scheme is None:
        return Loading(), []
    if destination.suffix == ".safetensors" or not isinstance(source.config.get("model_type"), str):
        return Loading(
            None, ["No loader was checked: there is no config.json with a model_type"]
        ), []

    outline, notes = outline_of(source), []
    remarks = [f"{refusal} (read in its source, not run)" for refusal in servers.refusals(scheme)]
    if outline.failure:
        notes.append(
            f"{outline.failure}, so layers were known only by their names and shapes, and it was "
            "not checked how the model renames, ties or initializes them"
        )
    stem, _, variant = source.stem.partition(".")
    if scheme.dialect.name == "modelopt":
        remark = f"transformers does not load modelopt; serve it, repack it, or {_DECODE}"
        return Loading(None, [*remarks, remark]), notes
    if stem != "model":
        remark = f"transformers does not look for {source.stem}.safetensors"
        return Loading(None, [*remarks, remark]), notes

    shapes = {entry.name: entry.shape for entry in entries}
    source_shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
    result = faults.Result(scheme, shapes, source_shapes, outline, model_type_of(source))
    if fault := faults.first_fault(result):
        other = f"convert with `{fault.remedy}`, or " if fault.remedy else ""
        notes.append(f"transformers 5.27 fails on this result: it {fault.cause}; {other}{_DECODE}")
        remarks.append(
            f"Load it with blockquant.torch.load({str(destination)!r}), not transformers"
        )
        return Loading(None, remarks), notes

    arguments = [repr(str(destination)), *([f"variant={variant!r}"] if variant else [])]
    if scheme.dialect.name == "compressed-tensors":
        needed = dict(_needed_arguments(result, source))
        arguments += needed
        notes += [f"transformers 5.27 needs {what}, since {why}" for what, why in needed.items()]
        # Layers are decoded when the whole model is first called, but `generate` calls a part.
        if outline.generates_in_parts and _AT_ONCE not in needed:
            if faults.can_decode_at_once(result):
                arguments.append(_AT_ONCE)
            else:
                remarks.append("In transformers, call the model once before its `generate`")
    call = f"transformers.{outline.loader}.from_pretrained({', '.join(arguments)})"
    return Loading(call, remarks), notes


def _needed_arguments(result: faults.Result, source: Checkpoint) -> Iterable[tuple[str, str]]:
    """Yield each argument without which `from_pretrained` fails, and the reason."""
    formats = (layout.format for layout in result.layers.values())
    if _dtype_of(source) != "bfloat16" and any(f.startswith(("mx", "nv")) for f in formats):
        yield "dtype='bfloat16'", "it decodes to that type, whatever the model's own is"
    if module := faults.read_while_loading(result):
        yield _AT_ONCE, f"it reads the weight of {module} before it would be decoded"


def _dtype_of(source: Checkpoint) -> str | None:
    """Return the type that transformers gives the model: the config's, or the first float's."""
    floats = (FLOAT_DTYPES.get(tensor.dtype) for _, tensor in sorted(source.tensors.items()))
    stored = next((dtype.name for dtype in floats if dtype is not None), None)
    return source.config.get("dtype") or source.config.get("torch_dtype") or stored
