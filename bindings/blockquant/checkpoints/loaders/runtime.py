"""Imports torch and transformers, and sets them up for the length of a run."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from ..._native.call import checked_threads


def check_is_installed(purpose: str) -> None:
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        raise ImportError(
            f"{purpose} runs the model, which needs {' and '.join(missing)}: "
            "pip install 'blockquant[models]'"
        )


@contextmanager
def running(threads: int | None) -> Iterator[None]:
    """Turn off gradients, and transformers' own bars and warnings, and limit torch's threads."""
    checked_threads(threads)
    torch, logging = map(importlib.import_module, ("torch", "transformers.utils.logging"))
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # transformers' switch for its bars would set the hub's too, which show a download.
        stack.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_hidden_bar))
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


def _hidden_bar(factory: type, args: tuple[object, ...], options: dict[str, object]) -> object:
    return factory(*args, **options | {"disable": True})
