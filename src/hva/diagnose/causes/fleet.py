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
        "host-fails-collectives",
        "Collectives fail with this host, and pass without it",
        symptoms="Every job that includes this node hangs or gets wrong data, often reported by another.",
        remedy="run `hva` on that host alone, and compare its library and NCCL_ settings with a good host's; "
        "until then keep jobs off it",
    ),
    Cause(
        "host-slows-collectives",
        "Collectives are slow with this host, and fast without it",
        symptoms="Every job that includes this node goes at its pace, and all other ranks wait for it.",
        remedy="run `hva --kind perf` on that host alone, and look at its NICs' links and its GPUs' clocks",
    ),
    Cause(
        "hosts-inseparable",
        "A collective fails, and no two hosts pass that could show which is at fault",
        symptoms="Jobs on any two of these nodes fail.",
        remedy="look at what they share, such as the library, its settings or a switch; or run again with two more "
        "hosts that are known to work",
    ),
    Cause(
        "collective-fails-between-hosts",
        "Sets of hosts pass a collective, and fail when they are joined",
        symptoms="Small jobs pass. Large ones, or those that span certain switches, hang or fail.",
        remedy="check the uplinks and routes between the hosts that passed and the rest; if any large set fails, look "
        "for a limit that it reaches, such as queue pairs or open files",
    ),
    Cause(
        "collective-intermittent",
        "A collective failed, and then passed on the same hosts",
        symptoms="Jobs hang or fail now and then, on no one node.",
        remedy="run again with --repeat 20, which repeats each group of the search too",
    ),
    Cause(
        "nothing-paired",
        "A sweep found no two ports to pair",
        symptoms="Nothing is known of the fabric.",
        remedy="see `hva topo` for each host's NICs; to check hosts without their fabric, use `hva -n N -hosts LIST`",
    ),
)
