"""A hook's health status, and the line and exit code that each caller gets for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import Struct

from hva.views.text import one_line

# Stands for a check's id where a fault came from no check: only a whole run shows that it has gone.
WHOLE_RUN = "*"


class HealthStatus(Struct, frozen=True):
    # `unknown`: hva could not tell, for a reason that is no fault of the machine.
    state: Literal["healthy", "faulty", "unknown"]
    # For a fault, it starts with the part.
    message: str
    # The checks that met a fault, and the PCI addresses of the NICs at fault.
    failed: tuple[str, ...] = ()
    # The checks that passed or were waived on every device, with none left alone. Empty unless the run was complete.
    passed: tuple[str, ...] = ()
    # The GPUs that the runtime listed or that have a waiver, as a message names them.
    gpus: tuple[str, ...] = ()
    # The PCI addresses of the NICs that have an ACTIVE port or a waiver.
    nics: tuple[str, ...] = ()
    # hva's usual exit code for what kept it from telling.
    error_code: int = 4


def fitted(text: str, limit: int) -> str:
    """Returns one line of printable ASCII, so that a caller which cuts bytes or has no locale can't spoil it."""
    line = one_line(text).encode("ascii", "backslashreplace").decode()
    return line if len(line) <= limit else line[: limit - 3] + "..."


# Slurm sets it for every prolog and epilog, and not for the health check.
SCRIPT_CONTEXT = "SLURM_SCRIPT_CONTEXT"


@dataclass(frozen=True)
class Caller:
    timeout_s: float
    message_limit: int
    # It takes the node out of service at any exit code but 0.
    drains_on_error: bool = False
    # It passes the message through a shell's `eval`, between single quotes.
    evaluates_message: bool = False

    def line(self, answer: HealthStatus) -> str:
        text = f"not checked: {answer.message}" if answer.state == "unknown" else answer.message
        return fitted(text.replace("'", "") if self.evaluates_message else text, self.message_limit)

    def exit_code(self, answer: HealthStatus, error_code: int = 0) -> int:
        """Returns the hook's exit code.

        `error_code` is for trouble that came after the answer. Only a fault of the machine gives 1.
        """
        if answer.state == "faulty":
            return 1
        if self.drains_on_error:
            return 0
        return answer.error_code if answer.state == "unknown" else error_code


CALLERS = {
    "slurm": Caller(60, 200),
    "nhc": Caller(30, 200, drains_on_error=True, evaluates_message=True),
    "npd": Caller(5, 80),
}


def caller_of(name: str, environ: Mapping[str, str]) -> Caller:
    """Returns the caller of this name.

    Any name will do: a prolog with a typing error in it must not drain the cluster.
    """
    caller = CALLERS.get(name, CALLERS["slurm"])
    return replace(caller, drains_on_error=True) if environ.get(SCRIPT_CONTEXT) else caller
