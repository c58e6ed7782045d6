"""Holds what `convert` says of loading its result to what transformers then does."""

import re
import warnings

import torch
import transformers

from blockquant.checkpoints import convert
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


def decoded(name, folder, dtype=None):
    """The dense model that a converted folder stands for, by way of `--to dense`."""
    convert(folder, folder.with_name("decoded"), to="dense", dtype=dtype, force=True)
    return loaded(name, folder.with_name("decoded"))


def fault(name, folder, **options):
    """Why `from_pretrained` with these options does not give the decoded model, or None."""
    wanted = architectures.logits(decoded(name, folder, options.get("dtype")))
    assert wanted.isfinite().all() and wanted.std() > 0
    try:
        logits = architectures.logits(loaded(name, folder, **options))
    except Exception as error:  # Each fault of the loader has a type of its own.
        return f"{type(error).__name__}: {error}"
    return None if torch.equal(logits, wanted) else f"off by {(logits - wanted).abs().max():.3g}"


def warnings_of(result):
    return [note for note in result.notes if note.startswith("transformers 5")]


def advised(result):
    """The class, the folder and the options of the call that `convert` gave."""
    match = re.fullmatch(r"transformers\.(\w+)\.from_pretrained(\(.*\))", result.loading.call)
    scope = {"transformers": transformers, "call": lambda folder, **options: (folder, options)}
    return getattr(transformers, match[1]), *eval(f"call{match[2]}", scope)


def remedied(result, options):
    """The options of `convert` once the user has done as the warning says, or None."""
    if not (match := re.search(r"convert with `([^`]+)`", warnings_of(result)[0])):
        return None
    remedy = dict(re.findall(r"--(\w+) (\S+)", match[1]))
    if "exclude" in remedy:
        return options | {"exclude": [*options.get("exclude", ()), remedy["exclude"]]}
    return {key: options[key] for key in ("include", "exclude") if key in options} | remedy


def assert_advice_is_exact(name, source, folder, **options):
    """A plain call fails if and only if there is a warning, and doing as it says works."""
    result = convert(source, folder, force=True, **options)
    assert not [note for note in result.notes if "not checked" in note]
    plain = fault(name, folder)
    assert bool(plain) == bool(warnings_of(result)), (plain, result.notes)
    if result.loading.call:
        _, path, arguments = advised(result)
        assert path == str(folder)
        assert (fault(name, folder, **arguments) if arguments else plain) is None
    elif remedy := remedied(result, options):
        again = convert(source, folder.with_name("again"), force=True, **remedy)
        assert again.loading.call, again.notes
        assert fault(name, folder.with_name("again"), **advised(again)[2]) is None
    return result
