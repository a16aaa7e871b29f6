"""Links, history, filters, layout and the keyboard."""

import functools
import http.server
import threading

import pytest

from lockstep.record.results import Cell, Status

BACKENDS = "iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tf_xla", "tflite"
FAILING = {("a", 20, "tflite"), ("c", 3, "iree_vulkan")}

# Whether the element is inside the window, with nothing drawn over its middle.
IS_IN_SIGHT = """(node) => {
    const { left, right, top, bottom } = node.getBoundingClientRect();
    const middle = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
    return left >= 0 && right <= innerWidth && top >= 0 && node.contains(middle);
}"""


@pytest.fixture
def results(save):
    def cell(file, index, backend):
        names = f"{file}_test.py", f"ALongClassName.test_{index:02}", backend
        if (file, index, backend) in FAILING:
            return Cell(*names, Status.FAILED, "mismatch", "x" * 500, rerun="lockstep test " * 20)
        return Cell(*names, Status.PASSED)

    return save("r.json", [cell(f, i, b) for f in "abc" for i in range(30) for b in BACKENDS])


def filters(page):
    return [page.input_value(f"#{name}") for name in ("search", "status", "backend")]


def is_focused_and_in_sight(locator):
    return locator.evaluate(f"(n) => n === document.activeElement && ({IS_IN_SIGHT})(n)")


def test_reload_and_back_restore_the_filters_and_the_open_cell(results, open_report):
    page = open_report(results)
    page.locator("#search").press_sequentially("c_test")
    page.select_option("#status", "failed")
    page.click(".cell.failed")
    page.reload()
    assert filters(page) == ["c_test", "failed", ""]
    assert "c_test.py · iree_vulkan" in page.inner_text("#facts")
    page.go_back()
    assert page.is_hidden("#detail")
    page.go_back()
    assert filters(page) == ["c_test", "", ""]
    page.go_back()
    assert (filters(page), page.locator("tr.test").count()) == (["", "", ""], 90)
    page.go_forward()
    assert page.locator("tr.test").count() == 30


def test_a_link_opens_a_cell_that_is_not_yet_drawn(save, open_report):
    cells = [Cell("a b&c.py", f"test[#{i:03}=%]", "tf", Status.PASSED) for i in range(700)]
    page = open_report(save("r.json", cells))
    page.fill("#search", "#699")
    page.click(".cell")
    page.fill("#search", "")
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    assert page.inner_text("#detail h2") == "test[#699=%]"
    assert page.locator(".cell[aria-expanded=true]").evaluate(IS_IN_SIGHT)

    page.goto(link.replace("699", "999") + "&status=constructor&backend=gone")
    assert "no result for test[#999=%]" in page.inner_text("#missing")
    assert page.is_hidden("#detail") and filters(page) == ["", "", ""]


@pytest.mark.parametrize("width", [390, 1024, 1440])
def test_every_column_and_the_panel_fit_the_window(results, open_report, width):
    page = open_report(results, width=width)
    row = page.locator("tr.test").first.locator(".cell")

    def assert_row_in_sight():
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        row.last.scroll_into_view_if_needed()
        assert [cell.evaluate(IS_IN_SIGHT) for cell in row.all()] == [True] * 5

    assert_row_in_sight()
    row.last.click()
    for part in "#close", ".command button", "#detail h2":
        assert page.locator(part).evaluate(IS_IN_SIGHT)
    assert page.locator("#detail").evaluate("(n) => n.scrollWidth <= n.clientWidth")
    command, message = (page.locator(part).bounding_box() for part in (".command", "#message"))
    assert command["y"] < message["y"]
    if width == 390:
        assert page.locator("main").evaluate("(n) => n.inert")
    else:
        assert_row_in_sight()


def test_failures_come_first_across_files(results, open_report):
    page = open_report(results)
    names = page.locator("tr.test th").all_text_contents()
    assert [name[-2:] for name in names[:3]] == ["20", "03", "00"]
    page.select_option("#backend", "iree_vulkan")
    assert page.locator("tr.test th").first.inner_text().endswith("03")


def test_cards_filter_and_the_counts_name_their_units(results, open_report):
    page = open_report(results)
    assert page.inner_text("#units").startswith("450 results from 90 tests and 5 backends.")
    page.fill("#search", "nothing has this")
    page.get_by_role("button", name="1 failed on tflite").click()
    assert filters(page) == ["", "failed", "tflite"]
    assert page.inner_text("#count") == "1 of 450 results, in 1 of 90 tests"
    for expected in "tf_xla", "":
        page.locator(".card", has_text="tf_xla").click(position={"x": 4, "y": 40})
        assert filters(page) == ["", "", expected]


@pytest.mark.parametrize("width", [390, 1024, 1440])
@pytest.mark.parametrize("way", ["Escape", "Close", "Back"])
def test_closing_the_panel_gives_the_focus_back_to_its_cell(results, open_report, width, way):
    page = open_report(results, width=width)
    name = "ALongClassName.test_10 in b_test.py on tf_xla, passed"
    cell = page.get_by_role("button", name=name, exact=True)
    cell.press("Enter")
    assert page.evaluate("document.activeElement.id") == "detail"
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    if way == "Back":
        page.go_back()
    else:
        page.press("#close", "Escape" if way == "Escape" else "Enter")
    assert is_focused_and_in_sight(cell)


def test_the_focus_survives_a_filter_that_redraws_or_hides_the_cell(results, open_report):
    page = open_report(results)
    for status, focused in ("failed", ".cell.failed"), ("skipped", "#search"):
        page.locator(".cell.failed").first.click()
        page.select_option("#status", status)
        page.click("#close")
        assert is_focused_and_in_sight(page.locator(focused).first)
    page.click("#clear")
    page.keyboard.press("Escape")
    assert is_focused_and_in_sight(page.locator("#search"))


@pytest.fixture
def plain_http(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://ci.test:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("scheme", ["file", "http"])
def test_copying_works_from_a_file_and_on_plain_http(save, open_report, plain_http, scheme):
    command = f"lockstep test {scheme}_test.py"
    page = open_report(save("r.json", [Cell("f", "t", "b", Status.FAILED, rerun=command)]))
    if scheme == "http":
        page.goto(f"{plain_http}/report.html")
        assert page.evaluate("navigator.clipboard === undefined")
    page.click(".cell")
    for name, expected in (("Copy: Run the test again", command), ("Copy link", page.url)):
        (button := page.get_by_role("button", name=name)).click()
        button.get_by_text("Copied").wait_for()
        page.fill("#search", "")
        page.press("#search", "Control+V")
        assert page.input_value("#search") == expected and page.url.startswith(scheme)
        page.fill("#search", "")
