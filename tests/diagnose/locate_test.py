import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from lockstep.backends.iree.compiler import installed
from lockstep.sources.tensorflow.ops import TfOp
from lockstep.sources.tensorflow.reduced_code import raw_op_call

f32, NAN = np.float32, np.nan


def buried(function):
    """The function in the middle of 30 or more other ops, which keep its inputs exact."""

    def model(x, *rest):
        for _ in range(5):
            x = tf.reverse(tf.reverse(x[None], [1]), [1])[0]
        y = tf.reverse(tf.cast(tf.reshape(function(x, *rest), [-1]), tf.float32), [0])
        for _ in range(6):
            y = y * 3.0 - y
        return y

    return model


@pytest.fixture
def fail(run_body):
    """Runs a function as a test that fails, and returns its bundle."""

    def run(function, args, backend, **given):
        def build():
            module = tf.Module()
            module.f = tf.function(lambda *values: function(*values), autograph=False)
            return module

        report = run_body(build, lambda m, _: m.all.f(*args).assert_all_close(), [backend], **given)
        (folder,) = report.folders
        assert report.text.rstrip().endswith(str(folder))
        run.text = report.text
        return folder

    return run


@pytest.fixture
def locate(fail, cli):
    def run(*arguments):
        code, output, _ = cli("locate", folder := fail(*arguments), "--json")
        run.folder = folder
        (found,) = json.loads(output)["locations"]
        assert code == 1
        found["types"] = [op["type"] for op in found["ops"]]
        return found

    return run


LOWERING, OWN = "TensorFlow's lowering", "XLA gives the right answer"

REAL_BUGS = [
    (lambda x: tf.abs(x * x), [np.int8([3, 14, -2, 10])], "iree_interpreter", ["Mul", "Abs"], OWN),
    (lambda x, y: tf.pow(x, y), [f32([-3, -2, 4]), f32([2, 4, 2])], "iree_llvmcpu", ["Pow"], OWN),
    (
        lambda x: tf.math.top_k(x, 2).values,
        [f32([10, 30, 20, NAN])],
        "iree_llvmcpu",
        ["TopKV2"],
        LOWERING,
    ),
    (
        lambda x: tf.argmax(x, output_type=tf.int32),
        [f32([1, 6, NAN])],
        "iree_llvmcpu",
        ["ArgMax"],
        LOWERING,
    ),
    (
        lambda x: tf.reduce_max(x),
        [f32([2, NAN, 8, 5])],
        "tf_xla",
        ["Max"],
        "XLA's, and so tf_xla's",
    ),
    (
        lambda x: tf.math.l2_normalize(x),
        [f32([[3], [4]])],
        "tflite",
        ["Square", "Sum", "Maximum", "Rsqrt", "Mul"],
        "tflite's",
    ),
    (lambda x: tf.exp(x), [f32([0, NAN, 1])], "tflite", ["Exp"], "tflite's"),
    (lambda x: tf.math.log1p(x), [f32([1e-9, 3e-9])], "tflite", ["Log1p"], "tflite's"),
    (
        lambda x: tf.abs(tf.signal.rfft(x)),
        [f32([1, 2, 3, 5, 8, 13])],
        "iree_interpreter",
        ["RFFT"],
        OWN,
    ),
]


@pytest.mark.slow
def test_a_bug_of_the_graph_optimiser_is_the_references(locate):
    """It moves the Neg past the Max, and then reads the wrong output of the Split."""

    def function(x):
        first, second = tf.split(x, 2)
        return first, tf.reduce_max(-second, [0])

    found = locate(function, [np.int32([[1], [2], [3], [4]])], "iree_interpreter")
    assert (found["types"], found["owner"]) == (["Split", "Neg", "Max"], "reference")


@pytest.mark.parametrize(
    "function, args, backend, types, whose", REAL_BUGS, ids=[row[3][-1] for row in REAL_BUGS]
)
@pytest.mark.slow
def test_a_real_bug_is_located_to_its_op_and_line(locate, function, args, backend, types, whose):
    found = locate(buried(function), args, backend)
    assert found["types"] == types, found
    line = function.__code__.co_firstlineno
    assert {op["source"].rpartition("/")[2] for op in found["ops"]} == {f"locate_test.py:{line}"}
    assert whose in found["whose_bug"]


def test_ops_that_only_compute_constant_axes_are_left_out(locate):
    """TFLite swaps this division's operands, but only if the permutation is a constant."""

    def function(x):
        axes = tf.concat([tf.range(1, 2), tf.range(1)], 0)
        return 2 / tf.transpose(x, axes)

    found = locate(function, [f32([[1, 3, 5], [7, 9, 11]])], "tflite")
    assert found["types"] == ["Transpose", "RealDiv"]


