"""`load`: a checkpoint as a transformers model whose quantized layers stay quantized."""

import importlib.util
import os
import warnings
from typing import Any

import torch

from blockquant_spec._support.floats import FloatType, float_name


def load(
    path: str | os.PathLike[str],
    device: Any = "cpu",
    dtype: FloatType | None = None,
    *,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Load a checkpoint as a transformers model whose linear layers and experts run on `matmul`.

    Those weights are never decoded. A quantized tensor that the model uses in another way, such as
    an embedding, is decoded and named in a warning. A missing or misshapen weight is an error.

    Args:
        path: A checkpoint's folder or hub name, in any format that `blockquant inspect` reads.
        device: "cpu", "cuda", a name such as "cuda:1", or a torch.device.
        dtype: The type of the activations and the dense weights. The default is the config's.
        revision: The branch, tag or commit of a hub name.
        attn_implementation: As for transformers' `from_pretrained`.

    Returns:
        The model, of the class that its config names, in evaluation mode.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "bt.load needs transformers: pip install 'blockquant[models]'", name="transformers"
        )
    from ...checkpoints.sources import open_checkpoint
    from .assembly import Assembly

    target = _checked_device(device)
    name = None if dtype is None else float_name(dtype, "dtype")
    assembly = Assembly(open_checkpoint(path, revision), name)
    model = assembly.model(target, attn_implementation)
    for note in assembly.notes:
        warnings.warn(note, stacklevel=2)
    return model


def _checked_device(device: Any) -> torch.device:
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or one such as 'cuda:0'")
    target = torch.device(device)
    if target.type == "cuda" and (target.index or 0) >= (count := torch.cuda.device_count()):
        raise RuntimeError(
            f"device is {device!r}, but torch {torch.__version__} finds {count} GPUs"
        )
    return target
