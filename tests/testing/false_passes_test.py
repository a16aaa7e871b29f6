"""Ways in which a wrong, missing or unjudged result could end in a pass."""

import asyncio
import contextlib
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import tensorflow as tf

from lockstep import tf_test_utils
from lockstep.run_state import run_state
from lockstep.tf_test_utils import Tolerance, expect_failure

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

GOOD, BAD = np.float32([1, 2]), np.float32([13, 2])


class Net(tf.Module):
    def __init__(self):
        self.total = tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def double(self, x):
        return 2 * x

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def add(self, x):
        return self.total.assign_add(x)

    @tf.function
    def apply(self, x, name):
        return {
            "dead": lambda: tf.nn.relu(x - 50),
            "infinite": lambda: tf.exp(x * 1e3),
            "ids": lambda: tf.cast(x * 1000, tf.int32),
            "detector": lambda: {"classes": x * 3, "regions": x * 2},
        }[name]()


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def in_a_pool(function, then=lambda future: None):
    with ThreadPoolExecutor() as pool:
        then(pool.submit(function))


def in_an_old_pool(function):
    with ThreadPool(1) as pool:
        pool.apply_async(function).wait()


def in_a_task(function, awaited=False):
    async def work():
        function()

    async def main():
        task = asyncio.create_task(work())
        await (asyncio.gather(task, return_exceptions=True) if awaited else asyncio.sleep(0))

    asyncio.run(main())


def in_a_loop(function, start):
    """`start` takes the coroutine that calls the function. What it returns is not awaited."""

    async def work():
        function()

    async def main():
        kept = start(work)
        for _ in range(20):  # Enough turns of the loop for any of the tasks to end.
            await asyncio.sleep(0)
        return kept

    asyncio.run(main())


async def awaiting(work):
    await asyncio.create_task(work())


async def awaiting_and_catching(work):
    with contextlib.suppress(AssertionError):
        await asyncio.wait_for(work(), 50)


def wrapping(function):
    try:
        function()
    except Exception as error:
        raise RuntimeError("in my own words") from error


def catching(function):
    with contextlib.suppress(AssertionError, tf_test_utils.BackendError):
        function()


@pytest.mark.parametrize(
    "start",
    [
        on_a_thread,
        in_a_pool,
        in_an_old_pool,
        in_a_task,
        lambda f: on_a_thread(lambda: wrapping(f)),
        lambda f: in_a_pool(lambda: wrapping(f)),
        lambda f: threading.Timer(0.2, f).start(),
        lambda f: in_a_loop(f, lambda work: asyncio.gather(work())),
        lambda f: in_a_loop(f, lambda work: asyncio.create_task(asyncio.wait_for(work(), 50))),
        lambda f: in_a_loop(f, lambda work: asyncio.create_task(awaiting(work))),
        lambda f: in_a_loop(f, lambda _: asyncio.get_running_loop().call_soon(f)),
        lambda f: in_a_pool(int, lambda future: future.add_done_callback(lambda _: f())),
        lambda f: in_a_pool(f, lambda future: future.exception()),
        lambda f: in_a_task(f, awaited=True),
        lambda f: in_an_old_pool(lambda: wrapping(f)),
        lambda f: in_a_task(lambda: wrapping(f)),
    ],
    ids="thread pool ThreadPool task wrapped_thread wrapped_pool never_joined gather wait_for "
    "inner_task call_soon callback only_looked_at returned_by_gather wrapped_ThreadPool "
    "wrapped_task".split(),
)
def test_a_failure_that_nothing_catches_fails_the_test(run_body, start):
    def body(m, _):
        start(lambda: m.all.double(BAD).assert_all_close())

    report = run_body(Net, body, "scales")
    assert "Disagreements" in report.text and "nothing caught it" in report.text
    assert len(report.folders) == 1


@pytest.mark.parametrize("start", [on_a_thread, in_a_pool, in_a_task])
def test_a_crash_that_nothing_catches_fails_the_test(run_body, start):
    report = run_body(Net, lambda m, _: start(lambda: m.all.double(BAD)), "segfaults")
    assert "SIGSEGV" in report.text and "nothing caught it" in report.text
    assert len(report.folders) == 1


