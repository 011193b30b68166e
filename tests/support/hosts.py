"""What the tests of runs on several hosts share."""

import os
import socket
from contextlib import contextmanager

SECRET = "0123456789abcdef-not-to-be-seen"
SYN2 = ("-n", 2, "--filter", "syn2_*")
SYN2_COUNTS = {"passed": 2, "failed": 2, "skipped": 0, "not_applicable": 0}

# Each rank of `hanging` writes its host and the pids of its supervisor, template, worker and daemon to the beacon.
_HANGING = """
    import os, signal
    from hva import check
    from hva.kit.trial import Trial

    @check(category="site/x")
    def finished(): ...

    @check(category="site/x", timeout_s=600)
    def hanging(trial: Trial):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if child := os.fork():
            supervisor = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
            line = f"{trial.slot.host} {supervisor} {os.getppid()} {os.getpid()} {child}\\n"
            os.write(os.open(BEACON, os.O_WRONLY), line.encode())
        else:
            os.setsid()
        signal.pause()
"""


def hanging_checks(hva):
    """The flags that select them."""
    source = _HANGING.replace("BEACON", repr(str(hva.folder / "beacon")))
    return "--checks", hva.write("site.py", source), "--filter-category", "site/*"


def secret_file(folder, secret=SECRET, name="secret"):
    path = folder / name
    path.touch(0o600)
    path.write_text(f"{secret}\n")
    return path


@contextmanager
def free_port():
    """It stays ours, but for a server that sets SO_REUSEADDR. Until one does, it refuses connections."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def external(folder, port):
    """The launcher's flags, and a worker's."""
    shared = "--secret-file", secret_file(folder)
    launcher = "--remote-launcher", "external", "--port", port, "--set", "listen_address=127.0.0.1", *shared
    return launcher, ("--worker", "--join", f"127.0.0.1:{port}", *shared)


def stand_in_program(folder, name, script):
    """The environment in which this shell script is found as `name`."""
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
