"""The HTML report, in a real Chromium."""

import re

import pytest
from playwright.sync_api import sync_playwright

from hva.model.environment import Environment, RdmaDevice
from hva.model.metric import Link, Metric, Receipt
from hva.model.result import Finding, Result
from hva.model.telemetry import Device, Series
from hva.views.formats import render
from hva.views.html.history import as_html as history_page
from support import histories
from support.browser import launch
from support.burn_reports import burn, burn_of, cut, gpu
from support.own_reports import HOSTILE, entry, report
from support.sample_reports import fleet


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report or a file, offline. Any request but the page's own, any error and any dialog fails the test."""
    events = []

    def show(what, **options):
        file = what if hasattr(what, "as_uri") else tmp_path / "page.html"
        if file is not what:
            file.write_bytes(render(what, "html"))
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
        for kind in ("pageerror", "console", "dialog"):
            page.on(kind, events.append)
        page.goto(file.as_uri())
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert events == []


def test_a_real_runs_page_is_the_one_that_summarize_makes_and_says_what_stood_in(hva, show):
    flags = ("--backend", "sim-cuda", "--kind", "perf", "--max-bytes", "64KiB", "--filter", "Memcpy_Size_Sweep")
    assert hva(*flags, "--html", "run.html").code == 0
    assert hva("summarize", "report.json", "--format", "html").stdout == (hva.folder / "run.html").read_text()
    page = show(hva.folder / "run.html")
    assert re.match(r"✓ ACCEPTANCE: PASS\s+Note: the GPUs were simulated", page.inner_text("header"))
    assert page.locator("#topology .box").count() == 4
    assert "no physical rate" in page.inner_text("#bandwidth")


def test_the_verdict_and_findings_come_first_and_only_the_faulty_parts_are_marked(show):
    page = show(fleet(1000))
    assert page.locator("h1, h2").all_inner_texts()[:3] == ["✗ ACCEPTANCE: FAIL", "Findings", "Topology"]
    assert page.locator("#topology figcaption").all_inner_texts() == ["node0007"]
    assert page.locator(".box.error .name").all_text_contents() == ["✗ GPU 5", "✗ mlx5_3"]
    assert page.locator(".hosts td").count() == 1000
    assert page.locator(".hosts td", has_text="✗").get_attribute("title") == "node0007: mlx5_3: GPU 5"


def test_the_links_limit_is_drawn_above_the_figures_and_a_slow_pair_shows(show):
    page = show(fleet(8))
    assert "limit, PCIe 5 x16: 63 GB/s" in page.text_content("#bandwidth")
    assert page.locator(".limit").bounding_box()["y"] < page.locator(".series polyline").last.bounding_box()["y"]
    assert page.locator(".matrix tr").nth(2).locator("td").all_inner_texts() == ["370", "", "120", "370"]
    assert "the NIC has no ECE" in page.inner_text("section:has(h2:text('Not covered'))")


def test_checks_can_be_filtered_and_searched(show):
    page = show(fleet(8))
    shown = page.locator("#checks tbody tr:visible th")
    page.uncheck("input[value=pass]")
    assert shown.all_inner_texts() == ["vat_rdma_write", "bad_gpu", "vat_ece_negotiation"]
    page.fill("#search", "retry_exc VAT")
    assert (shown.all_inner_texts(), page.inner_text("#shown")) == (["vat_rdma_write"], "1 of 45")


