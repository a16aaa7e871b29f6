"""Any model against any candidate: what is adapted, whose fault a difference is, and the layers."""

import json
import re

import numpy as np
import onnx
import pytest

import lockstep

random = np.random.default_rng(1)


def normal(*shape):
    return (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)


KERNEL, W, V = normal(5, 3, 1, 1), normal(16, 16), normal(16, 16)

LAST = """(float[N, %d, 6, 3] x) => (float[N, H, 6, 5] y) {
    t = Transpose<perm = [0, 3, 1, 2]>(x)
    c = Conv(t, k)
    y = Transpose<perm = [0, 2, 3, 1]>(c) }"""
FIRST = "(float[N, 3, %d, 6] x) => (float[N, 5, H, 6] y) { y = Conv(x, k) }"
DENSE = "(float[N, 16] x) => (float[N, 16] y) { h = MatMul(x, w) t = Tanh(h) y = MatMul(t, v) }"


def check(model, candidate, **options):
    return lockstep.check_model(model, candidate=candidate, **{"seed": 1, **options})


def test_channels_first_is_checked_against_channels_last(write):
    model = write(LAST % 4, k=KERNEL)
    result = check(model, write(FIRST % 4, name="first", k=KERNEL))
    assert result.agrees, result
    assert "takes x as f32[?,3,4,6], so it was transposed to the axes 0,3,1,2" in str(result)
    assert re.search(r'gives out\["y"\] as f32\[\d+,5,4,6\], which was read as', str(result))
    wrong = check(model, write(FIRST % 4, name="wrong", k=KERNEL * np.float32(1.01)), layers=True)
    assert wrong.failed and len(wrong.at_fault) == 1, wrong


NEGATED = "(float[1, %s] x) => (float[1, A, B, C] y) { y = Neg(x) }"
NEGATED_FIRST = """(float[1, %s] x) => (float[1, A, B, C] y) {
    t = Transpose<perm = [0, 2, 3, 1]>(x)
    y = Neg(t) }"""


def test_a_layout_that_has_two_readings_is_asked_about(write):
    model, both = write(NEGATED % "8, 3, 8"), write(NEGATED_FIRST % "D, 8, E", name="both")
    with pytest.raises(lockstep.UsageError, match="--transpose x=0,3,1,2 or --transpose x=0,2,3,1"):
        check(model, both)
    assert check(model, both, transpose={"x": [0, 3, 1, 2]}).agrees


def test_a_cube_is_taken_as_it_is_and_a_mismatch_names_the_other_reading(write, cli):
    model, first = write(NEGATED % "4, 4, 4"), write(NEGATED_FIRST % "4, 4, 4", name="first")
    flags = "check", model, "--candidate", first
    code, output, _ = cli(*flags)
    assert code == 1 and "--transpose x=0,3,1,2" in output
    assert cli(*flags, "--transpose=x=0,3,1,2")[0] == 0
    assert "must name each of its 4 axes once" in cli(*flags, "--transpose=x=0,3,1")[2]


def test_float16_inputs_and_narrower_indices_are_cast(write):
    text = """(%s[N, 16] x, %s[N] i) => (%s[N, 16] y) {
        g = Gather(w, i) s = Add(x, g) y = MatMul(s, v) }"""
    model = write(text % ("float", "int64", "float"), w=W, v=V)
    for factor, agrees in ((1, True), (1.05, False)):
        weights = {"w": W.astype("f2"), "v": (V * factor).astype("f2")}
        result = check(
            model, write(text % ("float16", "int32", "float16"), name=f"half{factor}", **weights)
        )
        assert result.agrees == agrees and "cast to int32" in str(result), result


def test_inputs_and_outputs_with_other_names_are_matched_if_one_order_fits(write):
    text = """(float[2, 3] {0}, float[2, {4}] {1}) => (float[2, 3] {2}, float[2, {4}] {3})
        {{ {2} = Neg({0}) {3} = Exp({1}) }}"""
    model = write(text.format("a", "b", "c", "d", 4))
    result = check(model, write(text.format("q", "p", "s", "r", 4), name="renamed"))
    assert (
        result.agrees
        and "a as q, b as p" in str(result)
        and "matched by their shapes" in str(result)
    )
    with pytest.raises(lockstep.UsageError, match="cannot be matched by name"):
        check(
            write(text.format("a", "b", "c", "d", 3)),
            write(text.format("q", "p", "s", "r", 3), name="alike"),
        )


