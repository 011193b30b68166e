"""The host's memory nodes."""

from hva.kit.host import Damage, Machine, causes, host_check
from hva.machine.system import NUMA_NODES, numa_nodes
from hva.placement.job_settings import nccl_number

_BALANCING = "/proc/sys/kernel/numa_balancing"


@causes("numa-balancing", gates=False)
def balancing_on(machine: Machine) -> Damage:
    return Damage({_BALANCING: "1" if machine.root.text(_BALANCING) != "1" else "3"})


@host_check("numa", balancing_on)
def numa_balancing_is_off(machine: Machine) -> None:
    """The kernel scans page tables on the thread that it interrupts, and every rank waits for that one."""
    machine.require(machine.gpus(), "no GPU is in scope")
    mode = machine.require(machine.root.text(_BALANCING), "the kernel shows no NUMA balancing")
    if mode != "0":
        machine.warn("numa-balancing", None, f"kernel.numa_balancing is {mode}")


@causes("numa-node-empty", gates=False)
def nodes_without_memory(machine: Machine) -> Damage:
    return Damage({f"{NUMA_NODES}/has_memory": "1023"}, {"NCCL_CUMEM_HOST_ENABLE": None})


@host_check("numa", nodes_without_memory)
def gpu_numa_nodes_are_populated(machine: Machine) -> None:
    """NCCL allocates host memory on a GPU's own node. Ranks on which that fails take another way than their peers."""
    gpus = machine.require([gpu for gpu in machine.gpus() if gpu.numa_node >= 0], "no GPU in scope has a NUMA node")
    for kind, word in (("has_memory", "memory"), ("has_cpu", "CPU")):
        having = machine.require(numa_nodes(machine.root, kind), "the kernel doesn't list its NUMA nodes")
        for gpu in gpus:
            if gpu.numa_node not in having and nccl_number(machine.environ, "NCCL_CUMEM_HOST_ENABLE", 1):
                machine.warn("numa-node-empty", gpu, f"its NUMA node {gpu.numa_node} has no {word}")
