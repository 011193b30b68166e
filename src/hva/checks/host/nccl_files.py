"""The topology and graph files that NCCL would load in place of its own search."""

import errno
import os
from typing import TYPE_CHECKING

from hva.kit.host import Damage, Machine, causes, host_check
from hva.kit.outcomes import NotCovered
from hva.machine.files import ABSENT, parse_number
from hva.machine.nccl_conf import libraries_for
from hva.machine.snapshot import OLDER_SNAPSHOT

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_TOPOLOGY, _GRAPH = "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"
_DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_TOPOLOGY_VERSIONS = {"nccl": 1, "rccl": 2}
_GPU_CLASSES, _NIC_CLASS = ("0x03", "0x12"), "0x02"
_OWN_FILE = "/hva-faults/graph.xml"


@causes("nccl-file-unreadable")
def absent_graph(machine: Machine) -> Damage:
    return Damage({_OWN_FILE: ABSENT, OLDER_SNAPSHOT: ABSENT}, {_GRAPH: _OWN_FILE})


@causes("nccl-file-malformed")
def graph_cut_short(machine: Machine) -> Damage:
    return Damage({_OWN_FILE: '<graphs version="1"><graph'}, {_GRAPH: _OWN_FILE})


@causes("nccl-file-of-another-machine")
def graph_with_another_gpu(machine: Machine) -> Damage:
    graph = '<graphs version="1"><graph><channel><gpu dev="fff"/></channel></graph></graphs>'
    return Damage({_OWN_FILE: graph}, {_GRAPH: _OWN_FILE})


@host_check("variables", absent_graph, graph_cut_short, graph_with_another_gpu)
def nccl_xml_files_describe_this_host(machine: Machine) -> None:
    """An image's files outlive the size of VM that they were made for, and NCCL believes them."""
    machine.require(machine.gpus(), "no GPU is in scope")
    unknown = []
    for setting, judge in ((_TOPOLOGY, _judge_topology), (_GRAPH, _judge_graph)):
        try:
            judge(machine)
        except NotCovered as gap:
            unknown.append(f"{setting}: {gap}")
    machine.require(not unknown, "; ".join(unknown))


def _load(machine: Machine, setting: str, top: str, versions: list[int]) -> "tuple[str, Element] | None":
    """Returns how messages name the file, and its top element, if NCCL would load any. Raises NotCovered."""
    named = setting in machine.environ
    path = machine.environ.get(setting, _DEFAULT_TOPOLOGY)
    who = machine.facts.topology.setting(setting) if named else f"{path}, NCCL's default for {setting},"
    machine.require(path.startswith("/") or not path, f"{path} depends on the folder in which the job starts")
    if code := machine.root.errno(path) if path else errno.ENOENT:
        machine.require(not machine.root.exists(OLDER_SNAPSHOT), "the snapshot doesn't have the file")
        if setting == _GRAPH:
            machine.error("nccl-file-unreadable", setting, f"{who} can't be read: {os.strerror(code)}")
        elif path and (named or code != errno.ENOENT):
            machine.warn("nccl-file-unreadable", setting, f"{who} can't be read: {os.strerror(code)}")
        return None
    from hva.machine.nccl_xml import MAX_XML_BYTES, parse_xml

    content = machine.root.raw(path) or b""
    machine.require(len(content) <= MAX_XML_BYTES, f"{path} is above {MAX_XML_BYTES >> 20} MiB")
    try:
        element = parse_xml(content)
    except ValueError as error:
        machine.error("nccl-file-malformed", setting, f"{who} is refused by NCCL: {error}")
        return None
    if element is None or element.tag != top:
        machine.warn("nccl-file-malformed", setting, f"{who} has no <{top}> element, so it has no effect")
    elif parse_number(element.get("version")) not in versions:
        summary = f"{who} has version {element.get('version', 'none')[:20]}, and this library needs {versions[0]}"
        machine.error("nccl-file-malformed", setting, summary)
    else:
        machine.note(path)
        return who, element
    return None


def _judge_topology(machine: Machine) -> None:
    """Judges NCCL's topology file.

    NCCL drops the entries of devices that the host lacks, and asks sysfs about those that the file lacks.
    """
    versions = [_TOPOLOGY_VERSIONS[library] for library in libraries_for(machine.gpus())]
    if not (loaded := _load(machine, _TOPOLOGY, "system", versions)):
        return
    from hva.machine.nccl_xml import pci_classes

    who, classes = loaded[0], pci_classes(loaded[1])
    gpus, nics = [gpu.bdf for gpu in machine.gpus()], [rail.nic.bdf for rail in machine.rails() if rail.nic.bdf]
    unlisted = [bdf for bdf in gpus if bdf not in classes]
    if mistaken := [bdf for bdf in gpus if classes.get(bdf) and not classes[bdf].startswith(_GPU_CLASSES)]:
        summary = f"{who} has another kind of device, of class {classes[mistaken[0]][:20]}, at GPU {mistaken[0]}"
        machine.error("nccl-file-of-another-machine", _TOPOLOGY, summary)
    elif unlisted and (unlisted != gpus or any(each.startswith(_GPU_CLASSES) for each in classes.values())):
        summary = f"{who} lacks {len(unlisted)} of this host's {len(gpus)} GPU(s), such as {unlisted[0]}"
        machine.warn("nccl-file-of-another-machine", _TOPOLOGY, summary)
    elif nics and classes.keys().isdisjoint(nics) and any(each.startswith(_NIC_CLASS) for each in classes.values()):
        summary = f"{who} has none of this host's NICs, such as {nics[0]}"
        machine.warn("nccl-file-of-another-machine", _TOPOLOGY, summary)


def _judge_graph(machine: Machine) -> None:
    """Judges NCCL's graph file.

    A channel must pass through each GPU that the job has on this host, and through no other.
    """
    if _GRAPH not in machine.environ or not (loaded := _load(machine, _GRAPH, "graphs", [1])):
        return
    from hva.machine.nccl_xml import graph_of

    who, graph = loaded[0], machine.require(graph_of(loaded[1]), "the graph goes by ranks, or spans hosts")
    # A graph has the numbers of the vendor's management library, which heeds a container but no mask.
    numbered = [each for each in machine.devices if each.gpu and each.withheld_by in (None, *machine.environ)]
    numbered.sort(key=lambda each: each.bdf or "")
    ours, nics = {number for number, each in enumerate(numbered) if not each.withheld_by}, len(machine.rails())
    if graph.gpus and graph.gpus != ours:
        summary = f"{who} is for GPU(s) {_listed(graph.gpus)}, and {_listed(ours)} are in scope"
        machine.error("nccl-file-of-another-machine", _GRAPH, summary)
    # NCCL numbers the NICs that it makes of two ports after the others.
    elif nics and (len(graph.nics) > nics or max(graph.nics, default=0) >= 2 * nics):
        summary = f"{who} is for NIC(s) {_listed(graph.nics)}, and {nics} are in scope"
        machine.report("nccl-file-of-another-machine", _GRAPH, summary, sure=bool(machine.fabric.needed))


def _listed(numbers: set[int]) -> str:
    return ", ".join(map(str, sorted(numbers)[:16])) + (", ..." if len(numbers) > 16 else "")
