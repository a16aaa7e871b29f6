"""Verdicts, located ops and bug reports for ONNX files."""

import json
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import lockstep
from lockstep import tf_test_utils
from lockstep.backends.registry import BackendSpec, Options
from lockstep.engine.runners import SourceRunner
from lockstep.judge import suspects
from lockstep.outcome import Failure, Stage
from lockstep.settings import resolve

random = np.random.default_rng(0)
X = random.standard_normal([6, 32]).astype(np.float32)
WEIGHTS = {
    "w": (random.standard_normal([32, 32]) / 6).astype(np.float32),
    "b": random.standard_normal(32).astype(np.float32),
}

BLOCK = """(float[N, 32] x) => (float[N, 32] y, int64[N, 1] best) {
    [dense] h = Gemm(x, w, b)
    [act] t = Tanh(h)
    [norm] n = LayerNormalization(t, b, b)
    [mix] m = MatMul(n, w)
    [shares] y = Softmax(m)
    [pick] best = ArgMax<axis = 1>(y) }"""

LOOP = """(float[N, 32] x) => (float[N, 32] y, float[3, N, 32] each)
    <int64 three = {3}, bool[1] yes = {1}> {
    [repeat] y, each = Loop(three, , x) <body = turn (int64 i, bool on, float[N, 32] s)
        => (bool still, float[N, 32] next, float[N, 32] m) {
        still = Identity(on)
        [mix] m = MatMul(s, w)
        [choose] next = If(yes) <
            then_branch = first () => (float[N, 32] t) { [act] t = Tanh(m) },
            else_branch = second () => (float[N, 32] e) { e = Neg(m) }> }> }"""

SCAN = """(float[N, 32] x) => (float[32] last, float[32, N] each) {
    [repeat] last, each = Scan(b, x) <num_scan_inputs = 1,
        scan_input_directions = [1], scan_output_axes = [1],
        body = turn (float[32] s, float[32] row) => (float[32] next, float[32] m) {
            [mix] m = MatMul(s, w)
            total = Add(m, row)
            [act] next = Tanh(total) }> }"""

FOURTH_POWER = """(float[N, 32] x) => (float[N, 32] y) <float four = {4}, float tiny = {1e-5}> {
    mean = ReduceMean<axes = [-1]>(x)
    d = Sub(x, mean)
    p = Pow(d, four)
    v = ReduceMean<axes = [-1]>(p)
    e = Add(v, tiny)
    r = Sqrt(e)
    n = Div(d, r)
    s = Mul(n, b)
    y = Add(s, b) }"""

NORM = """(float[N, 32] x) => (float[N, 32] y) <float k = {%s}> {
    big = Mul(x, k)
    h = Cast<to = %s>(big)
    [square] s = Mul(h, h)
    v = ReduceMean<axes = [-1]>(s)
    r = Sqrt(v)
    n = Div(h, r)
    y = Cast<to = 1>(n) }"""


def scaling(op, factor=1.001):
    factory = f"{Path(__file__).with_name('spoiled_onnx.py')}:Scaling"
    spec = BackendSpec("spoiled", factory, options=Options({"op": op, "factor": factor}))
    return spec.with_settings(resolve())


def compare(path, *backends, **settings):
    return lockstep.compare_backends(
        lockstep.load_model(path), X, backends=backends or None, **settings
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "iree_llvmcpu"])
def test_an_honest_backend_agrees_op_by_op(write, backend):
    result = compare(write(BLOCK, **WEIGHTS), backend, audit=True)
    assert result.agrees and result.reference == "numpy", result
    assert result.outputs[backend]["y"].shape == X.shape


@pytest.mark.parametrize("text", [LOOP, SCAN], ids=["Loop", "Scan"])
def test_a_loop_agrees_and_a_fault_inside_it_is_located(write, text):
    path = write(text, **WEIGHTS)
    assert (honest := compare(path, audit=True)).agrees, honest
    result = compare(path, scaling("Tanh"))
    assert result.failed == {"spoiled": "mismatch"}, result
    found = result.locate()
    assert [op["name"] for op in found.ops] == ["act"]
    assert re.search(r'turn 0 of (Loop|Scan) "repeat"', str(found))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("Gemm", "dense"),
        ("LayerNormalization", "norm"),
        ("Tanh", "act"),
        ("MatMul", "mix"),
        ("Softmax", "shares"),
    ],
)
def test_an_op_that_is_off_by_a_ten_thousandth_is_caught_and_located(write, op, name):
    """The norm undoes a scaling of its input, so only an audit can see one."""
    result = compare(write(BLOCK, **WEIGHTS), scaling(op, 1.0001), audit=op == "Tanh")
    assert result.failed == {"spoiled": "mismatch"}, result
    assert [(own["type"], own["name"]) for own in result.locate().ops] == [(op, name)]


