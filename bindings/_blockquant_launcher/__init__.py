"""Starts the `blockquant` command, from outside a package whose import needs the library."""

import sys


def main() -> int:
    try:
        from blockquant import cli
    except (ImportError, OSError) as error:
        return _report(error)
    return cli.main()


def exit_if_run_as_module(error: Exception) -> None:
    """`python -m blockquant` imports the package first, while sys.argv[0] is still "-m"."""
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("blockquant", "-mblockquant"):
        sys.exit(_report(error))


def _report(error: Exception) -> int:
    print("blockquant:", *str(error).splitlines(), file=sys.stderr)
    return 2
