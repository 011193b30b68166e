"""Lays out the page's drawings: bandwidth against size, and each host's GPUs with their nearest NICs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hva.measure.perf_keys import parse
from hva.measure.shortfalls import receipt_of
from hva.model.environment import GpuDevice, RdmaDevice
from hva.model.metric import Link, Metric, is_measurement
from hva.model.report import Entry, Node, Report
from hva.model.units import format_size
from hva.views.html.grids import Mark, Marks

# The plot's area. The template leaves margins around it.
WIDTH, HEIGHT = 400, 170
_MOST_TICKS = 6


@dataclass(frozen=True)
class Line:
    name: str
    # Each point's place, and what it says when pointed at.
    points: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    sizes: list[tuple[float, str]]
    rates: list[tuple[float, str]]
    limit: tuple[float, str] | None
    # Why there is no limit.
    remark: str


def bandwidth_charts(report: Report) -> list[Chart]:
    """Returns a chart for each check and path, such as `h2d`, from the first rank that measured it."""
    charts = []
    for entry in report.tests:
        paths: dict[str, dict[str, list[Metric]]] = {}
        for metric in _first_metrics(entry):
            if _is_rate(metric) and not receipt_of(metric).span:
                paths.setdefault(metric.name.rpartition(".")[0] or metric.name, {}).setdefault(metric.name, []).append(
                    metric
                )
        for path, series in paths.items():
            if curves := {name: metrics for name, metrics in series.items() if len(metrics) > 1}:
                charts.append(_chart(f"{entry.id}: {path}", curves))
    return charts


def bus_charts(report: Report) -> list[Chart]:
    """Returns a chart for each collective's check, with a line for each operation, from its slowest group."""
    charts, hosts = [], {node.rank: node.host for node in report.nodes}
    for entry in report.tests:
        groups = [(result.rank, curves) for result in entry.results if (curves := _bus_curves(result.metrics))]
        if groups:
            rank, curves = min(groups, key=lambda group: _at_largest_size(group[1]))
            receipt = receipt_of(next(iter(curves.values()))[0])
            where = "" if receipt.span == "cluster" else f" of {hosts.get(rank, f'rank {rank}')}"
            among = f", the slowest of {len(groups)} hosts" if groups[1:] else ""
            charts.append(_chart(f"{entry.id}: {receipt.device}{where}{among}", curves))
    return charts


def _bus_curves(metrics: Sequence[Metric]) -> dict[str, list[Metric]]:
    curves: dict[str, list[Metric]] = {}
    for metric in metrics:
        operation, _, figure = metric.name.rpartition(".")
        if figure == "busbw" and receipt_of(metric).span and _is_rate(metric):
            curves.setdefault(operation or "all_reduce", []).append(metric)
    return curves


def _at_largest_size(curves: dict[str, list[Metric]]) -> float:
    return max(next(iter(curves.values())), key=lambda metric: metric.size or 0).median


def _is_rate(metric: Metric) -> bool:
    return metric.unit == "GB/s" and (metric.size or 0) > 0 and is_measurement(metric.median)


def _first_metrics(entry: Entry) -> list[Metric]:
    return next((list(result.metrics) for result in entry.results if result.metrics), None) or parse(entry.perf)


def _chart(title: str, series: dict[str, list[Metric]]) -> Chart:
    metrics = [metric for each in series.values() for metric in each]
    sizes = sorted({metric.size or 1 for metric in metrics})
    link, stand_in = _link_of(metrics), receipt_of(metrics[0]).stand_in
    step, top = round_scale(max(*(metric.median for metric in metrics), link.rate if link else 0))

    def x(size: int) -> float:
        return WIDTH * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1)

    def y(rate: float) -> float:
        return HEIGHT * (1 - rate / top)

    ticks = [sizes[-1]]
    for size in reversed(sizes):
        ticks += [size] if x(ticks[-1]) - x(size) >= WIDTH / _MOST_TICKS else []
    return Chart(
        title=title,
        lines=[
            Line(name, sorted((x(m.size or 1), y(m.median), f"{m.size_label}: {m.median:g} GB/s") for m in each))
            for name, each in series.items()
        ],
        sizes=[(x(size), format_size(size)) for size in ticks],
        rates=[(y(step * number), f"{step * number:g}") for number in range(round(top / step) + 1)],
        limit=(y(link.rate), f"{link.name}: {link.rate:.4g} GB/s") if link else None,
        remark="" if link else f"{stand_in} has no physical rate" if stand_in else "no link rate is known",
    )


