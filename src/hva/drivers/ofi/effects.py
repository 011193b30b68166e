"""The effect of each kind of fault on a libfabric call.

A fault on the data path changes a request and still posts it, so a completion arrives and nothing waits for a
deadline. Callers pass structures as themselves, never through `byref`, so an effect can change them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.linux import flip_in_memory
from hva.drivers.ofi.constants import AtomicOp, Flag
from hva.drivers.table import Call, Effect

_SENDS = ("send", "tsend", "sendmsg")
_WRITES = ("write", "writedata", "writemsg")
_READS = ("read", "readmsg")
_ATOMICS = ("atomicmsg", "fetch_atomicmsg", "compare_atomicmsg")
# Where the plain calls have the remote address.
_REMOTE_AT = {"read": 5, "write": 5, "writedata": 6}
_DELAY_S = 0.001
# The request that each run's `reorder` is holding back.
_HELD = WeakKeyDictionary[Any, Call]()


@dataclass
class _Transfer:
    """What a request moves, whichever way its call spells that."""

    address: int
    size: int
    # How far to move it in the remote memory.
    shift: int = 0


def _on_transfer(damage: Callable[[_Transfer], bool]) -> Effect:
    """Returns an effect that gives the request to `damage`, which says whether it changed anything."""

    def effect(call: Call) -> Any:
        op, args = call.entry.op, call.args
        local = args[1].msg_iov[args[1].iov_count - 1] if op.endswith("msg") else None
        transfer = _Transfer(local.iov_base, local.iov_len) if local else _Transfer(args[1], args[2])
        if not transfer.size or not damage(transfer):
            return call.decline()
        if local is None:
            args[2] = transfer.size
        else:
            local.iov_len = transfer.size
        if op in _REMOTE_AT:
            args[_REMOTE_AT[op]] += transfer.shift
        elif op in ("writemsg", "readmsg"):
            args[1].rma_iov[0].addr += transfer.shift
            args[1].rma_iov[0].len = transfer.size
        return call.proceed()

    return effect


def _drop(transfer: _Transfer) -> bool:
    transfer.size = 0
    return True


def _flip_bit(transfer: _Transfer) -> bool:
    return flip_in_memory(transfer.address + transfer.size // 2)


def _shorten(transfer: _Transfer) -> bool:
    transfer.size -= 1
    return transfer.size > 0


def _shift(transfer: _Transfer) -> bool:
    transfer.shift = 1
    return _shorten(transfer)


def _delay(call: Call) -> Any:
    time.sleep(_DELAY_S)
    return call.proceed()


def _swap_with_the_next(call: Call) -> Any:
    """Posts each two requests in the opposite order. The check must post an even number before it waits."""
    if (held := _HELD.pop(CALL_HOOKS.injector, None)) is None:
        _HELD[CALL_HOOKS.injector] = call
        return call.feign(0)
    return call.proceed() or held.proceed()


def _wrong_data(call: Call) -> Any:
    if call.entry.op == "writedata":
        call.args[4] ^= 1
    elif call.args[2] & Flag.REMOTE_CQ_DATA:
        call.args[1].data ^= 1
    else:
        return call.decline()
    return call.proceed()


def _match_any_tag(call: Call) -> Any:
    call.args[6] |= 0xFF
    return call.proceed()


def _wrong_completions(call: Call) -> Any:
    """Gives what has arrived a wrong length, or from `cq_readfrom` a wrong sender."""
    count, entries = call.proceed(), call.args[1]
    # A loop in C passes a bare address.
    places = [] if isinstance(entries, int) else range(count)
    arrived = [place for place in places if entries[place].flags & (Flag.RECV | Flag.REMOTE_WRITE)]
    for place in arrived:
        if call.entry.op == "cq_readfrom":
            call.args[3][place] ^= 1
        else:
            entries[place].len += 1
    call.declined = not arrived
    return count


def _wrong_error(call: Call) -> Any:
    count = call.proceed()
    call.args[1].err = call.table.injected_error
    return count


def _wrong_operand(call: Call) -> Any:
    message = call.args[1]
    if message.op == AtomicOp.ATOMIC_READ or not flip_in_memory(message.msg_iov[0].addr):
        return call.decline()
    return call.proceed()


def _next_word(call: Call) -> Any:
    call.args[1].rma_iov[0].addr += 8
    return call.proceed()


def _wrong_operation(call: Call) -> Any:
    """Makes a fetching atomic only read, and a compare-and-swap swap an unequal word."""
    message = call.args[1]
    if message.op == AtomicOp.CSWAP:
        message.op = AtomicOp.CSWAP_NE
    else:
        message.op = AtomicOp.ATOMIC_READ
    return call.proceed()


EFFECTS: dict[tuple[str, str], Effect] = {
    **{("drop", op): _on_transfer(_drop) for op in (*_SENDS, *_WRITES, *_READS)},
    **{("shorten", op): _on_transfer(_shorten) for op in (*_SENDS, *_WRITES, *_READS)},
    **{("flip_bit", op): _on_transfer(_flip_bit) for op in (*_SENDS, *_WRITES)},
    **{("shift", op): _on_transfer(_shift) for op in (*_WRITES, *_READS)},
    **{("lie", op): _wrong_data for op in ("sendmsg", "writedata", "writemsg")},
    **{("lie", op): _wrong_completions for op in ("cq_read", "cq_readfrom")},
    **{("flip_bit", op): _wrong_operand for op in _ATOMICS},
    **{("shift", op): _next_word for op in _ATOMICS},
    **{("lie", op): _wrong_operation for op in _ATOMICS[1:]},
    **{("lie", op): lambda call: call.proceed() + 1 for op in ("cntr_read", "cntr_readerr")},
    ("lie", "strerror"): lambda call: call.function(0),
    ("lie", "cq_readerr"): _wrong_error,
    ("lie", "trecv"): _match_any_tag,
    ("slow", "tsend"): _delay,
    ("reorder", "tsend"): _swap_with_the_next,
}
