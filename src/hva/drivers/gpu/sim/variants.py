"""Ways in which the simulated machine can differ from the usual one. docs/dev/simulator.md lists them."""

import os
import re
from typing import Literal, get_args

VARIABLE = "HVA_SIM_MACHINE"
_RELEASE = re.compile(r"(version|rocm)=[0-9]{1,2}(\.[0-9]{1,5}){0,2}")
_NUMBERED = re.compile(r"gpus=[1-8]|(throttled|crippled|pcie1|slow-(memory|peers|engine))=[0-7]|slow-link=[0-7]-[0-7]")
_COST = re.compile(r"(start|context)=[0-9]{1,2}(\.[0-9]{1,3})?")
_USUAL_GPUS = 4

Variant = Literal[
    "partitioned",
    "gfx908",
    "gvisor",
    "exclusive-process",
    "fabric-unserved",
    "imex-hidden",
    "descriptor-by-value",
    "fabric-manager-restarted",
    "numa-calls-forbidden",
    "numa-node-empty",
    "no-dmabuf-export",
    "no-host-numa",
    "no-legacy-ipc",
    "no-peer-memory",
    "cooperative-launch-crash",
    "ipc-export-bug",
    "range-query-crash",
    "vmm-growth-bug",
    "vmm-import-bug",
    "vmm-import-leak",
    "vmm-leak",
    "vmm-map-waits",
]
# What can be wrong with one GPU.
Fault = Literal["throttled", "crippled", "pcie1", "slow-memory", "slow-peers", "slow-engine"]
# What can be wrong with one host of a rack. The first three may name one of its GPUs.
RackFault = Literal[
    "nvlink-down",
    "nvlink-corrupts",
    "misses-multicast",
    "no-imex-channel",
    "other-imex-channel",
    "no-imex-daemon",
    "outside-imex",
]
_OF_A_GPU, _OF_A_HOST = get_args(RackFault)[:3], get_args(RackFault)[3:]
_HOST = r"[\w.:-]+"
_RACK = re.compile(
    rf"clique=[0-9]{{1,4}}\.[0-9]{{1,4}}(@{_HOST}(/[0-7])?)?"
    rf"|({'|'.join(_OF_A_GPU)})={_HOST}(/[0-7])?|({'|'.join(_OF_A_HOST)})={_HOST}"
)
# What can be given a time: starting the driver in a process, and making a context.
Cost = Literal["start", "context"]
Release = tuple[int, ...]

# The first release of ROCm that has each bug, and the first that doesn't.
_ROCM_BUGS: tuple[tuple[Variant, Release, Release], ...] = (
    # HIP's changelog has both fixes. That of 7.11 removed only one of the waits.
    ("range-query-crash", (0,), (7, 13)),
    ("vmm-map-waits", (0,), (7, 14)),
    # ROCm/hip issue 3781, and then ROCm/rocm-systems pull request 4363. ROCm 7.0 has neither leak.
    ("vmm-leak", (6, 4), (6, 4, 2)),
    ("vmm-leak", (7, 2), (7, 13)),
    # ROCm/clr pull request 193, which was written after 7.0 had branched.
    ("vmm-import-leak", (0,), (7, 1)),
    # The rest are pull requests of ROCm/rocm-systems. 2451 was written after 7.10.
    ("vmm-growth-bug", (7, 0), (7, 11)),
    # 1958 lets idle streams lose their queues, and 10027 mends the crash.
    ("cooperative-launch-crash", (7, 11), (7, 15)),
    # 8440.
    ("vmm-import-bug", (7, 14), (7, 15)),
    # 11462, which no release has yet.
    ("ipc-export-bug", (7, 2), (99,)),
)
# The release of ROCm that brought each of the later symbols.
_ROCM_SYMBOLS: dict[str, Release] = {
    "hipStreamBatchMemOp": (6, 4),
    "hipLaunchKernelExC": (7, 0),
    "hipMemGetHandleForAddressRange": (7, 0),
    "hsa_amd_portable_export_dmabuf_v2": (7, 1),
    "hipMemAdvise_v2": (7, 1),
    "hipMemcpyBatchAsync": (7, 1),
    "hipStreamGetId": (7, 1),
    "hipLibraryLoadFromFile": (7, 1),
    "hipLibraryGetKernel": (7, 1),
    "hipLibraryUnload": (7, 1),
}