def test_an_op_is_named_by_the_line_that_its_exporter_kept(write, tmp_path):
    (source := tmp_path / "net.py").write_text("def forward(x):\n    return x.tanh()\n")
    model = onnx.load(path := write(BLOCK, **WEIGHTS))
    stack = f'File "{source}", line 2, in forward'
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    onnx.save(model, path)
    (op,) = compare(path, scaling("Tanh"), audit=True).locate().ops
    assert op["source"].endswith("net.py:2") and op["code"] == "return x.tanh()"


def test_the_optimisers_pass_is_named_and_the_bundle_outlives_the_file(write, cli, python):
    """ONNX Runtime 1.32 takes this for a layer norm, whatever the exponent is."""
    path = write(FOURTH_POWER, 13, **WEIGHTS)
    code, output, _ = cli("check", path, "--seed=1")
    assert code == 1 and 'disabled_optimizers=["LayerNormFusion' in output, output
    bundle = Path(re.search(r"lockstep locate (\S+)", output)[1])
    path.unlink()
    assert cli("replay", bundle)[0] == 1
    assert cli("replay", bundle, "--target_backends=openvino")[0] == 0
    output = cli("reduce", bundle, "--time_budget=2")[1]
    assert "reproduce.py was run, and shows the fault" in output, output
    assert "Pow" in [
        node.op_type for node in onnx.load(bundle / "reduced" / "reduced.onnx").graph.node
    ]
    assert "lockstep" not in (bundle / "reduced" / "reproduce.py").read_text().lower()
    assert python(bundle / "reduced" / "reduced_test.py")[0] == 1


def test_a_reference_that_is_a_backend_is_obeyed(write, cli):
    flags = "--reference_backend=openvino", "--target_backends=onnxruntime"
    code, output, _ = cli("check", write(FOURTH_POWER, 13, **WEIGHTS), *flags)
    assert code == 1 and "Disagreements with openvino" in output


def test_a_shape_that_hangs_on_a_random_op_is_undecided(write):
    path = write("""(float[N, 32] x) => (int64[2, M] y) <int64[2] many = {400, 1}> {
        tall = Tile(x, many)
        [noise] r = RandomNormalLike(tall)
        kept = Greater(r, tall)
        y = NonZero(kept) }""")
    result = compare(path)
    assert not result.failed and '"noise" is random' in result.undecided["onnxruntime"], result


def test_folded_weights_are_rounding_and_a_changed_one_is_not(write, cli):
    layers = "".join(
        f"m{n} = MatMul(h{n}, w) s{n} = Mul(m{n}, b) h{n + 1} = Tanh(s{n}) " for n in range(10)
    )
    text = f"(float[N, 32] h0) => (float[N, 32] y) {{ {layers} y = Softmax(h10) }}"
    model, folded = write(text, **WEIGHTS), re.sub(r"Mul\((m\d), b\)", r"Identity(\1)", text)
    for factor, status in ((1, 0), (np.float32(1.001), 1)):
        candidate = write(folded, name=f"folded{status}", w=WEIGHTS["w"] * WEIGHTS["b"] * factor)
        code, output, _ = cli("check", model, f"--candidate={candidate}", "--seed=1")
        assert code == status, output


def test_an_overflow_that_the_runtime_hides_is_named(write, cli):
    narrow = write(NORM % (400, 10), 13, "narrow")
    for arguments in ([narrow], [write(NORM % (400, 1), 13), f"--candidate={narrow}"]):
        code, output, _ = cli("check", *arguments, "--seed=1")
        assert code == 1 and 'Mul "square" overflows float16' in output, output
    fitting = write(NORM % (4, 10), 13, "fitting")
    code, output, _ = cli("check", write(NORM % (4, 1), 13), f"--candidate={fitting}", "--seed=1")
    assert code == 0 and "overflows" not in output, output


