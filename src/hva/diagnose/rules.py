"""The table from symptom to cause. The first rule that holds, for either end, names the cause."""

# ruff: noqa: E501
from hva.diagnose import rule as when
from hva.diagnose.rule import Rule, Trigger
from hva.model.diagnosis import Seen
from hva.model.spec import Use

_WORKS: tuple[Seen, ...] = ("works",)
_SILENT: tuple[Seen, ...] = ("loses all", "unroutable")
_BAD: tuple[Seen, ...] = ("fails", "hangs", "corrupts")
_DEAD = {"transfer": _SILENT, "transfer back": _SILENT}
_NOTHING = "nothing gets through between {here} and {there}"


def _by_state(on: Use, trigger: Trigger, *causes: str) -> list[Rule]:
    return [Rule(cause, on, trigger, says="{state}", in_state=True) for cause in causes]


def _guess(cause: str, on: Use, trigger: Trigger, seen: dict[str, tuple[Seen, ...]], says: str) -> Rule:
    """Makes a rule for a fault that experiments show, where the host's state has a known cause of it."""
    return Rule(cause, on, trigger, seen, says + ", and {state}", in_state=True, evidence="hypothesis")


def _other_gid(cause: str, given: when.Condition | None) -> Rule:
    seen = {**_DEAD, "other GID": _WORKS}
    return Rule(
        cause, "path", when.UNDELIVERED, seen, _NOTHING + " with these GIDs, but {last}", given=given, kills="path"
    )


