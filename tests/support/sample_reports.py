"""Made-up reports with something for every part of the HTML page."""

from hva.model.environment import Affinity, Environment, GpuDevice, RdmaDevice
from hva.model.metric import Link, Metric, Receipt
from hva.model.parts import Part
from hva.model.result import Finding, Result
from support.own_reports import entry, report

EIGHT_GPUS = Environment(
    gpu_count=8,
    gpu_devices=tuple(
        GpuDevice(ordinal=n, hip_ordinal=n, bdf=f"0000:{0x18 + 0x20 * n:02x}:00.0", numa_node=n // 4, arch="sm_90")
        for n in range(8)
    ),
    rdma_devices=tuple(
        RdmaDevice(device=f"mlx5_{n}", port_state="ACTIVE", rate="400 Gb/sec (4X NDR)") for n in range(8)
    ),
    gpu_nic_affinity=tuple(Affinity(gpu=n, nearest_nic=f"mlx5_{n}") for n in range(8)),
)


def _measured(check_id, metrics):
    return entry(check_id, results=(Result("pass", metrics=tuple(metrics)),))


def _sweep(name, latency_s):
    receipt = Receipt(timer="t", link=Link("PCIe 5 x16", 63.0))
    return [
        Metric.of(name, "GB/s", [size / (latency_s + size / 55e9) / 1e9], size, receipt)
        for size in (1 << n for n in range(10, 29, 3))
    ]


def _pairs():
    pairs = [(one, other) for one in range(4) for other in range(4) if one != other]
    rates = {pair: 120.0 if pair == (1, 2) else 370.0 for pair in pairs}
    return [
        Metric.of(
            "p2p.{}.{}".format(*pair),
            "GB/s",
            [rate],
            1 << 28,
            Receipt(timer="t", device="GPU {} to GPU {}".format(*pair)),
        )
        for pair, rate in rates.items()
    ]


def fleet(count, faulty=("node0007",)):
    """Hosts of eight GPUs and NICs, each with a result for 40 checks. `faulty` ones have a bad NIC."""
    hosts = [f"node{number:04}" for number in range(1, count + 1)]
    passes = tuple(Result("pass", rank=rank, device="GPU 0") for rank in range(count))
    findings = tuple(
        Finding(
            part=f"{host}/mlx5_3", cause="path-mtu", severity="error", evidence="observed", checks=("vat_rdma_write",),
            summary="packets above 1024 B are lost", remedy="raise the switch ports' MTU",
            parts=(Part("nic", host, "mlx5_3"),),
        )
        for host in faulty
    )  # fmt: skip
    return report(
        *(entry(f"check_{number}", results=passes) for number in range(40)),
        entry("vat_rdma_write", "fail", reason="8 KiB write ended with RETRY_EXC_ERR"),
        entry("bad_gpu", "fail", results=(Result("fail", "a flipped bit", rank=6, device="GPU 5"),)),
        entry("vat_ece_negotiation", "na", not_covered="the NIC has no ECE"),
        _measured("Memcpy_Size_Sweep", [*_sweep("h2d.sync", 8e-6), *_sweep("h2d.async", 2e-6)]),
        _measured("peer_matrix", _pairs()),
        hosts=hosts,
        environment=EIGHT_GPUS,
        findings=findings,
    )
