"""A quantised file is judged part by part, by its weights, and by the ties in its integers."""

import functools
import re

import numpy as np
import onnx
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper
from onnxruntime import quantization

import lockstep
from lockstep.compare.parts import AxisFacts
from lockstep.compare.quality import Quality, Thresholds


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def inputs(count, seed=0, rows=4):
    return list(normal(seed, count, 1, rows, 16))


def module_of(function, rows=4):
    module, spec = tf.Module(), tf.TensorSpec([1, rows, 16], name="x")
    module.f = tf.function(lambda x: function(x), [spec], autograph=False)
    return module


def int8(module, path, edges=tf.float32, rows=4):
    functions = [module.f.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, module)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in inputs(100, 1, rows))
    converter.inference_input_type = converter.inference_output_type = edges
    path.write_bytes(converter.convert())
    return path


def onnx_file(path, nodes, weights, output=onnx.TensorProto.FLOAT):
    """`nodes` are each an op, its inputs, its output, and then any attributes."""
    graph = helper.make_graph(
        [helper.make_node(op, i.split(), [o], o, **dict(*more)) for op, i, o, *more in nodes],
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 4, 16])],
        [helper.make_tensor_value_info(nodes[-1][2], output, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def static_int8(source, form="QDQ", **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, ({"x": x} for x in inputs(100, 1)), None)

    path, kinds = source.with_suffix(f".{form}.onnx"), quantization.QuantType
    # Unsigned weights, as signed ones overflow on x86 CPUs without VNNI.
    types = {"activation_type": kinds.QUInt8, "weight_type": kinds.QUInt8}
    form = quantization.QuantFormat[form]
    quantization.quantize_static(source, path, Reader(), form, **types, **options)
    return path


BOXES, SCORES = normal(1, 16, 4) / 4, normal(2, 16, 3) / 4


def detector(size):
    return lambda x: tf.concat([tf.sigmoid(x @ BOXES) * size, tf.sigmoid(x @ SCORES)], -1)


def onnx_detector(path, size):
    nodes = [
        *[("MatMul", "x w", "a"), ("Sigmoid", "a", "b"), ("Mul", "b size", "boxes")],
        *[("MatMul", "x v", "c"), ("Sigmoid", "c", "scores")],
        ("Concat", "boxes scores", "joined", {"axis": -1}),
        ("Transpose", "joined", "out", {"perm": [0, 2, 1]}),
    ]
    return onnx_file(path, nodes, {"w": BOXES, "v": SCORES, "size": np.float32([size])})


def test_a_tflite_detector_whose_scores_are_all_zero_fails(tmp_path, cli):
    module = module_of(detector(640))
    result = lockstep.check_model(module, candidate=int8(module, tmp_path / "m.tflite"), seed=0)
    assert result.failed == {"candidate": "mismatch"}
    assert re.search("piece at 4 to 6 of axis 2, that the Concat .* is always 0", str(result))
    (cell,) = result.to_cells("m", "")
    assert cli("replay", cell.bundle)[0] == 1


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_an_onnx_detector_fails_only_if_its_scores_are_lost(tmp_path, check_json, form):
    source = onnx_detector(tmp_path / "pixels.onnx", 640)
    code, result = check_json(source, "--candidate", static_int8(source, form))
    assert code == 1
    assert re.search("4 to 6 of axis 1, that the Concat joined.* always 0", result["messages"][0])
    source = onnx_detector(tmp_path / "shares.onnx", 2)
    assert check_json(source, "--candidate", static_int8(source, form))[0] == 0


def test_a_quantising_backend_is_judged_part_by_part():
    x = normal(0, 1, 64, 16)
    result = lockstep.compare_backends(detector(640), x, backends=["small"])
    assert result.failed == {"small": "mismatch"} and "that the Concat" in str(result)
    # A value that its range was calibrated on can come out exact, and then it passes.
    compare = functools.partial(lockstep.compare_backends, backends=["small"])
    results = (compare(lambda x: x @ BOXES[:, :1], row[None]) for row in x[0, :4])
    assert any("has only 1 of the 16 values" in own.undecided.get("small", "") for own in results)


def judged(expected, actual, noise=None, **thresholds):
    quality = Quality(Thresholds(**thresholds))
    for rows in zip(expected, actual, strict=True):
        quality.add("out", *(row[None] for row in rows))
    if noise is not None:
        width = expected.shape[1]
        quality.axes["out", 1, width].facts = AxisFacts([noise] * width, [0] * width, [""], 0)
    return " ".join(own.text for own in quality.shortfalls()), "".join(quality.doubts().values())


def rounded(values, step):
    return np.round(values / step) * step


def test_a_dead_or_saturated_channel_fails_in_a_good_total():
    values = normal(0, 64, 5) * np.float32([300, 300, 300, 300, 0.2])
    assert "at 4 of axis 1 is dead: it is always" in judged(values, rounded(values, 5))[0]
    assert "at 4 of axis 1" in judged(values, rounded(values, 5), min_snr=20)[0]
    assert judged(values, rounded(values, 0.01)) == ("", "")
    assert "too few values" in judged(values[:4], rounded(values[:4], 5))[1]
    values = normal(0, 64, 500) + 6 * (np.arange(500) == 7)
    assert "at 7 of axis 1" in judged(values, np.minimum(values, 4.5), noise=1e-3)[0]


def test_one_wrong_channel_of_many_fails_and_one_faint_channel_is_undecided():
    values = normal(0, 64, 1000)
    wrong = rounded(values * np.where(np.arange(1000) == 9, 1.3, 1), 0.03)
    assert "at 9 of axis 1 has an SNR of 10" in judged(values, wrong, noise=0.03**2 / 12)[0]
    values[:, 9] /= 1000
    failure, doubt = judged(values, rounded(values, 0.03), noise=0.03**2 / 12)
    assert not failure and "at 9 of axis 1 is dead" in doubt
    assert judged(values, rounded(values, 0.03), min_cosine=0.99) == ("", "")


@pytest.mark.parametrize("noise", [0.03**2 / 12, None])
@pytest.mark.parametrize("width", [3, 48])
@pytest.mark.parametrize("stuck_at", [0, 3])
def test_a_stated_ratio_that_the_total_meets_excuses_no_stuck_channel(width, stuck_at, noise):
    values = normal(0, 64, width)
    wrong = np.where(np.arange(width) == 1, stuck_at, rounded(values, 0.03))
    total = 10 * np.log10(values.var() / np.mean((values - wrong) ** 2))
    assert "at 1 of axis 1 is dead" in judged(values, wrong, noise, min_snr=total - 0.1)[0]


def test_a_stated_ratio_excuses_a_wrong_channel_only_if_the_channel_meets_it():
    values = normal(0, 64, 48)
    wrong = rounded(values * np.where(np.arange(48) == 9, 1.3, 1), 0.03)
    assert "at 9 of axis 1 has an SNR of 10" in judged(values, wrong, 0.03**2 / 12, min_snr=20)[0]
    assert judged(values, wrong, 0.03**2 / 12, min_snr=9) == ("", "")


@pytest.mark.parametrize("stated", [{"min_snr": 20}, {"min_cosine": 0.99, "metrics_on": "other"}])
def test_only_a_metric_of_its_own_rows_settles_a_faint_channel(stated):
    values = normal(0, 64, 48) * np.where(np.arange(48) == 9, 1e-3, 1)
    assert "at 9 of axis 1 is dead" in judged(values, rounded(values, 0.03), **stated)[1]


def test_a_dead_class_fails_though_it_wins_only_once():
    logits = normal(0, 2000, 20) - 9 * (np.arange(20) == 7)
    logits[0, 7] = 4
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert judged(shares, rounded(shares, 1 / 256), 0.005**2) == ("", "")
    wrong = rounded(shares, 1 / 256) * (np.arange(20) != 7)
    assert "at 7 of axis 1 is dead" in judged(shares, wrong, 0.005**2)[0]


@pytest.mark.parametrize("count", [1, 3, 16, 200])
def test_rare_classes_and_rarely_active_features_may_be_zero(count):
    logits = 3 * normal(count, count, 100) - np.arange(100) / 5
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert judged(shares, rounded(shares, 1 / 256)) == ("", "")
    features = np.maximum(logits, 0) * np.where(np.arange(100) % 7, 1, 1e-3)
    assert judged(features, rounded(features, features.max() / 255)) == ("", "")


def test_inputs_that_change_no_output_prove_nothing():
    stuck = np.tile(normal(1, 1, 20), (8, 1))
    assert "a file that ignored its inputs" in judged(stuck, rounded(stuck, 1e-4))[1]


def test_an_error_larger_than_the_effect_of_the_inputs_is_no_pass(tmp_path):
    module = module_of(lambda x: x @ (BOXES / 50) + 100 * normal(3, 4, 4))
    path = int8(module, tmp_path / "m.tflite")
    result = lockstep.check_model(module, candidate=path, inputs=inputs(16))
    assert "larger than its change from one input" in result.undecided["candidate"]
    assert "UNDECIDED" in str(result) and not result.failed
    assert result.to_json()["functions"]["f"]["candidate"]["verdict"] == "undecided"
    assert [cell.status for cell in result.to_cells("m", "")] == ["undecided"]
    with pytest.raises(lockstep.UndecidedError, match="state the quality that you need"):
        result.assert_all_close()
    assert lockstep.check_model(module, candidate=path, inputs=inputs(16), min_cosine=0.99)


def test_generated_inputs_fit_the_range_that_follows_their_normalisation(tmp_path):
    nodes = [("Sub", "x mean", "a"), ("Div", "a deviation", "b"), ("MatMul", "b w", "out")]
    weights = {"mean": np.full(16, 100, "f"), "deviation": np.float32([50]), "w": BOXES}
    source = onnx_file(tmp_path / "m.onnx", nodes, weights)
    result = lockstep.check_model(source, candidate=static_int8(source), seed=0)
    assert result.agrees, result
    facts, calibration = result.to_json()["inputs"]["predict"]["x"], np.array(inputs(100, 1))
    assert facts["low"] == pytest.approx(calibration.min(), abs=0.5)


def test_a_sequence_between_ops_does_not_stop_the_fair_bar(tmp_path):
    nodes = [
        *[("MatMul", "x w", "a"), ("SplitToSequence", "a", "rows", {"axis": 1})],
        ("ConcatFromSequence", "rows", "out", {"axis": 1}),
    ]
    source = onnx_file(tmp_path / "m.onnx", nodes, {"w": BOXES})
    result = lockstep.check_model(source, candidate=static_int8(source), inputs=inputs(8))
    assert (
        result.agrees and result.to_json()["functions"]["predict"]["candidate"]["min_snr_db"] > 25
    )


def test_a_range_inside_a_loop_is_judged_as_any_other(tmp_path):
    def looped(name, step=None):
        nodes = [helper.make_node("Identity", ["go"], ["again"])]
        nodes.append(helper.make_node("Tanh", ["h"], ["t" if step else "next"]))
        weights = {"turns": np.array(2), "yes": np.array(True), "w": normal(0, 16, 16) / 4}
        weights["w"][:, 0] *= 4  # Coarse steps before the loop give a bar that the file meets.
        if step:
            nodes.append(helper.make_node("QuantizeLinear", ["t", "step", "zero"], ["q"]))
            nodes.append(helper.make_node("DequantizeLinear", ["q", "step", "zero"], ["next"]))
            weights.update(step=np.array(step, "f"), zero=np.array(128, "u1"))
        kinds = {"n": "int64", "go": "bool", "h": "float32", "again": "bool", "next": "float32"}
        edges = [
            helper.make_tensor_value_info(
                key, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), [1, 4, 16] * ("f" in kind)
            )
            for key, kind in kinds.items()
        ]
        body = {"body": helper.make_graph(nodes, "body", edges[:3], edges[3:])}
        outer = [("MatMul", "x w", "a"), ("Loop", "turns yes a", "out", body)]
        return onnx_file(tmp_path / name, outer, weights)

    source = looped("m.onnx")
    poor = static_int8(looped("poor.onnx", 0.3), op_types_to_quantize=["MatMul"])
    result = lockstep.check_model(source, candidate=poor, inputs=inputs(8), layers=True)
    assert result.failed and result.at_fault[0] == "next", result
    assert lockstep.check_model(source, candidate=looped("fine.onnx", 1 / 127), inputs=inputs(8))


def encoder(path):
    """Like a published encoder, its rounding leaves little, as a few features are very large."""
    nodes, weights, last = [], {"wide": np.float32([40] + [1] * 15)}, "x"
    for n in range(4):
        weights[f"w{n}"] = normal(n, 16, 16) / 4 * np.float32([0.02] + [1] * 15)[:, None]
        weights[f"v{n}"] = normal(9 + n, 16, 16) / (120 if n == 2 else 4)
        nodes += [
            *[("Mul", f"{last} wide", f"a{n}"), ("MatMul", f"a{n} w{n}", f"up{n}")],
            *[("Tanh", f"up{n}", f"b{n}"), ("MatMul", f"b{n} v{n}", f"down{n}")],
            ("Add", f"{last} down{n}", last := f"sum{n}"),
        ]
    return onnx_file(path, nodes, weights)


def test_a_doubled_scale_is_found_though_the_total_hides_it(tmp_path):
    source, path = encoder(tmp_path / "m.onnx"), tmp_path / "int8.onnx"
    quantization.quantize_dynamic(
        source, path, per_channel=True, weight_type=quantization.QuantType.QUInt8
    )
    honest = lockstep.check_model(source, candidate=path, inputs=inputs(8))
    assert honest.agrees, honest
    model = onnx.load(path)
    (scale,) = (own for own in model.graph.initializer if own.name == "v2_scale")
    scale.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(scale), scale.name))
    onnx.save(model, path)
    result = lockstep.check_model(source, candidate=path, inputs=inputs(8))
    before, after = (own.table["predict"]["candidate"].quality.snr for own in (honest, result))
    assert result.failed and after > before - 3
    assert re.search("the layer down2 is wrong: .* v2 is off by 100%", str(result))


