"""`hva summarize --format md`."""

import html
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.drivers.linux import Record
from hva.kit.host.questions import KERNEL_LOG, device_lines
from hva.model.inventory import Card, HostInventory
from hva.model.parts import Part, one_of
from hva.model.result import Result
from hva.views.ticket import as_markdown
from support.fleet import MADE_UP, environment_for
from support.host import answer, healthy, nvml_says
from support.own_reports import HOSTILE, entry, report
from support.sysfs import vpd

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def sections(ticket):
    """By heading."""
    return {text.partition("\n")[0]: text for text in re.split("^### ", ticket, flags=re.MULTILINE)[1:]}


def ticket_of(hva):
    return hva("summarize", "report.json", "--format", "md").stdout


def test_each_bad_card_has_its_labels_its_log_lines_and_its_command(hva):
    tree = healthy("nvidia")
    gpu, nic = tree.gpus[1], tree.nics["mlx5_2"]
    tree.chassis("7XK2Q34")
    tree.name_slot("23", gpu)
    tree.name_slot("34", nic)
    for each in tree.gpus:
        tree.vbios(each, "96.00.74.00.0d")
    tree.put(nic.folder, vpd=vpd(PN="MCX75310AAS-NEAT", SN="MT2312X01234"))
    tree.port("mlx5_2", state="1: DOWN")
    nvml_says(tree, {1: {"uncorrected_errors": 3, "serial": "1654123012345"}})
    xids = [f"NVRM: Xid (PCI:{gpu.bdf[:-2]}): {text}" for text in ("94, Contained", "48, An uncorrectable DBE")]
    answer(tree, KERNEL_LOG, device_lines([Record(*each) for each in enumerate(xids)]))
    assert hva("--sysroot", tree.save(hva.folder / "node"), "--nics", "mlx5_*", "--no-policy").code == 1

    ticket = ticket_of(hva)
    [of_the_gpu], [of_the_nic] = (
        [text for name, text in sections(ticket).items() if part in name] for part in (gpu.bdf, "mlx5_2")
    )
    for expected in ("H100", "Serial number: `1654123012345`", "Slot: `23`", "96.00.74.00.0", "Driver: `nvidia", *xids):
        assert expected in of_the_gpu
    for expected in ("MCX75310AAS-NEAT", "Serial number: `MT2312X01234`", "Slot: `34`", "Firmware: `28.", "port-down"):
        assert expected in of_the_nic
    assert all("Chassis serial: `7XK2Q34`" in each and "\nhva --sysroot" in each for each in (of_the_gpu, of_the_nic))
    assert "Xid" not in of_the_nic
    assert "\\" not in ticket
    assert len(ticket.splitlines()) < 150
    assert max(map(len, ticket.splitlines())) < 500


def test_a_port_that_a_sweep_blames_has_its_partners_ruled_out(hva):
    run = hva(*MADE_UP, "-hosts", "127.0.0.[1-4]", env=environment_for({"127.0.0.3/mlx5_1": "mute"}))
    assert run.code == 1
    [bad] = [text for name, text in sections(ticket_of(hva)).items() if name.startswith("Bad part")]
    assert "GUID: `127.0.0.3-1`" in bad
    assert "- the ports at the other end, which work with others" in bad.partition("**Ruled out**")[2]


def gpus(host, count=3):
    return tuple(Card(kind="gpu", device=f"0000:1{n}:00.0", serial=f"S-{host}-{n}") for n in range(count))


def on_gpu(number, outcome, **more):
    return Result(outcome, "it differs" * (outcome == "fail"), device=f"GPU 0000:1{number}:00.0", **more)


def fault(host="node1", **more):
    return replace(finding("gpu-corrupts-data", Part("gpu", host, "0000:11:00.0"), "wrong bits", "observed"), **more)


