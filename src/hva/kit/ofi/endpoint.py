"""A reliable endpoint, set up as aws-ofi-nccl sets it up, with its queue, its partner and its memory."""

import ctypes
import errno
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from hva.drivers.ofi.constants import (
    FI_ADDR_NOTAVAIL,
    FI_ADDR_UNSPEC,
    FI_ENABLE,
    FI_MR_DMABUF,
    FI_OPT_ENDPOINT,
    Flag,
    Hmem,
    MrMode,
    Option,
)
from hva.drivers.ofi.structs import AvAttr, Info, Iovec, MrAttr, MrDmabuf
from hva.drivers.ofi.tables import OFI, attempt, call, mr_field
from hva.kit.ofi.completions import Arrival, Cq, Request
from hva.kit.ofi.counter import Counter
from hva.kit.ofi.domain import Domain
from hva.kit.ofi.memory import HostRegion, Region, Remote
from hva.kit.ofi.work import Work
from hva.kit.outcomes import Mismatch, expect_equal
from hva.kit.pages import Pages
from hva.kit.patterns import POISON, Content, render
from hva.kit.waits import completion_timeout, poll_until, wait_for
from hva.model.providers import SOCKET_PROVIDERS, core_provider

# The errors with which a provider says that it doesn't have an option.
NO_SUCH_OPTION = (errno.EOPNOTSUPP, errno.ENOPROTOOPT, errno.ENOSYS)
_MESSAGES = Flag.SEND | Flag.RECV
_READS = Flag.READ | Flag.REMOTE_READ
_WRITES = Flag.WRITE | Flag.REMOTE_WRITE
_NAME_SIZE = 256
# ofi_rxm has its receiver read a message above this size.
_RXM_LARGEST_SENT = 128 * 1024
# The plugin's longest untagged message.
EAGER_SIZE = 8192
# The options with which EFA writes each aligned 128 bytes in order, as NCCL's LL128 protocol needs.
IN_ORDER = {
    "rdma": Option.EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
    "sendrecv": Option.EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
}


class Address(Struct, frozen=True):
    """An endpoint as the other end needs it. It can be sent to a Peer."""

    # For messages: `node7/cxi0`.
    name: str
    raw: bytes