def test_an_input_that_was_made_constant_gets_that_value(write):
    model = write("(float[N, 16] x, float[1] k) => (float[N, 16] y) { y = Mul(x, k) }")
    text = "(float[N, 16] x) => (float[N, 16] y) { y = Mul(x, %s) }"
    result = check(model, write(text % "k", name="held", k=np.float32([3])))
    assert result.agrees and "has no input k" in str(result)
    folded = write(text % "other", name="folded", other=np.float32([3]))
    with pytest.raises(lockstep.UsageError, match="--range k=1,1"):
        check(model, folded)
    assert check(model, folded, range={"k": (3, 3)}).agrees
    assert check(model, folded, range={"k": (2, 2)}).failed


def test_a_fixed_batch_is_used_and_more_rows_are_run_in_parts(write):
    model, fixed = write(DENSE, w=W, v=V), write(DENSE.replace("N", "3"), name="fixed", w=W, v=V)
    assert check(model, fixed).agrees
    result = check(model, fixed, inputs=[normal(6, 16)])
    assert result.agrees and result.table["predict"]["candidate"].compared == 2
    with pytest.raises(lockstep.UsageError, match=r"takes x only as f32\[3,16\]"):
        check(model, fixed, inputs=[normal(4, 16)])


VARIANCE = """(float[N, 64] x) => (float[N, 1] y) <float far = {%s}> {
    s = Add(x, far)
    m = ReduceMean<axes = [-1]>(s)
    %s }"""
CENTRED = "d = Sub(s, m) p = Mul(d, d) y = ReduceMean<axes = [-1]>(p)"
OF_SQUARES = "p = Mul(s, s) a = ReduceMean<axes = [-1]>(p) b = Mul(m, m) y = Sub(a, b)"


def test_another_formula_is_told_from_another_function(write):
    """The mean of the squares less the square of the mean loses digits."""

    def run(far, formula):
        model = write(VARIANCE % (far, CENTRED), 13, f"model{far}")
        return check(
            model,
            write(VARIANCE % (far, formula), 13, f"other{len(formula)}_{far}"),
            shape=["40,64"],
        )

    assert (near := run(15, OF_SQUARES)).agrees and "agree in float64" in str(near), near
    assert (far := run(900, OF_SQUARES)).failed and "lose more in their own types" in str(far), far
    wrong = run(15, "e = Sub(s, far) p = Mul(e, e) y = ReduceMean<axes = [-1]>(p)")
    assert wrong.failed and "they differ in float64 too" in str(wrong), wrong


def test_a_fault_of_the_runtime_is_not_blamed_on_the_file(write):
    """ONNX Runtime 1.32 takes a fourth power for a layer norm's square."""
    text = """(float[N, 16] x) => (float[N, 16] y) <float four = {4}, float tiny = {1e-5}> {
        mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) p = Pow(d, four)
        v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) r = Sqrt(e) n = Div(d, r)
        s = Mul(n, b) y = Add(s, b) }"""
    result = check(path := write(text, 13, b=W[0]), path, layers=True)
    assert result.failed and "The file itself is right. Its runtime computes it wrongly" in str(
        result
    )
    assert "without the optimiser's pass LayerNormFusion" in str(result)


def chain(write, name, count, changed=(), seed=0):
    draw = np.random.default_rng(seed)
    weights = {
        f"w{n}": np.linalg.qr(draw.standard_normal([16, 16]))[0].astype("f") for n in range(count)
    }
    weights |= {f"w{n}": weights[f"w{n}"] * np.float32(1.02) for n in changed}
    nodes = "".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Identity(m{n}) " for n in range(count))
    return write(
        f"(float[N, 16] h0) => (float[N, 16] h{count}) {{ {nodes} }}", name=name, **weights
    )


def test_every_bad_layer_is_listed_and_moves_are_left_out(write):
    result = check(chain(write, "a", 50), chain(write, "b", 50, range(0, 50, 2)), layers=True)
    assert len(result.at_fault) == 25 and len(result.layers) == 50
    assert "25 other layers only round as float32 does" in str(result)


def test_another_network_is_called_that(write):
    result = check(chain(write, "a", 6), chain(write, "b", 6, seed=1), layers=True)
    assert result.failed and "These are not the same network" in str(result)
    assert "not the same" not in str(
        check(chain(write, "a", 6), chain(write, "c", 6, range(6)), layers=True)
    )


INSIDE = {
    "If": """(float[N, 16] x) => (float[N, 16] y) <bool yes = {1}> { y = If(yes) <
        then_branch = a () => (float[N, 16] z) {
            [one] h = MatMul(x, w) t = Tanh(h) [two] z = MatMul(t, v) },
        else_branch = b () => (float[N, 16] e) { e = Neg(x) }> }""",
    "Loop": """(float[N, 16] x) => (float[N, 16] y) <int64 four = {4}> { y = Loop(four, , x) <
        body = a (int64 i, bool on, float[N, 16] s) => (bool still, float[N, 16] z) {
            still = Identity(on) [one] h = MatMul(s, w) t = Tanh(h) [two] z = MatMul(t, v) }> }""",
}


