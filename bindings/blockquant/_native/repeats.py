"""Repeats a call whose signature has been seen before, without checking and building it again.

A small call is all host time, most of which would go on arguments that have not changed. So a
call whose signature comes up again is recorded. From then on such a call only allocates, puts its
own addresses and stream in the recorded structs, calls the library and wraps the results.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

from .call import overridden, overrides
from .recording import Recording
from .replay import Replay, UnrepeatableError, replay_of
from .signatures import Form

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_ENTRIES = 2048  # of each table, which starts afresh when it is full
_MOST_FORMS = 32  # of one function with one list of keywords

_forms: dict[object, list[Form]] = {}
# A replay is off its list while it runs, so no two threads fill the same structs.
_replays: dict[tuple[Any, ...], list[Replay]] = {}
# How often each signature, by its hash, has been run in full since it was last recorded.
_misses: dict[int, int] = {}


def repeatable(function: _Function) -> _Function:
    """Make a function's repeated calls quick.

    Its checks and structs must follow from its signature, its allocations must go through
    `Call.empty`, and if it does anything else that matters it must use `Call.prevent_repeats`.
    """

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        key = (function, *keywords) if keywords else function
        try:
            for form in _forms.get(key, ()):
                if found := form.read(arguments, keywords):
                    break
            else:
                form = Form(arguments, keywords)
                _with_room(_forms)[key] = [form, *_forms.get(key, ())][:_MOST_FORMS]
                found = form.read(arguments, keywords)
            signature, held, addresses = found
            replay = idle.pop() if (idle := _replays.get(signature)) else None
        except Exception:  # If an argument is at fault, the function says so in its own words.
            replay = found = None
        if replay and (result := replay(held, addresses, keywords)) is not None:
            idle.append(replay)  # type: ignore[union-attr]
            return result
        if not (found and _is_worth_recording(signature)):
            return function(*arguments, **keywords)

        with overridden(recording=(recording := Recording())):
            result = function(*arguments, **keywords)
        # A call that has changed an argument, as by giving `out` a new shape, is not repeated.
        after = form.read(arguments, keywords)
        if recording.is_repeatable and after and (after[0], after[2]) == (signature, addresses):
            with suppress(UnrepeatableError):
                replay = replay_of(recording, form, held, addresses, result)
                _with_room(_replays).setdefault(signature, []).append(replay)
                _misses.pop(hash(signature), None)
        return result

    return cast(_Function, call)


def forget() -> None:
    """Drop every replay, as a test must before it replaces a part of the bindings."""
    for table in (_forms, _replays, _misses):
        table.clear()


def _is_worth_recording(signature: tuple[Any, ...]) -> bool:
    """Count a miss, and choose the 2nd, the 4th, the 8th and so on.

    So a call that is made once pays for no recording, and one that cannot be repeated pays rarely.
    """
    if (chosen := overrides.get()).card or chosen.recording:
        return False
    code = hash(signature)
    _with_room(_misses)[code] = count = _misses.get(code, 0) + 1
    return count > 1 and count.bit_count() == 1


def _with_room(table: dict[Any, Any]) -> dict[Any, Any]:
    if len(table) >= _MOST_ENTRIES:
        table.clear()
    return table
