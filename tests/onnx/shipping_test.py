"""The decision to ship a quantised file: what is judged, several candidates, and the remedy."""

import functools
import json
import re
import types

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel

import lockstep
from lockstep.ir.grids import rounded_to_float16

random = np.random.default_rng(2)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


ENCODER = """(int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, 32] hidden)
    <int64[1] last = {2}, float one = {1}> {
    [table] e = Gather(words, ids)
    [up] h = MatMul(e, w)
    t = Tanh(h)
    [down] d = MatMul(t, v)
    m = Cast<to = 1>(attention_mask) kept = Unsqueeze(m, last) padding = Sub(one, kept)
    junk = Mul(padding, filler)
    hidden = Add(d, junk) }"""
WEIGHTS = {"words": normal(200, 32), "w": normal(32, 32) / 6, "v": normal(32, 32) / 6}
SENTENCES = [
    {
        "ids": random.integers(0, 200, [1, 12]),
        "attention_mask": np.int64([np.arange(12) < 3 + n % 7]),
    }
    for n in range(24)
]


def encoder(write, name, filler=0.0, **changed):
    return write(ENCODER, name=name, filler=np.float32([filler]), **(WEIGHTS | changed))


def int8(path):
    kind, target = quantization.QuantType.QUInt8, path.with_suffix(".int8.onnx")
    quantization.quantize_dynamic(path, target, weight_type=kind)
    return target


def half(path, **options):
    model = OnnxModel(onnx.load(path))
    model.convert_float_to_float16(False, **options)
    onnx.save(model.model, target := path.with_suffix(".half.onnx"))
    return target


def check(model, candidate, **options):
    return lockstep.check_model(model, candidate=candidate, **{"inputs": SENTENCES, **options})


def cell(result, name="candidate"):
    return result.to_json()["functions"]["predict"][name]


def pooled(outputs, inputs):
    mask = inputs["attention_mask"][..., None]
    return (outputs["hidden"] * mask).sum(1) / mask.sum(1)


def test_padding_is_left_out_and_the_tokens_are_not(write, cli):
    model, noisy = encoder(write, "model"), int8(encoder(write, "noisy", 5))
    result = check(model, noisy)
    assert result.agrees and "attention_mask is 0 are padding" in str(result), result
    assert "top-1" not in str(result) and "KL" not in str(result)
    assert check(model, noisy, mask="none").failed
    wrong = check(model, int8(encoder(write, "wrong", 5, v=WEIGHTS["v"] * 1.2)), layers=True)
    assert wrong.failed and wrong.at_fault == ["down"], wrong
    assert cli("replay", cell(wrong)["bundle"])[0] == 1
    assert check(model, encoder(write, "float", 5)).failed
    with pytest.raises(lockstep.UsageError, match=r"--mask: .*attention_mask"):
        check(model, noisy, mask="attention")


def test_a_layers_effect_is_what_it_alone_does_to_the_float_file(write):
    model = encoder(write, "model")
    result = check(model, path := int8(model), layers=True)
    assert [(own["name"], own["op"]) for own in result.layers if own["local_snr_db"] < 100] == [
        ("table", "Gather"),
        ("up", "MatMulInteger"),
        ("down", "MatMulInteger"),
    ]
    assert "The layers that cost the output most:" in str(result)
    held = {own.name: onnx.numpy_helper.to_array(own) for own in onnx.load(path).graph.initializer}
    table = (held["words_quantized"] - np.float32(held["words_zero_point"])) * held["words_scale"]
    alone = check(model, encoder(write, "alone", words=table), min_snr=0)
    (layer,) = (own for own in result.layers if own["name"] == "table")
    assert layer["effect_db"] == pytest.approx(cell(alone)["snr_db"], abs=1.5)


def test_the_users_own_metric_decides(write):
    model, scaled = encoder(write, "model"), encoder(write, "scaled", v=WEIGHTS["v"] * 1.3)
    result = check(model, scaled, min_cosine=0.9)
    assert result.agrees and cell(result)["snr_db"] < 20 and cell(result)["min_snr_db"] is None
    assert check(model, scaled, min_cosine=0.9, min_snr=20).failed