class Endpoint:
    def __init__(self, domain: Domain, traffic_class: int = 0) -> None:
        self.domain, self.trial, self.info = domain, domain.trial, domain.info
        self.provider = core_provider(domain.offer.domain.provider)
        if traffic_class:
            self.info = copy = Info.from_address(OFI.call("dupinfo", domain.info))
            self.trial.defer(lambda: OFI.call("freeinfo", copy))
            copy.tx_attr[0].tclass = traffic_class
        self.cq = Cq(domain)
        self._av = domain.open("av_open", "av", AvAttr())
        if counted := domain.offer.protocol == "nvshmem":
            self.counter = Counter(domain)
        call("endpoint", domain.handle, self.info, opened := ctypes.c_void_p(), None)
        self.handle = opened.value or 0
        self._open, self._has_av, self._regions = True, False, set[int]()
        self.trial.defer(self.close)
        call("ep_bind", self.handle, self._av, 0)
        self._has_av = True
        call("ep_bind", self.handle, self.cq.handle, _MESSAGES)
        if counted:
            call("ep_bind", self.handle, self.counter.handle, Flag.READ | Flag.WRITE)
        # Without this, data for an endpoint of the same host never reaches the NIC.
        self.avoids_shm = self.try_option(Option.SHARED_MEMORY_PERMITTED, ctypes.c_bool(False))
        # A provider that calls CUDA can deadlock a job, so the plugin uses GPU memory only where this works.
        # A libfabric that has found no CUDA calls the option invalid.
        self.spares_cuda = Flag.HMEM in domain.offer.caps and self.try_option(
            Option.CUDA_API_PERMITTED, ctypes.c_bool(False), errno.EINVAL
        )
        ordering = IN_ORDER.get(domain.offer.protocol) if self.provider == "efa" else None
        self.in_order = ordering is not None and self.try_option(ordering, ctypes.c_bool(True))
        # With this, EFA receives messages straight into their buffers, and holds none that has no receive yet.
        if self.provider == "efa" and domain.offer.protocol == "rdma":
            self.try_option(Option.MAX_MSG_SIZE, ctypes.c_size_t(EAGER_SIZE))
        call("enable", self.handle, FI_ENABLE, None)
        self.trial.pollers.append(self.cq.poll)
        call("getname", self.handle, raw := ctypes.create_string_buffer(_NAME_SIZE), size := ctypes.c_size_t(len(raw)))
        self.address = Address(domain.name, raw.raw[: size.value])
        # The partner's number in our address vector, and its name.
        self.partner, self.partner_name = FI_ADDR_UNSPEC, ""

    def close(self) -> None:
        """Ends the pending requests. The regions that are bound to the endpoint go first."""
        if not self._open:
            return
        self._open = False
        self.trial.pollers[:] = [poll for poll in self.trial.pollers if poll != self.cq.poll]
        # The ofi_rxm of 1.17 crashes as it closes an endpoint that has no address vector.
        if not self._has_av or self._would_wait_to_close() or self._might_crash_to_close():
            self.domain.abandon()
        self.domain.may_stay_busy |= bool(self.cq.pending) and self.provider in SOCKET_PROVIDERS
        with self.trial.scope():
            self.trial.defer(partial(self.domain.close, "endpoint", self.handle))
            for mr in self._regions if self.domain.offer.mr_mode & MrMode.ENDPOINT else ():
                self.trial.defer(partial(self._close_region, mr))

    def try_option(self, option: Option, value: Any, *refusals: int) -> bool:
        """Sets an option. Returns False if the provider doesn't have it, or gives one of these errors."""
        code = attempt("setopt", self.handle, FI_OPT_ENDPOINT, option, ctypes.byref(value), ctypes.sizeof(value))
        return code not in refusals and _has_option("setopt", option, code)

    def option(self, option: Option, kind: Any) -> Any:
        """Returns an option's value, or None if the provider doesn't have it. `kind` is its ctypes type."""
        value, size = kind(), ctypes.c_size_t(ctypes.sizeof(kind))
        code = attempt("getopt", self.handle, FI_OPT_ENDPOINT, option, ctypes.byref(value), size)
        return value.value if _has_option("getopt", option, code) else None

    @property
    def largest_message(self) -> int:
        """Returns the most bytes of an untagged send. In the RDMA protocol on EFA that is one packet."""
        return int(self.option(Option.MAX_MSG_SIZE, ctypes.c_size_t) or self.info.ep_attr[0].max_msg_size)

    @property
    def largest_inline_write(self) -> int:
        """Returns the most bytes of a write with FI_INJECT. On efa-direct that may be none."""
        size = self.option(Option.INJECT_RMA_SIZE, ctypes.c_size_t)
        return int(self.info.tx_attr[0].inject_size if size is None else size)

    def connect(self, other: Address) -> None:
        """Makes another endpoint the partner of the requests that follow."""
        count = call("av_insert", self._av, other.raw, 1, number := ctypes.c_uint64(FI_ADDR_UNSPEC), 0, None)
        if count != 1:
            raise Mismatch(f"fi_av_insert did not take the address of {other.name}", call="fi_av_insert")
        self.partner, self.partner_name = number.value, other.name

    def region(
        self, size: int, content: Content = POISON, *, misalignment: int = 0, plainly: bool = False
    ) -> HostRegion:
        """Returns registered host memory that holds the content."""
        pages = Pages(self.trial, size, misalignment)
        region = HostRegion(**vars(self.register(pages.pointer, size, plainly=plainly)), pages=pages)
        region.fill(content)
        return region

    def register(
        self,
        address: int,
        size: int,
        *,
        access: Flag | None = None,
        memory: Hmem = Hmem.SYSTEM,
        device: int = 0,
        dmabuf: MrDmabuf | None = None,
        plainly: bool = False,
    ) -> Region:
        """Registers memory that is freed no sooner than what is deferred next. `plainly` is by `fi_mr_reg`."""
        extent = dmabuf or Iovec(address, max(size, 1))
        rights, offer = _MESSAGES, self.domain.offer
        if offer.caps & Flag.RMA:
            rights |= _READS if offer.protocol == "sendrecv" else _READS | _WRITES
        attributes = MrAttr(ctypes.addressof(extent), 1, rights if access is None else access)
        attributes.requested_key, attributes.iface, attributes.device = next(self.domain.keys), memory, device
        domain, opened = self.domain.handle, ctypes.c_void_p()
        if plainly:
            call("mr_reg", domain, address, size, attributes.access, 0, attributes.requested_key, 0, opened, None)
        else:
            call("mr_regattr", domain, attributes, FI_MR_DMABUF if dmabuf else 0, opened)
        mr, mode = opened.value or 0, self.domain.offer.mr_mode
        self._regions.add(mr)
        self.trial.defer(partial(self._deregister, mr))
        if mode & MrMode.ENDPOINT:
            call("mr_bind", mr, self.handle, 0)
            call("mr_enable", mr, FI_ENABLE, None)
        remote = Remote(address if mode & MrMode.VIRT_ADDR else 0, mr_field(mr, "fi_mr_key"))
        return Region(address, size, mr_field(mr, "fi_mr_desc"), remote)

    def post(self, work: Work) -> Request:
        """Posts a request. While the provider has no room or no connection yet, it polls and tries again."""
        preposition = "from" if work.flags & (Flag.RECV | Flag.READ) else "to"
        request = Request(work, self.partner_name and f"{preposition} {self.partner_name}")
        context = ctypes.addressof(request.context)

        def retry(function: Callable[..., int], *args: Any) -> int:
            results = [-errno.EAGAIN]

            def taken() -> bool:
                results[0] = function(*args)
                return results[0] != -errno.EAGAIN

            self.wait_for(taken, f"the provider to take the {request}", f"fi_{work.op}")
            return results[0]

        self.cq.pending[context] = request
        try:
            call(work.op, self.handle, *work.arguments(self.partner, context), retry=retry)
        except Exception:
            self.cq.pending.pop(context, None)
            raise
        return request

    def wait(self, *requests: Request) -> None:
        """Returns once each request has completed as expected."""
        for request in requests:
            self.wait_for(lambda: request.done, f"the {request} to complete", f"fi_{request.work.op}")  # noqa: B023

    def run(self, *works: Work) -> None:
        """Posts them all, and then waits for them."""
        self.wait(*[self.post(work) for work in works])

    def wait_for_count(self, count: int) -> None:
        """Waits until the counter says that so many reads and writes are done. Only NVSHMEM's endpoint has one."""
        self.wait_for(lambda: self.counter.has_reached(count), f"the counter to reach {count}", "fi_cntr_wait")

    def cancel(self, request: Request) -> None:
        """Cancels a receive, and waits for the error completion that says so."""
        request.work = request.work.failing(errno.ECANCELED)
        call("cancel", self.handle, ctypes.addressof(request.context))
        self.wait(request)

    def arrival(self) -> Arrival:
        """Waits for the next write with data to arrive."""
        self.wait_for(lambda: self.cq.arrivals, f"a write with data from {self.partner_name}", "fi_writedata")
        return self.cq.arrivals.popleft()

    def expect_arrival(self, data: int, length: int | None = None) -> None:
        """Waits for the next write with data. The plugin takes the size of what it has received from `length`."""
        arrival = self.arrival()
        expect_equal(arrival.data, data, "the completion's data")
        # Only a receive must have a length. EFA and Cassini give one for a write too, and ofi_rxm may give 0.
        if length is not None and arrival.length:
            expect_equal(arrival.length, length, "the completion's length")

    def expect_sender(self, number: int) -> None:
        """Raises Mismatch unless a completion's source is the partner."""
        seen = "unknown" if number == FI_ADDR_NOTAVAIL else number
        expect_equal(seen, self.partner, f"the sender's number in the completion from {self.partner_name}")

    def expect_landing(self, region: HostRegion, content: Content) -> None:
        """Waits for a write that gives us no completion to replace all of a region's poison, and compares it."""
        poison = render(POISON, 1)
        poll_until(self.trial, self._polling(lambda: poison not in region.read()), completion_timeout(self.trial))
        region.expect(content)

    def wait_for(self, condition: Callable[[], object], what: str, call: str = "") -> None:
        """Polls all of the check's endpoints meanwhile, since a provider may move data only while it is polled."""
        wait_for(self.trial, self._polling(condition), what, call)

    def _polling(self, condition: Callable[[], object]) -> Callable[[], object]:
        def holds() -> object:
            if met := condition():
                return met
            for poll in self.trial.pollers:
                poll()
            return condition()

        return holds

    def _deregister(self, mr: int) -> None:
        """Closes the endpoint first if a request is pending, since the region's memory is freed next."""
        try:
            if self.cq.pending:
                self.close()
        finally:
            self._close_region(mr)

    def _close_region(self, mr: int) -> None:
        if mr in self._regions:
            self._regions.remove(mr)
            self.domain.close("mr", mr)

    def _would_wait_to_close(self) -> bool:
        """Tells whether a request to the NIC has stalled. The fabric efa waits for each, with no limit."""
        long_ago = time.monotonic() - completion_timeout(self.trial) / 2
        return self.domain.offer.domain.fabric == "efa" and any(
            request.made_s < long_ago and Flag.RECV not in request.work.flags for request in self.cq.pending.values()
        )

    def _might_crash_to_close(self) -> bool:
        """Tells whether a large message may have stopped halfway, which ofi_rxm over tcp doesn't survive in 1.17."""
        sizes = (request.work.region.size for request in self.cq.pending.values())
        return self.domain.offer.domain.provider == "tcp;ofi_rxm" and max(sizes, default=0) > _RXM_LARGEST_SENT


def _has_option(op: str, option: Option, code: int) -> bool:
    if code and code not in NO_SUCH_OPTION:
        raise OFI.error(op, code, [option])
    return not code
