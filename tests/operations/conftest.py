import os
import shutil
from pathlib import Path

import pytest
import rig
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture
def idle(tmp_path):
    with rig.watched(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    server = rig.watched(tmp_path_factory.mktemp("loaded"))
    with rig.with_volume(server), rig.under_load(server):
        yield server


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "chromium is not on the PATH"
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser, request):
    """A tab that fails its test on any console error. SCREENSHOTS names a folder for its looks."""
    page = browser.new_page(viewport={"width": 1360, "height": 900})
    page.complaints, page.urls = [], []
    page.on("console", lambda line: line.type == "error" and page.complaints.append(line.text))
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on("dialog", lambda dialog: page.complaints.append("a name ran as a script"))
    page.on("request", lambda sent: page.urls.append(sent.url))
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert page.complaints == []
