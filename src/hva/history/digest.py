"""Takes from a report only what a history needs. Most of a report's bytes are passes, which are never decoded."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from hva.files.saved import parse_report, with_typed_parts
from hva.history.blame import Blame, blame_in
from hva.measure import perf_keys
from hva.measure.by_part import RANK, SWEEP_BANDWIDTH, Parts, whole_card
from hva.measure.outcomes import failed_ranks, results_tell_all
from hva.model.environment import Environment, unpack_nodes
from hva.model.errors import UsageError
from hva.model.facts import Placement
from hva.model.fleet import HOST_MEMORY_CHECK, PAIR_CHECKS, SweepFigures
from hva.model.inventory import Inventory
from hva.model.metric import OWN_UNITS
from hva.model.parts import Part
from hva.model.report import (
    SCHEMA_VERSION,
    VERDICT_ID,
    Entry,
    Harness,
    Launch,
    Node,
    PerfValue,
    Report,
    Status,
    Summary,
)
from hva.model.result import Finding, Result
from hva.model.settings import CheckClass

# Whole cards, or other parts without members.
Place = tuple[Part, ...]


class Quantity(NamedTuple):
    """What a figure measures. Only the figures of one quantity are compared."""

    check: str
    name: str
    size: int | None
    unit: str
    stand_in: str
    # The same name may stand for another method in ROCm's suite, or with a CPU device's threads kept together.
    method: Literal["", "flat", "one CPU"] = ""
    higher_is_better: bool = True


class Readings(NamedTuple):
    places: list[Place]
    values: list[float]
    # By its index, each value that the flat keys give otherwise than the results. One of the two was edited.
    restated: dict[int, float]


class Digest(NamedTuple):
    started: str | None
    stopped: str | None
    simulated: bool
    hosts: Inventory
    # The checks that ran.
    checks: frozenset[str]
    blame: list[Blame]
    figures: dict[Quantity, Readings]
    # A hash. With the rest, it tells two runs from two copies of one.
    durations: int


class _Receipt(Struct, gc=False):
    device: str = ""
    span: str | None = None
    stand_in: str = ""
    one_cpu: bool = False
    higher_is_better: bool | None = None


class _Metric(Struct, gc=False):
    name: str
    unit: str
    median: float | None
    size: int | None = None
    receipt: _Receipt | None = None

    @property
    def higher_is_better(self) -> bool | None:
        told = self.receipt.higher_is_better if self.receipt else None
        return OWN_UNITS.get(self.unit) if told is None else told


class _Measured(Struct, gc=False):
    rank: int = 0
    device: str = ""
    metrics: tuple[_Metric, ...] = ()
    # It was made from the flat keys.
    flat: bool = False


class _Row(Struct, gc=False, kw_only=True):
    id: str
    category: str
    check_class: CheckClass = field(name="class")
    topology: Literal["single", "two_node"]
    status: Status
    reason: str | None = None
    note: str | None = None
    synth: str | None = None
    duration_ms: float | None = None
    gate_fail: bool = False
    waived: bool = False
    reduced_from: Raw = Raw(b"{}")
    perf: Raw = Raw(b"{}")
    results: Raw = Raw(b"[]")


class _Node(Struct, gc=False):
    host: str
    rank: int
    environment: int | Environment
    topology: Placement


class _Document(Struct, kw_only=True):
    schema_version: str
    harness: Harness
    launch: Launch
    summary: Summary
    tests: list[_Row]
    started: str | None = None
    stopped: str | None = None
    duration_s: float | None = None
    seed: int | None = None
    simulated: bool = False
    findings: tuple[Finding, ...] = ()
    fleet: SweepFigures | None = None
    sweep: SweepFigures | None = None
    inventory: Inventory = {}
    nodes: list[_Node] = []
    environments: list[Environment] = []
    device_ids: dict[str, object] = {}


_DOCUMENT = msgspec.json.Decoder(_Document)
_RESULTS = msgspec.json.Decoder(tuple[Result, ...])
_MEASURED = msgspec.json.Decoder(tuple[_Measured, ...])
_PERF = msgspec.json.Decoder(dict[str, PerfValue])
_RAW_PERF = msgspec.json.Decoder(dict[str, Raw])
_VALUE = msgspec.json.Decoder(PerfValue)
# Most reports have the same checks.
_shared = lru_cache(maxsize=16)(frozenset[str])
_BY_RANK = msgspec.json.Decoder(dict[str, str])


class Digester:
    """Keeps the parts that it has named, since a fleet's reports repeat them."""

    def __init__(self) -> None:
        self._places: dict[object, dict[str, Place]] = {}
        # Each host's packed environment and ids as last seen, and the whole environment that they give.
        self._unpacked: dict[str, tuple[object, Environment]] = {}

    def digest(self, data: bytes, path: str) -> Digest:
        """Raises UsageError for what is no report. Only what the fast reader refuses goes through the careful one."""
        try:
            if (document := _DOCUMENT.decode(data)).schema_version == SCHEMA_VERSION:
                return self._digest(document)
        except (ValueError, RecursionError):
            pass
        mended = msgspec.json.encode(parse_report(data, path))
        try:
            return self._digest(_DOCUMENT.decode(mended))
        except ValueError as error:
            raise UsageError(f"{path}: not a valid report: {error}") from None

    def _digest(self, document: _Document) -> Digest:
        nodes = self._nodes_of(document)
        rows = [row for row in document.tests if row.status in ("pass", "fail") and row.id != VERDICT_ID]
        failed = (_entry(row, nodes) for row in rows if row.status == "fail")
        report = Report(
            harness=document.harness,
            mode="gate",
            filtered=False,
            launch=document.launch,
            summary=document.summary,
            findings=document.findings,
            inventory=document.inventory,
            nodes=tuple(nodes.values()),
            tests=tuple(entry for entry in failed if entry.results),
        )
        parts = Parts(with_typed_parts(report))
        ran = [row.id for row in rows if row.synth != "missing"] + [entry.id for entry in report.tests]
        return Digest(
            document.started,
            document.stopped,
            document.simulated,
            parts.hosts,
            _shared(tuple(ran)),
            blame_in(parts),
            self._figures(document, parts, nodes),
            hash((document.seed, document.duration_s, *(row.duration_ms for row in rows))),
        )

    def _nodes_of(self, document: _Document) -> dict[int, Node]:
        """Returns the nodes by rank. A host's ranks all get the environment of its first."""
        whole: dict[str, Environment] = {}
        for node in document.nodes:
            if node.host not in whole:
                own = node.environment
                whole[node.host] = own if isinstance(own, Environment) else self._unpack(document, node.host, own)
        return {node.rank: Node(node.host, node.rank, whole[node.host], node.topology) for node in document.nodes}

    def _unpack(self, document: _Document, host: str, index: int) -> Environment:
        shared, ids = document.environments[index : index + 1], document.device_ids.get(host, {})
        if host not in self._unpacked or self._unpacked[host][0] != (shared, ids):
            packed = {"environments": shared, "device_ids": {host: ids}, "nodes": [{"host": host, "environment": 0}]}
            self._unpacked[host] = (shared, ids), unpack_nodes(packed)["nodes"][0]["environment"]
        return self._unpacked[host][1]

    def _figures(self, document: _Document, parts: Parts, nodes: dict[int, Node]) -> dict[Quantity, Readings]:
        """Returns the most telling size of each metric: the largest of a rate, and the smallest of a time."""
        found: dict[tuple[Any, ...], Readings] = defaultdict(lambda: Readings([], [], {}))
        known: dict[str, dict[str, Place]] = {}

        def place_of(rank: int, device: str) -> Place:
            host = nodes[rank].host
            if (places := known.get(host)) is None:
                addresses = tuple((gpu.hip_ordinal, gpu.bdf) for gpu in nodes[rank].environment.gpu_devices)
                places = known[host] = self._places.setdefault((host, addresses), {})
            if (place := places.get(device)) is None:
                place = places[device] = tuple(map(whole_card, parts.named(rank, device).leaves))
            return place

        sweep = document.fleet or document.sweep or SweepFigures()
        ranks = {node.host: rank for rank, node in nodes.items()}
        for host in filter(ranks.__contains__, sweep.bandwidth):
            listed = nodes[ranks[host]].environment.rdma_devices
            software = {nic.device for nic in listed if not nic.bdf or nic.provider == "tcp"}
            for nic, rate in sweep.bandwidth[host].items():
                stand_in = "a software NIC" if nic.partition(":")[0] in software else ""
                readings = found[HOST_MEMORY_CHECK, SWEEP_BANDWIDTH, None, "GB/s", stand_in]
                readings.places.append(place_of(ranks[host], nic))
                readings.values.append(rate)
        for row in document.tests:
            has_figures = len(row.perf) > len(b"null") and (row.status == "pass" or row.waived)
            # A pair's own figure may be its partner's fault. The sweep's is not.
            if not has_figures or (sweep.bandwidth and row.id in PAIR_CHECKS):
                continue
            for result, metric, flat in _metrics_in(row, nodes):
                receipt, name = metric.receipt or _Receipt(), metric.name
                if receipt.span == "cluster":
                    place: Place = (Part("fabric", device=receipt.device),)
                elif receipt.span:
                    place, name = place_of(result.rank, ""), f"{name} of {receipt.device}"
                else:
                    place = place_of(result.rank, receipt.device or result.device)
                stand_in = receipt.stand_in or ("the simulator" if document.simulated and result.flat else "")
                method = "flat" if result.flat else "one CPU" if receipt.one_cpu else ""
                readings = found[row.id, name, metric.size, metric.unit, stand_in, method, metric.higher_is_better]
                if flat != metric.median:
                    readings.restated[len(readings.values)] = flat or 0
                readings.places.append(place)
                readings.values.append(metric.median or 0)
        return {Quantity(*key): readings for key, readings in found.items()}


