"""The effect of each kind of fault on a verbs call.

A fault on the data path changes a request and still posts it, so a completion arrives and nothing waits for a
deadline. Callers pass structures and arrays as themselves, never through `byref`, so an effect can change them.
"""

import ctypes
import time
from collections.abc import Callable
from typing import Any

from hva.drivers.call_hooks import CALL_HOOKS, Interceptor
from hva.drivers.linux import flip_in_memory
from hva.drivers.table import Call, Effect
from hva.drivers.verbs.constants import Event, Opcode, Status, WcFlag
from hva.drivers.verbs.structs import CmEventRecord, Mr, SendWr, Wc

_ATOMICS = (Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD)
_SENDS = (Opcode.SEND, Opcode.SEND_WITH_IMM)
# It holds requests of 256 KiB to about 2 Gb/s.
_DELAY_S = 0.001


def _on_requests(damage: Callable[[SendWr], bool]) -> Effect:
    """Returns an effect that gives each request of a chain to `damage`, which says whether it changed it."""

    def effect(call: Call) -> Any:
        # A loop in C gives a pointer to one request.
        chain = call.args[1] if isinstance(call.args[1], ctypes.Array) else call.args[1][:1]
        damaged = [damage(request) for request in chain if request.num_sge]
        return call.proceed() if any(damaged) else call.decline()

    return effect


def _drop(request: SendWr) -> bool:
    if request.opcode == Opcode.ATOMIC_CMP_AND_SWP:
        request.wr.atomic.swap = request.wr.atomic.compare_add
    elif request.opcode == Opcode.ATOMIC_FETCH_AND_ADD:
        request.wr.atomic.compare_add = 0
    else:
        request.num_sge = 0
    return True


def _flip_bit(request: SendWr) -> bool:
    if request.opcode in _ATOMICS:
        request.wr.atomic.compare_add ^= 1 << 40
        return True
    last = request.sg_list[request.num_sge - 1]
    return request.opcode != Opcode.RDMA_READ and flip_in_memory(last.addr + last.length // 2)


def _delay(request: SendWr) -> bool:
    time.sleep(_DELAY_S)
    return True


def _resize(request: SendWr, change: int) -> bool:
    last = request.sg_list[request.num_sge - 1]
    if request.opcode in _ATOMICS or last.length + change <= 0:
        return False
    last.length += change
    return True


def _shift(request: SendWr) -> bool:
    if request.opcode in _SENDS or not _resize(request, -1):
        return False
    request.wr.rdma.remote_addr += 1
    return True


class _Reorder:
    """Holds back the first request of a chain until the next chain is posted to the same queue pair."""

    def __init__(self) -> None:
        self._injector: Interceptor | None = None
        self._held: dict[int, SendWr] = {}

    def __call__(self, call: Call) -> Any:
        if self._injector is not CALL_HOOKS.injector:
            self._injector, self._held = CALL_HOOKS.injector, {}
        qp, chain, bad = call.args
        if held := self._held.pop(qp, None):
            call.function(qp, held, bad)
        if len(chain) == 1:
            return call.decline()
        chain[0].next = None
        self._held[qp] = chain[0]
        return call.function(qp, chain[1], bad)


def _on_completions(damage: Callable[[Wc], bool]) -> Effect:
    def effect(call: Call) -> Any:
        count = call.proceed()
        damaged = [damage(completion) for completion in call.args[2][: max(count, 0)]]
        call.declined = not any(damaged)
        return count

    return effect


def _wrong_id(completion: Wc) -> bool:
    completion.wr_id &= 0xFFFFFFFF
    return True


def _wrong_immediate(completion: Wc) -> bool:
    completion.imm_data ^= 1
    return bool(completion.wc_flags & WcFlag.WITH_IMM)


def _hide_error(completion: Wc) -> bool:
    failed = bool(completion.status)
    completion.status = Status.SUCCESS
    return failed


def _hide_header(completion: Wc) -> bool:
    had_header = bool(completion.wc_flags & WcFlag.GRH)
    completion.wc_flags &= ~WcFlag.GRH
    return had_header


def _answer(position: int, field: str, change: Callable[[int], int]) -> Effect:
    """Returns an effect that makes the call, and then changes a field of the argument at `position`."""

    def effect(call: Call) -> Any:
        result = call.proceed()
        holder, (*path, last) = call.args[position], field.split(".")
        for name in path:
            holder = getattr(holder, name)
        setattr(holder, last, change(getattr(holder, last) or 0))
        return result

    return effect


def _sibling_event(kind: int) -> int:
    """Returns another event of the same kind of queue, because the library acknowledges an event by its type."""
    return Event.SRQ_ERR if kind == Event.SRQ_LIMIT_REACHED else Event.COMM_EST


def _wrong_gid(call: Call) -> Any:
    result = call.proceed()
    call.args[3].raw[15] ^= 1
    return result


def _wrong_rkey(call: Call) -> Any:
    if handle := call.proceed():
        Mr.from_address(handle).rkey ^= 0x80
    return handle


def _ignore_iova(call: Call) -> Any:
    call.args[3] = call.args[1]
    return call.proceed()


def _wrong_private_data(call: Call) -> Any:
    result = call.proceed()
    data = None if result else CmEventRecord.from_address(call.args[1].value).param.conn.private_data
    if data:
        ctypes.c_uint8.from_address(data).value ^= 1
    call.declined = not data
    return result


EFFECTS: dict[tuple[str, str], Effect] = {
    ("drop", "post_send"): _on_requests(_drop),
    ("flip_bit", "post_send"): _on_requests(_flip_bit),
    ("shift", "post_send"): _on_requests(_shift),
    ("shorten", "post_send"): _on_requests(lambda request: _resize(request, -1)),
    ("overrun", "post_send"): _on_requests(lambda request: _resize(request, 1)),
    ("slow", "post_send"): _on_requests(_delay),
    ("reorder", "post_send"): _Reorder(),
    ("lie", "poll_cq"): _on_completions(_wrong_id),
    ("wrong_immediate", "poll_cq"): _on_completions(_wrong_immediate),
    ("hide_error", "poll_cq"): _on_completions(_hide_error),
    ("hide_header", "poll_cq"): _on_completions(_hide_header),
    ("lie", "query_device"): _answer(1, "max_qp", lambda _: 0),
    ("lie", "query_port"): _answer(2, "active_mtu", lambda _: 0),
    ("lie", "query_port_speed"): _answer(2, "value", lambda _: 0),
    ("lie", "query_gid"): _wrong_gid,
    ("lie", "query_qp"): _answer(1, "dest_qp_num", lambda number: number + 1),
    ("lie", "query_ece"): _answer(1, "vendor_id", lambda _: 0),
    ("lie", "create_qp"): _answer(1, "cap.max_send_wr", lambda _: 1),
    ("lie", "reg_mr"): _wrong_rkey,
    ("lie", "reg_mr_iova2"): _wrong_rkey,
    ("shift", "reg_mr_iova"): _ignore_iova,
    ("shift", "reg_mr_iova2"): _ignore_iova,
    ("lie", "get_cq_event"): _answer(2, "value", lambda context: context + 1),
    ("lie", "get_async_event"): _answer(1, "event_type", _sibling_event),
    ("lie", "get_cm_event"): _wrong_private_data,
}
