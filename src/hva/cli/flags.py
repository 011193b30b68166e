"""The flags that the commands which run checks share, and the settings that are made from them."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

from hva.cli.expect import add_expect_flag
from hva.cli.parser import Once, Parser, duration, whole_number
from hva.files.config import load_config
from hva.files.hosts import parse_hosts
from hva.files.storage import read_input, valid_utf8
from hva.gate.selection import backend_of
from hva.machine.snapshot import open_once
from hva.model.errors import UsageError
from hva.model.hosts import fold_hosts
from hva.model.settings import (
    FORWARDED_BY_DEFAULT,
    Backend,
    Config,
    Launcher,
    LauncherKind,
    Settings,
    SiteFile,
)
from hva.model.units import KiB, parse_size

T = TypeVar("T")

_LEAST_MAX_BYTES = 4 * KiB
_SEED = whole_number(0, (1 << 63) - 1)

_MOST_RANKS = 1 << 20
# Each rank is a process. Eight GPUs in eight partitions each take 64.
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


def add_shared_flags(parser: Parser) -> None:
    add_selection_flags(parser.add_argument_group("which checks").add_argument)

    add = parser.add_argument_group("on what").add_argument
    add_backend_flags(add)
    add("--allow-busy", action="store_true", help="measure, and run disruptive checks, on a GPU that others use")
    add("--device", metavar="N[,...]", action=Once, help="the GPU of all ranks, or of each local rank")
    add("--hca", metavar="NAME[,...]", action=Once, help="the NIC of all ranks or of each, as NAME or NAME:PORT")
    add("--gid", metavar="N[,...]", action=Once, help="the GID index of all ranks, or of each local rank")
    add_fabric_flags(add)
    add_expect_flag(add)
    add_sysroot_flag(add)

    add_host_flags(parser)

    add = parser.add_argument_group("how").add_argument
    add("--max-bytes", metavar="SIZE", type=_size, help="scale every size down to this, such as 1MiB")
    add("--seed", metavar="N", type=_SEED, help="repeat a run's data patterns")
    add_config_flags(add)


def add_selection_flags(add: Callable[..., object]) -> None:
    add("--filter", metavar="GLOB", action=Once, help="only ids that match")
    add(
        "--filter-category",
        metavar="GLOB",
        action=Once,
        help="only categories that match; gpu/* is any back end",
    )
    add_checks_flag(add)


def add_checks_flag(add: Callable[..., object], meaning: str = "add the checks in this file") -> None:
    add("--checks", metavar="FILE.py", action="append", default=[], help=meaning)


def add_backend_flags(add: Callable[..., object]) -> None:
    add("--backend", metavar="NAME", choices=get_args(Backend), help="%(choices)s; default: detected")
    add(
        "--allow-cpu",
        action="store_true",
        help="on a machine with no GPU, check an OpenCL CPU device, or else the simulator",
    )


def add_policy_flag(add: Callable[..., object]) -> None:
    add("--policy", metavar="FILE", help="the checks that must pass; default: this platform's, or discovery")


def add_fabric_flags(add: Callable[..., object]) -> None:
    add("--nics", metavar="LIST", action=Once, help="the NICs that are the fabric; default: from NCCL_IB_HCA, or all")
    add("--ignore-nics", metavar="LIST", action=Once, help="the NICs that are not part of the fabric")


def add_config_flags(add: Callable[..., object]) -> None:
    add("--config", metavar="FILE.toml", action=Once, help="read tunables, such as time limits")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="set one tunable")


def add_sysroot_flag(add: Callable[..., object]) -> None:
    add("--sysroot", metavar="DIR|ARCHIVE", help="read a snapshot, or a tree with sys/ and proc/, not this machine")


def config_from(arguments: argparse.Namespace, more: Sequence[str] = ()) -> Config:
    """Builds the tunables from the fabric and config flags. Raises UsageError."""
    lists = {"nics": arguments.nics, "ignore_nics": arguments.ignore_nics}
    assignments = [*arguments.set, *(f"{key}={names}" for key, names in lists.items() if names is not None)]
    return load_config(arguments.config, [*assignments, *more])


def local_settings(
    arguments: argparse.Namespace, command: Sequence[str], seed: int | None = None, **more: Any
) -> Settings:
    """Builds settings from the flags that a hook has too, and reads the files that they name. Raises UsageError."""
    config = config_from(arguments, arguments.expect)
    names = (assignment.partition("=")[0].strip() for assignment in arguments.set)
    bounds = tuple(name for name in names if name.startswith(("floors.", "ceilings.")))
    if bounds and more.get("kind", "func") == "func":
        raise UsageError(f"--set {bounds[0]} needs measurements, which only a run with --kind perf or all takes")
    return Settings(
        command=tuple(valid_utf8(word) for word in command),
        config=config,
        typed_bounds=bounds,
        site_files=site_files(arguments.checks),
        filter_id=arguments.filter,
        filter_category=arguments.filter_category,
        backend=backend_of(arguments.backend, arguments.filter_category),
        seed=_default_seed() if seed is None else seed,
        **{"allow_cpu": arguments.allow_cpu, **more},
    )


def settings_from(arguments: argparse.Namespace, command: Sequence[str], **more: Any) -> Settings:
    """Builds settings from the flags of `add_shared_flags`. Raises UsageError."""
    layout = layout_from(arguments)
    per_host = layout["ranks_per_host"]
    index = whole_number(0, 65535)
    return local_settings(
        arguments,
        command,
        sysroot=_saved_machine(arguments),
        allow_busy=arguments.allow_busy,
        max_bytes=arguments.max_bytes,
        devices=_per_rank("--device", arguments.device, "ACCEPT_DEVICE", index, per_host),
        hcas=_per_rank("--hca", arguments.hca, "ACCEPT_HCA", _name, per_host),
        gids=_per_rank("--gid", arguments.gid, "ACCEPT_IB_GID_INDEX", index, per_host),
        seed=arguments.seed,
        **layout | more,
    )


def site_files(paths: Sequence[str]) -> tuple[SiteFile, ...]:
    return tuple(SiteFile(path, read_input(path, "checks file")) for path in dict.fromkeys(paths))


def _default_seed() -> int:
    try:
        return _SEED(text) if (text := os.environ.get("HVA_SEED")) else int.from_bytes(os.urandom(3), "big")
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"HVA_SEED: {error}") from None


def _size(text: str) -> int:
    """Parses a size and rounds it down to pages, so that a scaled size keeps the alignment of the original."""
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not _LEAST_MAX_BYTES <= size < 1 << 62:
        raise argparse.ArgumentTypeError(f"{text!r} is out of range; the minimum is 4KiB")
    return size - size % _LEAST_MAX_BYTES


def _saved_machine(arguments: argparse.Namespace) -> str | None:
    """Opens it now, so that a bad one is a usage error."""
    path: str | None = arguments.sysroot
    if path is not None:
        if arguments.backend or arguments.hosts:
            raise UsageError("--sysroot names the one machine to judge, so --backend and -hosts can't go with it")
        if not path.isprintable():
            raise UsageError(f"--sysroot {path!r}: the path has characters that a report can't hold")
        open_once(path)
    return path


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("a name is empty")
    return text


def _per_rank(flag: str, text: str | None, variable: str, parse: Callable[[str], T], per_host: int) -> tuple[T, ...]:
    if text is None:
        flag, text = variable, os.environ.get(variable) or None
    try:
        values = () if text is None else tuple(parse(item.strip()) for item in text.split(","))
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{flag}: {error}") from None
    if len(values) not in (0, 1, per_host):
        raise UsageError(f"{flag} has {len(values)} values; give one, or one for each of the {per_host} local rank(s)")
    return values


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
    add_one("--no-forward-env", action="store_const", const=(), help="pass no variables on")
    add("--launch-timeout", metavar="TIME", type=duration, help="for the whole run; default: from the checks' limits")
    add("--port", metavar="N", type=whole_number(0, 65535), default=0, help="the port for hosts; default: a free one")
    add("--secret-file", metavar="FILE", type=_word, help="the secret that each `hva --worker --join` must have")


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
    """Returns the fields of Settings that these flags give. Raises UsageError."""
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
            raise argparse.ArgumentTypeError(f"{entry!r} is neither a variable's name nor a prefix such as NCCL_*")
    return entries
