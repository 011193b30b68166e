"""Each exported figure and failure says which host and device it is of."""

import csv

from prometheus_client.parser import text_string_to_metric_families

from hva.model.fleet import Fleet
from hva.model.metric import Metric, Receipt
from hva.model.parts import Part
from hva.views.performance import perf_csv
from hva.views.prometheus import as_prometheus
from support.hosts_and_parts import check, found, gpu, report, result

OF_ALL = Metric.of("busbw", "GB/s", [3], receipt=Receipt(span="cluster", device="4 GPUs on 2 hosts"))
RUN = report(
    check(result("pass", 0, "GPU 0", 1), result("pass", 1, "GPU 1", 2)),
    check(result("pass", 0, "GPU 0", metrics=(OF_ALL,)), name="d"),
    check(result("fail", 0, "mlx5_0", failed_by="partner"), result("fail", 1, "mlx5_0"), name="e"),
    hosts=("n1", "n2"),
    findings=(found(gpu("n2", 1)), found(Part("host", "n1"), Part("host", "n2"))),
    fleet=Fleet(bandwidth={"n1": {"=mlx5_0": 48.0}}),
)


def labels(name, *keys, run=RUN):
    families = {family.name: family.samples for family in text_string_to_metric_families(as_prometheus(run) + "\n")}
    return [tuple(sample.labels[key] for key in keys) for sample in families[name]]


def test_the_csv_ends_with_the_host_and_the_device_and_keeps_its_names():
    assert [(row[2], *row[11:]) for row in csv.reader(perf_csv(RUN).decode().splitlines())] == [
        ("metric", "host", "device"),
        ("copy", "n1", "GPU 0000:18:00.0"),
        ("rank1.copy", "n2", "GPU 0000:2a:00.0"),
        ("busbw", "n[1-2]", "4 GPUs on 2 hosts"),
        ("sweep.bw", "n1", "'=mlx5_0"),
    ]


def test_a_series_has_the_host_and_the_part_beside_its_rank_and_device():
    assert labels("hva_bandwidth_bytes_per_second", "rank", "device", "host", "part") == [
        ("0", "GPU 0", "n1", "n1/GPU 0000:18:00.0"),
        ("1", "GPU 1", "n2", "n2/GPU 0000:2a:00.0"),
        ("0", "GPU 0", "n[1-2]", "4 GPUs on 2 hosts"),
    ]
    assert labels("hva_sweep_bandwidth_bytes_per_second", "host", "device") == [("n1", "=mlx5_0")]


def test_a_failure_and_a_finding_name_the_host_at_fault():
    assert labels("hva_part_failed", "check", "host", "part") == [("e", "n2", "n2/mlx5_0")]
    assert labels("hva_finding", "host") == [("n2",), ("n[1-2]",)]


def test_a_figure_in_a_sites_own_unit_is_exported_too():
    run = report(check(result("pass", 1, metrics=(Metric.of("reads", "IOPS", [9]),))))
    assert labels("hva_figure", "host", "metric", "unit", run=run) == [("b", "reads", "IOPS")]
