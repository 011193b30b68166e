"""The libraries whose calls `hva gaps` doesn't count, and how a source shows that it uses one."""

import re
from collections.abc import Collection

# The pattern of each one's functions. It starts with plain text, which makes the search quick.
_FUNCTIONS = {
    "AMD SMI": r"amdsmi_[a-z]",
    "cuBLAS": r"cublas[A-Z]",
    "cuDNN": r"cudnn[A-Z]",
    "cuFile": r"cuFile[A-Z]",
    "CUPTI": r"cupti[A-Z]",
    "DOCA": r"doca_[a-z]",
    "GDRCopy": r"gdr_(?:open|pin_buffer|map|copy_)",
    "hipRTC": r"hiprtc[A-Z]",
    "hwloc": r"hwloc_[a-z]",
    "libnuma": r"numa_(?:available|alloc_|run_on|set_|bind)",
    "MPI": r"MPI_[A-Z][a-z]",
    "NCCL": r"nccl(?:GetUniqueId|CommInit|AllReduce|AllGather|Send|Recv)",
    "NVML": r"nvml[A-Z]",
    "NVRTC": r"nvrtc[A-Z]",
    "NVSHMEM": r"nvshmemx?_[a-z]",
    "NVTX": r"nvtx[A-Z]",
    "OpenCL": r"cl(?:GetPlatformIDs|Enqueue[A-Z])",
    "PMI": r"PMI2?_[A-Z][a-z]",
    "PMIx": r"PMIx_[A-Z]",
    "ROCm SMI": r"rsmi_[a-z]",
    "rocSHMEM": r"rocshmem_[a-z]",
    "UCX": r"uc[pt]_[a-z]",
}
# A call, a name for dlsym, or a name in a binary.
_USES = {name: re.compile(rf'{start}\w{{0,80}}(?:[ \t]*\(|["\0])', re.ASCII) for name, start in _FUNCTIONS.items()}
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?(?:\*/|\Z)|# [^\n]*', re.DOTALL)


def libraries_used(text: str, known: Collection[str]) -> list[str]:
    """Returns those that the text uses, apart from the `known` ones."""
    named = [name for name, use in _USES.items() if name not in known and use.search(text)]
    code = _COMMENT.sub(r"\1", text) if named else ""
    return [
        name
        for name in named
        if any(not code[use.start() - 1 : use.start()].isalnum() for use in _USES[name].finditer(code))
    ]
