"""Whole models: loading a checkpoint, and quantizing a model in memory."""
