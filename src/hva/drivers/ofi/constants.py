"""The constants of libfabric. A member's name in C is its class's `__c_prefix__` and its own."""

import errno
from enum import IntEnum, IntFlag


def version(major: int, minor: int) -> int:
    return major << 16 | minor


class Flag(IntFlag):
    """Capabilities, access rights, and the flags of operations and completions."""

    __c_prefix__ = "FI_"
    MSG = 1 << 1
    RMA = 1 << 2
    TAGGED = 1 << 3
    ATOMIC = 1 << 4
    READ = 1 << 8
    WRITE = 1 << 9
    RECV = 1 << 10
    SEND = 1 << 11
    REMOTE_READ = 1 << 12
    REMOTE_WRITE = 1 << 13
    REMOTE_CQ_DATA = 1 << 17
    MORE = 1 << 18
    FENCE = 1 << 21
    COMPLETION = 1 << 24
    INJECT = 1 << 25
    DELIVERY_COMPLETE = 1 << 28
    HMEM = 1 << 47
    LOCAL_COMM = 1 << 51
    REMOTE_COMM = 1 << 52
    SOURCE = 1 << 57


class Mode(IntFlag):
    __c_prefix__ = "FI_"
    CONTEXT2 = 1 << 52
    RX_CQ_DATA = 1 << 56
    CONTEXT = 1 << 59


class MrMode(IntFlag):
    __c_prefix__ = "FI_MR_"
    LOCAL = 1 << 2
    VIRT_ADDR = 1 << 4
    ALLOCATED = 1 << 5
    PROV_KEY = 1 << 6
    ENDPOINT = 1 << 9
    HMEM = 1 << 10


class Threading(IntEnum):
    __c_prefix__ = "FI_THREAD_"
    SAFE = 1
    COMPLETION = 4


class Progress(IntEnum):
    __c_prefix__ = "FI_PROGRESS_"
    UNSPEC = 0
    AUTO = 1
    MANUAL = 2


class CqFormat(IntEnum):
    __c_prefix__ = "FI_CQ_FORMAT_"
    DATA = 3
    TAGGED = 4


class Hmem(IntEnum):
    __c_prefix__ = "FI_HMEM_"
    SYSTEM = 0
    CUDA = 1
    ROCR = 2


class Datatype(IntEnum):
    __c_prefix__ = "FI_"
    UINT32 = 5
    UINT64 = 7


class AtomicOp(IntEnum):
    __c_prefix__ = "FI_"
    SUM = 2
    BOR = 6
    BAND = 7
    BXOR = 9
    ATOMIC_READ = 10
    ATOMIC_WRITE = 11
    CSWAP = 12
    CSWAP_NE = 13


class Option(IntEnum):
    __c_prefix__ = "FI_OPT_"
    CUDA_API_PERMITTED = 10
    SHARED_MEMORY_PERMITTED = 11
    MAX_MSG_SIZE = 12
    INJECT_RMA_SIZE = 18
    EFA_EMULATED_READ = -(0xEFA << 16) + 1
    EFA_EMULATED_WRITE = -(0xEFA << 16) + 2
    EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES = -(0xEFA << 16) + 5
    EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES = -(0xEFA << 16) + 6


class Error(IntEnum):
    """The errors that are libfabric's own. The rest are errno's."""

    __c_prefix__ = "FI_"
    EOTHER = 256
    ETOOSMALL = 257
    EOPBADSTATE = 258
    EAVAIL = 259
    EBADFLAGS = 260
    ENOEQ = 261
    EDOMAIN = 262
    ENOCQ = 263
    ECRC = 264
    ETRUNC = 265
    ENOKEY = 266
    ENOAV = 267
    EOVERRUN = 268
    ENORX = 269


FI_EP_RDM = 3
FI_ENABLE = 6
FI_OPT_ENDPOINT = 0
FI_WAIT_UNSPEC = 1
FI_FETCH_ATOMIC = 1 << 58
FI_COMPARE_ATOMIC = 1 << 59
FI_BUS_PCI = 1
FI_SOCKADDR_IN = 2
FI_TC_LOW_LATENCY = 0x201
FI_ORDER_SAS = 1 << 8
FI_MR_DMABUF = 1 << 40
FI_PROV_ATTR_ONLY = 1 << 54
FI_ADDR_UNSPEC = FI_ADDR_NOTAVAIL = FI_KEY_NOTAVAIL = (1 << 64) - 1
FI_EFA_FEATURE_OPS = b"efa feature ops"

_ERROR_NAMES = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP", **{each.value: each.name for each in Error}}


def error_name(code: int) -> str:
    return f"FI_{_ERROR_NAMES[code]}" if code in _ERROR_NAMES else f"error {code}"
