"""Starts the `blockquant` command, from outside a package whose import needs the library."""

import sys


def main() -> int:
    """Run the command, or say in one line why the library cannot be loaded."""
    try:
        from blockquant import cli
    except (ImportError, OSError) as error:
        print("blockquant:", *str(error).splitlines(), file=sys.stderr)
        return 2
    return cli.main()
