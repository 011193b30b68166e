"""The checks of libfabric in host memory: over each software provider of each release, and on the stand-ins."""

import pytest

from support.efa import P4D, P5, live
from support.host import on_ec2
from support.ofi import FEW_BUFFERS, IN_HOST_MEMORY, PROVIDERS, over
from support.rails import cray_ex, p4d, p5

ALL = ("-n", 2, "--filter-category", "ofi/*")
OURS = ("-n", 2, "--filter-category", IN_HOST_MEMORY)
IN_ORDER = {"ofi_write_lands_in_order_within_128_bytes", "ofi_message_lands_in_order_within_128_bytes"}
FLUSH = "ofi_flush_reads_what_has_arrived_in_the_sendrecv_protocol"
INLINE = "ofi_inline_write_frees_its_source_at_once"
WRITES = {INLINE, "ofi_write_lands_with_no_completion"}
WRITES_WITH_DATA = {
    "ofi_write_with_data_arrives_intact",
    "ofi_writes_arrive_at_every_edge_of_size",
    "ofi_batch_of_writes_gives_a_completion_for_each",
    "ofi_control_write_lands_in_the_low_latency_class",
}
ATOMICS = {
    "ofi_atomics_change_only_their_word",
    "ofi_fetching_atomics_return_the_old_value",
    "ofi_compare_and_swap_swaps_only_an_equal_word",
    "ofi_atomics_in_flight_together_lose_no_update",
}


def not_passed(run):
    return {name for name in set(run.checks) - run.with_status("pass") if "gpu" not in name}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_checks_pass(hva, provider, release):
    run = hva(*ALL, env=over(provider, release))
    assert run.code == 0, run
    assert len(run.with_status("pass")) >= 30
    assert not_passed(run) == IN_ORDER | {FLUSH if provider == "tcp" else INLINE}


def test_each_check_fails_under_each_of_its_faults(hva, tcp):
    run = hva("prove", *ALL, env=tcp | FEW_BUFFERS)
    assert run.code == 0, run
    assert run.stdout.count("[ PROVEN  ]") >= 30


@pytest.mark.parametrize(("names", "count"), [("ofi_*_in_order_within_128_bytes", 2), (FLUSH, 1)])
def test_the_checks_that_tcp_cannot_run_fail_under_their_faults(hva, tmp_path, names, count):
    run = hva("prove", "-n", 2, "--filter", names, env=live(p5(), tmp_path, *P5, "in-order") | FEW_BUFFERS)
    assert run.code == 0, run
    assert run.stdout.count("[ PROVEN  ]") == count, run


@pytest.mark.parametrize(
    ("tree", "traits", "lacking"),
    [
        (p4d, (*P4D, "no-atomics"), IN_ORDER | WRITES | WRITES_WITH_DATA | ATOMICS),
        (p5, (*P5, "in-order"), {INLINE}),
        (cray_ex, (), IN_ORDER | WRITES_WITH_DATA | {"ofi_completion_names_the_sender"}),
    ],
)
def test_what_a_device_lacks_by_design_is_no_failure(hva, tmp_path, tree, traits, lacking):
    run = hva(*OURS, "--strict", env=live(tree(), tmp_path, *traits) | FEW_BUFFERS)
    assert run.code == 0, run
    assert not_passed(run) == run.with_status("na") == lacking


def test_cassini_writes_with_data_where_the_site_has_enabled_that(hva, tmp_path):
    env = live(cray_ex(), tmp_path) | {"FI_CXI_ENABLE_WRITEDATA": "1"}
    run = hva("-n", 2, "--filter", "ofi_write_with_data_arrives_intact", env=env)
    assert run.with_status("pass") == {"ofi_write_with_data_arrives_intact"}, run


@pytest.mark.parametrize(
    ("instance", "settings", "why"),
    [
        ("p4d.24xlarge", {"OFI_NCCL_PROTOCOL": "RDMA"}, "OFI_NCCL_PROTOCOL=RDMA"),
        ("p5.48xlarge", {}, "the plugin takes the RDMA protocol on a p5.48xlarge"),
    ],
)
def test_a_protocol_that_the_plugin_insists_on_must_be_there(hva, tmp_path, instance, settings, why):
    on_ec2(tree := p4d(), instance)
    env = live(tree, tmp_path, *P4D) | settings
    run = hva("-n", 2, "--filter", "ofi_write_with_data_arrives_intact", env=env)
    assert run.code == 1, run
    assert f"{why}, but libfabric only emulates RDMA write" in run.stdout