@pytest.mark.parametrize("kind", INSIDE)
def test_layers_go_into_subgraphs(write, kind):
    wrong = write(INSIDE[kind], name="wrong", w=W, v=V * np.float32(1.01))
    result = check(write(INSIDE[kind], w=W, v=V), wrong, layers=True)
    assert [layer["name"] for layer in result.layers] == ["one", "t", "two"], result
    assert result.at_fault == ["two"] and "v is off by 1%" in str(result)


def test_a_wrong_integer_is_not_blamed_on_the_transposed_convolution_beside_it(write):
    text = """(float[1, 12, 3] x, int64[1] length) => (float[1, 6, 5] y)
        <int64 two = {2}, int64 more = {%d}, int64[6, 1] places = {0, 1, 2, 3, 4, 5}> {
        %s
        [longer] n = Add(length, more) [halved] kept = Div(n, two)
        mask = Less(places, kept) factor = Cast<to = 1>(mask) y = Mul(c, factor) }"""
    first = """t = Transpose<perm = [0, 2, 1]>(x) [conv] u = Conv<strides = [2]>(t, k)
        c = Transpose<perm = [0, 2, 1]>(u)"""
    model = write(
        text % (1, "r = Reshape(x, pairs) [conv] c = MatMul(r, k)"),
        k=(k := normal(6, 5)),
        pairs=np.int64([1, 6, 6]),
    )
    kernel = k.reshape(2, 3, 5).transpose(2, 1, 0)
    wrong = write(
        (text % (1, first))
        .replace("Div(n,", "Div(length,")
        .replace("[longer] n = Add(length, more)", ""),
        name="wrong",
        k=kernel,
    )
    result = check(model, wrong, inputs=[(normal(1, 12, 3), np.int64([7]))], layers=True)
    assert result.at_fault == ["halved"], result


def test_layers_whose_names_differ_only_in_tf2onnxs_number_are_told_apart(write):
    nodes = " ".join(f"[Gemm__{n}] x{n + 1} = Gemm(x{n}, w{n})" for n in range(6))
    text = f"(float[N, 16] x0) => (float[N, 16] x6) {{ {nodes} }}"
    weights = {f"w{n}": np.roll(W, n) for n in range(6)}
    wrong = write(text, name="wrong", **(weights | {"w1": weights["w1"] * 1.05}))
    result = lockstep.check_model(write(text, **weights), candidate=wrong, layers=True)
    assert result.at_fault == ["Gemm__1"], result


def test_external_data_travels_with_a_pack(write, cli, tmp_path):
    model = onnx.load(write(DENSE, w=W, v=V))
    onnx.save(model, path := tmp_path / "split.onnx", save_as_external_data=True, location="w.bin")
    assert cli("pack", path, "--out", tmp_path / "pack")[0] == 0
    (tmp_path / "w.bin").unlink()
    assert "w.bin" in json.loads((tmp_path / "pack" / "pack.json").read_text())["files"]
    assert lockstep.check_model(tmp_path / "pack" / "model.onnx").agrees


def test_an_output_named_with_underscores_and_an_exact_reference_get_clean_text(write, cli):
    text = "(float[N, 16] x) => (float[N, 16] __0) <float k = {%s}> { __0 = Mul(x, k) }"
    code, output, errors = cli(
        "check", write(text % 2), "--candidate", write(text % 2.1, name="b"), "--layers"
    )
    assert code == 1 and "    __0 (Mul)" in output
    assert not re.search("inf times|WARNING|tf2onnx", output + errors)


@pytest.mark.slow
def test_a_saved_model_can_be_the_candidate(write, cli, tmp_path):
    import tensorflow as tf

    def run(factor, status):
        module, v = tf.Module(), V * np.float32(factor)
        module.f = tf.function(
            lambda x: {"y": tf.tanh(x @ W) @ v}, [tf.TensorSpec([None, 16], name="x")]
        )
        tf.saved_model.save(module, folder := str(tmp_path / f"saved{status}"), module.f)
        code, output, errors = cli(
            "check", write(DENSE, w=W, v=V), "--candidate", folder, "--layers"
        )
        assert code == status, output + errors
        return output

    run(1, 0)
    output = run(1.01, 1)
    assert re.search(r"At fault, worst first:\n +y \(MatMul\)", output), output
    assert cli("replay", re.search(r"lockstep locate (\S+)", output)[1])[0] == 1
