"""Causes in the state of an RDMA device, its library or its network interface."""

from hva.diagnose.table import Cause

TITLE = "RDMA ports and their addresses"
CAUSES = (
    Cause(
        "port-down",
        "A port is not ACTIVE",
        symptoms="NCCL passes over the port in silence. If that leaves one node on TCP, set-up hangs.",
        remedy="check the cable and the switch port; an InfiniBand port in INIT waits for a subnet manager",
    ),
    Cause(
        "port-slow",
        "A port is slower than its siblings, or far slower than its card",
        symptoms="Every collective that crosses it runs at its rate.",
        remedy="reseat or replace the cable and check the switch port's speed; if it is meant to be slower, pass "
        "--ignore-nics",
    ),
    Cause(
        "link-flap",
        "A link keeps going down",
        symptoms="Jobs hang at random, with `port error` events and completion status 12.",
        remedy="reseat or replace the cable or transceiver, and read the switch port's counters",
    ),
    Cause(
        "mixed-link-layers",
        "InfiniBand and Ethernet ports are mixed",
        symptoms="`ibv_modify_qp` fails with EINVAL; NCCL lists both /IB and /RoCE devices.",
        remedy="name the ports of one kind in NCCL_IB_HCA",
    ),
    Cause(
        "nccl-rails-left-out",
        "NCCL_IB_HCA leaves rails out",
        symptoms="Collectives between nodes are slow or don't connect; NCCL lists fewer devices, or a storage port.",
        remedy="list the ports that `hva topo` shows as fabric when the setting is unset, after a `=`; if the choice "
        "is "
        "meant, name the same ports with --nics",
    ),
    Cause(
        "mtu-mismatch",
        "MTUs differ",
        symptoms="Small messages pass. Large ones end in LOC_LEN_ERR, a local access violation or a hang.",
        remedy="give every NIC and switch port of the fabric one MTU; RoCE needs 4200 to carry 4096",
    ),
    Cause(
        "arp-flux",
        "Several NICs share a subnet with default ARP rules",
        symptoms="Only the first NIC is reachable; connections to the others are refused or hang.",
        remedy="set arp_ignore=2, rp_filter=2 and accept_local=1 on those interfaces and flush the neighbours, or "
        "give each rail its own subnet",
    ),
    Cause(
        "gid-none",
        "A RoCE port has no address",
        symptoms="`ibv_modify_qp` fails with ENODATA or EINVAL.",
        remedy="give the port's network interface an IP address",
    ),
    Cause(
        "gid-roce-v1",
        "NCCL would use a RoCE v1 GID",
        symptoms="Set-up passes, and the first transfer across a router ends with status 12.",
        remedy="unset NCCL_IB_GID_INDEX and NCCL_IB_ROCE_VERSION_NUM (NCCL 2.21 and later choose well), or name a "
        "RoCE v2 GID",
    ),
    Cause(
        "gid-link-local",
        "NCCL would use a link-local GID",
        symptoms="Hosts on one switch connect. Across a router `ibv_modify_qp` fails with ETIMEDOUT.",
        remedy="give the interface a routed address, and unset NCCL_IB_GID_INDEX or name that address's GID",
    ),
    Cause(
        "gid-ipv6-only",
        "The port's only routed GID is of a family that NCCL doesn't look for",
        symptoms="On an IPv6 fabric NCCL looks for IPv4, stays on GID 0, and every transfer ends with status 12.",
        remedy="set NCCL_IB_ADDR_FAMILY=AF_INET6",
    ),
    Cause(
        "gid-empty-slot",
        "NCCL_IB_GID_INDEX names an empty slot",
        symptoms="`ibv_modify_qp` fails with ENODEV or ENODATA. In a pod, the low slots belong to the host.",
        remedy="unset NCCL_IB_GID_INDEX, so that NCCL chooses on each port",
    ),
    Cause(
        "gid-index-drift",
        "A GID has moved to another slot",
        symptoms="An index that worked fails on one NIC after its link flapped, until a reboot.",
        remedy="unset NCCL_IB_GID_INDEX, restart the job, and find out why the link flapped",
    ),
    Cause(
        "verbs-library-missing",
        "libibverbs is not installed",
        symptoms="NCCL logs `Failed to open libibverbs.so` and falls back to TCP.",
        remedy="install libibverbs and its providers (rdma-core) where the job runs",
    ),
    Cause(
        "provider-missing",
        "libibverbs has no provider for a NIC",
        symptoms="Ports are ACTIVE in sysfs, and `ibv_devices` doesn't list them.",
        remedy="install the NIC's provider (ibverbs-providers, or the vendor's package) where the job runs",
    ),
    Cause(
        "provider-abi-mismatch",
        "A provider doesn't match the kernel driver",
        symptoms="libibverbs warns that the driver `does not support the kernel ABI`, and lists no device. It is "
        "common in containers on Broadcom and AMD NICs.",
        remedy="install the provider of the host driver's release, or mount the host's provider and /etc/libibverbs.d",
    ),
)
