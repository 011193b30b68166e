"""Drains and resumes this node in Slurm. The node's reason is all that hva remembers of a drain."""

import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass

from hva.hooks.status import WHOLE_RUN, HealthStatus, fitted
from hva.model.errors import LaunchError

# Slurm's database keeps 255 bytes, and Slurm may append to ours.
_REASON_LIMIT = 200
_CHECKS_LIMIT = 100
# Nothing that scontrol would take for several nodes.
_ONE_NODE = re.compile(r"(?!all$)[a-z0-9][\w.-]*", re.ASCII | re.IGNORECASE)
_PLAIN_ID = re.compile(r"[\w.:*-]+", re.ASCII)
_ADDRESS = re.compile(r"(?:[0-9a-f]+:)+[0-9a-f]+\.[0-7]", re.IGNORECASE)
# Slurm appends these while a node reboots or is off. Whatever a person appends makes the drain theirs.
_SLURMS_WORDS = "reboot issued|reboot complete|reboot timed out|Not responding|ResumeTimeout reached"
_OUR_REASON = re.compile(rf"hva: (?P<fault>.*) \[(?P<checks>[\w.:*,-]+)\](?: : (?:{_SLURMS_WORDS}))*")
_USUAL_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/slurm/bin")


@dataclass(frozen=True)
class NodeState:
    # Such as IDLE and DRAIN.
    flags: frozenset[str]
    reason: str
    gpus_allocated: bool

    @property
    def drained(self) -> bool:
        return "DRAIN" in self.flags

    @property
    def drained_by(self) -> list[str]:
        """Returns the checks and devices that hva drained the node for; none if hva has not drained it."""
        match = _OUR_REASON.fullmatch(self.reason) if self.drained else None
        return match["checks"].split(",") if match else []

    @property
    def gpu(self) -> str | None:
        """Returns the address of the GPU that the reason starts with."""
        match = re.match(rf"hva: GPU ({_ADDRESS.pattern})", self.reason, re.IGNORECASE)
        return match[1] if match else None


class Node:
    """Each method raises LaunchError, and is over by its deadline: scontrol hangs while the controller is away."""

    def __init__(self, scontrol: str | None) -> None:
        self.name = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
        self._scontrol = scontrol or "scontrol"

    def state(self, deadline: float) -> NodeState:
        shown = self._run(deadline, "--details", "show", "node", self.name)
        if not (state := re.search(r"^ +State=(\S+)", shown, re.MULTILINE)):
            raise LaunchError(f"scontrol shows no state of {self.name}")
        reason = re.search(r"^ +Reason=(.*?)(?: \[[^\s\]]*@[^\]\n]*\])?\n(?= {3}[A-Z]\w*=|\n|\Z)", shown, re.M | re.S)
        used = re.search(r"^ +GresUsed=(.*)", shown, re.MULTILINE)
        flags = frozenset(re.findall(r"\w+", state[1]))
        return NodeState(flags, reason[1] if reason else "", counts_a_gpu(used[1] if used else ""))

    def drain(self, answer: HealthStatus, deadline: float) -> str:
        """Returns what it did."""
        state = self.state(deadline)
        if (state.drained or state.reason) and not state.drained_by:
            return f"{self.name} is already out of service, and keeps its reason: {state.reason}"
        reason = reason_for(answer, state.drained_by)
        if state.drained_by and state.reason.endswith(reason[reason.rindex(" [") :]):
            return f"{self.name} stays drained"
        if state.gpu and state.gpu not in answer.message:
            reason = reason_for(answer, [*state.drained_by, state.gpu])
        self._run(deadline, "update", f"NodeName={self.name}", "State=DRAIN", f"Reason={reason}")
        return f"drained {self.name}"

    def resume(self, answer: HealthStatus, deadline: float) -> str | None:
        """Returns what it did, or why it did nothing to a node that hva had drained."""
        state = self.state(deadline)
        if not state.drained_by:
            return None
        if held_by := why_not_resume(state, answer):
            return f"{self.name} stays drained: {held_by}"
        # Unlike RESUME, this takes back the drain and nothing else.
        self._run(deadline, "update", f"NodeName={self.name}", "State=UNDRAIN")
        return f"resumed {self.name}"

    def _run(self, deadline: float, *words: str) -> str:
        if not _ONE_NODE.fullmatch(self.name):
            raise LaunchError(f"{self.name!r} is not the name of one node; set SLURMD_NODENAME")
        folders = os.pathsep.join((*os.get_exec_path(), *_USUAL_FOLDERS))
        if not (program := shutil.which(self._scontrol, path=folders)):
            raise LaunchError(f"cannot find {self._scontrol}; give --scontrol")
        limit_s = max(deadline - time.monotonic(), 0)
        try:
            done = subprocess.run(
                [program, *words], stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s, check=False
            )
        except subprocess.TimeoutExpired:
            raise LaunchError(f"scontrol did not answer within {limit_s:.1f} s") from None
        except OSError as error:
            raise LaunchError(f"cannot run {program}: {error.strerror}") from None
        if done.returncode:
            raise LaunchError(f"scontrol failed: {(done.stderr or done.stdout).decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace")


def counts_a_gpu(gres: str) -> bool:
    """Tells whether a list such as `gpu:h100:2(IDX:0,3),shard:(null):0(0/8)` counts any GPU."""
    items = [item.strip().split(":") for item in re.sub(r"\(.*?\)", "", gres).split(",")]
    return any(item[0] in ("gpu", "shard", "mps") and item[-1] != "0" for item in items)


def reason_for(answer: HealthStatus, earlier: list[str]) -> str:
    """Returns the drain reason. It ends with the checks that must pass again, from now and from an earlier drain."""
    checks = [each if _PLAIN_ID.fullmatch(each) else WHOLE_RUN for each in (*earlier, *answer.failed)]
    checks = list(dict.fromkeys(checks))
    while len(",".join(checks)) > _CHECKS_LIMIT:
        # The whole level stands for any check, and for no device.
        kept = sorted((each for each in checks if each != WHOLE_RUN), key=lambda each: not _ADDRESS.fullmatch(each))
        checks = [*kept[:-1], WHOLE_RUN]
    ending = f" [{','.join(checks)}]"
    return fitted(f"hva: {answer.message}", _REASON_LIMIT - len(ending)) + ending


def why_not_resume(state: NodeState, answer: HealthStatus) -> str | None:
    if held := sorted(flag for flag in state.flags if flag.startswith(("DOWN", "FAIL", "REBOOT", "INVAL"))):
        return f"it is {held[0]}"
    devices = [each for each in state.drained_by if _ADDRESS.fullmatch(each)]
    if unproven := [check for check in state.drained_by if check not in (*answer.passed, *devices)]:
        what = "the whole quick level" if unproven[0] == WHOLE_RUN else unproven[0]
        return f"{what} has not passed on every device"
    # A check passes on the devices that are left, too.
    present = {each.removeprefix("GPU ").lower() for each in (*answer.gpus, *answer.nics)}
    if state.gpu and state.gpu.lower() not in present:
        return f"GPU {state.gpu} is not among the GPUs that were checked"
    if gone := [each for each in devices if each.lower() not in present]:
        return f"the device at {gone[0]} is gone, or has no ACTIVE port"
    return None
