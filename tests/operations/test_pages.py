"""The dashboard and the benchmark report, in Chromium."""

import json
import os
import re
import subprocess
import time

import pytest
import rig
from playwright.sync_api import expect


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


def figure(page, title):
    return page.locator(".figure", has=page.get_by_text(title, exact=True)).locator("b")


def visit(page, title):
    link = page.locator("#pages").get_by_text(title)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")


def test_the_overview_shows_the_load(page, loaded):
    page.goto(f"http://{loaded.http}/")
    expect(figure(page, "Requests")).to_have_text(re.compile(r"^(1\.[5-9]\d?|2(\.[0-4]\d?)?)k/s$"))
    expect(figure(page, "Latency, p99")).to_have_text(re.compile(r"\d [µm]s$"))
    expect(page.locator("#health li", has_text="Memory in use")).to_have_class("good")
    expect(page.locator("#bottleneck li", has_text="WAL syncs").locator("b")).to_contain_text("%")
    expect(page.locator("tbody th").first).to_have_text("select")

    requests = chart(page, "Requests")
    requests.get_by_role("button", name="update").click()
    requests.locator(".frame").hover(position={"x": requests.bounding_box()["width"] - 35, "y": 60})
    expect(requests.locator(".tooltip span")).to_have_text(["update"])
    assert all(url.startswith(f"http://{loaded.http}/") for url in page.urls)


def test_cores_have_a_row_and_a_line_each(page, loaded):
    page.goto(f"http://{loaded.http}/#cores")
    expect(page.locator("tbody th")).to_have_text(["core 0", "core 1"])
    expect(chart(page, "Busy").locator(".legend span")).to_have_text(["core 0", "core 1"])
    expect(chart(page, "WAL batch size").locator(".legend b").first).to_contain_text("B")
    page.locator("thead button").first.click()
    expect(page.locator("tbody th")).to_have_text(["core 1", "core 0"])


def test_a_space_named_in_markup_is_shown_as_text(page, loaded):
    page.goto(f"http://{loaded.http}/#spaces")
    row = page.locator("tbody tr", has=page.get_by_text(rig.MARKUP, exact=True))
    expect(row.locator("td").nth(1)).to_have_text("100")
    expect(page.locator("tbody tr", has_text="bench_").locator("td").nth(1)).to_have_text("5,000")
    expect(chart(page, "Changes").locator(".legend")).to_contain_text(rig.MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_categories_have_their_rates(page, loaded):
    page.goto(f"http://{loaded.http}/#logs")
    expect(page.locator("tbody th")).to_have_text(["orders", rig.MARKUP])
    expect(figure(page, "Categories")).to_have_text("2")
    expect(figure(page, "Messages")).to_have_text(re.compile(r"^[1-9][\d.]*/s$"))
    expect(chart(page, "Messages").locator(".legend")).to_contain_text(rig.MARKUP)
    expect(page.locator("main img")).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_reads_well_with_no_data(idle, page, scheme):
    def background():
        color = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return "light" if int(re.findall(r"\d+", color)[0]) > 128 else "dark"

    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390 if scheme == "dark" else 1360, "height": 800})
    page.goto(f"http://{idle.http}/#overview/6h")
    expect(chart(page, "Requests")).to_contain_text("No history yet")
    for title in page.locator('#pages a[href^="#"]').all_inner_texts():
        visit(page, title)
        has_rows = title in ("Cores", "Replication")
        expect(page.locator(".rows" if has_rows else ".nothing")).to_be_visible()
        assert not re.search(r"NaN|undefined|null|false|Infinity", page.inner_text("body"))
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert background() == scheme
    page.click("#theme")
    page.reload()
    assert background() != scheme


def test_trouble_is_named(idle, page):
    page.goto(f"http://{idle.http}/")
    os.utime(idle.folder / "data" / "lock", (0, time.time() - 72 * 3600))
    expect(page.locator("#health")).to_contain_text("RoundhouseBackupOld")
    expect(page.locator("#health li.warning", has_text="backup")).to_contain_text("3 days")

    spin = """
        local fiber = require('fiber')
        fiber.new(function() while true do fiber.yield() end end)
    """
    rig.connect(idle).eval(spin)
    expect(page.locator("#bottleneck h2")).to_contain_text("CPU (core 0)")

    assert page.complaints == []
    idle.kill()
    expect(page.locator("#state")).to_have_text("Unreachable")
    idle.start()
    expect(page.locator("#offline")).to_be_hidden()
    page.complaints[:] = [line for line in page.complaints if "net::ERR_" not in line]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    options = ["--against", "tarantool", "--keys", "5k", "--shape", "10x10", "--duration", "100ms"]
    # The report quotes its command, and so these names.
    files = ["--runs", "3", "--json", "a.json", "--html", "r.html", "--hlog", "<!--<script>"]
    subprocess.run(
        [rig.BINARY, "bench", "select", "update", *options, *files], cwd=folder, check=True
    )
    return folder


def test_the_report_stands_alone_and_shows_the_run(page, report):
    page.goto((report / "r.html").as_uri())
    data = json.loads((report / "a.json").read_text())
    expect(page.locator("#setting")).to_contain_text(data["setting"]["machine"])
    expect(page.locator("#setting code")).to_contain_text("--hlog <!--<script>")
    reads, writes = page.locator("#summary .bars").all()
    expect(reads.locator("li", has_text="2011 mark")).to_contain_text("260k/s")
    expect(writes.locator("li")).to_contain_text(
        ["roundhouse", "tarantool default", "tarantool fsync", "2011 mark"]
    )
    shown = re.fullmatch(r"([\d.]+)([kM]?)/s", reads.locator("li b").first.inner_text())
    rate = data["sections"][0]["subjects"]["roundhouse"]["rate"]["median"]
    assert float(shown[1]) * {"": 1, "k": 1e3, "M": 1e6}[shown[2]] == pytest.approx(rate, rel=0.01)

    # Two servers make three runs each, and the mark is a level line.
    lines = {
        "Throughput over time": 7,
        "Latency by percentile": 2,
        "Latency against offered load": 4,
    }
    for title, count in lines.items():
        expect(chart(page, title).first.locator("path.line")).to_have_count(count)
    assert not re.search(r"NaN|undefined|Infinity", page.inner_html("main"))
    assert page.urls == [page.url]


def test_compare_tells_a_regression_from_no_change_and_from_a_bad_file(report):
    def compare(second):
        command = [rig.BINARY, "bench", "compare", "a.json", second]
        return subprocess.run(command, cwd=report, capture_output=True, text=True)

    data = json.loads((report / "a.json").read_text())
    p50 = data["sections"][0]["subjects"]["roundhouse"]["p50"]
    p50["samples"] = [sample + 60 for sample in p50["samples"]]
    (report / "b.json").write_text(json.dumps(data))
    same, worse, bad = map(compare, ["a.json", "b.json", "r.html"])
    assert [done.returncode for done in (same, worse, bad)] == [0, 1, 2]
    assert re.search(r"p50 .* WORSE", worse.stdout) and "1 worse, 0 better" in worse.stdout
    assert "r.html: this is not a report" in bad.stderr
