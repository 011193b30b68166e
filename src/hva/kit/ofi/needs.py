"""The needs for the modes that a provider or a device may lack by design."""

import ctypes
import os
import re

from hva.drivers.ofi.constants import Flag, Option
from hva.kit.needs import Need, lacks_by_design, lacks_software, need
from hva.kit.ofi.atomics import FETCH_AND_ADD, AtomicCall, advertised
from hva.kit.ofi.endpoint import IN_ORDER
from hva.kit.ofi.fixture import USABLE_OFI, Ofi
from hva.kit.ofi.offers import Usage
from hva.kit.trial import Trial
from hva.model.ofi import OfiProtocol
from hva.model.spec import Unmet

# The types of EC2 instance with GPUs on which aws-ofi-nccl takes the RDMA protocol unless it is told otherwise.
RDMA_INSTANCES = re.compile(r"(?!p5\.4xlarge)p([5-9]|[0-9]{2}).*|g7e\.(12|24|48)xlarge")


def _lacks(ofi: Ofi, protocol: Usage, reason: str) -> Unmet:
    """Says that the device lacks a part of a protocol. That is a fault if a job's plugin would take no other."""
    topology = ofi.trial.facts.topology
    chosen = topology.environ.get("OFI_NCCL_PROTOCOL", "").lower()
    if chosen == protocol:
        return Unmet("broken", f"{topology.setting('OFI_NCCL_PROTOCOL')}, but {reason}")
    by_default = not chosen and (ofi.provider, protocol) == ("efa", "rdma")
    if by_default and RDMA_INSTANCES.fullmatch(topology.product):
        return Unmet("broken", f"the plugin takes the RDMA protocol on a {topology.product}, but {reason}")
    return lacks_by_design(reason)


def _is_offered(ofi: Ofi, protocol: Usage) -> Unmet | None:
    reason = f"the provider {ofi.described.provider} doesn't offer what the {protocol} protocol asks for"
    return None if ofi.offer(protocol) else _lacks(ofi, protocol, reason)


def offered(protocol: Usage) -> Need:
    """Returns the need for an endpoint with that protocol's hints. Messages and reads take no more."""
    return need(f"libfabric's offer for the {protocol} protocol", protocol=protocol)(_is_offered)


@need("RMA write through libfabric", after=[offered("rdma")])
def WRITE(ofi: Ofi) -> Unmet | None:
    if ofi.provider != "efa" or is_on(ofi.trial.facts.topology.environ.get("OFI_NCCL_DISABLE_NATIVE_RDMA_CHECK")):
        return None
    emulated = ofi.endpoint("rdma").option(Option.EFA_EMULATED_WRITE, ctypes.c_bool)
    if emulated is None:
        return lacks_software("this libfabric is too old to say whether EFA has RDMA write")
    reason = f"libfabric only emulates RDMA write on {ofi}, and the plugin refuses that"
    return _lacks(ofi, "rdma", reason) if emulated else None


@need("RMA write with data through libfabric", after=[WRITE])
def WRITE_WITH_DATA(ofi: Ofi) -> Unmet | None:
    if ofi.provider != "cxi" or is_on(os.environ.get("FI_CXI_ENABLE_WRITEDATA")):
        return None
    return _lacks(ofi, "rdma", "the provider cxi has no fi_writedata unless FI_CXI_ENABLE_WRITEDATA is set")


@need("inline RMA write through libfabric", after=[WRITE])
def INLINE_WRITE(ofi: Ofi) -> Unmet | None:
    return None if ofi.endpoint("rdma").largest_inline_write else lacks_by_design(f"{ofi} has no inline write")


@need("RMA read in the sendrecv protocol", after=[offered("sendrecv")])
def FLUSH_BY_READ(ofi: Ofi) -> Unmet | None:
    if ofi.domain("sendrecv").offer.caps & Flag.RMA:
        return None
    return lacks_by_design(f"the provider {ofi.described.provider} takes no GPU memory, so the plugin never flushes")


def _has_atomics(ofi: Ofi, call: AtomicCall) -> Unmet | None:
    domain = ofi.domain("nvshmem")
    if domain.offer.caps & Flag.ATOMIC and advertised(domain, call):
        return None
    return lacks_by_design(f"the provider {ofi.described.provider} doesn't advertise fi_{call} on {ofi}")


def atomics(call: AtomicCall) -> Need:
    return need(f"libfabric's fi_{call}", after=[offered("nvshmem")], call=call)(_has_atomics)


@need("libfabric's fetch-and-add", after=[atomics("fetch_atomicmsg")])
def ADDS(ofi: Ofi) -> Unmet | None:
    if FETCH_AND_ADD in advertised(ofi.domain("nvshmem"), FETCH_AND_ADD.call):
        return None
    return lacks_by_design(f"the provider {ofi.described.provider} doesn't advertise {FETCH_AND_ADD} on {ofi}")


def runs(protocol: OfiProtocol) -> Need:
    """Returns the need for all with which that protocol moves a collective's data."""
    return WRITE_WITH_DATA if protocol == "rdma" else offered(protocol)


def _keeps_order(ofi: Ofi, protocol: OfiProtocol) -> Unmet | None:
    if ofi.provider == "efa" and ofi.endpoint(protocol).in_order:
        return None
    return lacks_by_design(f"{ofi} doesn't have FI_OPT_{IN_ORDER[protocol].name}")


def in_order(protocol: OfiProtocol) -> Need:
    name = f"128 bytes in order in the {protocol} protocol"
    return need(name, after=[runs(protocol)], protocol=protocol)(_keeps_order)


@need("a NIC that only libfabric reaches")
def LIBFABRIC_PORT(trial: Trial) -> Unmet | None:
    nic = trial.facts.topology.nic(trial.slot.placement.hca)
    return USABLE_OFI.judge(trial) if nic and nic.provider else lacks_by_design("the rank has no such NIC")


def is_on(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "true", "yes", "on")