def test_other_peoples_text_stays_text(show):
    finding = Finding(part=HOSTILE, cause=HOSTILE, severity="error", evidence="static", summary=HOSTILE, remedy=HOSTILE)
    failed = entry(HOSTILE, "fail", ticket=HOSTILE, repeat=HOSTILE, results=(Result("fail", HOSTILE, output=HOSTILE),))
    environment = Environment(os=HOSTILE, rdma_devices=(RdmaDevice(device=HOSTILE, rate=HOSTILE),))
    page = show(report(failed, hosts=(HOSTILE, "b"), environment=environment, findings=(finding,), notes=(HOSTILE,)))
    assert page.locator("script").count() == 1
    assert "<script>alert(1)</script> ]]> &amp;" in page.inner_text("#findings")
    assert "\\x00\\x1b[2J" in page.inner_text("#findings")


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_the_contrast_of_wcag_aa_and_fits_a_phone(show, scheme):
    page = show(fleet(8), color_scheme=scheme, viewport={"width": 390, "height": 800})
    ground = luminance(page.evaluate("getComputedStyle(document.querySelector('header')).backgroundColor"))
    assert (ground < 0.5) == (scheme == "dark")
    for colour in set(
        page.eval_on_selector_all("h1, h3, p, dt, .status", "all => all.map(e => getComputedStyle(e).color)")
    ):
        darker, lighter = sorted([ground, luminance(colour)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colour
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_slowest_hosts_bus_bandwidth_is_drawn_with_a_line_for_each_operation(show):
    page = show(collectives())
    caption = "host_collective_speed: 8 GPUs of node2, the slowest of 2 hosts"
    assert page.inner_text("#collectives figcaption").startswith(caption)
    names = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]
    assert page.locator("#collectives .series text").all_text_contents() == names
    assert "links, NVLink x18: 478 GB/s" in page.text_content("#collectives")
    assert page.locator("#bandwidth").count() == 0


def collectives():
    def result(rank, peak):
        receipt = Receipt(span="host", device="8 GPUs", link=Link("NVLink x18", 478))
        shares = {"": 1, "reduce_scatter.": 0.78, "all_gather.": 0.74, "all_to_all.": 0.66}
        metrics = [
            Metric.of(prefix + name, "GB/s", [share * peak * size / (size + (12 << 20))], size, receipt)
            for prefix, share in shares.items()
            for name in ("algbw", "busbw")
            for size in ([1 << 18, 1 << 22, 1 << 25, 1 << 28] if prefix else [4**power for power in range(8, 16)])
        ]
        return Result("pass", rank=rank, metrics=tuple(metrics))

    return report(entry("host_collective_speed", results=(result(0, 480), result(1, 455))), hosts=("node1", "node2"))


def test_a_burns_gpus_stand_side_by_side_on_one_scale_and_the_faulty_one_stands_out(show):
    page = show(burn())
    gpus = page.locator(".sheet").first.locator(".device")
    assert [name.strip() for name in gpus.locator(".name").all_text_contents()][4:7] == ["GPU 4", "✗ GPU 5", "GPU 6"]
    assert page.locator(".frame").count() == 1
    rates = [gpus.nth(number).locator(".panel", has_text="Rate") for number in (4, 5)]
    areas, lines = ([box(rate.locator(part)) for rate in rates] for part in (".area", ".trace"))
    assert areas[0]["y"] == areas[1]["y"]
    assert areas[0]["right"] < areas[1]["x"]
    healthy, slow = (areas[0]["bottom"] - line["y"] for line in lines)
    assert slow == pytest.approx(healthy / 2, abs=1)
    steps = box(rates[1].locator(".steps"))
    assert steps["width"] == pytest.approx(areas[1]["width"] / 5, abs=1)
    assert gpus.first.locator(".note").all_text_contents() == ["shutdown 95", "limit 700", "steps"]
    fills = page.eval_on_selector_all(".median, .trace", "all => all.map(e => getComputedStyle(e).fill)")
    assert set(fills) == {"none"}


def box(locator):
    """Returns where a shape is drawn, without its stroke."""
    return locator.evaluate("shape => shape.getBoundingClientRect().toJSON()")


def test_a_burns_plots_fit_a_phone_and_a_sheet_of_paper(show):
    page = show(burn(), viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.emulate_media(media="print")
    assert box(page.locator(".sheet svg").first)["right"] <= 390


def test_a_burns_names_stay_text_and_what_was_not_read_is_said(show):
    device = Device(kind="gpu", name=HOSTILE, model=HOSTILE, loads=(HOSTILE,))
    page = show(burn_of({HOSTILE: [cut(gpu(0), 1), Series(device=device, errors={HOSTILE: 1})]}))
    assert page.locator("script").count() == 1
    assert "<script>alert(1)</script>" in page.inner_text("#burn figcaption")
    assert page.locator("#burn .panel > text", has_text="not read").count() == 4
    assert box(page.locator(".trace").first)["width"] > 100


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_a_history_has_a_plot_for_each_trouble_fits_the_screen_and_keeps_text_as_text(show, tmp_path, width, scheme):
    def weekly(n):
        card = histories.nic(HOSTILE, firmware=HOSTILE * (1 + (n > 2)), counters={"symbol_error": n * n})
        found = (histories.bad(histories.port(HOSTILE)),) * (n in (3, 7))
        return histories.week(n, {HOSTILE: histories.host(card)}, histories.measured([48 * 0.98**n]), findings=found)

    (tmp_path / "history.html").write_text(history_page(histories.history(map(weekly, range(10)))))
    page = show(tmp_path / "history.html", viewport={"width": width, "height": 800}, color_scheme=scheme)
    assert [page.locator(f"#failing .{mark}").count() for mark in ("failed", "passed")] == [2, 8]
    assert page.locator("#gathering circle").count() == 10
    tops = [dot.bounding_box()["y"] for dot in page.locator("#slowing circle").all()]
    assert (len(set(tops)), tops) == (10, sorted(tops))
    assert "<script>alert(1)</script>" in page.locator("#failing h3").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
