"""Checks that the host has all its GPUs, and all that --expect says. A GPU that is withheld from hva counts."""

from typing import NamedTuple

from msgspec.structs import replace

from hva.checks.host._versions import expected_cards, judge_versions, with_other_firmware
from hva.checks.host.nvidia import MISMATCH_ERRORS, NOT_READY, cuda_failed_with
from hva.kit.host import Damage, Machine, causes, host_check
from hva.kit.host.fixture import RUNTIME
from hva.kit.needs import need
from hva.kit.trial import Trial
from hva.machine import cassini, kfd, nics, pci
from hva.machine.files import ABSENT, Link
from hva.machine.labels import DMI
from hva.machine.pci import share_a_switch
from hva.model.expectations import OF_CARDS
from hva.model.providers import HOST_LOCAL_PROVIDERS
from hva.model.spec import Unmet
from hva.model.topology import PciGpu

# AMD splits a GPU into 1, 2, 3, 4, 6 or 8.
_IMPOSSIBLE_PARTITIONS = (5, 7)


class Stack(NamedTuple):
    """A vendor's kernel module, and the remedies for its two halves."""

    module: str
    load_module: str
    install_library: str


_STACKS = {
    "nvidia": Stack(
        "nvidia",
        "run `modprobe nvidia`; if that fails, build the module for this kernel (`dkms autoinstall`), and sign it "
        "under Secure Boot",
        "install the driver's libcuda, of the kernel module's version; start a container with NVIDIA's container "
        "toolkit and its `compute` capability",
    ),
    "amd": Stack(
        "amdgpu",
        "run `modprobe amdgpu`; if that fails, build the module for this kernel (`dkms autoinstall`); if it is "
        "blacklisted, load it at each boot",
        "install ROCm 6 or later, or point ROCM_PATH at it",
    ),
}


def _empty_runtime(machine: Machine) -> Damage:
    runtime = machine.facts.runtime
    return Damage(answers={RUNTIME: replace(runtime, devices=())})


def _unstarted(machine: Machine, problem: Unmet) -> Damage:
    return Damage(answers={RUNTIME: replace(machine.facts.runtime, devices=(), problem=problem)})


@causes("gpu-missing")
def unlisted_gpus(machine: Machine) -> Damage:
    return _empty_runtime(machine)


@causes("gpu-runtime-down")
def broken_runtime(machine: Machine) -> Damage:
    return _unstarted(machine, Unmet("broken", "it doesn't start"))


@causes("gpu-library-unusable")
def no_library(machine: Machine) -> Damage | None:
    problem = Unmet("broken", "its library can't be loaded", for_us_alone=True)
    return _unstarted(machine, problem) if machine.gpus()[0].vendor in _STACKS else None


@causes("gpu-module-missing")
def no_module(machine: Machine) -> Damage | None:
    functions = [function for gpu in machine.gpus() if gpu.vendor in _STACKS and (function := machine.function(gpu))]
    files = {f"{function.folder}/driver": Link("../nouveau") for function in functions}
    return Damage(files, answers=_unstarted(machine, Unmet("broken", "it finds no device")).answers) if files else None


@causes("gpu-off-bus")
def silent_gpu(machine: Machine) -> Damage | None:
    function = machine.function(machine.gpus()[0])
    return Damage({f"{function.folder}/config": b"\xff" * 64}) if function else None


