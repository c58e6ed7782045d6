"""The `blockquant` command.

A subcommand is a module that COMMANDS names. Its docstring is the help, and it has
`add_arguments(parser)` and `run(args)`, which returns the exit status. For bad input it raises one
of USER_ERRORS, whose message is printed as one line.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from blockquant_spec import __version__

from ..errors import DeviceError, UnsupportedError
from .streams import forgiving_streams
from .text import printable

COMMANDS = ("report", "convert", "evaluate", "inspect", "vectors", "explain", "selftest", "info")

USER_ERRORS = (ValueError, OSError, MemoryError, ImportError, UnsupportedError, DeviceError)

# What these print is only a summary, so they succeed even if it cannot be written.
_WRITE_FILES = ("convert", "vectors")


def main(arguments: Sequence[str] | None = None, commands: Sequence[str] = COMMANDS) -> int:
    """Return 0 on success, 1 if a check found a fault, and 2 if the job could not be done."""
    with forgiving_streams() as stdout:
        args = _parser(commands).parse_args(arguments)
        if getattr(args, "no_progress", False):
            # The hub reads this when it is imported, which is only for a download.
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        try:
            status: int = args.run(args)
            stdout.check(is_the_result=args.command not in _WRITE_FILES)
            return status
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except USER_ERRORS as error:
            print(f"blockquant {args.command}: {_one_line(error)}", file=sys.stderr)
            return 2


def _parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="blockquant", description="Block-scaled quantization, exact and at memory speed."
    )
    parser.add_argument("--version", action="version", version=f"blockquant {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _one_line(error: Exception) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    return printable(message.replace("\n", " "))