def _metrics_in(row: _Row, nodes: dict[int, Node]) -> Iterator[tuple[_Measured, _Metric, float | None]]:
    """Yields the telling metrics of a check, each with its result and with its median as the flat keys have it."""
    results, perf = _MEASURED.decode(row.results), _RAW_PERF.decode(row.perf)
    lowest, has_keys = min((result.rank for result in results if result.metrics), default=0), False
    prefixes = perf_keys.prefixes(((result.rank, result.device) for result in results), lowest)
    for result, prefix in zip(results, prefixes, strict=True):
        for metric in _telling(result.metrics) if result.rank in nodes else ():
            flat = _VALUE.decode(perf.get(perf_keys.median_key(prefix + metric.name, metric.size), b"null"))
            has_keys = has_keys or flat is not None
            yield result, metric, flat if isinstance(flat, float | int) else metric.median
    for result in () if has_keys else _from_flat_keys(row, results, nodes):
        yield from ((result, metric, metric.median) for metric in _telling(result.metrics))


def _telling(metrics: tuple[_Metric, ...]) -> list[_Metric]:
    chosen: dict[tuple[str, str | None], _Metric] = {}
    for metric in metrics:
        other = chosen.setdefault(key := (metric.name, metric.receipt.device if metric.receipt else ""), metric)
        if ((metric.size or 0) > (other.size or 0)) == metric.higher_is_better:
            chosen[key] = metric
    return [metric for metric in chosen.values() if metric.higher_is_better is not None]


