"""Hugging Face checkpoints: reading, converting and inspecting them. No framework is needed."""

from ..errors import CheckpointError
from .conversion import Conversion, convert
from .inspection import Finding, Inspection, inspect
from .loaders.advice import Loading

__all__ = [
    "CheckpointError",
    "Conversion",
    "Finding",
    "Inspection",
    "Loading",
    "convert",
    "inspect",
]