def test_only_what_the_run_showed_is_ruled_out():
    found = fault(checks=("copies",), ruled_out=("kernels that don't load",))
    failure = on_gpu(1, "fail", findings=(found,), rerun=Result("fail"), output="noise\n" * 50 + "the last words\n")
    checks = (
        entry("copies", "fail", results=(on_gpu(0, "pass"), failure, on_gpu(2, "na"))),
        entry("allocates", results=(on_gpu(1, "pass"),)),
        entry("elsewhere", results=(on_gpu(0, "pass"),)),
    )
    inventory = {"node1": HostInventory(cards=gpus("node1"))}
    ticket = as_markdown(report(*checks, findings=(found,), inventory=inventory))
    assert ticket.partition("**Ruled out**\n\n")[2].partition("\n\n")[0].splitlines() == [
        "- kernels that don't load",
        "- chance, or an earlier check's damage: copies failed again in a new process",
        "- a fault of the whole host: copies passed on GPU `0000:10:00.0`",
        "- a part that never works: it passed allocates",
    ]
    assert "the last words" in ticket
    assert ticket.count("noise") < 10
    assert "- Chassis serial: unknown" in ticket


def test_a_large_fleets_ticket_has_every_serial_and_few_sections():
    hosts = [f"node{number}" for number in range(300)]
    inventory = {host: HostInventory(cards=gpus(host)) for host in hosts}
    together = finding("ports-inseparable", one_of(Part("gpu", host, "0000:10:00.0") for host in hosts[:9]), "all fail")
    warnings = [fault(host, severity="warning", parts=(Part("host", host),)) for host in hosts]
    ticket = as_markdown(report(hosts=hosts, inventory=inventory, findings=(together, *map(fault, hosts), *warnings)))
    assert all(f"S-{host}-1" in ticket for host in hosts)
    assert all(f"S-{host}-0" in ticket for host in hosts[:9])
    assert ticket.count("**What was seen**") == 20
    assert "and 290 more in the report" in sections(ticket)["other findings"]


@pytest.mark.parametrize("members", [1, 2, 5])
def test_a_reports_text_stays_text(members):
    text = HOSTILE + " ``` http://x @all ![i](x) ~~s~~"
    texts = dict.fromkeys(("model", "id", "serial", "slot", "firmware", "driver", "bdf", "part_number"), text)
    cards = tuple(Card(kind="nic", device=f"nic{n}", counters={text: 1}, **texts) for n in range(members))
    host = HostInventory(product=text, chassis_serial=text, versions={text: text}, cards=cards)
    found = fault(
        **dict.fromkeys(("part", "cause", "summary", "remedy", "repeat"), text),
        **dict.fromkeys(("log", "ruled_out", "checks"), (text,)),
        parts=tuple(Part("nic", text, card.device) for card in cards),
    )
    failure = Result("fail", text, output=f"{text}\n```\n# x", findings=(found,), rerun=Result("fail"))
    checks = entry(text, "fail", results=(failure,)), entry("other", "fail", reason=text, repeat=text)
    findings = found, replace(found, severity="warning", parts=())
    page = RENDERER.render(as_markdown(report(*checks, hosts=[text], inventory={text: host}, findings=findings)))
    own = {"h2", "h3", "p", "ul", "li", "strong", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) <= own
    assert page.count("<h2>") == 1
    assert "<script>alert(1)</script> ]]> &amp; | *x* [a](b) `c`" in html.unescape(re.sub("</?code>", "", page))
    outside_code = re.sub("<code.*?</code>", "", page, flags=re.DOTALL)
    assert "http:" not in outside_code
    assert "@all" not in outside_code


def test_a_ticket_quotes_its_command_and_admits_a_lost_result():
    ticket = as_markdown(report(entry("lost", "fail", synth="missing"), command=("hva", "--filter", "a b")))
    assert "hva --filter 'a b'" in ticket
    assert "| ended | no result came for lost |" in ticket


def test_checks_that_did_not_run_are_counted_and_not_listed():
    absent = [entry(f"absent_{number}", "na", not_covered="no peer", unmet="hardware") for number in range(157)]
    ticket = as_markdown(report(entry("passes"), *absent))
    assert "157 GPU checks (no peer)" in ticket
    assert "absent_" not in ticket
