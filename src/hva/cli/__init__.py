"""The `hva` command: picks the module for the command, and turns its errors into exit codes."""

import gc
import os
import sys

# Each is a module of this package with `main(argv) -> int`. Without one of these words, the command is a run.
COMMANDS = {
    "fleet": "check many hosts and the fabric between them, and name the bad parts",
    "explain": "say what a check proves, or what a cause means and how to fix it",
    "topo": "show the GPUs, the RDMA ports and the distances between them",
    "snapshot": "save the files that hva reads, to replay this machine with --sysroot",
    "summarize": "show a saved report in brief, or in another format",
    "compare": "show the metrics of saved reports, or what changed since a baseline",
    "history": "follow each part over saved reports: what keeps failing, slows down or gathers errors",
    "ab": "measure two environments against each other, in interleaved pairs",
    "policy": "draft a policy from discovery runs",
    "prove": "show that each check fails under the faults that it declares",
    "selftest": "show that the harness reports crashes, hangs and failures",
    "gaps": "find the driver calls of a library that no check makes",
    "new": "write the skeleton of a check",
    "hook": "answer Slurm, NHC or node-problem-detector",
    "lock": "show who holds the devices, or hold them for other work",
    "completion": "print the completion script for a shell",
}


def main() -> int:
    argv = sys.argv[1:]
    if argv == ["--version"]:
        from hva.version import banner

        print(banner())
        return 0
    if not __debug__:
        _restart_with_assertions(argv)

    from hva.cli import streams
    from hva.model.errors import CommandError, LaunchError

    streams.prepare()
    command = argv.pop(0) if argv and argv[0] in COMMANDS else "worker" if "--worker" in argv else "run"
    try:
        code = _run(command, argv)
    except CommandError as error:
        streams.complain(str(error))
        code = error.exit_code
    except KeyboardInterrupt:
        streams.complain("interrupted")
        code = 1
    except (OSError, MemoryError, RuntimeError, ImportError) as error:
        if not (limit := _own_limit(error)):
            raise
        streams.complain(limit)
        code = LaunchError.exit_code
    streams.finish()
    return code


def _run(command: str, argv: list[str]) -> int:
    from importlib import import_module

    from hva.cli import streams
    from hva.cli.parser import HelpWanted

    gc.disable()  # Imports make many objects, and next to no garbage.
    if command == "run":
        from hva.launch.interrupts import postponed

        with postponed():
            import_module("hva.cli.run")
    module = import_module(f"hva.cli.{command}")
    gc.freeze()
    gc.enable()
    try:
        return int(module.main(argv))
    except HelpWanted as text:
        streams.emit(str(text))
        return 0


def _own_limit(error: Exception) -> str | None:
    from hva.agent.processes import own_limits
    from hva.diagnose.limits import limit_reached

    text = f"{type(error).__name__}: {error}"
    return (limit := limit_reached(own_limits(), text)) and f"{limit}, and ran out: {text}"


def _restart_with_assertions(argv: list[str]) -> None:
    """Restarts Python without `-O`, which turns `assert` off: a check made of asserts would pass on any machine."""
    os.environ.pop("PYTHONOPTIMIZE", None)
    os.execv(sys.executable, [sys.executable, "-m", "hva", *argv])
