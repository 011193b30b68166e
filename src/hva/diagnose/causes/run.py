"""Causes in the run itself. They fail the gate, and say nothing against the machine."""

from hva.diagnose.table import Cause

TITLE = "The run itself"
CAUSES = (
    Cause(
        "check-missing",
        "The policy demands a check that doesn't exist",
        symptoms="A MUST_PASS row gives an id that no check has.",
        remedy="give --checks with the file that has it, or correct the row; `hva --list` shows the ids",
        of_the_machine=False,
    ),
    Cause(
        "not-burnt",
        "A burn was asked for and didn't run",
        symptoms="`--level burn` met a busy GPU, no GPU, or a policy row that leaves the burn out.",
        remedy="run it again on idle GPUs, under a policy that lets the burn run; --allow-busy burns beside other work",
        of_the_machine=False,
    ),
    Cause(
        "request-unmet",
        "A flag asks for something that could not be done",
        symptoms="No check could use the NIC that --hca names, or --cross-rail found no two rails.",
        remedy="give hva the devices that the flag needs, or leave the flag out",
        of_the_machine=False,
    ),
    Cause(
        "stand-in-failed",
        "A check failed on the CPU or the simulator, not on a GPU",
        symptoms="Under `--allow-cpu`, a GPU check fails on the CPU's OpenCL runtime or on the simulator.",
        remedy="look at the check if it is your own; else try another runtime, or --backend sim-cuda",
        of_the_machine=False,
    ),
    Cause(
        "process-limit",
        "hva's own process has reached a limit",
        symptoms="`out of memory` on idle GPUs, or `too many open files`, under a low `ulimit`.",
        remedy="lift that limit where hva starts, and run it again; lift it for jobs too, if they start under it",
        of_the_machine=False,
    ),
)
