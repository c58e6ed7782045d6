"""Defines operators whose flat arguments reach their kernels gathered into records again."""

import re
from collections.abc import Callable
from typing import Any

import torch

from .._graph import arguments


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an operator in torch.ops.blockquant, with a `fake` that gives only shapes.

    The schema is in torch's language, except that a parameter's type may be a record of
    _graph/arguments.py, which stands for its fields. `kernel` and `fake` are called with one
    keyword for each parameter of the schema as it is given here.
    """
    name, listing, returns = re.split(r"\((.*)\) -> ", schema)
    declared: list[str] = []
    parameters = []
    for kind, parameter in map(str.split, listing.split(", ")):
        record, start = getattr(arguments, kind) if kind.startswith("Flat") else None, len(declared)
        defaults = record._field_defaults if record else {}
        for field, hint in record.__annotations__.items() if record else ():
            default = f"={defaults[field]}" if field in defaults else ""
            declared.append(f"{getattr(hint, '__metadata__', [hint.__name__])[0]} {field}{default}")
        declared += [] if record else [f"{kind} {parameter}"]
        parameters.append((parameter, record, slice(start, len(declared)) if record else start))

    def gathering(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *flat: function(
            **{key: record(*flat[at]) if record else flat[at] for key, record, at in parameters}
        )

    flat_schema = f"({', '.join(declared)}) -> {returns}"
    mutated = ["out"] if "(a!)" in schema else []
    operator = torch.library.custom_op(
        f"blockquant::{name}", gathering(kernel), mutates_args=mutated, schema=flat_schema
    )
    operator.register_fake(gathering(fake))
    return operator
