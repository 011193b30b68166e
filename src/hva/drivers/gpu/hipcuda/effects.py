"""The effects of `corrupt`, `shift` and `lie` on HIP and CUDA, beyond those that every back end has.

None of them waits, so they also work on a stream that is being captured, or that waits for the host.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from hva.drivers.gpu.backend import NULL_STREAM, SUBMITTING, Copy, Launch
from hva.drivers.gpu.effects import KERNEL_STRAY, STRAY, TRANSFERS, flip_bit, victim
from hva.drivers.table import Call, Effect, Table

_WRONG_BYTE = 0x6B


def _spoil(call: Call, address: int, stream: int, size: int = 2) -> None:
    """Overwrites two bytes, since one alone would too often be right by chance."""
    call.table.call("memset_async", address, _WRONG_BYTE, size, stream)


def _corrupt_work(call: Call) -> Any:
    """Spoils the data after the work, and for a kernel before it too: its first pointer may lead to its input."""
    if SUBMITTING.current is None or (address := victim(SUBMITTING.current.work)) is None:
        return call.decline()
    _, work, stream = SUBMITTING.current
    if stream is None or (isinstance(work, Copy) and work.direction == "d2h" and not _is_pinned(call, address)):
        return flip_bit(call)
    if isinstance(work, Launch):
        _spoil(call, address, stream)
    result = call.proceed()
    _spoil(call, address, stream, 2 if isinstance(work, Launch) or work.size > 2 else 1)
    return result


def _is_pinned(call: Call, address: int) -> bool:
    return not call.table.attempt("device_address", ctypes.pointer(ctypes.c_void_p()), address, 0)


def _changed(change: Callable[[list[Any]], object]) -> Effect:
    def effect(call: Call) -> Any:
        change(call.args)
        return call.proceed()

    return effect


def _added(amounts: dict[int, int]) -> Effect:
    """Returns an effect that adds the amounts to the arguments at these positions."""

    def change(args: list[Any]) -> None:
        for position, amount in amounts.items():
            args[position] += amount

    return _changed(change)


def _first_write(field: str, amount: int) -> Effect:
    return _changed(lambda args: setattr(write := args[2][0].writeValue, field, getattr(write, field) + amount))


def _shift_batch(args: list[Any]) -> None:
    args[0][0] += STRAY
    args[2][0] -= STRAY


def _corrupt_batch(call: Call) -> Any:
    result = call.proceed()
    _spoil(call, call.args[0][0], call.args[-1])
    return result


def _shift_rows(args: list[Any]) -> None:
    if isinstance(args[0], int):
        args[0] += STRAY
    else:
        args[0].contents.dstDevice += STRAY


def _corrupt_rows(call: Call) -> Any:
    result, first = call.proceed(), call.args[0]
    _spoil(call, first if isinstance(first, int) else first.contents.dstDevice, call.args[-1])
    return result


def _corrupt_upload(call: Call) -> Any:
    byte = ctypes.c_ubyte.from_address(call.args[1])
    byte.value ^= 1
    result = call.proceed()
    call.table.call("stream_wait", NULL_STREAM)
    byte.value ^= 1
    return result


def _corrupt_download(call: Call) -> Any:
    result = call.proceed()
    ctypes.c_ubyte.from_address(call.args[0]).value ^= 1
    return result


def _shift_node(args: list[Any]) -> None:
    first = ctypes.c_void_p.from_address(args[-1].contents.kernelParams).value
    ctypes.c_uint64.from_address(first or 0).value += KERNEL_STRAY


EFFECTS: dict[tuple[str, str], Effect] = {
    **{("corrupt", op): _corrupt_work for op in (*TRANSFERS, "launch")},
    ("corrupt", "memset_words_async"): _added({1: 1}),
    ("shift", "memset_words_async"): _added({0: 4, 2: -1}),
    ("corrupt", "stream_write_value"): _added({2: -1}),
    ("shift", "stream_write_value"): _added({1: STRAY}),
    ("corrupt", "stream_batch"): _first_write("value", 1 << 8),
    ("shift", "stream_batch"): _first_write("address", STRAY),
    ("corrupt", "memcpy_batch"): _corrupt_batch,
    ("shift", "memcpy_batch"): _changed(_shift_batch),
    ("corrupt", "memcpy_rows"): _corrupt_rows,
    ("shift", "memcpy_rows"): _changed(_shift_rows),
    ("corrupt", "memcpy.to_symbol"): _corrupt_upload,
    ("shift", "memcpy.to_symbol"): _added({2: -STRAY, 3: STRAY}),
    ("corrupt", "memcpy.from_symbol"): _corrupt_download,
    ("shift", "memcpy.from_symbol"): _added({0: STRAY, 2: -STRAY}),
    ("shift", "graph_add_kernel"): _changed(_shift_node),
}


def lies(table: Table, not_ready: int) -> dict[tuple[str, str], Effect]:
    """Returns a `lie` effect for every operation. One that has no result to spoil never fires."""

    def opposite_state(call: Call) -> int:
        code: int = call.proceed()
        return {0: not_ready, not_ready: 0}.get(code, code)

    effects: dict[tuple[str, str], Effect] = {("lie", op): _wrong_result for op in table.entries}
    return effects | {("lie", op): opposite_state for op in ("stream_query", "event_query")}


def _wrong_result(call: Call) -> Any:
    """Sets the call's first result to zero, or to 1 if it was zero."""
    result = next((arg.contents for arg in call.args if isinstance(arg, ctypes._Pointer)), None)
    if result is None:
        return call.decline()
    code = call.proceed()
    size = ctypes.sizeof(result)
    ctypes.memmove(ctypes.addressof(result), int(not any(bytes(result))).to_bytes(size, "little"), size)
    return code