def test_embeddings_are_judged_after_pooling_by_their_neighbours_and_their_worst(
    write, cli, tmp_path
):
    model = encoder(write, "model")
    result = check(
        model, int8(model), after=pooled, min_overlap=0.9, neighbours=3, min_worst_cosine=0.99
    )
    assert result.agrees and "overlap of 3 neighbours" in str(result), result
    words = WEIGHTS["words"].copy()
    words[rare := 199] *= -1
    sentences = [{**own, "ids": own["ids"] % rare} for own in SENTENCES]
    sentences[16]["ids"][0, :2] = rare
    wrong, options = encoder(write, "wrong", words=words), {"inputs": sentences, "after": pooled}
    assert check(model, wrong, min_cosine=0.9, **options).agrees
    for limit in ({"min_worst_cosine": 0.9}, {"min_worst_snr": 20}):
        result = check(model, wrong, **limit, **options)
        assert result.failed and "The worst sample: sample 17" in str(result), result
    shuffled = encoder(write, "shuffled", words=words[::-1])
    assert "neighbour overlap" in str(
        check(model, shuffled, min_overlap=0.5, neighbours=3, **options)
    )
    with pytest.raises(lockstep.UsageError, match="needs 100 embeddings or more"):
        check(model, wrong, min_overlap=0.5, neighbours=50, **options)


def test_decoded_text_is_compared(write, cli, tmp_path):
    (script := tmp_path / "use.py").write_text(
        "def decode(outputs):\n    return ' '.join(map(str, outputs['hidden'][0].argmax(-1)))\n"
        "def broken(outputs):\n    return outputs['logits']\n"
    )
    model, after = encoder(write, "model"), f"{script}:decode"
    assert check(model, half(model), after=after, min_match=0.9).agrees
    wrong = int8(encoder(write, "wrong", v=WEIGHTS["v"] + normal(32, 32) / 50))
    assert "--min_match" in check(model, wrong, after=after).undecided["candidate"]
    assert check(model, wrong, after=after, min_match=0.9).failed
    code, _, errors = cli("check", model, "--candidate", wrong, f"--after={script}:broken")
    assert code == 2 and re.search(r"KeyError at \S*use.py:4: 'logits'", errors), errors


def test_several_candidates_get_one_table(write, cli):
    model = encoder(write, "model")
    files = half(model), int8(model), encoder(write, "wrong", v=WEIGHTS["v"] * 2)
    flags = "check", model, *(f"--candidate={file}" for file in files), "--seed=1"
    code, output, _ = cli(*flags)
    assert code == 1 and re.search(r"candidate +verdict +SNR .* size +latency\n", output), output
    assert re.search(r"model.int8.onnx +within quantisation error +[\d.]+ dB .* kB +\S+ ms", output)
    assert re.search(r"wrong.onnx +FAILS: mismatch", output) and "\nthe model " in output
    assert cli("replay", re.search(r"lockstep locate (\S+)", output)[1])[0] == 1
    cells = json.loads(cli(*flags, "--json")[1])["functions"]["predict"]
    assert [own["bytes"] for own in cells.values()] == [file.stat().st_size for file in files]
    assert cells["model.half.onnx"]["snr_db"] > cells["model.int8.onnx"]["snr_db"] + 15


NORM = """(float[N, 32] x, float[N, 32] skip) => (float[N, 32] y) {
    h = MatMul(x, w) s = Add(h, skip)
    square = Mul(s, s) mean = ReduceMean<axes = [-1]>(square) root = Sqrt(mean) unit = Div(s, root)
    y = MatMul(unit, v) }"""


def test_a_later_and_larger_sample_is_checked_in_float16_too(write):
    model = write(NORM, 13, w=WEIGHTS["w"], v=WEIGHTS["v"])
    inputs = [(normal(2, 32), normal(2, 32) * (400 if n == 30 else 1)) for n in range(40)]
    result = check(model, half(model), inputs=inputs, layers=True)
    assert result.failed and "Inputs: sample 31" in str(result), result
    assert "square" in result.at_fault and "which its type cannot hold" in str(result)


def test_a_weight_that_the_converter_clipped_is_named(write):
    model = write(
        """(float[N, 32] x) => (float[N, 32] y) {
        h = MatMul(x, w) [norm] n = BatchNormalization(h, ones, ones, ones, variance)
        y = MatMul(n, v) }""",
        w=WEIGHTS["w"] * 3000,
        v=WEIGHTS["v"],
        ones=np.ones(32, np.float32),
        variance=np.linspace(1e6, 9e6, 32, dtype=np.float32),
    )
    result = lockstep.check_model(model, candidate=half(model), layers=True, seed=1)
    assert result.at_fault == ["norm"] and "variance reach 9.0e+06" in str(result), result