@host_check("inventory", unlisted_gpus, broken_runtime, no_library, no_module, silent_gpu)
def no_gpu_is_missing(machine: Machine) -> None:
    """A job that was given the whole node fails on the GPU that the runtime doesn't list."""
    gpus = machine.require(machine.gpus(), "no GPU is in scope")
    missing = {device.gpu for device in machine.devices if device.scope == "missing"}
    at_work = {device.gpu.device_id for device in machine.devices if device.gpu and device.listed}
    problem = machine.facts.runtime.problem
    # A runtime that doesn't start hides every GPU, for a cause that is none of theirs.
    unstarted = problem.reason if problem and problem.kind == "broken" else None
    stack = _STACKS.get(gpus[0].vendor)
    if stack and not at_work and all(gpu.driver != stack.module for gpu in gpus):
        unstarted = f"no GPU is bound to {stack.module}"
    if unstarted and not cuda_failed_with(machine, *MISMATCH_ERRORS, NOT_READY):
        cause, summary, remedy = _why_unstarted(machine, gpus, unstarted)
        machine.report(cause, None, summary, "observed", sure=True, remedy=remedy)
    for gpu in gpus:
        function = machine.function(gpu)
        if function and pci.is_off_the_bus(function):
            machine.error("gpu-off-bus", gpu, "it no longer answers on the PCI bus")
        elif gpu in missing and not (unstarted and (gpu.driver or not any(each.driver for each in gpus))):
            # One of another model than those at work may be there to drive a screen.
            summary = f"it is on the PCI bus, but {_why_unlisted(machine, gpu)}"
            machine.report("gpu-missing", gpu, summary, sure=not at_work or gpu.device_id in at_work)
        elif not gpu.mig and len(gpu.partitions) in _IMPOSSIBLE_PARTITIONS and not kfd.denied_nodes(machine.root):
            machine.error("gpu-missing", gpu, f"it has {len(gpu.partitions)} partitions, which no mode gives")
    _look_for_the_eighth(machine, gpus[0])
    machine.require(not unstarted, "the GPU runtime doesn't start, so it can't list the GPUs")
    machine.note(f"{len(gpus)} GPU(s)")


def _why_unstarted(machine: Machine, gpus: list[PciGpu], reason: str) -> tuple[str, str, str | None]:
    """Returns the cause, the summary and the remedy of a runtime that lists no GPU."""
    stack, problem = _STACKS.get(gpus[0].vendor), machine.facts.runtime.problem
    if stack is None:
        return "gpu-runtime-down", reason, None
    drivers = {gpu.driver for gpu in gpus}
    if stack.module not in drivers:
        if other := next(filter(None, drivers), None):
            summary = f"the GPUs are bound to {other}, and not to {stack.module}"
            return "gpu-module-missing", summary, f"blacklist {other}, rebuild the initramfs and reboot"
        if machine.root.exists(f"/sys/module/{stack.module}"):
            summary = f"the kernel module {stack.module} is loaded, and has taken no GPU"
            return "gpu-missing", summary, f"read why in dmesg; {stack.module} may be too old for this GPU"
        summary = f"the kernel module {stack.module} is not loaded, so no GPU has a driver"
        return "gpu-module-missing", summary, stack.load_module
    if cuda_failed_with(machine, "STUB_LIBRARY"):
        remedy = "take the toolkit's lib64/stubs folder out of LD_LIBRARY_PATH, so that the driver's libcuda is found"
        return "gpu-library-unusable", reason, remedy
    if problem and problem.for_us_alone:
        return "gpu-library-unusable", reason, stack.install_library
    if gpus[0].vendor == "nvidia" and _lacks_uvm(machine):
        summary = f"the kernel module nvidia_uvm is not loaded: {reason}"
        return "gpu-module-missing", summary, "run `nvidia-modprobe -u -c 0` as root on the host, at each boot"
    return "gpu-runtime-down", reason, f"fix what other findings name; else read dmesg for {stack.module}, and reboot"


def _lacks_uvm(machine: Machine) -> bool:
    modules = machine.root.names("/sys/module")
    # A saved machine may list only the modules that were asked for.
    return "kernel" in modules and "nvidia_uvm" not in modules


def _why_unlisted(machine: Machine, gpu: PciGpu) -> str:
    runtime = machine.facts.runtime
    if gpu.driver is None:
        return "no kernel driver is bound to it"
    if gpu.driver == "amdgpu" and not gpu.partitions:
        return "amdgpu made no compute node for it"
    return f"the runtime lists {len(runtime.devices)} device(s), and not this one"


def _look_for_the_eighth(machine: Machine, model: PciGpu) -> None:
    """Looks for a missing eighth GPU. If it was dead at boot, its only trace is the NIC that was its neighbour."""
    siblings = [gpu for gpu in machine.facts.topology.gpus if gpu.device_id == model.device_id]
    if len(siblings) != 7 or "gpus" in machine.config.expect:
        return
    nics = [rail.nic for rail in machine.rails() if rail.nic.path and rail.nic.path.switches]
    alone = [nic.name for nic in nics if not any(share_a_switch(gpu.path, nic.path) for gpu in siblings)]
    clue = f"; {alone[0]} has none on its switch" if len(alone) == 1 and len(nics) > len(siblings) else ""
    summary = f"the PCI bus has 7 GPUs of a model, and nodes have 8{clue}"
    machine.report_lack("gpu-missing", None, summary, 1, sure=bool(clue))


