"""Asks libfabric what it offers for each of aws-ofi-nccl's protocols, with that plugin's hints."""

import ctypes
import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from hva.drivers.ofi.constants import (
    FI_BUS_PCI,
    FI_EP_RDM,
    FI_ORDER_SAS,
    FI_PROV_ATTR_ONLY,
    FI_SOCKADDR_IN,
    Flag,
    Mode,
    MrMode,
    Progress,
    Threading,
    version,
)
from hva.drivers.ofi.structs import Info
from hva.drivers.ofi.tables import OFI, initialize
from hva.kit.trial import Trial, warm
from hva.model.ofi import OfiDomain, OfiProtocol
from hva.model.providers import core_provider
from hva.placement.job_settings import nccl_number

# `gin` is the RDMA protocol as the plugin sets it up for NCCL's GPU-initiated networking.
# `nvshmem` is that library's use of libfabric, in host memory. It has a domain of its own, so it changes no other.
Usage = OfiProtocol | Literal["gin", "nvshmem"]

# The first interface with dma-bufs, and the one that the plugin asks for.
_API = version(1, 20)
_KEY_BYTES, _DATA_BYTES = 2, 4
_FLUSH = Flag.RMA | Flag.READ
# What each protocol asks for, in turn. The plugin's RDMA protocol insists on HMEM; hva also runs it in host memory.
_CAPS: dict[Usage, tuple[Flag, ...]] = {
    "rdma": (Flag.MSG | Flag.RMA | Flag.HMEM, Flag.MSG | Flag.RMA),
    "gin": (Flag.MSG | Flag.RMA | Flag.SOURCE | Flag.HMEM, Flag.MSG | Flag.RMA | Flag.SOURCE),
    "sendrecv": (Flag.MSG | Flag.TAGGED | _FLUSH | Flag.HMEM, Flag.MSG | Flag.TAGGED),
    "nvshmem": tuple(Flag.MSG | Flag.RMA | more for more in (Flag.ATOMIC | Flag.FENCE, Flag.ATOMIC, Flag(0))),
}
_MR_MODE = MrMode.LOCAL | MrMode.VIRT_ADDR | MrMode.ALLOCATED | MrMode.PROV_KEY | MrMode.ENDPOINT


@dataclass(frozen=True)
class Offer:
    """An entry of `fi_getinfo`'s answer. It lives as long as the check."""

    protocol: Usage
    info: Info

    @property
    def domain(self) -> OfiDomain:
        fabric, name = self.info.fabric_attr[0], _text(self.info.domain_attr[0].name)
        bus = self.info.nic and self.info.nic[0].bus_attr
        pci = bus[0].attr.pci if bus and bus[0].bus_type == FI_BUS_PCI else None
        bdf = pci and f"{pci.domain_id:04x}:{pci.bus_id:02x}:{pci.device_id:02x}.{pci.function_id:x}"
        provider = _text(fabric.prov_name)
        return OfiDomain(
            name=name, nic=name.removesuffix("-rdm"), provider=provider, fabric=_text(fabric.name), bdf=bdf
        )

    @property
    def caps(self) -> Flag:
        return Flag(self.info.caps)

    @property
    def mr_mode(self) -> MrMode:
        return MrMode(self.info.domain_attr[0].mr_mode)

    @property
    def writes_take_receives(self) -> bool:
        """Tells whether a write with data uses up a posted receive at its target."""
        return bool(self.info.mode & Mode.RX_CQ_DATA)

    @property
    def highest_tag(self) -> int:
        """Returns the highest tag that the plugin would use. It keeps the provider's top bit for itself."""
        return (1 << (int(self.info.ep_attr[0].mem_tag_format).bit_length() or 64) - 1) - 1