def test_a_crash_is_located(locate):
    def function(x, ids):
        return tf.math.unsorted_segment_sum(tf.sin(x + 1) * 2, ids * 1, 2)

    found = locate(function, [f32([1, 20, 300]), np.int32([0, -1, 1])], "iree_interpreter")
    assert (found["stage"], found["types"]) == ("crash", ["UnsortedSegmentSum"])


@pytest.mark.slow
def test_a_fault_that_hides_when_intermediates_are_returned(locate):
    function = buried(lambda x: tf.tanh(tf.add(x, 0.5, name="first"), name="second"))
    assert locate(function, [f32([0.1, 0.2])], "bad_fusion")["types"] == ["AddV2", "Tanh"]


def test_inside_a_loop_in_a_nested_function(locate):
    @tf.function(autograph=False)
    def inner(x):
        def body(turn, y):
            return turn + 1, tf.tanh(y * tf.cast(turn, tf.float32), name="culprit") + x

        return tf.while_loop(lambda turn, _: turn < 4, body, (0, x))[1]

    found = locate(lambda x: inner(x + 1) * 2, [f32([0.1, 0.2])], "bad_tanh")
    assert found["types"] == ["Tanh"]
    assert found["inside"].startswith("turn 1 of")
    assert 'name="culprit"' in found["ops"][0]["code"]


@pytest.mark.slow
def test_inside_a_branch(locate):
    def function(x):
        return tf.cond(x[0] > 0, lambda: tf.sin(x + 1, name="culprit") * 2, lambda: x)

    found = locate(function, [f32([0.1, 0.2])], "bad_branch")
    assert found["types"] == ["Sin"]
    assert "branch" in found["inside"]


def test_through_variables(locate):
    weights = tf.Variable([1.0, 2.0])

    def function(x):
        weights.assign_add(x)
        weights.assign_sub(tf.multiply(weights, x, name="step"))
        return weights * 2

    assert locate(function, [f32([0.1, 0.2])], "bad_gradient")["ops"][0]["name"] == "step"


def test_a_flaky_failure_is_called_flaky(locate):
    assert "flaky" in locate(lambda x: x * 2, [f32([13, 1])], "flickers")["flaky"]


def test_rounding_is_not_blamed_on_an_op(fail, cli):
    from lockstep.tf_test_utils import Tolerance

    exact = {"tolerances": Tolerance(rtol=0, atol=0)}
    values = np.random.default_rng(0).random(100_000, f32)
    folder = fail(tf.reduce_sum, [values], "iree_interpreter", declare=exact)
    assert "No op is at fault" in cli("locate", folder)[1]


def test_locate_on_the_spot(fail):
    fail(*REAL_BUGS[0][:3], locate=True)
    assert "fail only together" in fail.text


def test_a_moved_bundle_replays_anywhere(fail, cli, tmp_path):
    folder = shutil.move(fail(*REAL_BUGS[0][:3]), tmp_path / "elsewhere")
    code, output, _ = cli("replay", folder)
    assert code == 1 and "Disagreements" in output
    code, output, _ = cli("replay", folder, "--target_backends=iree_llvmcpu")
    assert code == 0 and "iree_llvmcpu   agrees" in output
    assert "--iree_compile" in cli("replay", folder, "--iree_compile=/no/such")[1]
    assert cli("locate", folder, "--iree_compile=/no/such")[0] == 2
    code, output, _ = cli("locate", folder, "--target_backends=iree_llvmcpu")
    assert code == 0 and "no longer reproduces" in output
    loaded = tf.saved_model.load(str(folder / "saved_model"))
    assert loaded.call(np.int8([1, 2, 3, 14]))["output_0"][3] == 60


@pytest.mark.parametrize(
    "damage, complaint",
    [
        (shutil.rmtree, "There is no bundle"),
        (lambda folder: (folder / "arrays/0.npy").unlink(), "0.npy is missing"),
        (lambda folder: (folder / "saved_model/saved_model.pb").write_text(""), "checksum"),
        (lambda folder: (folder / "bundle.json").write_text("{"), "cannot be read"),
        (
            lambda folder: (folder / "bundle.json").write_text(
                '{"format_version": 1, "files": {}}'
            ),
            "damaged",
        ),
        (lambda folder: (folder / "bundle.json").write_text('{"format_version": 9}'), "Upgrade"),
    ],
)
def test_a_bad_bundle_exits_2(fail, cli, damage, complaint):
    folder = fail(*REAL_BUGS[0][:3])
    damage(folder)
    for command in ("replay", "locate", "reduce"):
        code, _, errors = cli(command, folder)
        assert code == 2 and complaint in errors


def test_reduce_keeps_its_best_when_time_runs_out(fail, cli):
    folder = fail(*REAL_BUGS[1][:3])
    assert "out of time" in cli("reduce", folder, "--time_budget=0.001")[1]
    report = (folder / "reduced" / "report.md").read_text()
    assert "Pow" in report and 'iree_weights = "argument"' in report


