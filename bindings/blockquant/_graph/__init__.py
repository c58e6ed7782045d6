"""Describes calls without running them, in plain Python that imports no framework.

A graph compiler needs a call's options as flat arguments, and the shapes of its results. The
eager bindings allocate by the same shapes. torch.compile traces much of this code, so it keeps to
lists, dicts and named tuples.
"""
