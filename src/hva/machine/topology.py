"""Reads a host's GPUs and NICs from its files alone."""

import re
from collections.abc import Mapping

from hva.files.storage import valid_utf8
from hva.machine.files import Root
from hva.machine.gpus import read_gpus
from hva.machine.labels import read_chassis, read_slots
from hva.machine.nccl_conf import libraries_for, read_file_settings
from hva.machine.nics import read_nics, read_other_cards
from hva.machine.ofi_site import PRODUCT_NAME
from hva.model.topology import Topology

# The variables that choose a process's devices, and how a collective library uses them. They leave the machine in
# snapshots, so the pattern must match nothing that could hold a secret.
_RELEVANT = re.compile(
    r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|GLOO_SOCKET_IFNAME|(NCCL|RCCL|HSA|OFI_NCCL)_\w+|FI_(PROVIDER|TCP_IFACE|EFA_IFACE|CXI_DEVICE_NAME)"
    r"|FI_EFA_(USE_DEVICE_RDMA|USE_HUGE_PAGE|MTU_SIZE|[RT]X_IOV_LIMIT)|FI_CXI_DISABLE_HOST_REGISTER"
    r"|FI_(MR_CACHE_MONITOR|HMEM_DISABLE_P2P)|CXIP_SKIP_AMA_CHECK",
    re.ASCII,
)


def read_topology(root: Root, environ: Mapping[str, str]) -> Topology:
    gpus, nics = read_gpus(root), read_nics(root)
    other_cards = read_other_cards(root, nics)
    from_files = read_file_settings(root, environ, libraries_for(gpus))
    return Topology(
        kernel=root.text("/proc/sys/kernel/osrelease") or "",
        os=_os_name(root),
        product=(root.text(PRODUCT_NAME) or "") if any(nic.provider == "efa" for nic in nics) else "",
        gpus=gpus,
        nics=nics,
        other_cards=other_cards,
        chassis=read_chassis(root),
        slots=read_slots(root, (*gpus, *nics, *other_cards)),
        environ=relevant_environ({**from_files.values, **environ}),
        setting_files=from_files.files,
        conf_problems=tuple(from_files.problems),
    )


def host_name(root: Root) -> str:
    return root.text("/proc/sys/kernel/hostname") or "unnamed host"


def relevant_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Selects the variables that affect jobs. Bytes that aren't UTF-8 are replaced, since JSON can't carry them."""
    names = sorted(filter(_RELEVANT.fullmatch, environ))
    return {name: valid_utf8(environ[name]) for name in names}


def _os_name(root: Root) -> str:
    release = root.text("/etc/os-release") or root.text("/usr/lib/os-release") or ""
    match = re.search(r"^PRETTY_NAME=(.*)$", release, re.MULTILINE)
    return match[1].strip("\"' ") if match else ""
