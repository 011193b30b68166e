"""`hva --worker`: this host's supervisor, for a launcher elsewhere."""

import argparse
import math
import os
import socket
import time
from collections.abc import Sequence

from hva.agent.supervisor import supervise
from hva.cli.parser import Parser, duration, whole_number
from hva.model.errors import LaunchError, UsageError

_DESCRIPTION = """\
Runs this host's ranks for a launcher. With ssh and srun the launcher starts it. With mpirun or Kubernetes:

  hva -n 2 -hosts a,b --remote-launcher external --port 7471 --secret-file key      once
  hva --worker --join head:7471 --secret-file key                                   on a, and on b

Exit 0: the launcher has finished with it, whatever the verdict. Exit 4: it was never accepted, or was cut off."""

# The launcher's pod or job may be scheduled well after ours.
_DIAL_PATIENCE_S = 600


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva --worker", _DESCRIPTION, usage="hva --worker [flags]")
    add = parser.add_argument
    add("--worker", action="store_true", help=argparse.SUPPRESS)
    add("--join", metavar="HOST:PORT", type=_address, help="connect to the launcher; default: use stdin and stdout")
    add("--secret-file", metavar="FILE", help="the launcher's secret; - reads it from stdin")
    add("--name", metavar="HOST", help="this host in the launcher's -hosts; default: its Slurm or host name")
    add("--deadline-sec", metavar="TIME", type=duration, default=math.inf, help="stop after this time; default: never")
    arguments = parser.parse(argv)
    deadline = time.monotonic() + arguments.deadline_sec
    if bool(arguments.join) != bool(arguments.secret_file):
        raise UsageError("--join and --secret-file must be given together")
    if not arguments.join and os.isatty(0):
        raise UsageError("--worker needs --join HOST:PORT and --secret-file FILE (see hva --worker --help)")
    descriptors = _dial(arguments) if arguments.join else (os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if problem := supervise(descriptors, deadline):
        raise LaunchError(problem)
    return 0


def _dial(arguments: argparse.Namespace) -> tuple[int, int]:
    from hva.agent.handshake import dial, read_secret

    name = arguments.name or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    patience_s = min(arguments.deadline_sec, _DIAL_PATIENCE_S)
    descriptor = dial(arguments.join, read_secret(arguments.secret_file), name, patience_s).detach()
    return descriptor, descriptor


def _address(text: str) -> tuple[str, int]:
    """Parses HOST:PORT. In a job step, an empty host means the one that srun runs on."""
    host, colon, port = text.rpartition(":")
    host = host.strip("[]") or os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
    if not colon or not host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host, whole_number(1, 65535)(port)
