"""The constants of rdma-core. A member's name in C is its class's `__c_prefix__` and its own."""

from enum import IntEnum, IntFlag


class Status(IntEnum):
    __c_prefix__ = "IBV_WC_"
    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21


class Opcode(IntEnum):
    __c_prefix__ = "IBV_WR_"
    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6


class WcOpcode(IntEnum):
    __c_prefix__ = "IBV_WC_"
    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class WcFlag(IntEnum):
    __c_prefix__ = "IBV_WC_"
    GRH = 1
    WITH_IMM = 2


class SendFlag(IntEnum):
    __c_prefix__ = "IBV_SEND_"
    SIGNALED = 2
    INLINE = 8


class Access(IntFlag):
    __c_prefix__ = "IBV_ACCESS_"
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    RELAXED_ORDERING = 1 << 20


class QpType(IntEnum):
    __c_prefix__ = "IBV_QPT_"
    RC = 2
    UD = 4


class QpState(IntEnum):
    __c_prefix__ = "IBV_QPS_"
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class QpMask(IntEnum):
    __c_prefix__ = "IBV_QP_"
    STATE = 1 << 0
    ACCESS_FLAGS = 1 << 3
    PKEY_INDEX = 1 << 4
    PORT = 1 << 5
    QKEY = 1 << 6
    AV = 1 << 7
    PATH_MTU = 1 << 8
    TIMEOUT = 1 << 9
    RETRY_CNT = 1 << 10
    RNR_RETRY = 1 << 11
    RQ_PSN = 1 << 12
    MAX_QP_RD_ATOMIC = 1 << 13
    MIN_RNR_TIMER = 1 << 15
    SQ_PSN = 1 << 16
    MAX_DEST_RD_ATOMIC = 1 << 17
    DEST_QPN = 1 << 20


class PortState(IntEnum):
    __c_prefix__ = "IBV_PORT_"
    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


class Event(IntEnum):
    __c_prefix__ = "IBV_EVENT_"
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15


class CmEvent(IntEnum):
    __c_prefix__ = "RDMA_CM_EVENT_"
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11


IBV_TRANSPORT_IB = 0
IBV_LINK_LAYER_ETHERNET = 2
IBV_QPF_GRH_REQUIRED = 1
IBV_ATOMIC_NONE = 0
IBV_SRQ_LIMIT = 2
IBV_QP_INIT_ATTR_PD = 1
MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT = 1
RDMA_PS_TCP = 0x106


def name_of(kind: type[IntEnum], value: int) -> str:
    """Returns the name of a value that came from a driver, or its number if we know no name for it."""
    try:
        return kind(value).name
    except ValueError:
        return str(value)
