"""Structs of the C ABI, for tests that call it as a C program would."""

from blockquant._native.library import Struct


def struct(name, defaults, **changes):
    made = Struct(name)(*defaults)
    for field, value in changes.items():
        setattr(made, field, value)
    return made