def _entry(row: _Row, nodes: dict[int, Node]) -> Entry:
    """Returns a failed check, without the results that the harness made up because none arrived."""
    entry = Entry(
        id=row.id,
        category=row.category,
        check_class=row.check_class,
        topology=row.topology,
        status="fail",
        reduced_from=_BY_RANK.decode(row.reduced_from),
        synth="missing" if row.synth == "missing" else "",
        note=row.note,
        gate_fail=row.gate_fail,
        waived=row.waived,
        results=_RESULTS.decode(row.results),
    )
    results = entry.results
    if not results_tell_all(entry) and not entry.synth:
        used = _devices_used(row, results, nodes)
        results = tuple(Result("fail", row.reason or "", rank, used[rank]) for rank in failed_ranks(entry, nodes))
    return replace(entry, reduced_from={}, results=tuple(each for each in results if each.synth != "missing"))


def _from_flat_keys(row: _Row, results: Sequence[_Measured], nodes: dict[int, Node]) -> list[_Measured]:
    """Reads the figures of ROCm's suite. Those without a rank's prefix are of the lowest rank that passed."""
    said, by_rank = _BY_RANK.decode(row.reduced_from), dict[int, list[_Metric]]()
    lowest = min((rank for rank in nodes if not said or said.get(str(rank)) == "pass"), default=0)
    for metric in perf_keys.parse(_PERF.decode(row.perf)):
        prefix = re.match(rf"rank({RANK.pattern})\.", metric.name)
        rank, name = (int(prefix[1]), metric.name[prefix.end() :]) if prefix else (lowest, metric.name)
        by_rank.setdefault(rank, []).append(_Metric(name, metric.unit, metric.median, metric.size))
    used = _devices_used(row, results, nodes)
    return [_Measured(rank, used[rank], tuple(by_rank[rank]), flat=True) for rank in by_rank if rank in nodes]


def _devices_used(row: _Row, results: Sequence[Result | _Measured], nodes: dict[int, Node]) -> dict[int, str]:
    """Returns each rank's device: that of its first result, or else the one that the check's category tells."""
    named = {result.rank: result.device for result in reversed(results)}
    return {rank: named.get(rank) or _by_category(row.category, node) for rank, node in nodes.items()}


def _by_category(category: str, node: Node) -> str:
    listed = any(each.hip_ordinal == node.topology.gpu for each in node.environment.gpu_devices)
    gpu, nic = f"GPU {node.topology.gpu}" * listed, node.topology.hca or ""
    by_family = {"hip": [gpu], "cuda": [gpu], "gpu": [gpu], "verbs": [nic], "ofi": [nic]}
    used = [gpu, nic] if category == "verbs/hip_mixed" else by_family.get(category.partition("/")[0], [])
    return " + ".join(used) if all(used) else ""
