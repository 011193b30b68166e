"""The command's output, report and exit code."""

import json
import os
import re

import pytest

from support.cli import ROOT
from support.host import healthy

SMOKE = """
    from hva import check

    @check("my_id", category="site/smoke")
    def arithmetic():
        assert 1 + 1 == 2

    @check("other_id", category="site/smoke")
    def more_arithmetic():
        assert 2 + 2 == 4
"""


def test_the_synthetic_set_gives_its_documented_counts(hva):
    quickly = ("--set", "rerun_failed=false", "--set", "timeouts.syn_*hang*=0.3", "--set", "kill_grace_s=0.2")
    run = hva("--vendor", "synthetic", "--policy", ROOT / "policy/synthetic.csv", "--filter", "syn_*", *quickly)
    assert run.lines[-2:] == [
        "report: mode=gate | pass=1 fail=11 skip=0 na=1 | flagged=0 | -> report.json",
        "ACCEPTANCE: FAIL — 11 test(s) failed the gate",
    ]
    assert (run.code, run.report["unlisted"]) == (1, ["syn_unclassified"])


def test_a_site_check_runs_and_the_report_has_every_key_of_schema_1_3(hva):
    run = hva.site(SMOKE, "--filter", "my_id", "--seed", 41)
    assert re.fullmatch(r"topology: rank 0 on \S+: GPU .*, HCA .*", run.lines[0])
    assert run.lines[-5] == "--- site/smoke ---"
    assert re.fullmatch(r"\[  PASS   \] my_id  \(\d+ ms\)", run.lines[-4])
    assert (run.lines[-1], run.code) == ("ACCEPTANCE: PASS", 0)
    report, entry = run.report, run.checks["my_id"]
    assert (report["schema_version"], report["mode"], report["filtered"], report["seed"]) == (
        "1.3",
        "discovery",
        True,
        41,
    )
    assert report["launch"] == {"np": 1, "ppn": 1, "hosts": ["localhost"]}
    assert report["summary"] == {"passed": 1, "failed": 0, "skipped": 0, "not_applicable": 0}
    assert (report["homogeneous"], set(report["harness"])) == (True, {"version", "git_sha"})
    assert set(report["nodes"][0]) == {"host", "rank", "environment", "topology"}
    assert entry.items() >= {
        "category": "site/smoke", "class": "must_pass", "kind": "functional", "topology": "single", "status": "pass",
        "reduced_from": {"0": "pass"}, "expected_status": None, "reason": None, "when_matched": None, "ticket": None,
        "synth": "", "perf": {}, "gate_fail": False, "flagged": False, "note": None,
    }.items()  # fmt: skip


def test_an_installed_package_adds_checks_through_its_entry_point(hva):
    info = "acme-1.dist-info"
    (hva.folder / "lib" / info).mkdir(parents=True)
    hva.write(f"lib/{info}/METADATA", "Name: acme\nVersion: 1\n")
    hva.write(f"lib/{info}/entry_points.txt", "[hva.checks]\nacme = acme_checks\n")
    hva.write("lib/acme_checks.py", SMOKE)
    path = f"{hva.folder / 'lib'}:{os.environ['PYTHONPATH']}"
    assert hva("--filter", "my_id", env={"PYTHONPATH": path}).with_status("pass") == {"my_id"}


def test_quiet_prints_only_the_last_two_lines_and_hide_na_leaves_na_out(hva):
    assert len(hva("--filter", "syn_pass", "--quiet").lines) == 2
    assert "syn_na" not in hva("--filter", "syn_[np]a*", "--hide-na").stdout


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("*,SKIP", "SKIP or NA"),
        ("*,MUST_PASS,sym:no_such_symbol", "SKIP or NA"),
        ("syn_pass,MUST_PASS", "not in the policy"),
    ],
)
def test_a_run_in_which_no_check_ran_is_no_pass(hva, policy, cause):
    run = hva.site(SMOKE, "--policy", hva.write("p.csv", policy))
    assert run.code == 1
    assert re.fullmatch(f"ACCEPTANCE: FAIL — no check ran: .*{cause}.*", run.lines[-1])


def test_a_machine_with_no_device_fails_an_unfiltered_run_and_says_why(hva):
    run = hva("--checks", hva.write("site.py", SMOKE))
    assert (run.code, run.checks["my_id"]["status"]) == (1, "pass")
    assert "neither a GPU nor an RDMA device" in run.lines[-1]
    assert not [name for name in run.checks if name.startswith("syn_")]


def test_a_policy_decides_by_really_probed_symbols_and_by_class(hva):
    policy = hva.write("p.csv", "my_id,MUST_PASS,sym:libm.so.6\nother_id,KNOWN_FAILURE,!sym:libabsent,pass,T-1")
    run = hva.site(SMOKE, "--policy", policy, "--allow-known-failures")
    assert (run.code, run.checks["my_id"]["when_matched"], run.checks["other_id"]["ticket"]) == (
        0,
        "sym:libm.so.6",
        "T-1",
    )
    assert set(hva.site(SMOKE, "--policy", policy, "--filter-class", "must_pass").checks) == {"my_id"}


