"""Reports of several hosts with GPUs and NICs, made by hand."""

from hva.measure.perf_keys import with_perf
from hva.model.environment import Environment, GpuDevice
from hva.model.inventory import Card, HostInventory
from hva.model.metric import Metric
from hva.model.parts import Part
from hva.model.result import Finding, Result
from support import own_reports

ADDRESSES = ("0000:18:00.0", "0000:2a:00.0")
TWO_GPUS = Environment(gpu_devices=tuple(GpuDevice(ordinal=n, hip_ordinal=n, bdf=b) for n, b in enumerate(ADDRESSES)))


def gpu(host, number):
    return Part("gpu", host, ADDRESSES[number])


def nic_card(number, **more):
    fields = {"device": f"mlx5_{number}", "bdf": f"0000:0{number}:00.0", "id": f"a088:{number}", "firmware": "28.40"}
    return Card(kind="nic", **fields | more)


def host_of(*cards, **more):
    return HostInventory(cards=cards, **more)


def result(outcome, rank=0, device="", rate=None, **more):
    metrics = (Metric.of("copy", "GB/s", [rate * 0.995, rate, rate * 1.005], 1 << 20),) if rate else ()
    return Result(outcome, "" if outcome == "pass" else "broken", rank, device, **{"metrics": metrics} | more)


def check(*results, name="c", **more):
    status = "fail" if any(each.outcome == "fail" for each in results) else "pass"
    return with_perf(own_reports.entry(name, status, results=results, **more))


def found(*parts, cause="gpu-bad", severity="error", **more):
    text = {"summary": "it is bad", "remedy": "replace it", "evidence": "observed"}
    return Finding(part=" and ".join(map(str, parts)), parts=parts, cause=cause, severity=severity, **text | more)


def report(*entries, hosts=("a", "b"), **more):
    return own_reports.report(*entries, hosts=hosts, environment=TWO_GPUS, **more)
