"""What one run of one check on one slot gave."""

from typing import Literal

from msgspec import Struct

from hva.model.metric import Metric
from hva.model.parts import Part

# `none`: the rank took no part. `na`: the check could not observe what it needs.
Outcome = Literal["pass", "fail", "skip", "none", "na"]
# Set when the harness had to make up the result, because the check delivered none.
Synth = Literal["", "crash", "timeout", "corrupt", "missing"]
# What ended a failed check: a wrong value, a failed driver call, the other rank, or any other exception.
FailedBy = Literal["comparison", "call", "partner", "exception"]
Severity = Literal["warning", "error"]
# `observed`: something was executed. `static`: it was read from the machine's state.
Evidence = Literal["observed", "static", "hypothesis", "refuted"]
# What is in flight until a new worker has started.
STARTING = "hva's own start"


class Finding(Struct, frozen=True, kw_only=True):
    """A statement about a part of the machine. One of severity `error` fails the gate."""

    part: str
    # The single parts that `part` names.
    parts: tuple[Part, ...] = ()
    cause: str
    severity: Severity
    evidence: Evidence
    summary: str
    remedy: str
    checks: tuple[str, ...] = ()
    # The command that shows it again. The report fills it in.
    repeat: str | None = None
    # What a repair ticket calls each device in `part`, such as `node7/mlx5_3: GUID a088:c203:0000:0003`.
    serials: tuple[str, ...] = ()


class Result(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    reason: str = ""
    rank: int = 0
    device: str = ""
    duration_ms: float = 0.0
    synth: Synth = ""
    # The signal that a crashed worker died of, and whether a worker outlived SIGKILL.
    signal: int = 0
    unkillable: bool = False
    failed_by: FailedBy | None = None
    # The driver call that failed or never returned, and the name of its error.
    call: str = ""
    error: str = ""
    # What the check and its drivers printed.
    output: str = ""
    findings: tuple[Finding, ...] = ()
    # Only a pass has any. `withheld` says why it lacks some or all.
    metrics: tuple[Metric, ...] = ()
    withheld: tuple[str, ...] = ()
    # The driver functions that it called, and what it compared with. The report has both once, in the check's entry.
    calls: tuple[str, ...] = ()
    oracles: tuple[str, ...] = ()
    # The shared libraries that its worker had mapped, if it measured. The report lists them once, for the whole run.
    libraries: tuple[str, ...] = ()
    # The GPUs and ports that it opened. The report counts them, under `exercised`.
    gpus: tuple[int, ...] = ()
    ports: tuple[str, ...] = ()
    # How often an injected fault took effect.
    faults_fired: int = 0
    # The second run of a failed check, in a fresh process.
    rerun: "Result | None" = None
