"""Verdicts on hosts where libfabric, or the way that hva was started, could get a healthy part blamed."""

import pytest

from hva.model.fleet import OFI_CHECKS
from hva.model.ofi import PORTS_CHECK
from support.efa import UNREACHABLE, files_of, live
from support.fleet import errors_of
from support.host import healthy
from support.ofi import FEW_BUFFERS, over
from support.rails import cray_ex, one_efa, p5

SWEEP = "fleet", "-hosts", "127.0.0.[1-3]", "--filter", OFI_CHECKS[0]


@pytest.fixture(autouse=True)
def _few_buffers(monkeypatch):
    for name, value in FEW_BUFFERS.items():
        monkeypatch.setenv(name, value)


def test_a_fleet_that_was_started_without_a_cxi_service_excludes_no_host(hva, tmp_path):
    run = hva(*SWEEP, "--nics", "cxi0", env=live(cray_ex(), tmp_path, "no-service"))
    assert (run.code, {cause for _, cause in errors_of(run)}) == (1, {"slingshot-no-service"}), run
    assert ("--exclude" in run.stdout, "--remote-launcher srun" in run.stdout) == (False, True), run


def test_a_fleet_behind_a_closed_security_group_is_told_of_no_switch(hva, tmp_path):
    run = hva(*SWEEP, env=live(one_efa(), tmp_path, failing={"efa_0": UNREACHABLE}))
    assert (run.code, {cause for _, cause in errors_of(run)}) == (1, {"efa-security-group"}), run


def test_a_policys_catch_all_row_keeps_no_data_off_the_ports(hva, tmp_path):
    policy = hva.write("policy.csv", "test,class\nlibfabric_settings_suit_a_job,MUST_PASS\n*,SKIP\n")
    run = hva("-n", 2, "-hosts", "127.0.0.[1-2]", "--level", "quick", "--policy", policy, env=live(one_efa(), tmp_path))
    assert (run.code, run.with_status("pass") >= {PORTS_CHECK, OFI_CHECKS[0]}) == (0, True), run


def test_a_hook_without_a_cxi_service_judges_the_rest(hva, tmp_path):
    run = hva("hook", "npd", "--timeout", "120s", env=live(cray_ex(), tmp_path, "no-service"))
    assert (run.code, "left alone: " in run.stdout, "CXI service" in run.stdout) == (0, True, True), run


def test_a_hook_with_too_little_time_for_32_ports_says_how_much_they_take(hva, tmp_path):
    run = hva("hook", "npd", "--timeout", "23s", "--filter", "*_every_port*", env=live(p5(), tmp_path))
    assert (run.code, "left alone: 32 ports need --timeout 24s" in run.stdout) == (0, True), run


def test_a_hook_drains_no_node_for_a_provider_of_devices_that_it_lacks(hva):
    run = hva(
        "hook", "slurm", "--scontrol=false", "--filter", PORTS_CHECK, env=over("tcp", "2.6") | {"FI_PROVIDER": "efa"}
    )
    assert (run.code, "libfabric-no-device" in run.stdout) == (4, True), run


def test_results_over_tcp_do_not_name_the_verbs_nic_beside_it(hva, tcp, tmp_path):
    check = "ofi_tagged_message_arrives_intact"
    run = hva("-n", 2, "--filter", check, env=files_of(healthy(gpus=2), tmp_path) | tcp)
    assert [each["device"] for each in run.checks[check]["results"]] == ["lo", "lo"], run


@pytest.mark.parametrize(("setting", "code"), [({"NCCL_NET": "Libfabric"}, 1), ({"NCCL_NET_PLUGIN": "ofi"}, 0)])
def test_a_plugin_that_would_take_tcp_past_a_verbs_fabric_fails_where_jobs_must_use_it(hva, tmp_path, setting, code):
    run = hva("--filter", PORTS_CHECK, env=files_of(healthy(gpus=2), tmp_path) | setting)
    said = "with {}={}, libfabric ".format(*next(iter(setting.items())))
    assert (run.code, said in run.stdout) == (code, True), run
