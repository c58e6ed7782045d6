"""Skips the operator in a repeated call, when nothing in torch needs to see it.

torch's dispatcher takes longer than a small kernel. The first calls with a signature still go
through the operator, and later ones repeat what those asked of the library.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._graph.programs import traced_first
from .._native.repeats import repeatable

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_tracer() -> bool:
    """Tell whether a tracer other than Dynamo, a dispatch mode or a torch.func is at work."""
    return bool(_is_tracing() or _len_torch_dispatch_stack() or _are_functorch_transforms_active())


def is_watched() -> bool:
    """Tell whether anything but autograd's backward mode wants to see each operator."""
    return bool(
        is_compiling()
        or has_tracer()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def _needs_gradient(*arguments: Any, **keywords: Any) -> bool:
    values = (*arguments, *keywords.values()) if torch.is_grad_enabled() else ()
    return any([getattr(value, "requires_grad", False) for value in values])


def skips_operator(
    *, has_gradient: bool = False, is_fused: bool = False
) -> Callable[[_Function], _Function]:
    """Return a decorator for a function that only calls an operator.

    A subclass of Tensor has no signature, so it always reaches the operator.
    """

    def decorate(function: _Function) -> _Function:
        repeated = traced_first(repeatable(function)) if is_fused else repeatable(function)

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_watched() or (has_gradient and _needs_gradient(*arguments, **keywords)):
                return function(*arguments, **keywords)
            return repeated(*arguments, **keywords)

        return cast(_Function, call)

    return decorate
