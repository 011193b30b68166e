"""Finds what stands in for a GPU under `--allow-cpu`: a CPU runtime that works, or else the simulator."""

from collections.abc import Sequence

from msgspec.structs import replace

from hva.launch.session import Session
from hva.model.facts import CpuPlatform, GpuRuntime
from hva.model.hosts import fold_hosts
from hva.model.messages import DetectGpus, TryCpu
from hva.model.result import Result
from hva.runner.asking import ask_hosts

# A loader that crashes never says how many platforms it has.
_MOST_PLATFORMS = 4
_REASON_LIMIT = 240
_HOW_TO_GET_ONE = "install PoCL (pocl-opencl-icd on Debian and Ubuntu, pocl on Fedora, pocl-cpu from conda-forge)"


def find_stand_ins(session: Session, hosts: Sequence[str]) -> tuple[dict[str, GpuRuntime], list[str]]:
    """Returns each host's stand-in, and notes on why the simulator is one. A host where none works is given up."""
    found, failures = _try_cpus(session, hosts)
    lacking = {host: failures.get(host, "none is installed") for host in hosts if host not in found}
    # A run that names OpenCL has not asked for anything else.
    asked = [] if session.settings.backend else list(lacking)
    notes: dict[str, list[str]] = {}
    simulators = ask_hosts(session, DetectGpus("sim-cuda"), GpuRuntime, only=asked)
    for host, why in lacking.items():
        problem, simulator = f"no OpenCL runtime for the CPU works ({why})", simulators.get(host)
        if isinstance(simulator, GpuRuntime) and simulator.devices:
            found[host] = replace(simulator, no_gpu=True)
            notes.setdefault(f"{problem}, so the simulator stands in; for a real one, {_HOW_TO_GET_ONE}", []).append(
                host
            )
        else:
            lack = simulator.problem if isinstance(simulator, GpuRuntime) else simulator
            nor = f", and nor does the simulator ({lack.reason})" if lack else ""
            session.lose(host, f"nothing can stand in for a GPU: {problem}{nor}; {_HOW_TO_GET_ONE}")
    alone = len(session.settings.hosts_with_ranks) == 1
    return found, [note if alone else f"{fold_hosts(names)}: {note}" for note, names in notes.items()]


def _try_cpus(session: Session, hosts: Sequence[str]) -> tuple[dict[str, GpuRuntime], dict[str, str]]:
    """Returns the runtimes that work, and each host's first failure. A failure replaces the worker, so it may crash."""
    found: dict[str, GpuRuntime] = {}
    failures: dict[str, str] = {}
    for bundled in (True, False):
        left = [host for host in hosts if host not in found]
        for index in range(_MOST_PLATFORMS):
            answers = ask_hosts(session, TryCpu(CpuPlatform(bundled, index)), GpuRuntime | None, only=left)
            found |= {host: answer for host, answer in answers.items() if isinstance(answer, GpuRuntime)}
            failed = {host: answer for host, answer in answers.items() if isinstance(answer, Result)}
            failures = {host: " ".join(each.reason.split())[:_REASON_LIMIT] for host, each in failed.items()} | failures
            left = [host for host, each in failed.items() if each.synth != "timeout"]
    return found, failures