CLASSES = normal(4, 16, 10)


def classify(x, shift=0):
    return (tf.argmax(x @ CLASSES, -1, tf.int32) + shift) % 10


def count(x, extra=0):
    return tf.reduce_sum(tf.cast(x @ CLASSES > 1, tf.int32), -1) + extra


@pytest.mark.parametrize("function", [classify, count])
def test_a_flipped_near_tie_agrees_and_no_other_integer_error_does(tmp_path, function):
    module, samples = module_of(function, 64), inputs(4, rows=64)
    path = int8(module, tmp_path / "m.tflite", rows=64)
    result = lockstep.check_model(module, candidate=path, inputs=samples)
    assert result.agrees and "flips a near-tie" in str(result), result
    wrong = module_of(lambda x: function(x, -1), 64)
    assert lockstep.check_model(wrong, candidate=path, inputs=samples).failed


def test_a_tie_in_an_onnx_file_excuses_only_the_classes_that_tie(tmp_path):
    def classifier(name, weights):
        nodes = [("MatMul", "x w", "a"), ("ArgMax", "a", "out", {"axis": -1, "keepdims": 0})]
        return onnx_file(tmp_path / name, nodes, {"w": weights}, onnx.TensorProto.INT64)

    source, samples = classifier("m.onnx", CLASSES), inputs(60)
    result = lockstep.check_model(source, candidate=static_int8(source), inputs=samples)
    assert result.agrees and "flips a near-tie" in str(result), result
    wrong = static_int8(classifier("wrong.onnx", CLASSES[:, [1, 0, *range(2, 10)]]))
    assert lockstep.check_model(source, candidate=wrong, inputs=samples).failed


@pytest.mark.slow
def test_a_remedy_keeps_integer_inputs_and_outputs(tmp_path):
    def masked(x):
        scores = x @ normal(5, 16, 16) / 4 + np.float32([0] * 12 + [-1e4] * 4)
        return tf.nn.softmax(scores) @ normal(6, 16, 16) @ CLASSES

    module = module_of(lambda x: masked(tf.tanh(x @ normal(7, 16, 16) / 4)))
    tf.saved_model.save(module, str(tmp_path / "m"), module.f)
    bad, good = int8(module, tmp_path / "bad.tflite", tf.int8), tmp_path / "good.tflite"
    options = {"functions": "f", "inputs": inputs(100)}
    result = lockstep.check_model(tmp_path / "m", candidate=bad, remedy=good, **options)
    assert result.failed and good.exists(), result
    good.unlink()
    samples = lambda: ([x] for x in inputs(100))  # noqa: E731
    exec(result.to_json()["remedy"]["code"], {"tf": tf, "samples": samples})
    file = tf.lite.Interpreter(str(good))
    edges = *file.get_input_details(), *file.get_output_details()
    assert [details["dtype"] for details in edges] == [np.int8, np.int8]
    assert lockstep.check_model(tmp_path / "m", candidate=good, **options)
