"""Tells a call that is replayed from one that is made in full."""

from unittest import mock

from blockquant._native.call import Call


def only_replays():
    """A context in which any call that is made in full fails."""
    return mock.patch.object(Call, "run", side_effect=AssertionError("not a replay"))
