"""Runs a model over a text, to measure what quantizing it has cost.

This needs torch and transformers, but they are imported only once a model has to run.
"""

from .evaluation import Evaluation, evaluate
from .kinds import KindCost, Suggestion

__all__ = ["Evaluation", "KindCost", "Suggestion", "evaluate"]