def _link_of(metrics: list[Metric]) -> Link | None:
    links = (receipt.link for receipt in map(receipt_of, metrics) if not receipt.stand_in)
    return next((link for link in links if link and is_measurement(link.rate)), None)


def round_scale(highest: float) -> tuple[float, float]:
    """Returns a round step, and the first multiple of it that leaves room above `highest`."""
    magnitude = 10 ** math.floor(math.log10(highest / 4))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if highest / (factor * magnitude) <= 5)
    return step, step * math.ceil(highest * 1.08 / step)


_MOST_PICTURES = 6
_PITCH = 124


@dataclass(frozen=True)
class Box:
    x: int
    name: str
    lines: tuple[str, ...]
    mark: Mark
    # Withheld, missing or down.
    idle: bool


@dataclass(frozen=True)
class Picture:
    host: str
    width: int
    gpus: list[Box]
    nics: list[Box]
    # The x of a GPU and of its nearest NIC, and whether others are as near.
    links: list[tuple[int, int, bool]]
    # The first and last x of each NUMA node's GPUs, and its number.
    sockets: list[tuple[int, int, int]]


def node_pictures(report: Report, marks: Marks) -> list[Picture]:
    """Draws the hosts at fault, or the first host if none is."""
    nodes = {node.host: node for node in reversed(report.nodes)}
    drawable = [
        node for node in reversed(nodes.values()) if node.environment.gpu_devices or node.environment.rdma_devices
    ]
    marked = sorted((node for node in drawable if marks.of_host(node.host)), key=lambda node: marks.of_host(node.host))
    return [_picture(node, marks) for node in marked[:_MOST_PICTURES] or drawable[:1]]


def _picture(node: Node, marks: Marks) -> Picture:
    seen = node.environment
    nearest = {each.gpu: each for each in seen.gpu_nic_affinity if each.nearest_nic}
    gpus = sorted(seen.gpu_devices, key=lambda gpu: (gpu.numa_node, gpu.ordinal))
    gpu_x = {gpu.ordinal: index * _PITCH for index, gpu in enumerate(gpus)}
    # A NIC stands below the first GPU that it serves, and the rest follow on the right.
    nic_x: dict[str | None, int] = {}
    for gpu in gpus:
        if gpu.ordinal in nearest:
            nic_x.setdefault(nearest[gpu.ordinal].nearest_nic, gpu_x[gpu.ordinal])
    for nic in sorted(seen.rdma_devices, key=lambda nic: (len(nic.device), nic.device)):
        nic_x.setdefault(nic.device, max(nic_x.values(), default=-_PITCH) + _PITCH)
    sockets = [(numa, list(group)) for numa, group in itertools.groupby(gpus, lambda gpu: gpu.numa_node) if numa >= 0]
    return Picture(
        host=node.host,
        width=max((*gpu_x.values(), *nic_x.values())) + _PITCH,
        gpus=[_gpu_box(gpu, gpu_x[gpu.ordinal], marks.of_gpu(node.host, gpu)) for gpu in gpus],
        nics=[_nic_box(nic, nic_x[nic.device], marks.of_nic(node.host, nic.device)) for nic in seen.rdma_devices],
        links=[(gpu_x[gpu], nic_x[each.nearest_nic], each.ambiguous) for gpu, each in nearest.items() if gpu in gpu_x],
        sockets=[(gpu_x[group[0].ordinal], gpu_x[group[-1].ordinal], numa) for numa, group in sockets],
    )


def _gpu_box(gpu: GpuDevice, x: int, mark: Mark) -> Box:
    hidden = gpu.hip_ordinal < 0
    state = ("withheld" if gpu.withheld_by else "not listed") if hidden else (gpu.arch or "").partition(":")[0]
    return Box(x, "GPU" if hidden else f"GPU {gpu.hip_ordinal}", (gpu.bdf or "", state), mark, hidden)


def _nic_box(nic: RdmaDevice, x: int, mark: Mark) -> Box:
    state = "withheld" if nic.withheld_by else nic.port_state or "state unknown"
    return Box(x, nic.device, ((nic.rate or "").partition(" (")[0], state), mark, "ACTIVE" not in state)
