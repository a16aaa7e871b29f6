import os
import shutil

import pytest

from lockstep.record.results import Results

# A page from a loopback address counts as secure, and one from this name for it does not.
_FLAGS = ["--host-resolver-rules=MAP ci.test 127.0.0.1, MAP * ~NOTFOUND", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def open_report(browser, cli, tmp_path):
    """Opens a report, and fails the test if the page logs an error or fetches anything."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or problems.append(r.url))

    def run(results, *arguments, width=1280):
        page.set_viewport_size({"width": width, "height": 720})
        page.goto("about:blank")
        assert cli("report", results, "-o", tmp_path / "report.html", *arguments)[0] == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield run
    page.close()
    assert not problems


@pytest.fixture
def save(tmp_path):
    """Writes a results file with these cells, and returns its path."""

    def run(name, cells, **facts):
        results = Results("lockstep test", **{"complete": True, **facts})
        results.add(cells)
        results.write(tmp_path / name)
        return tmp_path / name

    return run
