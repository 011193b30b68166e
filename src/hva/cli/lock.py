"""`hva lock`: shows who holds this host's devices, and holds them for other work."""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing

import msgspec

from hva.agent.locks import DeviceLocks, holders_in
from hva.cli import streams
from hva.cli.flags import add_config_flags, add_fabric_flags, config_from
from hva.cli.parser import Once, Parser, whole_number
from hva.files.config import load_config
from hva.gate.devices import fabric_nics, locks_for
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.model.errors import OutputError, UsageError, near_misses
from hva.model.facts import HostFacts
from hva.model.occupancy import Devices
from hva.model.settings import Config, Settings
from hva.runner.commands import run_command
from hva.runner.discover import discover
from hva.runner.reserve import RunLocks, lock_folder
from hva.views.locks import describe_holders

_DESCRIPTION = """\
Runs of hva take turns on each GPU and NIC, across users.

  hva lock status                                     who holds what, and who waits
  hva lock run --purpose TEXT -- COMMAND...           hold every device while a command runs
  hva lock run --purpose TEXT --device 0,1 -- ...     or only these

An hva that the command starts shares the locks. The exit code is the command's, or 4 if the wait ran out."""


def main(argv: Sequence[str]) -> int:
    words = list(argv)
    own, command = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    arguments = _parser().parse(own)
    if arguments.action == "status":
        return _show_status(arguments)
    if not command:
        raise UsageError("hva lock run needs a command, after --")
    return _hold(arguments, command)


def _parser() -> Parser:
    parser = Parser("hva lock", _DESCRIPTION, usage="hva lock status|run [flags]")
    actions = parser.add_subparsers(
        dest="action", required=True, metavar="status|run", prog="hva lock", help="each has a --help of its own"
    )
    status = actions.add_parser(
        "status", usage="hva lock status [flags]", description="Shows who holds this host's devices, and who waits."
    )
    status.add_argument("--json", action="store_true", help="print the holders as JSON")
    add_config_flags(status.add_argument)

    usage = "hva lock run --purpose TEXT [flags] -- COMMAND..."
    add = actions.add_parser("run", description="Holds devices while a command runs.", usage=usage).add_argument
    add("--purpose", metavar="TEXT", required=True, help="the reason that waiting runs are shown")
    add(
        "--device",
        metavar="N[,...]",
        type=_ordinals,
        action=Once,
        help="these GPUs; with neither this nor --hca, every device",
    )
    add("--hca", metavar="NAME[,...]", type=lambda text: text.split(","), action=Once, help="these NICs")
    add("--allow-cpu", action="store_true", help="on a machine with no GPU, hold the OpenCL CPU device")
    add_fabric_flags(add)
    add_config_flags(add)
    return parser


def _ordinals(text: str) -> list[int]:
    return [whole_number(0, 65535)(item.strip()) for item in text.split(",")]


def _show_status(arguments: argparse.Namespace) -> int:
    folder = lock_folder(load_config(arguments.config, arguments.set))
    try:
        holders = holders_in(folder)
    except OSError as error:
        raise OutputError(f"{folder}: cannot read the lock folder: {error.strerror}") from None
    if arguments.json:
        streams.emit(msgspec.json.format(msgspec.json.encode(holders)))
    else:
        streams.emit("\n".join(describe_holders(holders, folder, time.time())))
    return 0


def _hold(arguments: argparse.Namespace, command: Sequence[str]) -> int:
    config = config_from(arguments)
    with interruptible() as loop, closing(DeviceLocks()) as locks:
        # Discovery's workers have ended before the command starts, so that none keeps a driver open.
        with Session(loop, Settings(config=config, allow_cpu=arguments.allow_cpu)) as session:
            [facts] = discover(session).facts.values()
        devices = _chosen(facts, config, arguments.device, arguments.hca)
        claims = RunLocks(loop, config, arguments.purpose)
        claims.wait(facts.name, devices, locks.take)
        for warning in claims.warnings if devices else [f"{facts.name} has no device to hold"]:
            streams.complain(f"warning: {warning}")
        try:
            return run_command(loop, command, claims.child_env)
        except OSError as error:
            streams.complain(f"{command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126


def _chosen(facts: HostFacts, config: Config, gpus: list[int] | None, hcas: list[str] | None) -> Devices:
    listed, known = range(len(facts.runtime.devices)), [nic.name for nic in facts.topology.nics]
    if gpus is None and hcas is None:
        return locks_for(facts, listed, fabric_nics(facts, config))
    nics = [hca.strip().partition(":")[0] for hca in hcas or ()]
    if absent := [ordinal for ordinal in gpus or () if ordinal not in listed]:
        raise UsageError(f"--device {absent[0]}: {facts.name} has {len(listed)} usable GPU(s)")
    if unknown := [name for name in nics if name not in known]:
        raise UsageError(f"--hca {unknown[0]}: {facts.name} has no such NIC{near_misses(unknown[0], known)}")
    return locks_for(facts, gpus or (), nics)