def test_a_bare_assert_on_a_thread_is_a_warning_and_reaches_the_runners_hook(run_body, monkeypatch):
    seen = []
    monkeypatch.setattr(threading, "excepthook", seen.append)

    def body(m, _):
        def check():
            assert m.all.double(GOOD).scales[0] == 0, "my own check"

        on_a_thread(check)

    summary = run_body(Net, body, "scales").assert_green().summary
    assert "Warning: a thread ended at" in summary and "AssertionError: my own check" in summary
    assert [type(arguments.exc_value) for arguments in seen] == [AssertionError]
    assert "my own check" in run_body(Net, body, "scales", strict=True).text


@pytest.mark.parametrize(
    "start",
    [
        lambda f: on_a_thread(lambda: catching(f)),
        lambda f: in_a_pool(lambda: catching(f)),
        lambda f: in_a_pool(f, lambda future: catching(future.result)),
        lambda f: on_a_thread(lambda: unittest.TestCase().assertRaises(AssertionError, f)),
        lambda f: in_a_loop(f, lambda _: catching(f)),
        lambda f: in_a_loop(f, lambda work: asyncio.create_task(awaiting_and_catching(work))),
    ],
    ids="thread task_of_pool result assertRaises coroutine wait_for".split(),
)
def test_a_failure_that_the_test_catches_does_not(run_body, start):
    def body(m, _):
        start(lambda: m.all.double(BAD).assert_all_close())

    assert not run_body(Net, body, "scales").assert_green().folders


@pytest.mark.parametrize(
    "misuse, text",
    [
        (lambda m: m.all.double(np.float32([1, 2, 3])), "shape"),
        (lambda m: m.all.double(GOOD).assert_all_close(rtol=-1), "rtol"),
        (lambda m: m.iree_lvmcpu.double(GOOD), "Unknown backend"),
    ],
)
def test_bad_usage_on_a_thread_fails_the_test(run_body, misuse, text):
    report = run_body(Net, lambda m, _: in_a_pool(lambda: misuse(m)))
    assert text in report.text and "nothing caught it" in report.text


def test_a_call_after_its_test_has_ended_fails_the_run(run_body, monkeypatch):
    monkeypatch.setattr(run_state, "problems", [])
    kept = []
    run_body(Net, lambda m, _: kept.append(m.all.double)).assert_green()
    with pytest.raises(tf_test_utils.UsageError, match="Join the thread"):
        kept[0](GOOD)
    assert len(run_state.problems) == 1


def test_correct_calls_from_four_threads_all_agree(run_body):
    def body(m, test):
        def work(number):
            x = np.float32([number, 1])
            test.assertAllEqual(m.all.double(x).assert_all_equal().iree_llvmcpu, 2 * x)
            m.all.add(GOOD).assert_all_equal()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(100)))
        test.assertAllEqual(m.iree_interpreter.add(GOOD), 101 * GOOD)

    summary = run_body(Net, body, "iree_interpreter,iree_llvmcpu").assert_green().summary
    assert summary.count("200 calls compared, 200 agreed") == 2


def test_a_result_that_was_judged_early_may_still_be_given_a_tolerance_or_ignored(run_body):
    def body(m, _):
        results = [m.all.double(BAD) for _ in range(100)]
        for result in results[:50]:
            result.assert_all_close(rtol=0.01)
        for result in results[50:]:
            result.ignore()

    summary = run_body(Net, body, "scales").assert_green().summary
    assert "50 calls compared, 50 agreed, 0 failed, 50 ignored" in summary
    report = run_body(Net, lambda m, _: [m.all.double(BAD) for _ in range(100)] and None, "scales")
    assert "So did 99 more" in report.text and len(report.folders) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_body_that_never_runs_fails(run_case):
    @tf_test_utils.compile_modules(m=Net)
    class Case(tf_test_utils.SavedModelTestCase):
        async def test_async(self):
            self.modules.m.all.double(GOOD)

        def test_yields(self):
            yield self.modules.m.all.double(GOOD)

        async def test_both(self):
            yield

    problems = run_case(Case).problems
    assert len(problems) == 3 and all("body never ran" in text for text in problems.values())