def test_a_test_class_takes_a_file(write, run_case):
    path = write(BLOCK, **WEIGHTS)

    @tf_test_utils.compile_modules(net=lambda: lockstep.load_model(path))
    class Case(tf_test_utils.SavedModelTestCase):
        def test_predict(self):
            self.modules.net.all.predict(X).assert_all_close()

    assert "onnxruntime" in run_case(Case, ("onnxruntime",)).assert_green().summary


def test_bench_times_a_file(write, cli):
    code, output, errors = cli("bench", write(BLOCK, **WEIGHTS), "--json")
    assert code == 0 and "onnxruntime" in json.dumps(json.loads(output)), errors


def test_no_process_imports_tensorflow_or_openvinos_telemetry(write, python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def stop(event, args):\n"
        "    if event == 'import' and args[0] in ('tensorflow', 'openvino_telemetry.main'):\n"
        "        os.abort()\n"
        "sys.addaudithook(stop)\n"
    )
    site = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    for module in ("tensorflow", "openvino"):
        assert python("-c", f"import {module}", PYTHONPATH=site)[0] < 0
    flag = "--target_backends=onnxruntime,openvino,iree_llvmcpu"
    code, output = python("-m", "lockstep", "check", write(BLOCK, **WEIGHTS), flag, PYTHONPATH=site)
    assert code == 0 and output.count("agrees") == 3, output
    path = write(FOURTH_POWER, 13, "faulty", **WEIGHTS)
    output = python("-m", "lockstep", "check", path, "--seed=1", PYTHONPATH=site)[1]
    bundle = re.search(r"lockstep locate (\S+)", output)[1]
    for status, *command in (
        (1, "reduce", bundle, "--time_budget=1"),
        (1, "bisect", bundle, "--flags"),
        (0, "bench", write(BLOCK, **WEIGHTS), "--seconds=0.1"),
    ):
        code, output = python("-m", "lockstep", *command, PYTHONPATH=site)
        assert code == status, output


SUITE = """
import numpy as np
from absl.testing import absltest
from lockstep import tf_test_utils

@tf_test_utils.compile_modules(net=lambda: tf_test_utils.load_model(%r))
class NetTest(tf_test_utils.SavedModelTestCase):
    def test_predict(self):
        self.modules.net.all.predict(np.random.rand(4)).assert_all_close()

if __name__ == "__main__":
    absltest.main()
"""


@pytest.mark.parametrize("runner", [(), ("-m", "lockstep", "test")], ids=["script", "suite"])
def test_a_test_class_runs_where_tensorflow_cannot_be_imported(write, python, tmp_path, runner):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "tensorflow.py").write_text("raise ImportError('blocked')")
    model = write("(float[4] x) => (float[4] y) { y = Exp(x) }")
    (file := tmp_path / "net_test.py").write_text(SUITE % str(model))
    site = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    code, output = python(*runner, file, "--target_backends=onnxruntime", PYTHONPATH=site)
    assert code == 0 and "onnxruntime" in output, output


def four_bits(write, name, form, spoil=1.0):
    """The weight `w` in blocks of 16, for `MatMulNBits` or for `DequantizeLinear`."""
    blocks = WEIGHTS["w"].T.reshape(32, 2, 16)
    scales = np.abs(blocks).max(-1) / 7
    steps = np.rint(blocks / scales[..., None]).astype(int)
    scales[:16] *= spoil
    if form == "packed":
        packed = (steps[..., ::2] + 8 | steps[..., 1::2] + 8 << 4).astype(np.uint8)
        node = "com.microsoft.MatMulNBits<K = 32, N = 32, bits = 4, block_size = 16>(x, q, s)"
        return write(DENSE % f"m = {node}", 21, name, q=packed, s=scales)
    nodes = "w = DequantizeLinear<axis = 0, block_size = 16>(q, s) m = MatMul(x, w)"
    return write(
        DENSE % nodes, 21, name, q=steps.reshape(32, 32).T.astype(ml_dtypes.int4), s=scales.T
    )


DENSE = "(float[N, 32] x) => (float[N, 32] y) { %s y = Tanh(m) }"


