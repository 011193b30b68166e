"""The rules for a check that uses libfabric. They take the place of those about NICs, which speak verbs."""

from hva.diagnose.case import Case, End
from hva.diagnose.rules import ANY, RULES, WRONG, Condition, Rule, Trigger, by_state, guess
from hva.model.diagnosis import Seen
from hva.model.result import Result

# ruff: noqa: E501

# EFA's errors for an end that has never answered: unresponsive (all that older releases say), unreachable, and
# unresponsive before the handshake. With 4124 it had answered, so nothing filters the path.
_EFA_NEVER_ANSWERED, _EFA_FELL_SILENT = {13, 15, 4126}, 4124
# Cassini's return codes: a switch port doesn't allow the VNI, and the target has no endpoint in it.
_VNI_NOT_FOUND, _PTLTE_NOT_FOUND = 25, 26
_ALLOCATING = ("fi_domain", "fi_cq_open", "fi_endpoint", "fi_enable", "fi_mr_reg", "fi_mr_regattr", "fi_cntr_open")
_POSTING = ("fi_send", "fi_tsend", "fi_write", "fi_read", "fi_atomic", "fi_fetch_atomic", "fi_compare_atomic")


def _is_undelivered(case: Case, failure: Result) -> bool:
    ended_badly = failure.error.startswith("FI_") and (failure.failed_by == "comparison" or failure.call.startswith(_POSTING))  # fmt: skip
    return ended_badly or failure.error == "TIMEOUT" or failure.symptom == "undelivered" or failure.synth == "timeout"


def _is_unlisted(case: Case, failure: Result) -> bool:
    unstarted = case.unmet is not None and case.unmet.cause in ("libfabric-no-device", "libfabric-omits-port")
    return unstarted or (failure.call, failure.error) == ("fi_getinfo", "FI_ENODATA")


def _errors(case: Case) -> set[int]:
    """Returns the provider's errors in the experiments. Unlike a check's, their other end was surely there."""
    return {each.provider_error for each in case.observations.values()}


def _never_answered(case: Case, end: End) -> bool:
    return end.provider == "efa" and bool(_errors(case) & _EFA_NEVER_ANSWERED) and _EFA_FELL_SILENT not in _errors(case)


UNLISTED = Trigger("libfabric doesn't list the port", _is_unlisted)
UNDELIVERED = Trigger("a transfer through libfabric ends in an error or a timeout", _is_undelivered)
NO_MEMORY = Trigger("FI_ENOMEM or FI_EPERM from a registration, a queue or an endpoint", lambda case, failure: failure.call in _ALLOCATING and failure.error in ("FI_ENOMEM", "FI_EPERM"))  # fmt: skip
NO_SERVICE = Trigger("FI_ENOSYS from fi_domain", lambda case, failure: (failure.call, failure.error) == ("fi_domain", "FI_ENOSYS"))  # fmt: skip
NO_VNI = Trigger("the provider's error 25", lambda case, failure: failure.provider_error == _VNI_NOT_FOUND)

ON_CXI = Condition("on Slingshot", lambda case, end: end.provider == "cxi")
NEVER_ANSWERED = Condition("EFA's error is 13, 15 or 4126", _never_answered)
EFA_SILENT = Condition("EFA reports no error", lambda case, end: end.provider == "efa" and _errors(case) == {0})
OTHER_VNI = Condition("Slingshot's error is 25 or 26", lambda case, end: end.provider == "cxi" and bool(_errors(case) & {_VNI_NOT_FOUND, _PTLTE_NOT_FOUND}))  # fmt: skip

_LOST: tuple[Seen, ...] = ("loses all",)
_BAD: tuple[Seen, ...] = ("fails", "hangs", "corrupts")
_DEAD = {"ofi transfer": _LOST, "ofi transfer back": _LOST}
_ALL_MUTE: dict[str, tuple[Seen, ...]] = {"ofi loopback": _LOST, "ofi siblings": ("loses all", "untried")}
_NOTHING = "nothing gets through between {here} and {there}"
_NO_LOOPBACK = (
    "no EFA device that was tried reaches even itself, and the security group filters that traffic too: {detail}"
)
_OF_THE_DEVICE = ("device-node-missing", "device-permission", "port-down", "slingshot-port-unaddressed")
_OF_RDMA_CORE = ("verbs-library-missing", "provider-abi-mismatch", "provider-missing")

_MEND_THE_NIC = "look for the NIC's driver in dmesg, and reload it or reboot; on AWS, give its interface the security group of the others, and then replace the instance"
_MEND_THE_PATH = "ping one interface from the other; check the firewall for tcp, and both switch ports in the fabric manager for Slingshot"
_MEND_THE_MTU = (
    "give every switch port on the path the MTU of the two interfaces, or lower theirs to what the path carries"
)
_MEND_THE_DRIVER = (
    "install the NIC's driver from its vendor, built against this GPU driver; on AWS, load efa_nv_peermem"
)
_MEND_THE_ROUTE = (
    f"if it is dmabuf that fails, set OFI_NCCL_DISABLE_DMABUF=1 until the drivers are updated; else {_MEND_THE_DRIVER}"
)
_MEND_THE_LOSS = "read the error and discard counters of both NICs, and of the switch ports on the path"