def test_an_async_test_runs_in_an_asyncio_test_case(run_case):
    @tf_test_utils.compile_modules(m=Net)
    class Case(tf_test_utils.SavedModelTestCase, unittest.IsolatedAsyncioTestCase):
        async def test_it(self):
            self.modules.m.all.double(BAD).assert_all_close()

    assert "Disagreements" in run_case(Case, "scales").text


@pytest.mark.parametrize("name, warning", [("dead", "all zeros"), ("infinite", "all infinite")])
def test_a_constant_output_is_flagged(run_body, name, warning):
    def body(m, _):
        m.all.apply(GOOD, name).assert_all_close()

    assert f"out is {warning}" in run_body(Net, body).assert_green().summary
    assert "proves nothing" in run_body(Net, body, strict=True).text


def test_top_k_says_which_values_it_leaves_unchecked(run_body):
    def ranked(**selector):
        rules = Tolerance(top_k=1, **selector)
        return lambda m, _: m.all.apply(BAD, "detector").assert_all_close(tolerances=rules)

    warning = 'order of out["regions"] and leaves its values unchecked'
    assert warning in run_body(Net, ranked(), "scales", strict=True).text
    assert "Disagreements" in run_body(Net, ranked(output="classes"), "scales").text
    report = run_body(Net, ranked(output="regions"), "scales", strict=True).assert_green()
    assert warning in report.summary


def test_a_backend_that_crashes_as_it_starts_is_not_left_out(run_body):
    def body(m, _):
        m.all.double(GOOD)

    report = run_body(Net, body, declare={"backends": ["iree_interpreter", "dies_at_start"]})
    assert "crash: The worker died of SIGSEGV" in report.text and "while starting" in report.text
    marker = expect_failure(["dies_at_start"], "crash", "planted")
    run_body(Net, body, "iree_interpreter,dies_at_start", marker).assert_green()


def section(text):
    return text[text.index("Disagreements") :].partition("\n\n  Find")[0].split()


def test_a_mismatch_reads_the_same_beside_a_backend_that_gives_no_result(run_body):
    def body(m, _):
        m.all.double(BAD).assert_all_close(rtol=1e-5)

    alone, beside = (run_body(Net, body, names) for names in ("scales", "segfaults,scales"))
    assert "No result from segfaults" in beside.text and "Given rtol=1e-05" in beside.text
    assert section(beside.text) == section(alone.text)


def test_it_is_judged_by_the_calls_tolerance_and_the_tests_markers(run_body):
    def loose(m, _):
        result = m.all.double(BAD)
        result.print().assert_all_close(rtol=0.01)

    def later(m, _):
        for result in [m.all.double(BAD)]:
            result.assert_all_close(rtol=0.01)

    both = "segfaults,scales"
    assert "scales      agrees" in run_body(Net, loose, both).text
    report = run_body(Net, later, both)
    assert "Not counted for scales" in report.text
    assert "scales      0 calls compared, 0 agreed, 0 failed" in report.summary
    marker = expect_failure(["scales"], "mismatch", "planted")
    text = run_body(Net, lambda m, _: m.all.double(BAD).assert_all_close(), both, marker).text
    assert "scales      fails, as expected" in text


@pytest.mark.parametrize("x", [GOOD, BAD])
def test_a_failure_that_depends_on_the_hardware_may_or_may_not_show(run_body, x):
    def run(stage):
        marker = expect_failure(["scales"], stage, "some CPUs", depends_on_hardware=True)
        return run_body(Net, lambda m, _: m.all.double(x).assert_all_close(), "scales", marker)

    run("mismatch").assert_green()
    assert bool(run("crash").problems) == (x is BAD)
