"""The shapes that OpenCL's calls come in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int32, c_size_t, c_void_p, create_string_buffer, pointer, sizeof
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.errors import DriverError
from hva.drivers.table import Table


def create(table: Table, op: str, *args: Any) -> int:
    """Makes an object, and returns its handle."""
    return int(table.call(op, *args, c_int32()) or 0)


def ask(table: Table, op: str, handle: int, question: int, answer: Any) -> Any:
    """Fills in `answer`, a ctypes value, and returns it."""
    table.call(op, handle, question, sizeof(answer), pointer(answer), None)
    return answer


def ask_text(table: Table, op: str, *about: int) -> str:
    size = c_size_t()
    table.call(op, *about, 0, None, byref(size))
    text = create_string_buffer(size.value + 1)
    table.call(op, *about, size.value, text, None)
    return text.value.decode(errors="replace").strip()


def counted(handles: Sequence[int]) -> tuple[int, Any]:
    """A list as two arguments. OpenCL insists that an empty one is NULL."""
    return len(handles), (c_void_p * len(handles))(*handles) if handles else None


@contextmanager
def on_error(clean_up: Callable[[], object]) -> Iterator[None]:
    """The block's error is the one that is raised, whatever the clean-up does."""
    try:
        yield
    except DriverError:
        with spared(), suppress(DriverError):
            clean_up()
        raise