# fmt: off
OFI_RULES = (
    # A device that libfabric doesn't list or open.
    *by_state("nic", UNLISTED, *_OF_THE_DEVICE, *_OF_RDMA_CORE),
    Rule("slingshot-no-service", "nic", NO_SERVICE, says="no CXI service admits this process: {reason}", given=ON_CXI, part="CXI service"),
    Rule("slingshot-vni-mismatch", "nic", NO_VNI, says="{reason}", given=ON_CXI, part="VNI"),
    Rule("memlock-low", "nic", NO_MEMORY, says="{state}, and {reason}", in_state=True),
    Rule("libfabric-omits-port", "nic", UNLISTED, {"ofi domain": ("unlisted",)}),

    # The NIC alone.
    Rule("port-down", "nic", ANY, {"ofi port": ("down",)}, kills="nic"),
    Rule("link-flap", "nic", UNDELIVERED, {"ofi port": ("flapped",)}),
    Rule("nic-broken", "nic", ANY, {"ofi domain": ("hangs",)}, "opening it hangs: {detail}", kills="nic", remedy=_MEND_THE_NIC),
    Rule("nic-broken", "nic", ANY, {"ofi domain": ("refused", "fails"), "ofi siblings": ("works",)}, "it can't be opened, and the host's other NICs can: {detail}", remedy=_MEND_THE_NIC),
    Rule("efa-security-group", "nic", ANY, _ALL_MUTE, _NO_LOOPBACK, given=NEVER_ANSWERED, part="security group", kills="nic"),
    Rule("efa-security-group", "nic", ANY, _ALL_MUTE, _NO_LOOPBACK, given=EFA_SILENT, evidence="hypothesis", part="security group", kills="nic"),
    Rule("slingshot-vni-mismatch", "nic", ANY, {"ofi loopback": _LOST}, "the switch doesn't allow this process's VNI: {detail}", given=OTHER_VNI, part="VNI"),
    Rule("nic-broken", "nic", ANY, {"ofi loopback": ("loses all", "hangs")}, "even a message to itself is lost: {detail}", kills="nic", remedy=_MEND_THE_NIC),
    Rule("nic-broken", "nic", ANY, {"ofi loopback": ("loses large", "corrupts")}, "even a message to itself fails: {detail}", remedy=_MEND_THE_NIC),

    # Between the NICs.
    Rule("efa-security-group", "path", UNDELIVERED, _DEAD, _NOTHING + ", although each reaches itself, so they may be in two groups or zones: {detail}", given=NEVER_ANSWERED, evidence="hypothesis", kills="path"),
    Rule("efa-security-group", "path", UNDELIVERED, _DEAD, _NOTHING + ", although each reaches itself, so they may be in two groups or zones: {detail}", given=EFA_SILENT, evidence="hypothesis", kills="path"),
    Rule("slingshot-vni-mismatch", "path", UNDELIVERED, {"ofi transfer": _LOST}, "nothing gets from {here} to {there}: {detail}", given=OTHER_VNI, evidence="hypothesis", kills="path"),
    Rule("path-dead", "path", UNDELIVERED, _DEAD, _NOTHING + ", in either direction, although each NIC reaches itself", kills="path", remedy=_MEND_THE_PATH),
    Rule("path-one-way", "path", UNDELIVERED, {"ofi transfer": _LOST, "ofi transfer back": ("works", "erratic")}, "nothing gets from {here} to {there}, although messages arrive the other way", remedy=_MEND_THE_PATH),
    Rule("path-mtu", "path", UNDELIVERED, {"ofi transfer": ("loses large",)}, "{detail} on the way from {here} to {there}", remedy=_MEND_THE_MTU),
    Rule("path-corrupts-data", "path", WRONG, {"ofi transfer": ("corrupts",)}, "each NIC reaches itself, and a message from {here} to {there} arrives with wrong data: {detail}"),
    Rule("packet-loss", "path", UNDELIVERED, {"ofi transfer": ("erratic",)}, "messages from {here} to {there} are lost at times: {detail}", remedy=_MEND_THE_LOSS),

    # Between the NIC and the GPU.
    Rule("gpudirect-route-broken", "gpudirect", ANY, {"ofi GPU memory": ("works by one route",)}, remedy=_MEND_THE_ROUTE),
    Rule("gpudirect-broken", "gpudirect", ANY, {"ofi GPU memory": ("refused",)}, "host memory works, and GPU memory can't be registered: {detail}", remedy=_MEND_THE_DRIVER),
    guess("acs-redirect", "gpudirect", ANY, {"ofi GPU memory": _BAD}, "host memory works, GPU memory doesn't ({detail})"),
    guess("iommu-translating", "gpudirect", ANY, {"ofi GPU memory": _BAD}, "host memory works, GPU memory doesn't ({detail})"),
    Rule("gpudirect-broken", "gpudirect", ANY, {"ofi GPU memory": _BAD}, "host memory works, GPU memory doesn't: {detail}"),
)
# fmt: on

_FOR_OFI = (*(rule for rule in RULES if rule.on in ("gpu", "peers") and rule.cause != "known-bug"), *OFI_RULES)
ALL_RULES = (*RULES, *OFI_RULES)


def rules_for(case: Case) -> tuple[Rule, ...]:
    return _FOR_OFI if "ofi" in case.uses else RULES