@pytest.mark.parametrize("form", ["packed", "int4"])
def test_four_bit_weights_are_judged_by_their_own_rounding(write, cli, form):
    model = write(DENSE % "m = MatMul(x, w)", **WEIGHTS)
    for spoil, status in ((1.0, 0), (1.5, 1)):
        candidate = four_bits(write, f"four{status}", form, spoil)
        code, output, _ = cli("check", model, f"--candidate={candidate}", "--seed=1")
        assert code == status and "quantised (integer weights)" in output, output


def test_a_channel_that_is_all_but_zero_may_round_up_in_float16(write, cli):
    """ONNX Runtime's converter raises every tiny weight to the least that float16 has."""
    scales = np.where(np.arange(32) == 5, 1e-30, WEIGHTS["b"]).astype(np.float32)
    model = write(DENSE % "m = Mul(x, s)", s=scales)
    half = np.where(np.arange(32) == 5, 6e-8, scales).astype(np.float16)
    candidate = write(DENSE % "s = Cast<to = 1>(h) m = Mul(x, s)", name="half", h=half)
    code, output, _ = cli("check", model, f"--candidate={candidate}", "--seed=1")
    assert code == 0 and "float16 weights" in output, output


def test_a_copy_with_the_same_four_bit_weights_gets_no_allowance_for_them(write, cli):
    model = four_bits(write, "model", "packed")
    for spoil, status in ((1.0, 0), (1.001, 1)):
        candidate = four_bits(write, f"copy{status}", "packed", spoil)
        assert cli("check", model, f"--candidate={candidate}", "--seed=1")[0] == status


def test_a_range_check_that_times_out_leaves_the_candidate_undecided(write, cli, monkeypatch):
    on_values = SourceRunner.on_values

    def slow(runner, task, *args, **how):
        if task is suspects.beyond_float16:
            return Failure(Stage.TIMEOUT, "No answer.")
        return on_values(runner, task, *args, **how)

    monkeypatch.setattr(SourceRunner, "on_values", slow)
    narrow = write(NORM % (400, 10), 13, "narrow")
    code, output, _ = cli("check", write(NORM % (400, 1), 13), f"--candidate={narrow}", "--seed=1")
    assert code == 3 and "could not be computed in float16" in output, output


def test_float16_ops_that_take_their_inputs_unrounded_pass_an_audit(write):
    """Among this many sums that cancel, a few simulations are lucky on some."""
    sums = (f"a{n} = Mul(h, k{n}) b{n} = Mul(a{n}, near) s{n} = Sub(a{n}, b{n})" for n in range(6))
    path = write(
        f"""(float[N, 32] x) => (float16[N, 32] y) {{ h = Cast<to = 10>(x) {" ".join(sums)}
        y = Sum({", ".join(f"s{n}" for n in range(6))}) }}""",
        near=np.float16(np.where(np.arange(32) % 8, 0.1, 0.97)),
        **{f"k{n}": np.float16(1.1 + n / 7) for n in range(6)},
    )
    x = np.random.default_rng(0).standard_normal([2000, 32])
    result = lockstep.compare_backends(lockstep.load_model(path), x, audit=True)
    assert result.agrees, result


def test_a_file_that_overflows_is_blamed_and_its_runtime_is_not(write):
    path = write(
        """(float[N, 32] x) => (float[N, 32] y) { h = Cast<to = 10>(x) [square] s = Mul(h, h)
        m = ReduceMean(s) r = Sqrt(m) u = Div(h, r) y = Cast<to = 1>(u) }"""
    )
    result = lockstep.compare_backends(lockstep.load_model(path), X * 400)
    assert result.failed and "The file is at fault" in str(result), result
    assert 'Mul "square" overflows' in str(result) and "On its own inputs" not in str(result)


def test_a_backend_that_lacks_float64_may_lose_digits_but_not_range(write):
    text = "(double[N, 32] x) => (double[N, 32] y) { %s }"
    model = lockstep.load_model(write(text % "y = Tanh(x)"))
    x = np.random.default_rng(0).standard_normal([4, 32])
    result = lockstep.compare_backends(model, x, backends=["openvino"])
    assert result.agrees and "only float32's digits" in str(result), result
    assert lockstep.compare_backends(model, x * 1e-60, backends=["openvino"]).failed
