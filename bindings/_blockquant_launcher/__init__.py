"""Starts the `blockquant` command, from outside a package whose import needs the library."""

import importlib
import importlib.util
import sys

_NEED_ONLY_THE_SPEC = ("vectors", "explain")


def main() -> int:
    """Run the command, or say in one line why the library cannot be loaded."""
    try:
        from blockquant import cli
    except (ImportError, OSError) as error:
        package = importlib.util.find_spec("blockquant")
        if package and sys.argv[1:2] and sys.argv[1] in _NEED_ONLY_THE_SPEC:
            # The package is entered without running its own code, which loads the library.
            sys.modules["blockquant"] = importlib.util.module_from_spec(package)
            return int(importlib.import_module("blockquant.cli").main(None, _NEED_ONLY_THE_SPEC))
        print("blockquant:", *str(error).splitlines(), file=sys.stderr)
        return 2
    return cli.main()
