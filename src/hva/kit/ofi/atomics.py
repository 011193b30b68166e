"""Atomic requests on one unsigned word, and what each must leave in that word."""

import errno
import operator
from collections.abc import Callable, Sequence
from ctypes import c_void_p, pointer
from dataclasses import dataclass
from typing import Any, Literal

from hva.drivers.ofi.constants import FI_COMPARE_ATOMIC, FI_FETCH_ATOMIC, AtomicOp, Datatype, Flag
from hva.drivers.ofi.structs import AtomicAttr, Ioc, MsgAtomic, RmaIoc
from hva.drivers.ofi.tables import OFI, attempt
from hva.kit.ofi.domain import Domain
from hva.kit.ofi.memory import Region, Remote
from hva.kit.ofi.work import Work

AtomicCall = Literal["atomicmsg", "fetch_atomicmsg", "compare_atomicmsg"]

_TYPES = {4: Datatype.UINT32, 8: Datatype.UINT64}
# The word's new value, from its old one and the operand. A CSWAP does this only if its comparison holds.
_RESULTS: dict[AtomicOp, Callable[[int, int], int]] = {
    AtomicOp.SUM: operator.add,
    AtomicOp.BAND: operator.and_,
    AtomicOp.BOR: operator.or_,
    AtomicOp.BXOR: operator.xor,
    AtomicOp.ATOMIC_WRITE: lambda _, operand: operand,
    AtomicOp.ATOMIC_READ: lambda old, _: old,
    AtomicOp.CSWAP: lambda _, operand: operand,
}
_CHANGES = (AtomicOp.SUM, AtomicOp.BAND, AtomicOp.BOR, AtomicOp.BXOR, AtomicOp.ATOMIC_WRITE)
# The operations that NVSHMEM gives each call, and the flag that asks whether the provider has them.
_USES: dict[AtomicCall, tuple[Sequence[AtomicOp], int]] = {
    "atomicmsg": (_CHANGES, 0),
    "fetch_atomicmsg": ((*_CHANGES, AtomicOp.ATOMIC_READ), FI_FETCH_ATOMIC),
    "compare_atomicmsg": ((AtomicOp.CSWAP,), FI_COMPARE_ATOMIC),
}


@dataclass(frozen=True)
class Atomic:
    call: AtomicCall
    op: AtomicOp
    # Of the word, in bytes.
    size: int

    def __str__(self) -> str:
        return f"fi_{self.call} with FI_{self.op.name} on {8 * self.size} bits"

    def result(self, old: int, operand: int) -> int:
        return _RESULTS[self.op](old, operand) % (1 << 8 * self.size)

    def work(self, target: Remote, operand: Region, fetched: Region, compared: Region | None = None) -> Work:
        """Returns the request. The word's old value goes to `fetched`, unless the call is the plain one.

        NVSHMEM adds FI_INJECT. With that, ofi_rxm gives no completion to compare.
        """
        # They must outlive the call: efa before 2026 reads the comparand's descriptor only after its handshake.
        comparand = _word(compared) if compared else ()

        def arguments(to: int, context: int) -> Sequence[Any]:
            there = pointer(RmaIoc(target.address, 1, target.key))
            message = MsgAtomic(*_word(operand), to, there, 1, _TYPES[self.size], self.op, context)
            if self.call == "atomicmsg":
                return message, Flag.DELIVERY_COMPLETE
            return message, *comparand, *_word(fetched), 0

        return Work(self.call, operand, arguments, Flag.ATOMIC)


FETCH_AND_ADD = Atomic("fetch_atomicmsg", AtomicOp.SUM, 8)


def advertised(domain: Domain, call: AtomicCall) -> list[Atomic]:
    """Returns those of NVSHMEM's uses of the call that the provider says it has."""
    ops, flag = _USES[call]

    def has(op: AtomicOp, size: int) -> bool:
        code = attempt("query_atomic", domain.handle, _TYPES[size], op, AtomicAttr(), flag)
        if code not in (0, errno.EOPNOTSUPP, errno.ENOSYS):
            raise OFI.error("query_atomic", code, [_TYPES[size], op])
        return not code

    return [Atomic(call, op, size) for op in ops for size in _TYPES if has(op, size)]


def _word(region: Region) -> tuple[Any, Any, int]:
    return pointer(Ioc(region.address, 1)), pointer(c_void_p(region.descriptor)), 1
