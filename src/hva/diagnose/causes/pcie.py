"""Causes on the way between a GPU and another device."""

from hva.diagnose.table import Cause

TITLE = "PCIe and GPUDirect"
CAUSES = (
    Cause(
        "pcie-downtrained",
        "A PCIe link has trained below what both ends support",
        symptoms="One GPU or NIC moves data at a half or a quarter of its siblings' rate; the kernel logs `limited "
        "by`.",
        remedy="reboot; if it stays, reseat the card, riser or cable, and check the slot's BIOS settings",
    ),
    Cause(
        "pcie-slot-narrow",
        "A device has fewer PCIe lanes than its siblings",
        symptoms="Collectives run at the pace of that device.",
        remedy="move it to a slot as wide as the others, or check the slot's bifurcation in the BIOS",
    ),
    Cause(
        "pcie-errors",
        "A PCIe link has had errors",
        symptoms="AER lines in the kernel log, uneven bandwidth, and at worst a device that falls off the bus.",
        remedy="if the counts still rise, reseat the card, riser or cable and check its power",
    ),
    Cause(
        "acs-redirect",
        "ACS sends peer traffic through the root complex",
        symptoms="GPUDirect RDMA ends with status 4 (LOC_PROT_ERR), or copies between GPUs hang or crawl. "
        "NCCL_NET_GDR_LEVEL=0 or NCCL_P2P_DISABLE=1 hides it.",
        remedy="turn ACS off in the BIOS, or at each boot run `setpci -s BRIDGE ECAP_ACS+0x6.w=0000` for each of "
        "those bridges",
    ),
    Cause(
        "iommu-translating",
        "The IOMMU translates a GPU's addresses",
        symptoms="Copies between GPUs hang, or succeed and deliver wrong data; the kernel may log IO_PAGE_FAULT.",
        remedy="boot with iommu=pt",
    ),
    Cause(
        "iommu-faults",
        "The IOMMU has refused a device's access",
        symptoms="IO_PAGE_FAULT or DMAR lines in the kernel log, and data that never arrives.",
        remedy="boot with iommu=pt; until then NCCL_P2P_DISABLE=1 avoids copies between GPUs",
    ),
    Cause(
        "nvidia-peermem-missing",
        "NICs can't access NVIDIA GPU memory",
        symptoms="`ibv_reg_mr` fails with EFAULT on a GPU pointer, or NCCL stages through the host.",
        remedy="run `modprobe nvidia_peermem` and list it in /etc/modules-load.d; or use dma-buf, which takes the "
        "open kernel module and Linux 5.12",
    ),
    Cause(
        "amd-peermem-missing",
        "NICs can't access AMD GPU memory",
        symptoms="`ibv_reg_mr` fails with EINVAL on a GPU pointer, or RCCL turns GPUDirect off.",
        remedy="install AMD's and the NIC vendor's DKMS drivers; or use a kernel and provider with dma-buf, and set"
        " NCCL_DMABUF_ENABLE=1",
    ),
)
