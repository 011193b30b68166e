"""The flags that say where the ranks run, and how they get there."""

import argparse
import os
import re
from typing import Any, get_args

from hva.cli.parser import Once, Parser, duration, whole_number
from hva.files.hosts import parse_hosts
from hva.model.errors import UsageError
from hva.model.hosts import fold_hosts
from hva.model.settings import FORWARDED_BY_DEFAULT, Launcher, LauncherKind

_MOST_RANKS = 1 << 20
# Each is a process. Eight GPUs in eight partitions each take 64.
_MOST_RANKS_OF_A_HOST = 1024
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\*?")
# The flags that only some launchers take.
_TAKEN_BY = {
    "--ssh-user": ["ssh"],
    "--forward-env": ["ssh"],
    "--no-forward-env": ["ssh"],
    "--remote-binary": ["ssh", "srun"],
    "--secret-file": ["external"],
}


def add_host_flags(parser: Parser) -> None:
    group = parser.add_argument_group("where")
    add = group.add_argument
    add("-n", "-np", "--np", metavar="N", type=whole_number(1, _MOST_RANKS), help="ranks; default: 1")
    add("-ppn", "--ppn", metavar="N", type=whole_number(1, _MOST_RANKS), help="ranks per host; default: spread evenly")
    add("-hosts", "--hosts", metavar="LIST", type=_hosts, action=Once, help="such as a,b or node[01-16] or @FILE")
    kinds = get_args(LauncherKind)
    add("--remote-launcher", metavar="HOW", choices=kinds, default="ssh", help="%(choices)s; default: %(default)s")
    add("--ssh-user", metavar="NAME", type=_word, help="default: what ssh would choose")
    add("--remote-binary", metavar="PATH", type=_word, help="hva on the other hosts; default: the same path as here")
    add_one = group.add_mutually_exclusive_group().add_argument
    add_one("--forward-env", metavar="LIST", type=_variables, help="the variables that ssh passes on, as NAME or NAME*")
    add_one("--no-forward-env", action="store_const", const=(), help="pass none on")
    add("--launch-timeout", metavar="TIME", type=duration, help="for the whole run; default: from the checks' limits")
    add(
        "--port", metavar="N", type=whole_number(0, 65535), default=0, help="where hosts dial back; default: a free one"
    )
    add("--secret-file", metavar="FILE", type=_word, help="what `hva --worker --join` must know to get in")


def hosts_from(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Raises UsageError."""
    hosts: tuple[str, ...] | None = arguments.hosts
    if arguments.remote_launcher != "srun":
        return hosts or ("localhost",)
    if not os.environ.get("SLURM_JOB_ID"):
        raise UsageError("--remote-launcher srun needs SLURM_JOB_ID: run hva under salloc or sbatch")
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    allocation = parse_hosts(nodes, "SLURM_JOB_NODELIST") if nodes else ()
    if hosts and allocation and (outside := set(hosts) - {*allocation, "localhost"}):
        raise UsageError(f"-hosts: {fold_hosts(outside)} is not in this job's allocation, {nodes}")
    if not hosts and not allocation:
        raise UsageError("--remote-launcher srun needs -hosts, because SLURM_JOB_NODELIST is not set")
    return hosts or allocation


def layout_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of Settings that these flags give. Raises UsageError."""
    launcher, hosts = _launcher_from(arguments), hosts_from(arguments)
    if len(hosts) > 1 and arguments.np is None:
        raise UsageError(f"several hosts need -n: for one rank on each, -n {len(hosts)}")
    ranks = arguments.np or 1
    per_host = arguments.ppn or -(-ranks // len(hosts))
    if per_host * len(hosts) < ranks:
        raise UsageError(f"-ppn {per_host} on {len(hosts)} host(s) leaves no room for -n {ranks}")
    if ranks >= len(hosts) and (idle := hosts[-(-ranks // per_host) :]):
        fix = f"give -n {per_host * len(hosts)}, or leave it out of -hosts"
        raise UsageError(f"-n {ranks} with {per_host} on each host leaves no rank for {fold_hosts(idle)}; {fix}")
    if (crowd := min(per_host, ranks)) > _MOST_RANKS_OF_A_HOST:
        raise UsageError(f"a host may have at most {_MOST_RANKS_OF_A_HOST} ranks, and these flags give it {crowd}")
    return {"ranks": ranks, "ranks_per_host": per_host, "hosts": hosts, "launcher": launcher}


def _launcher_from(arguments: argparse.Namespace) -> Launcher:
    kind = arguments.remote_launcher
    for flag, kinds in _TAKEN_BY.items():
        if kind not in kinds and getattr(arguments, flag[2:].replace("-", "_")) is not None:
            raise UsageError(f"{flag} is for --remote-launcher {' or '.join(kinds)}, not {kind}")
    if kind == "external" and not (arguments.port and arguments.secret_file):
        raise UsageError("--remote-launcher external needs --port and --secret-file, which the workers are given too")
    if arguments.secret_file == "-":
        raise UsageError("--secret-file needs a file here: only a worker reads it from standard input")
    if arguments.secret_file:
        from hva.agent.handshake import read_secret

        read_secret(arguments.secret_file)  # Now, so that a bad one leaves an earlier report alone.
    lists = arguments.forward_env, arguments.no_forward_env, FORWARDED_BY_DEFAULT
    return Launcher(
        kind=kind,
        ssh_user=arguments.ssh_user or "",
        remote_binary=arguments.remote_binary or "",
        forward_env=next(each for each in lists if each is not None),
        timeout_s=arguments.launch_timeout,
        port=arguments.port,
        secret_file=arguments.secret_file or "",
    )


def _hosts(text: str) -> tuple[str, ...]:
    return parse_hosts(text, "-hosts")


def _word(text: str) -> str:
    if not text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is empty, or not plain text")
    return text


def _variables(text: str) -> tuple[str, ...]:
    entries = tuple(entry.strip() for entry in text.split(",")) if text.strip() else ()
    for entry in entries:
        if not _VARIABLE.fullmatch(entry):
            raise argparse.ArgumentTypeError(f"{entry!r} is neither a variable's name nor the start of one and a *")
    return entries
