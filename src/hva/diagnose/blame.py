"""Words the finding for a failed collective that no primitive explains."""

from collections.abc import Sequence
from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from hva.diagnose.case import End
from hva.diagnose.collective import FailedCollective
from hva.diagnose.layers import Layer, LayerSearch
from hva.diagnose.reasoning import UNKNOWN
from hva.diagnose.table import finding
from hva.model.hosts import fold_hosts
from hva.model.parts import THE_FABRIC, Part, one_of
from hva.model.result import Evidence, Finding, Result

RANK_AT_FAULT = "collective-rank-at-fault"
# With more suspects than this, what they have in common is at fault.
_MOST_SUSPECTS = 8
# These say that a peer or the system let the library down.
_ERRORS_OF_OTHERS = ("ncclRemoteError", "ncclSystemError")


def blame(failed: FailedCollective, search: LayerSearch, also_failed: Sequence[str] = ()) -> Finding:
    """Names the layer; or else the library, if it crashed or refused; or else the suspects' GPUs.

    `also_failed` has the other checks that failed on the group's parts, for no known cause.
    """
    cleared = () if search.intermittent else search.cleared
    ruled_out = tuple(f"{layer.name} alone: it also fails with {layer.setting}" for layer in cleared)
    return replace(_blame(failed, search, also_failed), ruled_out=ruled_out)


def _blame(failed: FailedCollective, search: LayerSearch, also_failed: Sequence[str]) -> Finding:
    if search.culprit:
        return _of_layer(failed, search.culprit)
    tried = "; it passes at times" if search.intermittent else ""
    if search.cleared and not search.intermittent:
        tried += f"; it also fails with {' or '.join(layer.setting for layer in search.cleared)}"
    tried += f"; {', '.join(also_failed[:3])} failed on these parts too" if also_failed else ""
    if (member := next((each for each in failed.failures if _is_the_librarys(failed.results[each])), None)) is not None:
        end = failed.ends[member]
        summary = f"on {end.gpu_part.label}: {failed.results[member].reason}{tried}"
        return broken_library(end, summary)
    reason = failed.results[failed.failures[0]].reason
    if 0 < len(failed.suspects) <= _MOST_SUSPECTS:
        gpus = one_of(dict.fromkeys(failed.ends[member].gpu_part for member in failed.suspects))
        evidence: Evidence = "observed" if failed.named_again else "hypothesis"
        return finding(RANK_AT_FAULT, gpus, reason + tried, evidence)
    part = (
        THE_FABRIC
        if failed.hosts[1:]
        else Part("host", failed.hosts[0])
        if failed.ends[1:]
        else failed.ends[0].gpu_part
    )
    return finding(UNKNOWN, part, f"the cause is unknown, and no simpler work fails{tried}", "observed")


def broken_library(end: End, summary: str) -> Finding:
    library = Part("component", end.host, "RCCL" if end.api == "hip" else "NCCL")
    return finding("collective-library-broken", library, summary, "observed")


def _of_layer(failed: FailedCollective, layer: Layer) -> Finding:
    suspected = list(dict.fromkeys(failed.ends[member].host for member in failed.suspects))
    hosts = suspected if len(suspected) == 1 else failed.hosts
    part = Part("fabric", device=layer.name) if hosts[1:] else Part("component", hosts[0], layer.name)
    summary = f"{failed.spec.id} fails with {layer.name}, and passes each time with {layer.setting}"
    summary += f", on {fold_hosts(failed.hosts)}" if failed.hosts[1:] else ""
    if 0 < len(failed.suspects) <= _MOST_SUSPECTS:
        summary += f"; suspected: {', '.join(str(failed.ends[member].gpu_part) for member in failed.suspects)}"
    return finding(layer.cause, part, summary, "observed")


def _is_the_librarys(failure: Result) -> bool:
    if failure.synth == "crash" and not failure.failed_by:  # Otherwise it crashed in the abort, after its failure.
        # These two come from the kernel when memory runs out, or from a scheduler.
        return failure.signal not in (SIGKILL, SIGTERM)
    return failure.failed_by == "call" and failure.call.startswith("nccl") and failure.error not in _ERRORS_OF_OTHERS
