from types import SimpleNamespace

from hva.gate.verdict import routes_by_memory
from hva.model.report import Entry
from hva.model.result import Result
from hva.views.console import routes_line

PASSED, REFUSED = Result("pass"), Result("fail", failed_by="call")


def entry(name, *results, category="verbs/hip_mixed"):
    return Entry(id=name, category=category, check_class="must_pass", topology="single", status="na", results=results)


def test_a_route_works_only_if_no_check_of_it_failed_anywhere():
    table = routes_by_memory(
        [
            entry("loopback__device__regmr", PASSED, REFUSED),
            entry("pair__device__regmr", PASSED),
            entry("pair__device__dmabuf_v1"),
            entry("loopback__device__dmabuf_v1", PASSED),
            entry("pair__managed__regmr", Result("fail", synth="timeout")),
            entry("pair__managed__dmabuf_v1"),
            entry("vat_vmm_dmabuf_reg_not_regmr", PASSED),
            entry("vat_gpu_mr_dereg_inflight", REFUSED),
            entry("a__b__c", PASSED, category="site/own"),
        ]
    )
    assert table == {
        "device": {"regmr": "fails", "dmabuf_v1": "works"},
        "managed": {"regmr": "fails", "dmabuf_v1": "untried"},
        "virtual": {"dmabuf_v1": "works"},
    }
    line = routes_line(SimpleNamespace(gpudirect=table))
    assert line == "regmr fails for device, managed memory; dmabuf_v1 works for device, virtual memory"


def test_a_check_that_never_started_says_nothing_of_its_route():
    never = [Result("fail", "no ACTIVE port"), Result("fail", synth="missing"), Result("skip")]
    assert routes_by_memory([entry("pair__device__regmr", result) for result in never]) == {}
