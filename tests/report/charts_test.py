"""The histogram and the heat map."""

import numpy as np
import pytest

from lockstep.compare.picture import picture
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.verdict import Answer, Ruling
from lockstep.judge.outputs import compare_output
from lockstep.record.results import Cell, Status


def judged_picture(expected, actual, **tolerance):
    finding = compare_output(
        "out", expected, actual, Tolerance(**tolerance), lambda: Ruling(Answer.FAIL)
    )
    return picture("out", expected, actual, finding)


@pytest.fixture
def show(save, open_report):
    def run(drawn):
        page = open_report(save("r.json", [Cell("f", "t", "b", Status.FAILED, picture=drawn)]))
        page.click(".cell")
        return page

    return run


def test_the_picture_keeps_one_wrong_value_among_a_million():
    expected = np.ones([1000, 1000], np.float32)
    actual = expected.copy()
    actual[999, 0], actual[0, 999] = 1.5, np.nan
    drawn = picture("out", expected, actual)
    assert (drawn["equal"], drawn["misplaced"], drawn["decades"]) == (10**6 - 2, 1, [[-1, 1]])
    assert (drawn["heat"][-1][0], drawn["heat"][0][-1]) == (0.5, None)
    assert sum(value != 0 for row in drawn["heat"] for value in row) == 2


def test_the_picture_knows_which_errors_were_allowed_in_every_chunk():
    expected = np.ones([1000, 1000], np.float32)
    actual = expected + np.float32(2e-7)
    actual[999, 0] = 1.5
    drawn = judged_picture(expected, actual)
    assert drawn["allowed"] == [[-7, 10**6 - 1]]
    assert "".join(drawn["wrong_blocks"]).count("1") == 1
    assert drawn["wrong_blocks"][-1][0] == "1"


def test_only_errors_that_were_not_allowed_are_red(show):
    # Both errors are 0.5, which the tolerance allows only for the large value.
    expected, actual = np.float32([1000, 1, 1, 1]), np.float32([1000.5, 1.5, 1.0000002, 1])
    page = show(judged_picture(expected, actual, rtol=1e-2, atol=0))
    assert page.locator("#histogram .wrong title").all_text_contents() == [
        "1 is off by 1e-1 to 1e0, which is too much"
    ]
    assert page.locator("#histogram .allowed").count() == 2
    kinds = [block.get_attribute("class") for block in page.locator("#heat-map rect").all()]
    assert kinds == ["allowed", "wrong", "allowed", "equal"]


def test_a_picture_that_does_not_say_what_was_allowed_has_no_red(show):
    expected, actual = np.float32([[1, 2], [3, 4]]), np.float32([[2, 1], [3, 4]])
    assert "allowed" not in judged_picture(expected, actual, top_k=1)
    drawn = picture("out", expected, actual)
    del drawn["shape"]
    page = show(drawn)
    assert page.locator("#histogram .unknown").count() == 1
    assert not page.locator("#detail .wrong").count()
    assert page.locator("#heat-map .axes text").all_text_contents()[-2:] == ["column", "row"]


@pytest.mark.parametrize(
    ("shape", "labels", "blocks"),
    [
        ([], {"0"}, 1),
        ([1, 5], {"0", "4", "axis 1"}, 5),
        ([100], {"64", "63", "axis 0, in rows of 64"}, 100),
        ([24, 48], {"23", "47", "axis 0", "axis 1"}, 24 * 48),
        ([2, 1, 3, 8], {"0,0", "1,2", "7", "axes 0,2", "axis 3"}, 48),
    ],
)
def test_the_heat_map_has_the_tensors_axes(show, shape, labels, blocks):
    page = show(judged_picture(np.zeros(shape, np.int32), np.ones(shape, np.int32)))
    assert labels <= set(page.locator("#heat-map .axes text").all_text_contents())
    assert page.locator("#heat-map rect").count() == blocks


def test_the_error_is_drawn_along_the_network(open_report, save):
    def layer(name, own, *causes):
        figures = {"snr_db": min(own, 30.0), "local_snr_db": own, "effect_db": own}
        return {"name": name, "op": "ADD", "source": None, "causes": causes, **figures}

    layers = [layer("a", 200.0), layer("<b>bad</b>", -3.0, "clipping"), layer("c", 40.0)]
    facts = {"layers": layers, "at_fault_places": [1], "unmatched": 2, "layer_remarks": []}
    cell = Cell("m", "f", "candidate", Status.FAILED, "mismatch", layers=facts)
    page = open_report(save("results.json", [cell]))
    page.get_by_role("button", name="failed: mismatch").click()
    heights = [float(dot.get_attribute("cy")) for dot in page.locator("#layer-chart circle").all()]
    assert page.locator("#layer-chart .wrong").count() == 1 and heights[-1] == max(heights)
    assert "<b>bad</b> (ADD)" in page.inner_text(".layer-at-fault")
    assert "2 tensors could not be matched" in page.inner_text("#layers")


def test_a_layer_that_spoils_anothers_range_is_low_named_and_found(open_report, save):
    def layer(name, own, effect, *causes):
        figures = {"snr_db": 0.0, "local_snr_db": own, "effect_db": effect}
        return {"name": name, "op": "ADD", "source": None, "causes": causes, **figures}

    cause = "a range wasted on outliers: the converter gives the same one to scaled"
    layers = [layer("fine", 39, 40), layer("scaled", 0, 1.6), layer("masked", 55, 200, cause)]
    facts = {"layers": layers, "at_fault_places": [1, 2], "unmatched": 0, "layer_remarks": []}
    fields = {"layers": facts, "error": "SNR -3.2 dB", "compared": 20, "bundle": "failures/f-1"}
    cells = [Cell("m", "f", "b", Status.FAILED, **fields), Cell("m", "g", "b", Status.PASSED)]
    page = open_report(save("results.json", cells), width=390)
    page.fill("#search", "masked")
    (found,) = page.locator(".cell").all()
    found.click()
    page.wait_for_selector("#layer-chart[viewBox^='0 0 3']")
    fine, *wrong = (float(n.get_attribute("cy")) for n in page.locator("#layer-chart circle").all())
    assert fine < wrong[0] == wrong[1]
    names = page.locator("#layer-chart .name")
    assert names.all_text_contents() == ["2. scaled: 1.6 dB", "3. masked: 1.6 dB"]
    assert names.first.bounding_box()["height"] >= 12
    assert "Error, in the one call that the bundle holds" in page.inner_text("#detail")
