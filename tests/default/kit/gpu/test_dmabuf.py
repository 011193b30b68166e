import mmap

import pytest

from hva.drivers.gpu import hsa
from hva.drivers.gpu.sim import simulator
from hva.kit.faults import drop, fail
from hva.kit.gpu import Gpu
from hva.kit.gpu.dmabuf import export_dmabuf, why_no_dmabuf
from hva.kit.gpu.finegrained import fine_grained
from hva.kit.gpu.virtual import Vmm
from hva.kit.patterns import Pattern, render
from support.gpu import SIMULATORS, on_gpu

SIZE = 10_000


def virtual(gpu, size, content):
    return Vmm(gpu, sharing="descriptor", rdma=True).alloc(size, content)


@pytest.mark.parametrize("backend", SIMULATORS)
@pytest.mark.parametrize(("allocate", "route"), [(Gpu.alloc, "v1"), (fine_grained, "v2_pcie"), (virtual, "range")])
def test_a_dmabuf_holds_the_buffer_at_its_offset_and_nothing_is_left_behind(backend, allocate, route):
    def body(gpu):
        assert why_no_dmabuf(gpu, route) is None
        before = simulator(gpu.api).outstanding()
        with gpu.trial.scope():
            buffer = allocate(gpu, SIZE, Pattern(1))
            descriptor, offset = export_dmabuf(gpu, buffer, route)
            with mmap.mmap(descriptor, offset + SIZE) as memory:
                assert memory[offset:] == render(Pattern(1), SIZE)
                memory[offset:] = render(Pattern(2), SIZE)
            buffer.expect(Pattern(2))
        assert simulator(gpu.api).outstanding() == before

    result = on_gpu(backend, body)
    assert result.outcome == "pass", result.reason


@pytest.mark.parametrize("route", ["v1", "v2_pcie"])
@pytest.mark.parametrize(("memory", "error"), [("pinned", "INVALID_AGENT"), ("managed", "INVALID_ALLOCATION")])
def test_hsa_refuses_host_and_managed_memory_and_the_need_says_so_beforehand(route, memory, error):
    def body(gpu):
        assert why_no_dmabuf(gpu, route, memory).kind == "hardware"
        export_dmabuf(gpu, getattr(gpu, memory)(SIZE), route)

    assert on_gpu("sim-hip", body).error == f"HSA_STATUS_ERROR_{error}"


@pytest.mark.parametrize("backend", SIMULATORS)
@pytest.mark.parametrize(("fault", "failed_by"), [(fail, "call"), (drop, "comparison")])
def test_one_fault_name_reaches_each_vendors_export(backend, fault, failed_by):
    def body(gpu):
        export_dmabuf(gpu, gpu.alloc(SIZE))

    assert on_gpu(backend, body, fault("dmabuf_export")).failed_by == failed_by


def test_every_hsa_function_is_simulated():
    table = hsa.load("sim-hip").table
    assert [op for op in table.entries if not table.has(op)] == []


@pytest.mark.parametrize("route", ["v1", "v2_pcie", "range"])
def test_a_kernel_driver_that_exports_nothing_is_an_unmet_need(route, monkeypatch):
    def body(gpu):
        assert why_no_dmabuf(gpu, route).kind == "software"
        export_dmabuf(gpu, gpu.alloc(SIZE))

    monkeypatch.setenv("HVA_SIM_MACHINE", "no-dmabuf-export")
    assert on_gpu("sim-hip", body).error == "HSA_STATUS_ERROR"