# fmt: off
RULES = (
    # A device that can't be opened.
    *_by_state("nic", when.UNSTARTED, "device-node-missing", "device-permission", "verbs-library-missing", "provider-abi-mismatch", "provider-missing", "port-down"),
    *_by_state("gpu", when.UNSTARTED, "device-node-missing", "device-permission", "driver-library-mismatch", "fabric-registration-refused", "fabric-manager-down", "masks-stacked", "mask-names-no-gpu", "gpu-off-bus", "gpu-needs-reset", "gpu-needs-reboot", "gpu-module-missing", "gpu-library-unusable", "gpu-runtime-down"),

    # What the error says by itself.
    Rule("memlock-low", "nic", when.NO_MEMORY, says="{state}, and {reason}", in_state=True),
    Rule("gid-none", "nic", when.NO_GID, says="{reason}"),
    Rule("mixed-link-layers", "path", when.LAYERS, says="{reason}", kills="path"),
    Rule("gpu-uncorrectable-errors", "gpu", when.ECC, says="{reason}"),

    # The GPU alone.
    *_by_state("gpu", when.ANY, "gpu-off-bus", "gpu-needs-reset", "gpu-needs-reboot"),
    Rule("gpu-hung", "gpu", when.ANY, {"copy": ("hangs",)}, "a plain copy hangs too: {detail}", kills="gpu"),
    Rule("gpu-memory-full", "gpu", when.GPU_FULL, {"copy": ("refused",)}, "a plain copy finds no room either: {detail}"),
    Rule("gpu-unusable", "gpu", when.ANY, {"copy": ("refused", "fails")}, "a plain copy fails too: {detail}"),
    Rule("gpu-corrupts-data", "gpu", when.WRONG, {"copy": ("corrupts",)}, "a plain copy comes back wrong too: {detail}"),
    Rule("gpu-hung", "gpu", when.STUCK, {"kernel": ("hangs",)}, "copies work, and a plain kernel hangs: {detail}"),
    Rule("gpu-kernels-fail", "gpu", when.ANY, {"kernel": ("refused", "fails")}, "copies work, and a plain kernel fails: {detail}"),
    Rule("gpu-corrupts-data", "gpu", when.WRONG, {"kernel": ("corrupts",)}, "copies work, and a plain kernel's result is wrong: {detail}"),
    Rule("gpu-corrupts-data", "gpu", when.MISCOMPUTED, says="{reason}"),
    Rule("hip-vmm-bug", "gpu", when.VMM, says="plain memory works, and virtual memory doesn't: {reason}", given=when.ON_HIP, evidence="hypothesis", part="runtime"),

    # Between GPUs.
    _guess("iommu-translating", "peers", when.ANY, {"peer copy": _BAD}, "copies through the host work, direct ones don't ({detail})"),
    _guess("acs-redirect", "peers", when.ANY, {"peer copy": _BAD}, "copies through the host work, direct ones don't ({detail})"),
    Rule("p2p-corrupts-data", "peers", when.WRONG, {"peer copy": ("corrupts",)}, "copies through the host work, and a direct one succeeds with wrong data: {detail}"),
    Rule("p2p-broken", "peers", when.STUCK, {"peer copy": ("hangs",)}, "copies through the host work, and a direct one hangs: {detail}"),
    Rule("p2p-broken", "peers", when.ANY, {"peer copy": ("fails", "refused")}, "copies through the host work, direct ones don't: {detail}"),

    # The NIC alone.
    Rule("port-down", "nic", when.ANY, {"port": ("down",)}, kills="nic"),
    Rule("gid-index-drift", "nic", when.UNDELIVERED, {"port": ("lost its GID",)}),
    Rule("link-flap", "nic", when.UNDELIVERED, {"port": ("flapped",)}),
    *_by_state("nic", when.EVERY_PORT, "device-node-missing", "device-permission", "provider-abi-mismatch", "provider-missing"),
    Rule("nic-broken", "nic", when.ANY, {"loopback": ("hangs",)}, "even a write to itself hangs: {detail}", kills="nic"),
    Rule("nic-broken", "nic", when.ANY, {"loopback": ("fails", "corrupts")}, "even a write to itself fails: {detail}"),

    # Between the NICs.
    Rule("traffic-class-dropped", "path", when.UNDELIVERED, {"transfer": _SILENT, "default class": _WORKS}, "nothing gets from {here} to {there} {last}", kills="path"),
    _other_gid("gid-family-mismatch", when.TWO_FAMILIES),
    _other_gid("gid-roce-v1", when.ROCE_V1),
    _other_gid("gid-link-local", when.LINK_LOCAL),
    _other_gid("gid-unreachable", None),
    Rule("gid-family-mismatch", "path", when.UNDELIVERED, _DEAD, _NOTHING + ": one has an IPv4 GID, the other an IPv6 one", given=when.TWO_FAMILIES, kills="path"),
    Rule("rails-not-routed", "path", when.UNDELIVERED, _DEAD, _NOTHING + ", which are on different subnets: {detail}", given=when.OTHER_RAILS, evidence="hypothesis", kills="path"),
    Rule("arp-flux", "path", when.UNDELIVERED, _DEAD, _NOTHING + "; of their subnet, {state}", in_state=True, evidence="hypothesis", kills="path"),
    Rule("address-unresolved", "path", when.UNDELIVERED, {"transfer": ("unroutable",)}, "{here} and {there} can't resolve each other's address: {detail}", kills="path"),
    Rule("path-dead", "path", when.UNDELIVERED, _DEAD, _NOTHING + ", in either direction, although both ports are ACTIVE and each NIC reaches itself", kills="path"),
    Rule("path-one-way", "path", when.UNDELIVERED, {"transfer": _SILENT, "transfer back": ("works", "erratic")}, "nothing gets from {here} to {there}, although packets arrive the other way"),
    Rule("path-mtu", "path", when.UNDELIVERED, {"transfer": ("loses large",)}, "{detail} on the way from {here} to {there}"),
    Rule("path-corrupts-data", "path", when.WRONG, {"transfer": ("corrupts",)}, "each NIC reaches itself, and a write from {here} to {there} succeeds with wrong data: {detail}"),
    Rule("packet-loss", "path", when.UNDELIVERED, {"transfer": ("erratic",)}, "writes from {here} to {there} fail at times: {detail}"),
    Rule("mtu-mismatch", "path", when.TOO_LONG, {"MTU": ("differs",), "transfer": _WORKS}, "the MTUs differ: {detail}; a new connection at the smaller one works", evidence="hypothesis"),
    Rule("packet-loss", "path", when.UNDELIVERED, {"retransmission": ("loses many",)}, "writes from {here} to {there} succeed only by sending packets again: {detail}"),

    # Between the NIC and the GPU.
    Rule("gpudirect-route-broken", "gpudirect", when.ANY, {"GPU memory": ("works by one route",)}),
    Rule("nvidia-peermem-missing", "gpudirect", when.ANY, {"GPU memory": ("refused",)}, "host memory works, and GPU memory can't be registered: {detail}", given=when.ON_CUDA),
    Rule("amd-peermem-missing", "gpudirect", when.ANY, {"GPU memory": ("refused",)}, "host memory works, and GPU memory can't be registered: {detail}", given=when.ON_HIP),
    _guess("acs-redirect", "gpudirect", when.ANY, {"GPU memory": _BAD}, "host memory works, GPU memory doesn't ({detail})"),
    _guess("iommu-translating", "gpudirect", when.ANY, {"GPU memory": _BAD}, "host memory works, GPU memory doesn't ({detail})"),
    Rule("gpudirect-broken", "gpudirect", when.ANY, {"GPU memory": _BAD}, "host memory works, GPU memory doesn't: {detail}"),

    # The software, once the devices are ruled out.
    Rule("known-bug", "gpu", when.ANY, says="{reason}, as in the vendor's bug {ticket}", given=when.KNOWN_BUG, evidence="hypothesis", part="runtime ({ticket})"),
)
# fmt: on
