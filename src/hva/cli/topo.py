"""`hva topo`: shows a machine's GPUs, NICs and the distances between them, from its files alone."""

import msgspec

from hva.cli import streams
from hva.cli.flags import add_config_flags, add_fabric_flags, add_sysroot_flag, config_from
from hva.cli.parser import Parser
from hva.machine.snapshot import open_sysroot
from hva.machine.topology import host_name, read_topology
from hva.model.facts import HostFacts
from hva.model.settings import Settings
from hva.placement.environment import affinity_of, environment_of
from hva.placement.ranks import place
from hva.placement.scope import expected_runtime
from hva.views.topology import describe

_DESCRIPTION = """\
Shows the GPUs, the RDMA ports and the distances between them. Loads no driver.

  hva topo
  hva topo --sysroot node7.tar.gz      a saved machine
  hva topo --json"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    config = config_from(arguments)
    machine = open_sysroot(arguments.sysroot)
    topology = read_topology(machine.root, machine.environ)
    facts = HostFacts(name=host_name(machine.root), topology=topology, runtime=expected_runtime(topology))
    if arguments.json:
        environment = environment_of(facts, place(facts, Settings(config=config), 0), affinity_of(facts, config))
        streams.emit(msgspec.json.format(msgspec.json.encode(environment)))
    else:
        streams.emit("\n".join(describe(facts, config)))
    return 0


def _parser() -> Parser:
    parser = Parser("hva topo", _DESCRIPTION, usage="hva topo [flags]")
    parser.add_argument("--json", action="store_true", help="print the report's `environment` object")
    for add_flags in (add_sysroot_flag, add_fabric_flags, add_config_flags):
        add_flags(parser.add_argument)
    return parser