def _words() -> list[str]:
    words = [word for word in os.environ.get(VARIABLE, "").split(",") if word]
    for word in words:
        if not (word in get_args(Variant) or any(form.fullmatch(word) for form in (_RELEASE, _NUMBERED, _COST, _RACK))):
            numbered = ["gpus=1 to 8", *(f"{fault}=GPU" for fault in get_args(Fault)), "slow-link=GPU-GPU"]
            numbered += ["clique=CLUSTER.N[@HOST[/GPU]]", *(f"{fault}=HOST[/GPU]" for fault in _OF_A_GPU)]
            numbered += [f"{fault}=HOST" for fault in _OF_A_HOST]
            known = ", ".join(["version=X.Y", "rocm=X.Y.Z", "start=S", "context=S", *numbered, *get_args(Variant)])
            raise ValueError(f"{VARIABLE} has {word!r}; it takes {known}")
    return words


def _values(name: str) -> list[str]:
    return [word.removeprefix(f"{name}=") for word in _words() if word.startswith(f"{name}=")]


def gpu_count() -> int:
    return int(next(iter(_values("gpus")), _USUAL_GPUS))


def seconds_for(step: Cost) -> float:
    return float(next(iter(_values(step)), 0))


def gpus_with(fault: Fault) -> set[int]:
    """Returns the indices of the GPUs that have this fault. Raises ValueError if the machine has no such GPU."""
    indices = set(map(int, _values(fault)))
    if indices and max(indices) >= gpu_count():
        raise ValueError(f"{VARIABLE} has {fault}={max(indices)}, and only {gpu_count()} GPUs; add gpus=8")
    return indices


def slow_links() -> list[set[int]]:
    """Returns the pairs of GPUs whose link is slow. Raises ValueError if the machine has no such pair."""
    pairs = [set(map(int, value.split("-"))) for value in _values("slow-link")]
    if any(len(pair) < 2 or max(pair) >= gpu_count() for pair in pairs):
        raise ValueError(f"{VARIABLE} has a slow-link that doesn't join two of its {gpu_count()} GPUs")
    return pairs


def places_with(fault: RackFault) -> list[str]:
    """Returns each as HOST or HOST/GPU."""
    return _values(fault)


def clique_of(host: str, gpu: int | None) -> tuple[int, int]:
    """Returns a GPU's cluster and clique, or its host's, by the word that names it most closely. Cluster 0 is none."""
    words = {place: name for name, _, place in (value.partition("@") for value in _values("clique"))}
    cluster, clique = (words.get(f"{host}/{gpu}") or words.get(host) or words.get("", "0.0")).split(".")
    return int(cluster), int(clique)


def has(variant: Variant) -> bool:
    release = rocm()
    in_release = release and any(bug == variant and first <= release < fixed for bug, first, fixed in _ROCM_BUGS)
    return bool(in_release) or variant in _words()


def has_symbol(symbol: str) -> bool:
    release = rocm()
    return release is None or release >= _ROCM_SYMBOLS.get(symbol, ())


def _release(name: str) -> Release | None:
    given = next(iter(_values(name)), None)
    return (*map(int, given.split(".")), 0, 0)[:3] if given else None


def rocm() -> Release | None:
    """Returns the release of ROCm to play with its bugs, in three parts, if one is asked for."""
    return _release("rocm")


def version() -> tuple[int, int] | None:
    """Returns the release to pose as, if one is asked for."""
    release = rocm() or _release("version")
    return (release[0], release[1]) if release else None


def amd_arch() -> str:
    return "gfx908" if has("gfx908") else "gfx942"
