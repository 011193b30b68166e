"""The command's standard streams, which may be closed, full, or unable to encode our text."""

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from hva.files.storage import is_stream
from hva.model.errors import OutputError, UsageError
from hva.views.text import one_line


def prepare() -> None:
    # A closed standard descriptor would be given to the next file we open, and our output would land in that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def emit(output: str | bytes) -> None:
    """Prints a command's product. A reader that left early is no error; a full disk is."""
    try:
        if isinstance(output, bytes):
            sys.stdout.flush()
            sys.stdout.buffer.write(output + b"\n")
        else:
            sys.stdout.write(output + "\n")
        sys.stdout.flush()
    except BrokenPipeError:
        pass
    except OSError as error:
        raise OutputError(f"cannot write to standard output: {error.strerror}") from None


def refuse_to_overwrite(flag: str, output: str, others: Iterable[str | None]) -> None:
    """Raises UsageError if an output is also a file that the command reads or writes."""
    if not is_stream(output) and os.path.realpath(output) in {os.path.realpath(path) for path in others if path}:
        raise UsageError(f"{flag} {output} would overwrite a file that this command reads or writes")


def complain(text: str) -> None:
    with suppress(OSError):
        print(f"hva: {one_line(text)}", file=sys.stderr, flush=True)


def finish() -> None:
    """Drops what can't be flushed, or Python would replace our exit code with its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
