"""The `gazeadapt` command. It parses and calls; the work is in `gazeadapt.commands`."""

import io
import os
import sys
from collections.abc import Sequence

from gazeadapt.cli.messages import escape_control_characters, format_error, redirect_messages
from gazeadapt.cli.parser import build_parser, list_keywords

# The last two are what a shell reports for SIGINT and SIGPIPE. argparse exits with 2 by itself.
FAILED, INTERRUPTED, BROKEN_PIPE = 1, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    parser = build_parser()
    options = vars(parser.parse_args(arguments))
    name, show_traceback = options.pop("command"), options.pop("traceback", False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot encode is no error
    try:
        with redirect_messages(options.get("progress", True)):
            from gazeadapt import commands  # imports torch, for which --help must not wait

            if (result := getattr(commands, name)(**options)) is not None:
                is_piped = options.get("output") == "-"
                print(escape_control_characters(str(result)), file=sys.stderr if is_piped else sys.stdout)
            sys.stdout.flush()
    except KeyboardInterrupt:
        advice = " The same command resumes the run." * (name == "train")
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes both streams again as it exits, and would report the error.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return BROKEN_PIPE
    except Exception as error:
        if show_traceback:
            raise
        print(f"error: {escape_control_characters(format_error(error, list_keywords(parser)))}", file=sys.stderr)
        return FAILED
    return 0