@need("--expect")
def EXPECTATIONS(trial: Trial) -> Unmet | None:
    """Requires --expect. The need is of the kind that --strict lets pass, since an operator needn't give any."""
    return None if trial.settings.config.expect else Unmet("withheld", "nothing is expected: see --expect")


@causes("fewer-than-expected")
def no_gpus(machine: Machine) -> Damage | None:
    return _empty_runtime(machine) if machine.config.expect.get("gpus") else None


@causes("fewer-than-expected")
def no_nics(machine: Machine) -> Damage | None:
    expect = machine.config.expect
    return Damage({nics.DEVICES: ABSENT, cassini.DEVICES: ABSENT}) if expect.get("nics") or expect.get("rate") else None


@causes("unexpected-firmware")
def old_firmware(machine: Machine) -> Damage | None:
    expect = machine.config.expect
    cards = [card for key in OF_CARDS if key in expect for card in expected_cards(machine, key)]
    if cards:
        return with_other_firmware(machine, cards[0])
    return Damage({f"{DMI}/bios_version": "0.0.1"}) if "bios" in expect else None


@causes("unexpected-version")
def old_software(machine: Machine) -> Damage | None:
    files = ["/proc/sys/kernel/osrelease", *(f"/sys/module/{gpu.driver}/version" for gpu in machine.gpus())]
    runtime = replace(machine.facts.runtime, cuda_version="0.0.1", rocm_version="0.0.1")
    damage = Damage(dict.fromkeys(files, "0.0.1"), answers={RUNTIME: runtime})
    return damage if machine.config.expect.keys() & {"kernel", "driver", "cuda", "rocm"} else None


@causes("version-unknown")
def hidden_versions(machine: Machine) -> Damage | None:
    damage = Damage(dict.fromkeys(("/proc/sys/kernel/osrelease", f"{DMI}/bios_version"), ABSENT))
    return damage if machine.config.expect.keys() & {"kernel", "bios"} else None


@host_check("inventory", no_gpus, no_nics, old_firmware, old_software, hidden_versions, needs=[EXPECTATIONS])
def host_has_what_is_expected(machine: Machine) -> None:
    """Comparing siblings can't show that a node has too few of everything, or that all its parts are slow or old."""
    expect = machine.config.expected_counts
    present = [device for device in machine.devices if device.scope != "missing"]
    gpus = len({device.gpu.bdf if device.gpu else device.ordinal for device in present})
    if gpus < expect.get("gpus", 0):
        summary = f"{expect['gpus']} GPUs are expected, and the host has {gpus}"
        machine.report_lack("fewer-than-expected", "GPUs", summary, expect["gpus"] - gpus)
    # Withheld ports of the rails' kind count too.
    kinds = {rail.kind for rail in machine.fabric.rails}
    up = [rail for rail in machine.fabric.ports if rail.port.active and (rail.kind in kinds or not kinds)]
    up = [rail for rail in up if rail.nic.provider not in HOST_LOCAL_PROVIDERS]
    rate = expect.get("rate", 0)
    fast = [rail for rail in up if (rail.port.gbps or 0) >= rate]
    slow = [rail for rail in up if rail not in fast]
    # With a count, further ports may be as slow as they like.
    wanted = expect.get("nics", max(len(up), 1) if rate else 0)
    if len(fast) < wanted:
        summary = (
            f"{wanted} ACTIVE port(s){f' of {rate} Gb/s' if rate else ''} are expected, and the host has {len(fast)}"
        )
        details = "".join(f"; {rail} has {rail.port.rate or 'an unknown rate'}" for rail in slow)
        machine.report_lack("fewer-than-expected", "NICs", summary + details, wanted - len(fast))
    machine.note(", ".join((f"{gpus} GPU(s), {len(fast)} port(s)", *judge_versions(machine))))