def test_vendor_finds_its_policy_in_the_policy_folder(hva):
    hva.write("acme.csv", "my_id,MUST_PASS")
    run = hva.site(SMOKE, "--vendor", "acme", env={"HVA_POLICY_DIR": hva.folder})
    assert (run.report["mode"], set(run.checks), run.report["unlisted"]) == ("gate", {"my_id"}, ["other_id"])


def test_no_policy_makes_a_discovery_run_on_a_platform_that_has_one(hva):
    healthy().save(hva.folder / "node")
    environment = json.loads(hva("topo", "--json", "--sysroot", "node").stdout)
    hva.write(f"{environment['vendor']}.csv", "*,MUST_PASS,applies")
    flags, env = ("--sysroot", "node", "--filter", "numa_balancing_is_off"), {"HVA_POLICY_DIR": hva.folder}
    assert hva(*flags, env=env).report["mode"] == "gate"
    assert hva(*flags, "--no-policy", env=env).report["mode"] == "discovery"
    assert hva("--no-policy", "--vendor", "mi350_thor").code == 2


def test_no_file_is_picked_up_from_the_working_directory(hva):
    (hva.folder / "policy").mkdir()
    for name in ("hva.toml", "config.toml", "policy/synthetic.csv"):
        hva.write(name, "not valid")
    assert hva("--filter", "syn_pass").code == 0


def test_list_needs_no_device_and_writes_no_report(hva):
    run = hva("--list", "--set", "timeout_scale=2")
    assert "syn_hang  [synthetic, single, functional, timeout=4s]" in run.lines
    assert "syn2_barrier  [synthetic, two_node, functional, timeout=60s]" in run.lines
    assert "Memset_Sync  [hip/datamovement, single, functional, timeout=60s]" in run.lines
    assert (run.code, list(hva.folder.iterdir())) == (0, [])


def test_a_category_filter_selects_the_back_end_that_it_names(hva):
    assert "[cuda/datamovement" in hva("--list", "--filter-category", "cuda/data*").lines[0]
    run = hva("--filter-category", "cuda/*", "--filter", "Memset_Sync", "--allow-cpu")
    assert (run.code, run.with_status("fail")) == (1, {"Memset_Sync"})


def test_lint_lists_unlisted_checks_and_warns_of_idle_rows(hva):
    run = hva.site(SMOKE, "--lint", "--policy", hva.write("p.csv", "my_id,NA,gpu>9\ngone,SKIP\nmy_*,SKIP"))
    assert [line.split(maxsplit=2) for line in run.lines[1:-1]] == [["other_id", "site/smoke", "NOT IN POLICY"]]
    assert run.stderr.splitlines() == [
        "hva: warning: p.csv:2: gone matches no check",
        "hva: warning: p.csv:3: my_* can never be reached",
    ]
    assert run.code == 1
    assert hva.site(SMOKE, "--lint", "--policy", hva.write("p.csv", "*_id,SKIP")).code == 0


def test_lint_tells_a_policy_of_rocms_suite_the_one_row_to_add(hva):
    ids = [line.split()[0] for line in hva("--list").lines if re.match("[A-Z]|vat_", line)]
    assert len(ids) == 130
    rows = [f"{name},MUST_PASS" for name in ids]
    run = hva("--lint", "--policy", hva.write("p.csv", "\n".join(rows)))
    assert (run.code, len(run.lines), run.lines[-1]) == (1, 3, "*,MUST_PASS,applies")
    run = hva("--lint", "--policy", hva.write("p.csv", "\n".join([*rows, run.lines[-1]])))
    assert (run.code, run.stderr) == (0, "")
    run = hva("--lint", "--policy", hva.write("p.csv", "\n".join(rows[1:])))
    assert any(line.startswith(f"{ids[0]} ") and line.endswith("NOT IN POLICY") for line in run.lines)


def test_version_names_the_commit(hva):
    assert re.fullmatch(r"hva \d+\.\d+\.\d+ \(git ([0-9a-f]{12}|unknown)\)\n", hva("--version").stdout)


def test_the_seed_is_the_flags_or_the_variables_or_a_new_one(hva):
    def seed(variable, *flags):
        return hva.site(SMOKE, *flags, env={"HVA_SEED": variable}).report["seed"]

    assert (seed(7), seed(7, "--seed", 0)) == (7, 0)
    assert len({seed("") for _ in range(3)}) > 1
    run = hva.site(SMOKE, env={"HVA_SEED": "seven"})
    assert (run.code, "HVA_SEED" in run.stderr) == (2, True), run
