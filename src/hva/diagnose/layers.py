"""Finds the layer of NCCL or RCCL without which a failed collective passes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hva.diagnose.collective import FailedCollective
from hva.model.collective import Transport

# A collective that fails only at times passes without any layer, by luck. So a layer is named only after this run of
# outcomes: it passes without, fails with, and passes three more times without. A pass is quick, and a hang is not.
_PROOF = (True, False, True, True, True)


class Layer(NamedTuple):
    name: str
    # The setting that takes it away.
    variable: str
    value: str
    cause: str
    # Whether the failed collective may have gone through it. What the log doesn't say may be so.
    may_be_used: Callable[[FailedCollective], bool]

    @property
    def setting(self) -> str:
        return f"{self.variable}={self.value}"


def _may_use(failed: FailedCollective, transport: Transport) -> bool:
    """Tells whether a transport between a host's GPUs was connected, or no channel is known."""
    if seen := {each for route in failed.routes for each in route.transports}:
        return transport in seen
    return failed.shares_hosts


def _may_use_nvls(failed: FailedCollective) -> bool:
    said = {route.nvls for route in failed.routes}
    return True in said or (False not in said and failed.ends[0].api == "cuda" and _may_use(failed, "P2P"))


def _may_use_gpudirect(failed: FailedCollective) -> bool:
    said = {route.gpudirect for route in failed.routes}
    return failed.over_nics and (True in said or False not in said)


def _may_use_plugin(failed: FailedCollective) -> bool:
    """Holds on one host too: a plugin is started whether or not a channel takes it."""
    return {route.plugin for route in failed.routes} - {None} != {""}


# The narrowest first. Without peer access there is no NVLink SHARP, and without RDMA no GPUDirect and no plugin.
LAYERS = (
    Layer("NVLink SHARP", "NCCL_NVLS_ENABLE", "0", "collective-fails-with-nvls", _may_use_nvls),
    Layer("GPUDirect RDMA", "NCCL_NET_GDR_LEVEL", "LOC", "collective-fails-with-gpudirect", _may_use_gpudirect),
    Layer("the network plugin", "NCCL_NET_PLUGIN", "none", "collective-fails-with-plugin", _may_use_plugin),
    Layer("shared memory", "NCCL_SHM_DISABLE", "1", "collective-fails-with-shm", lambda each: _may_use(each, "SHM")),
    Layer("peer access", "NCCL_P2P_DISABLE", "1", "collective-fails-with-p2p", lambda each: _may_use(each, "P2P")),
    Layer("RDMA", "NCCL_NET", "Socket", "collective-fails-with-rdma", lambda each: each.over_nics),
)


class LayerSearch:
    """The runs of one failed collective without each layer in turn. The caller makes each run, and records it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._left = list(layers)
        # How many steps of the proof the first of those has passed.
        self._proven = 0
        # The layers without which it failed too.
        self.cleared: list[Layer] = []
        self.culprit: Layer | None = None
        # It both passed and failed under the same settings.
        self.intermittent = False

    @classmethod
    def of(cls, failed: FailedCollective) -> "LayerSearch":
        search = cls([layer for layer in LAYERS if layer.may_be_used(failed)])
        search.intermittent = failed.passed_again
        return search

    def next_settings(self) -> tuple[tuple[str, str], ...] | None:
        """Returns the variables of the next run, which may be none; or None if the search is over."""
        if self.culprit or self.intermittent or not self._left:
            return None
        return ((self._left[0].variable, self._left[0].value),) if _PROOF[self._proven] else ()

    def record(self, passed: bool | None) -> None:
        """Takes the outcome of that run. None stands for a run that showed nothing, as when a host was lost."""
        if passed is None:
            self._left.pop(0)
            self._proven = 0
        elif passed == _PROOF[self._proven]:
            self._proven += 1
            self.culprit = self._left[0] if self._proven == len(_PROOF) else None
        elif self._proven:
            self.intermittent = True
        else:
            self.cleared.append(self._left.pop(0))