def offers(trial: Trial, protocol: Usage, wanted: Callable[[OfiDomain], bool], *, hmem: bool = True) -> list[Offer]:
    """Returns the best provider's offer for each of its devices, among those that are wanted. Raises DriverError."""
    # Shared memory reaches no other host, so it is taken only where it was asked for by name.
    local_only = core_provider(trial.facts.topology.environ.get("FI_PROVIDER", "")) == "shm"
    reach = Flag(0) if local_only else Flag.LOCAL_COMM | Flag.REMOTE_COMM
    for caps in (each for each in _CAPS[protocol] if hmem or Flag.HMEM not in each):
        listed = (Offer(protocol, info) for info in _ask(trial, _hints(trial, protocol, caps | reach)))
        if found := [each for each in listed if wanted(each.domain) and _has_a_usable_address(trial, each)]:
            alike = [each for each in found if _kind(each) == _kind(found[0])]
            return [each for each in alike if each is next(one for one in alike if one.domain.name == each.domain.name)]
    return []


def built_in_providers(trial: Trial) -> tuple[str, ...]:
    """Returns the providers that the library has and FI_PROVIDER admits, with or without a device."""
    return tuple(_text(info.fabric_attr[0].prov_name) for info in _ask(trial, None, FI_PROV_ATTR_ONLY))


def _hints(trial: Trial, protocol: Usage, caps: Flag) -> Info:
    hints = Info.from_address(OFI.call("allocinfo", None))
    trial.defer(lambda: OFI.call("freeinfo", hints))
    hints.caps, hints.mode, hints.ep_attr[0].type = caps, Mode.CONTEXT | Mode.CONTEXT2, FI_EP_RDM
    domain = hints.domain_attr[0]
    domain.mr_mode = _MR_MODE | MrMode.HMEM if caps & Flag.HMEM else _MR_MODE
    environ = trial.facts.topology.environ
    domain.mr_key_size = nccl_number(environ, "OFI_NCCL_MR_KEY_SIZE", _KEY_BYTES)
    progress = Progress.__members__.get(environ.get("OFI_NCCL_PROGRESS_MODEL", "").upper(), Progress.UNSPEC)
    domain.control_progress = domain.data_progress = progress
    if protocol == "gin":
        hints.mode |= Mode.RX_CQ_DATA
        domain.mr_mode &= ~int(MrMode.ENDPOINT)
    if protocol == "nvshmem":
        domain.threading, hints.tx_attr[0].op_flags = Threading.SAFE, Flag.DELIVERY_COMPLETE
    elif protocol != "sendrecv":
        domain.threading, domain.cq_data_size = Threading.COMPLETION, _DATA_BYTES
    else:
        domain.threading = Threading.SAFE
        hints.tx_attr[0].msg_order = hints.rx_attr[0].msg_order = FI_ORDER_SAS
    return hints


def _ask(trial: Trial, hints: Info | None, flags: int = 0) -> Iterator[Info]:
    warm("libfabric", initialize)
    code = OFI.attempt("getinfo", min(OFI.call("version"), _API), None, None, flags, hints, head := ctypes.c_void_p())
    if code not in (0, errno.ENODATA):
        raise OFI.error("getinfo", code)
    address = head.value
    if address:
        first = Info.from_address(address)
        trial.defer(lambda: OFI.call("freeinfo", first))
    while address:
        yield (info := Info.from_address(address))
        address = info.next


def _has_a_usable_address(trial: Trial, offer: Offer) -> bool:
    """Applies the plugin's rules for tcp. An interface that FI_TCP_IFACE names is taken, even the loopback."""
    environ, domain = trial.facts.topology.environ, offer.domain
    if core_provider(domain.provider) != "tcp":
        return True
    excluded = environ.get("OFI_NCCL_EXCLUDE_TCP_IF", "lo,docker0").split(",")
    return (domain.name == environ.get("FI_TCP_IFACE") or domain.name not in excluded) and (
        offer.info.addr_format == FI_SOCKADDR_IN or bool(nccl_number(environ, "OFI_NCCL_USE_IPV6_TCP", 0))
    )


def _kind(offer: Offer) -> tuple[object, ...]:
    info, domain = offer.info, offer.domain
    return info.caps, info.mode, info.addr_format, info.ep_attr[0].protocol, domain.provider, domain.fabric


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
