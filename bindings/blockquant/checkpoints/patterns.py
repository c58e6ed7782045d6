"""The user's choice of weights, by name."""

import fnmatch
import re
from collections.abc import Collection, Sequence


class Patterns:
    """The patterns of `--include` and `--exclude`.

    A glob matches whole dotted parts anywhere in a name, and a regex after "re:" is searched for.
    """

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._include, self._exclude = _compiled(include), _compiled(exclude)

    def __bool__(self) -> bool:
        return bool(self._include or self._exclude)

    def check_each_matches(self, names: Collection[str]) -> None:
        """Refuse a pattern that matches nothing, which would go unnoticed in the result."""
        for pattern, regex in (self._include | self._exclude).items():
            if not any(_matches(regex, name) for name in names):
                example = f"; names look like {max(names)}" if names else ""
                raise ValueError(f"the pattern {pattern!r} matches no tensor{example}")

    def refusal(self, name: str) -> str | None:
        """Say why the patterns leave a weight out, or return None if they take it."""
        for pattern, regex in self._exclude.items():
            if _matches(regex, name):
                return f"excluded by {pattern!r}"
        return "not included" if self._include and not self.asks_for(name) else None

    def asks_for(self, name: str) -> bool:
        """Tell whether a pattern of `--include` matches a weight."""
        return any(_matches(regex, name) for regex in self._include.values())


def _compiled(patterns: Sequence[str]) -> dict[str, re.Pattern[str]]:
    regexes = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern.startswith("re:"):
            source = pattern.removeprefix("re:")
        else:
            forms = (pattern, f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*")
            source = "|".join(rf"\A{fnmatch.translate(form)}" for form in forms)
        try:
            regexes[pattern] = re.compile(source)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the pattern {pattern!r} is not a valid regex: {error}") from None
    return regexes


def _matches(regex: re.Pattern[str], name: str) -> bool:
    return any(regex.search(form) for form in (name, name.removesuffix(".weight")))
