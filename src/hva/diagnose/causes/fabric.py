"""Causes that only traffic shows."""

from hva.diagnose.table import Cause

TITLE = "The fabric between two NICs"
CAUSES = (
    Cause(
        "nic-broken",
        "A NIC can't even write to itself",
        symptoms="Every job on that NIC fails or hangs, whoever is at the other end.",
        remedy="look for the NIC's driver in dmesg; reload it or reboot, then update the firmware or replace the NIC",
    ),
    Cause(
        "path-dead",
        "No packet crosses the fabric",
        symptoms="Ports are ACTIVE and set-up passes. The first transfer ends with status 12 (RETRY_EXC_ERR).",
        remedy="on RoCE, ping one interface from the other, then check that no firewall or switch ACL drops UDP port "
        "4791 and that both are in one VLAN; on InfiniBand, check that both are in one subnet and partition",
    ),
    Cause(
        "path-one-way",
        "Packets cross in one direction only",
        symptoms="Status 12 (RETRY_EXC_ERR) from both ends, since either the data or its acknowledgement is lost.",
        remedy="check the sender's route, and the receiver's firewall (UDP port 4791), rp_filter and switch port",
    ),
    Cause(
        "path-mtu",
        "The path drops large packets",
        symptoms="Ping and `ibv_rc_pingpong` pass. Larger transfers end with status 12 (RETRY_EXC_ERR).",
        remedy="give every switch port on the path the NICs' MTU (4200 or more for RoCE's 4096), or lower the MTU of "
        "both interfaces to what the path carries",
    ),
    Cause(
        "path-corrupts-data",
        "Data arrives wrong, and nothing reports it",
        symptoms="NaNs or diverging replicas, only in jobs that span these nodes.",
        remedy="take both nodes out of service, and try each against a third to find the NIC to replace",
    ),
    Cause(
        "packet-loss",
        "The path loses packets",
        symptoms="Bandwidth is low or uneven, and under load jobs abort with `transport retry counter exceeded`.",
        remedy="read the error and discard counters of the switch ports on the path: errors mean a cable or "
        "transceiver; discards mean that PFC or ECN isn't set up for this traffic class (NCCL_IB_TC)",
    ),
    Cause(
        "link-errors",
        "A link has bit errors",
        symptoms="`symbol_error` or `link_error_recovery` keeps rising, and in time the link flaps.",
        remedy="clean and reseat the cable or transceiver; replace it if the count still rises",
    ),
    Cause(
        "traffic-class-dropped",
        "The fabric drops this traffic class",
        symptoms="Status 12 (RETRY_EXC_ERR) only where NCCL_IB_TC or NCCL_IB_SL is set.",
        remedy="use the traffic class and service level that the switches are set up for, in hva's traffic_class and "
        "service_level as in NCCL_IB_TC and NCCL_IB_SL",
    ),
    Cause(
        "rails-not-routed",
        "One rail can't reach another",
        symptoms="A ring all-reduce passes. Gathers and larger jobs get ETIMEDOUT from `ibv_modify_qp`.",
        remedy="add routes between the rails' subnets; if they are apart by design, set NCCL_CROSS_NIC=0 and give hva "
        "the same rail of two hosts with --hca",
    ),
    Cause(
        "address-unresolved",
        "The other port's address can't be resolved",
        symptoms="`ibv_modify_qp` fails with ETIMEDOUT, ENETUNREACH or EHOSTUNREACH on the way to RTR.",
        remedy="ping the other port's address from this interface (`ping -I`), and correct the address, VLAN or route",
    ),
    Cause(
        "gid-family-mismatch",
        "One end uses IPv4 and the other IPv6",
        symptoms="`ibv_modify_qp` fails with EINVAL on the way to RTR.",
        remedy="give both interfaces addresses of one family, and pin no GID index (--gid, NCCL_IB_GID_INDEX)",
    ),
    Cause(
        "gid-unreachable",
        "The chosen GID doesn't reach the other end, and another does",
        symptoms="Status 12 (RETRY_EXC_ERR) or ETIMEDOUT, which another NCCL_IB_GID_INDEX cures.",
        remedy="correct the route or firewall rule of that address; or choose the GID that works, with --gid and "
        "NCCL_IB_ADDR_FAMILY or NCCL_IB_ADDR_RANGE",
    ),
)
