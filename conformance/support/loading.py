"""Tells whether transformers makes the right model of a converted checkpoint."""

import warnings

import torch
import transformers

from support import architectures


def loaded(name, folder, **options):
    """The model, which must have found each of its weights, and have used each of the files'."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        model, problems = architectures.model_class(name).from_pretrained(
            folder, output_loading_info=True, **options
        )
    assert not any(problems.values()), problems
    return model


def fault(name, folder, decoded, **options):
    """Why `from_pretrained` with these options does not give the decoded folder's model, or None."""
    reference = loaded(name, decoded, dtype=options.get("dtype", "auto"))
    wanted = architectures.logits(reference)
    assert wanted.isfinite().all() and wanted.std() > 0
    try:
        logits = architectures.logits(loaded(name, folder, **options))
    except Exception as error:  # Each fault of the loader has a type of its own.
        return f"{type(error).__name__}: {error}"
    return None if torch.equal(logits, wanted) else f"logits {(logits - wanted).abs().max():.3g} off"