def test_an_argument_or_an_op_that_the_backend_refuses_is_named(locate):
    found = locate(
        lambda x, text: x + tf.cast(tf.strings.length(text), x.dtype),
        [f32(1), np.array("a", object)],
        "iree_interpreter",
    )
    assert found["types"] == ["StringLength"] and "values_1 is a string" in found["details"][0]
    shutil.rmtree(locate.folder)
    unused = locate(lambda x, text: x + 1, [f32(1), np.array("a", object)], "iree_interpreter")
    assert "values_1 is a string" in unused["why_not"] and "flaky" not in unused["why_not"]
    shutil.rmtree(locate.folder)
    found = locate(lambda x: tf.reduce_sum(tf.reshape(x, [2, 1]), 0), [np.int8([1, 2])], "tflite")
    assert found["types"] == ["Sum"], found


def reduced(cli, folder):
    code, output, _ = cli("reduce", folder, "--json")
    assert code == 1
    return json.loads(output)


@pytest.mark.slow
def test_reduce_gives_both_sides_the_same_weights(fail, cli):
    """With a stale embedded weight, every simpler weight would seem to fail."""
    weights = tf.Variable([1e-9, 0.75])
    facts = reduced(cli, fail(lambda x: tf.math.log1p(x * weights), [f32([1, 1])], "tflite"))
    assert facts["outputs"]["tflite"] != facts["outputs"]["tf"]
    assert "e-09" in "".join(facts["inputs"].values())
    weights = tf.Variable([-3.5, 2.0])
    shutil.rmtree(facts["folder"].removesuffix("reduced"))
    folder = fail(
        lambda y: tf.pow(weights, y), [f32([2, 2])], "iree_llvmcpu", iree_weights="constant"
    )
    facts = reduced(cli, folder)
    assert any(value.startswith("f32[1] [-") for value in facts["inputs"].values())
    assert facts["signature"]["kind"] == "nan"


@pytest.mark.slow
def test_reduce_keeps_the_kind_of_mismatch(fail, cli):
    boxes = f32([[0, 0, 1, 1], [0, 0, 1, 1.1], [0, 0, 1.1, 1], [5, 5, 6, 6]])
    function = lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 4)  # noqa: E731
    facts = reduced(cli, fail(function, [boxes, f32([0.9, 0.8, 0.7, 0.6])], "tflite"))
    assert facts["signature"]["kind"] == "shape"


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, x, right, wrong",
    [(tf.float64, 1.0, "2.000000e+00", "2.00000003"), (tf.bfloat16, 1e-3, "2.000000e+00", "4.0")],
)
def test_the_script_fails_on_a_small_error(fail, cli, tmp_path, dtype, x, right, wrong):
    """The fault is in a wrapper around iree-compile, so that the script meets it too."""
    compiler = tmp_path / "iree-compile"
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec {installed("iree-compile")} --version\n'
        f'file=$1; shift; sed "s/{right}/{wrong}/" "$file" | {installed("iree-compile")} - "$@"\n'
    )
    compiler.chmod(0o755)
    args = [np.array([x], dtype.as_numpy_dtype)]
    folder = fail(lambda x: x * 2, args, "iree_llvmcpu", iree_compile=str(compiler))
    assert "shows the fault" in cli("reduce", folder, "--time_budget=0.001")[1]
    for used, code in ((compiler, 1), (installed("iree-compile"), 0)):
        tools = {"IREE_COMPILE": str(used), "IREE_RUN_MODULE": str(installed("iree-run-module"))}
        script = folder / "reduced" / "reproduce.sh"
        assert subprocess.run([script], env={**os.environ, **tools}).returncode == code


def test_a_script_that_does_not_show_the_fault_is_not_kept(fail, cli):
    folder = fail(lambda x: x * 2, [f32([13, 1])], "scales")
    assert "There is no reproduce.sh" in cli("reduce", folder)[1]
    assert "reproduce.sh" not in {path.name for path in (folder / "reduced").iterdir()}


@pytest.mark.slow
def test_the_script_for_tflite_needs_no_lockstep(fail, cli):
    """TFLite overwrites one of a loop's values before it copies it to the other."""

    def swap(x, count):
        body = lambda n, a, b: (n + 1, tf.cos(b), a)  # noqa: E731
        return tf.while_loop(lambda n, *_: n < count, body, (0, x, x + 1))[1:]

    folder = fail(swap, [f32(1), np.int32(2)], "tflite")
    assert (
        "reproduce.py was run, and shows the fault"
        in cli("reduce", folder, "--time_budget=0.001")[1]
    )
    assert "lockstep" not in (folder / "reduced" / "reproduce.py").read_text().lower()


def test_the_code_for_a_squeeze_keeps_its_axis():
    graph = tf.function(lambda: tf.squeeze(tf.ones([1, 1]), [1])).get_concrete_function().graph
    op = TfOp("main", graph.get_operation_by_name("Squeeze").node_def)
    assert raw_op_call(op, ["x"], named=False) == "tf.raw_ops.Squeeze(input=x, axis=[1])"
