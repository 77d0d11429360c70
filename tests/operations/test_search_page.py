"""The dashboard's Search and Tiers pages, in Chromium."""

import base64
import re
import subprocess

import rig
import servers
from playwright.sync_api import expect


def log(server, *arguments):
    command = [server.command[0], "log", *arguments, "--data", server.folder / "data"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def test_a_search_shows_counts_and_the_newest_matches_as_text(idle, page):
    lines = [f"GET /cart/{number} timeout after {number % 90} ms" for number in range(300)]
    log(idle, "send", "web", *lines, "all is well")
    log(idle, "move", "--to", "warm")
    log(idle, "send", rig.MARKUP, f"Timeout in {rig.MARKUP}")
    login = base64.b64encode(f"admin:{servers.PASSWORD}".encode()).decode()
    page.set_extra_http_headers({"Authorization": f"Basic {login}"})

    page.goto(f"http://{idle.http}/#tiers")
    expect(page.locator("tbody th").first).to_have_text("warm")
    page.locator("#pages").get_by_text("Search").click()
    page.get_by_label("Words").fill('"timeout after 7 ms"')
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#matches .help")).to_have_text("4 matches, newest first")

    page.get_by_label("Words").fill("timeout")
    page.get_by_label("Words").press("Enter")
    expect(page.locator("#matches .help")).to_have_text("The newest 200 of 301 matches")
    page.reload()
    cells = page.locator("#matches tr").first.locator("td")
    expect(cells).to_have_text([re.compile(r"\d\d:\d\d"), rig.MARKUP, f"Timeout in {rig.MARKUP}"])
    expect(cells.locator("mark")).to_have_text("Timeout")
    expect(page.locator("#chart path.line")).to_have_count(1)
    expect(page.locator("main img")).to_have_count(0)