def test_an_epsilon_that_float16_cannot_hold_is_named(write):
    model = write(
        """(float[N, 32] x) => (float[N, 32] y) <float tiny = {1e-10}> {
        r = Relu(x) [safe] s = Add(r, tiny) l = Log(s) y = MatMul(l, v) }""",
        v=WEIGHTS["v"],
    )
    result = lockstep.check_model(model, candidate=half(model), layers=True, seed=1)
    assert result.failed and "an underflow: tiny is 1.0e-10" in str(result), result


def test_the_fast_rounding_to_float16_is_numpys():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        middles = (halves[1:] + halves[:-1]) / 2
        x = np.concatenate(
            [halves, middles, np.nextafter(middles, 0), np.float32([65520, -1e9, 3e38])]
        )
        np.testing.assert_array_equal(rounded_to_float16(x), x.astype(np.float16))
    assert rounded_to_float16(np.array(0.1, np.float32)) == np.float16(0.1)


def remedied(model, candidate, inputs, tmp_path):
    """Runs the lines that the remedy prints, and checks the file that they write."""
    result = check(model, candidate, inputs=inputs, remedy=(path := tmp_path / "good.onnx"))
    assert not result.agrees or result.table["predict"]["candidate"].warnings, result
    found = result.to_json()["remedy"]
    assert found["after"], result
    assert check(model, path, inputs=inputs, min_snr=20).agrees
    path.unlink()
    exec(found["code"], {"samples": lambda: inputs})
    assert check(model, path, inputs=inputs, min_snr=20).agrees
    return found["after"]


@pytest.mark.slow
@pytest.mark.parametrize("keeps_types", [True, False])
def test_a_remedy_keeps_the_ops_that_overflow_in_float32(write, tmp_path, keeps_types):
    model = write(NORM, 13, w=WEIGHTS["w"], v=WEIGHTS["v"])
    inputs = [{"x": normal(2, 32), "skip": normal(2, 32) * 400} for _ in range(6)]
    found = remedied(model, half(model, keep_io_types=keeps_types), inputs, tmp_path)
    assert found["scheme"] == "float16" and sorted(found["keep_float"]) == [
        "mean",
        "root",
        "square",
    ]
    kinds = {
        own.type.tensor_type.elem_type for own in onnx.load(tmp_path / "good.onnx").graph.input
    }
    assert kinds == {onnx.TensorProto.FLOAT if keeps_types else onnx.TensorProto.FLOAT16}


OUTLIER = """(float[N, 32] x, float[N, 32] skip) => (float[N, 32] y) {
    first = MatMul(x, w) t = Tanh(first) wide = Mul(t, spread) fragile = MatMul(wide, u)
    s = Add(fragile, skip) last = MatMul(s, v) y = MatMul(last, z) }"""


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["dynamic", "int8"])
def test_a_remedy_keeps_the_fragile_layer_out_of_int8(write, tmp_path, scheme):
    spread = np.float32([150] + [1] * 31)
    weights = {name: normal(32, 32) / 6 for name in "wuvz"}
    model = write(OUTLIER, spread=spread, **(weights | {"u": weights["u"] / spread[:, None]}))
    inputs = [{"x": normal(4, 32), "skip": normal(4, 32) / 9} for _ in range(40)]
    if scheme == "dynamic":
        bad = int8(model)
    else:
        reader = types.SimpleNamespace(get_next=functools.partial(next, iter(inputs), None))
        quantization.quantize_static(model, bad := tmp_path / "bad.onnx", reader)
    found = remedied(model, bad, inputs, tmp_path)
    assert found["scheme"] == scheme and "fragile" in found["keep_float"], found
    assert not {"first", "last", "y"} & {*found["keep_float"]}


def test_a_remedy_that_cannot_apply_is_refused_before_any_sample(write, cli, tmp_path):
    model = encoder(write, "model")
    for pair, message in (
        ((model, model), "is neither"),
        ((int8(model),) * 2, "a float .onnx file"),
    ):
        code, _, errors = cli(
            "check", pair[0], "--candidate", pair[1], "--remedy", tmp_path / "a.onnx"
        )
        assert code == 2 and message in errors and "sample 1" not in errors
