"""Checks the GPUs' health as AMD's driver reports it."""

from hva.checks.host._siblings import compare_links, linked_groups
from hva.kit.host import Damage, Machine, causes, host_check
from hva.machine import kfd, pci
from hva.machine.counters import bad_page_states, ras_counters, uncorrected_ras_errors
from hva.machine.system import kernel_version
from hva.model.topology import PciGpu

_NO_GPU = "no AMD GPU is in scope"
_MOST_BRIDGED_PEERS = 3
# amdgpu keeps its counts over a reset of the GPU.
_AFTER_RAS_ERRORS = "drain the node and reboot it; replace the GPU if the count rises again"


def _ras_file(machine: Machine, name: str, text: str) -> Damage:
    return Damage({f"{pci.DEVICES}/{machine.gpus('amd')[0].bdf}/ras/{name}": text})


@causes("gpu-memory-repair-pending")
def pending_page(machine: Machine) -> Damage:
    return _ras_file(machine, "gpu_vram_bad_pages", "0x00000001 : 0x00001000 : P")


@causes("gpu-memory-repair-failed")
def unretired_page(machine: Machine) -> Damage:
    return _ras_file(machine, "gpu_vram_bad_pages", "0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : F")


@causes("gpu-uncorrectable-errors")
def ras_errors(machine: Machine) -> Damage:
    return _ras_file(machine, "umc_err_count", "ue: 77\nce: 0")


@causes("gpu-uncorrectable-errors")
def aca_errors(machine: Machine) -> Damage:
    return _ras_file(machine, "aca_gfx", "ue: 77\nce: 0\nde: 0")


@causes("gpu-uncorrectable-errors")
def deferred_errors(machine: Machine) -> Damage:
    return _ras_file(machine, "aca_umc", "ue: 0\nce: 0\nde: 77")


@causes("amdgpu-misreports-pages", gates=False)
def old_driver(machine: Machine) -> Damage:
    pages = _ras_file(machine, "gpu_vram_bad_pages", "0x00000001 : 0x00001000 : F")
    return Damage({**pages.files, "/sys/module/amdgpu/version": "6.8.5"})


def _misreports_pages(machine: Machine, gpu: PciGpu) -> bool:
    """Tells whether the driver misreports retired pages.

    Such a driver looks a page up by its number among addresses, and so never finds it.
    """
    return () < kernel_version(gpu.driver_version or machine.facts.topology.kernel) < (6, 10)


@host_check("amd", pending_page, unretired_page, ras_errors, aca_errors, deferred_errors, old_driver)
def amd_memory_needs_no_repair(machine: Machine) -> None:
    """A bad page that isn't retired ends whichever job is given it."""
    unseen = []
    for gpu in machine.require(machine.gpus("amd"), _NO_GPU):
        function = machine.function(gpu)
        counters, pages = (ras_counters(function), bad_page_states(function)) if function else ({}, [])
        if set(pages) == {"F"} and _misreports_pages(machine, gpu):
            summary = f"{len(pages)} bad page(s) show as not retired, as all do with an amdgpu before 6.10"
            machine.warn("amdgpu-misreports-pages", gpu, summary)
        elif "F" in pages:
            machine.error("gpu-memory-repair-failed", gpu, f"{pages.count('F')} bad page(s) could not be retired")
        elif "P" in pages:
            machine.error("gpu-memory-repair-pending", gpu, f"{pages.count('P')} bad page(s) wait to be retired")
        if errors := [f"{name} is {count}" for name, count in uncorrected_ras_errors(counters).items() if count]:
            summary = f"uncorrectable errors since the driver loaded: {', '.join(errors)}"
            machine.report("gpu-uncorrectable-errors", gpu, summary, sure=True, remedy=_AFTER_RAS_ERRORS)
        if not counters:
            unseen.append(gpu)
    machine.require_seen(unseen, "the count of RAS errors")


def _xgmi_links(machine: Machine) -> dict[PciGpu, int]:
    """Counts each GPU's xGMI links. Every partition lists the same links, to all the other partitions."""
    nodes = {gpu: gpu.partitions[0].kfd_node for gpu in machine.gpus("amd") if gpu.partitions}
    counts = {gpu: kfd.xgmi_links(machine.root, node) for gpu, node in nodes.items()}
    return {gpu: count for gpu, count in counts.items() if count is not None}


@causes("gpu-links-down")
def one_more_xgmi_link(machine: Machine) -> Damage:
    links = _xgmi_links(machine)
    least = min(linked_groups(links)[0], key=lambda gpu: links[gpu])
    folder, more = f"{kfd.NODES}/{least.partitions[0].kfd_node}/io_links", max(links.values()) + 1 - links[least]
    return Damage({f"{folder}/{999 + number}/properties": f"type {kfd.XGMI}" for number in range(more)})


@host_check("amd", one_more_xgmi_link)
def sibling_gpus_have_the_same_xgmi_links(machine: Machine) -> None:
    """RCCL sends over PCIe, at a fraction of the rate, where the driver shows no xGMI link."""
    gpus = machine.require(machine.gpus("amd"), _NO_GPU)
    links = _xgmi_links(machine)
    compare_links(machine, links, "xGMI links", on_a_baseboard=max(links.values(), default=0) > _MOST_BRIDGED_PEERS)
    machine.require_seen((gpu for gpu in gpus if gpu not in links), "xGMI")
