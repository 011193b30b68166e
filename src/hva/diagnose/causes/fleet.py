"""Causes that show when many hosts are set against each other."""

from hva.diagnose.table import Cause

TITLE = "A fleet"
CAUSES = (
    Cause(
        "host-lost",
        "A host can't be reached, or stopped answering",
        symptoms="Jobs that get this node never start, or hang until they time out.",
        remedy="look at its console, and check that it has this version of hva",
    ),
    Cause(
        "host-unlike-the-flags",
        "A host lacks a device that the flags name and other hosts have",
        symptoms="Jobs that name their devices fail on this node alone.",
        remedy="compare `hva topo` there with another host's, and look for the device in lspci and dmesg",
    ),
    Cause(
        "check-failed",
        "A check failed on this part, and names no cause",
        symptoms="Whatever depends on the primitive that the check tries.",
        remedy="run the check again on that host alone; `hva explain` with its id says what it proves",
    ),
    Cause(
        "port-fails-with-all",
        "A port fails with partners that work with others",
        symptoms="Every job that includes this node ends with status 12 (RETRY_EXC_ERR), often reported by another.",
        remedy="check its cable, transceiver and switch port, and on RoCE its address, VLAN, routes and firewall",
    ),
    Cause(
        "ports-inseparable",
        "Ports fail, and no good port beside them can show which is at fault",
        symptoms="Jobs on any of these nodes fail at their first transfer.",
        remedy="check the switch that they share; if it is sound, sweep again with more hosts that are behind it",
    ),
    Cause(
        "path-between-good-ports",
        "Ports that work with others fail with each other",
        symptoms="Small jobs pass. Those that span leaf switches fail, or fail now and then.",
        remedy="check the uplinks and routes between their leaf switches; --groups names those",
    ),
    Cause(
        "nothing-paired",
        "A sweep found no two ports to pair",
        symptoms="Nothing is known of the fabric.",
        remedy="see `hva topo` for each host's NICs; to check hosts without their fabric, use `hva -n N -hosts LIST`",
    ),
)
