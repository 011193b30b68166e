"""The limits that can stop a job, beside that on locked memory."""

from collections.abc import Iterator
from typing import NamedTuple

from hva.kit.faults import Fault
from hva.kit.host import Damage, Machine, causes, host_check
from hva.machine.system import CGROUPS, LIMITS, MAX_MAP_COUNT, cgroup_limit, is_real_root, soft_limits
from hva.model.units import GiB, MiB, format_size


class _Rule(NamedTuple):
    cause: str
    # With the limit in place of {}.
    words: str
    # No system's default is below this, and jobs don't fit: an error.
    least: int
    # Below this, a job may reach it: a warning.
    ample: float
    is_size: bool = False


# systemd's TasksMax of 4915 is the highest of the usual defaults.
_THREADS = _Rule("thread-limit-low", "may have {} processes and threads", 512, 4916)
_ULIMITS = {
    "open files": ("-n", _Rule("open-files-low", "may open {} files in each process", 512, 4097)),
    "processes": ("-u", _THREADS),
    # GPU drivers reserve addresses for all the memory of the host and its GPUs.
    "address space": ("-v", _Rule("memory-limit-low", "may map {} in each process", 64 * GiB, 4096 * GiB, True)),
    "data size": ("-d", _Rule("memory-limit-low", "may have {} of data in each process", 4 * GiB, 64 * GiB, True)),
    "stack size": ("-s", _Rule("stack-limit-unsafe", "gets {} of stack for each thread", MiB, 8 * MiB, True)),
    "file size": ("-f", _Rule("file-size-limited", "may write files of {}", GiB, 1024 * GiB, True)),
    "cpu time": ("-t", _Rule("cpu-time-limited", "is killed after {} s of CPU time", 3601, float("inf"))),
}
_MEMORY = _Rule("memory-limit-low", "may use {} of memory in all", GiB, 8 * GiB, True)
_MAPPINGS = _Rule("map-count-low", "may have {} memory mappings in each process", 8192, 65531)


def _lowered(name: str, value: int) -> Fault:
    def damage(machine: Machine) -> Damage:
        return Damage({LIMITS: f"Max {name} {value} {value}", "/proc/self/status": "Uid:\t1000"})

    damage.__name__ = f"low_limit_on_{name.replace(' ', '_')}"
    return causes(_ULIMITS[name][1].cause)(damage)


@causes("thread-limit-low")
def small_cgroup(machine: Machine) -> Damage:
    return Damage({f"{CGROUPS}/pids.max": "100"})


@causes("map-count-low")
def few_mappings(machine: Machine) -> Damage:
    return Damage({MAX_MAP_COUNT: "1000"})


@host_check("process", *(_lowered(name, 100) for name in _ULIMITS), small_cgroup, few_mappings)
def process_limits_leave_room_for_a_job(machine: Machine) -> None:
    """A rank has a socket for each peer and dozens of threads, and its GPU's driver maps all memory that there is."""
    machine.require(machine.gpus() or machine.rails(), "no GPU or ACTIVE RDMA port is in scope")
    soft = soft_limits(machine.root)
    for rule, limit, part, source in _limits(machine, soft):
        if limit < rule.ample:
            amount = format_size(int(limit)) if rule.is_size else int(limit)
            machine.report(rule.cause, part, f"a job {rule.words.format(amount)} ({source})", sure=limit < rule.least)
    if soft.get("stack size") == float("inf"):
        summary = "the stack is unlimited (ulimit -s), so glibc gives each thread only 2 MiB"
        machine.warn("stack-limit-unsafe", "ulimit -s", summary)
    machine.require_seen((flag for name, (flag, _) in _ULIMITS.items() if name not in soft), "ulimit")


def _limits(machine: Machine, soft: dict[str, float]) -> Iterator[tuple[_Rule, float, str, str]]:
    """Yields each limit that is known with its rule, its name and where it is set."""
    root = machine.root
    for name, (flag, rule) in _ULIMITS.items():
        if name in soft and not (name == "processes" and is_real_root(root)):
            yield rule, soft[name], f"ulimit {flag}", f"ulimit {flag}"
    if pids := cgroup_limit(root, "pids", "pids.max"):
        yield _THREADS, pids[0], "pids.max", pids[1]
    if memory := cgroup_limit(root, "memory", "memory.max", "memory.limit_in_bytes"):
        yield _MEMORY, memory[0], "memory.max", memory[1]
    if (mappings := root.number(MAX_MAP_COUNT)) is not None:
        yield _MAPPINGS, mappings, "vm.max_map_count", "vm.max_map_count"
