"""The `blockquant` command.

A subcommand is a module in COMMANDS. Its name is the command's, its docstring is the help, and it
has `add_arguments(parser)` and `run(args)`, which returns the exit status. For bad input it raises
one of USER_ERRORS, whose message is printed as one line.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from blockquant_spec import __version__

from ..errors import DeviceError, UnsupportedError
from . import convert, explain, info, inspect, report, selftest, vectors

COMMANDS = (report, convert, inspect, vectors, explain, selftest, info)

USER_ERRORS = (ValueError, OSError, MemoryError, ImportError, UnsupportedError, DeviceError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check found a fault, and 2 if the job could not be done."""
    args = _parser().parse_args(arguments)
    if getattr(args, "no_progress", False):
        # The hub reads this when it is imported, which is only for a download.
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except USER_ERRORS as error:
        print(f"blockquant {args.command}: {_one_line(error)}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="blockquant", description="Block-scaled quantization, exact and at memory speed."
    )
    parser.add_argument("--version", action="version", version=f"blockquant {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in COMMANDS:
        description = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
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
    return " ".join(message.splitlines())
