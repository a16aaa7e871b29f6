"""`tflite` tests the file that the user's own converter makes."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import lockstep
from lockstep.backends import litert

Converter = tf.lite.TFLiteConverter
SEQUENCE, IMAGE = [1, 5, 4], [1, 6, 6, 4]


def attention(layers):
    layer = layers.MultiHeadAttention(2, 4)
    return lambda x: layer(x, x)


def normalised(layers, first):
    norm = layers.BatchNormalization(moving_mean_initializer="uniform", beta_initializer="uniform")
    return lambda x: layers.ReLU(6.0)(norm(first(x)))


LAYERS = {
    "LSTM": (lambda layers: layers.LSTM(3), SEQUENCE),
    "bidirectional": (lambda layers: layers.Bidirectional(layers.LSTM(3)), SEQUENCE),
    "GRU": (lambda layers: layers.GRU(3), SEQUENCE),
    "stateful": (lambda layers: layers.GRU(3, stateful=True), SEQUENCE),
    "batch norm": (lambda layers: normalised(layers, layers.Conv2D(4, 3)), IMAGE),
    "depthwise": (lambda layers: normalised(layers, layers.DepthwiseConv2D(3)), IMAGE),
    "dilated": (lambda layers: layers.Conv2D(4, 2, dilation_rate=2), IMAGE),
    "GELU": (lambda layers: layers.Dense(8, "gelu"), SEQUENCE),
    "layer norm": (lambda layers: layers.LayerNormalization(), SEQUENCE),
    "attention": (attention, SEQUENCE),
}
CASES = [
    *((name, "Keras 2 SavedModel") for name in LAYERS),
    *((name, "Keras 3 file") for name in ("LSTM", "GELU", "batch norm")),
    *((name, "Keras 3 export") for name in ("GRU", "attention")),
    ("LSTM", "Keras 2 file"),
]


def model_of(keras, name, shape=None):
    make, own = LAYERS[name]
    x = keras.Input(batch_shape=shape or own, name="x")
    return keras.Model(x, make(keras.layers)(x))


def ops_in(file):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=file, experimental_op_resolver_type=plain)
    ops = litert.Contents(file, None).ops
    first = [op["op_name"] for op in interpreter._get_ops_details()]
    assert ops[: len(first)] == first
    return ops


def our_ops(result):
    tflite = result.runners.backend("tflite")
    first = dataclasses.replace(result.call, state=result.call.initial, own_states={})
    return tflite.describe(tflite.plan(first))["tflite_ops"]


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", CASES)
def test_our_file_has_the_stock_converters_ops(tmp_path, name, kind):
    model = model_of(tf_keras if "2" in kind else tf.keras, name)
    path = str(tmp_path / ("model.keras" if "file" in kind else "model"))
    fixed = {"input_signature": [tf.TensorSpec(LAYERS[name][1])], "verbose": False}
    model.export(path, **fixed) if "export" in kind else model.save(path)
    stock = (
        Converter.from_keras_model(model) if "file" in kind else Converter.from_saved_model(path)
    )
    session = lockstep.Session(lockstep.load_model(path, served_only=True), ["tflite"])
    (function,) = session.model.served
    for seed in range(2):
        x = np.random.default_rng(seed).standard_normal(LAYERS[name][1], np.float32)
        result = session.call(function, x).assert_all_close()
    assert our_ops(result) == ops_in(stock.convert())
    assert "the model's own files" in result.routes["tflite"]


def test_a_test_keeps_the_fused_lstm():
    model = model_of(tf_keras, "LSTM")
    session = lockstep.Session(model, ["tflite"])
    for _ in range(2):
        result = session.call("predict", np.ones(SEQUENCE, np.float32)).assert_all_close()
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in our_ops(result)
    assert "a SavedModel that Lockstep writes" in result.routes["tflite"]


@pytest.mark.slow
def test_a_candidates_fused_lstm_is_reset(check_json, tmp_path):
    (model := model_of(tf_keras, "LSTM")).save(tmp_path / "m.h5")
    (tmp_path / "m.tflite").write_bytes(Converter.from_keras_model(model).convert())
    code, result = check_json(tmp_path / "m.h5", f"--candidate={tmp_path}/m.tflite")
    assert code == 0 and "reset_all_variables" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("keras", [tf.keras, tf_keras], ids=["Keras 3", "Keras 2"])
def test_an_lstm_with_an_open_batch_is_converted_for_the_calls_shape(check_json, tmp_path, keras):
    model_of(keras, "LSTM", [None, 5, 4]).save(tmp_path / "m.keras")
    code, result = check_json(tmp_path / "m.keras", "--target_backends=tflite", "--shape=1,5,4")
    assert code == 0 and "for each call's shapes" in str(result)


def test_a_file_that_never_initialises_its_state_is_red(check_json, cli, tmp_path):
    model, module = model_of(tf.keras, "stateful"), tf.Module()
    module.f = tf.function(lambda x: model(x), [tf.TensorSpec(SEQUENCE)], autograph=False)
    module.tracked = [*model.variables, *model.layers[-1].states]
    tf.saved_model.save(module, str(tmp_path / "m"), module.f)
    code, result = check_json(tmp_path / "m", "--target_backends=tflite")
    assert code == 1 and "never initialises" in result["messages"][0]
    code, output, _ = cli("replay", result["functions"]["f"]["tflite"]["bundle"], "--json")
    assert code == 1 and json.loads(output)["stages"]["tflite"]


def test_a_type_that_tflite_lacks_is_named():
    layer = tf.keras.layers.Conv2D(2, 3, dtype="mixed_float16")
    result = lockstep.compare_backends(layer, np.ones(IMAGE, np.float32), backends=["tflite"])
    assert "no built-in kernel for it in float16" in str(result)


def test_each_signature_is_judged_as_it_is_stored(check_json, tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([1, 64])]
    module.w = tf.Variable(np.random.default_rng(0).standard_normal([64, 64], np.float32))
    module.a = tf.function(lambda x: {"y": x + 1}, spec, autograph=False)
    module.b = tf.function(lambda x: {"y": x @ module.w}, spec, autograph=False)
    tf.saved_model.save(module, path := str(tmp_path / "m"), {"a": module.a, "b": module.b})
    converter = Converter.from_saved_model(path)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    code, result = check_json(path, f"--candidate={tmp_path}/m.tflite")
    quantised = {name: "snr_db" in row["candidate"] for name, row in result["functions"].items()}
    assert (code, quantised) == (0, {"a": False, "b": True})


def test_a_model_that_was_changed_after_loading_is_not_taken_from_its_files(tmp_path):
    model_of(tf.keras, "GELU").save(tmp_path / "m.keras")
    module = lockstep.load_model(tmp_path / "m.keras")
    module.model.weights[0].assign(module.model.weights[0] * 2)
    result = lockstep.Session(module, ["tflite"]).call("predict", np.ones(SEQUENCE, np.float32))
    assert result.agrees and "a SavedModel that Lockstep writes" in result.routes["tflite"]


def test_nested_outputs_and_a_registered_layer(tmp_path):
    @tf.keras.utils.register_keras_serializable("tests")
    class Twice(tf.keras.layers.Layer):
        def call(self, x):
            return 2 * x

    x = tf.keras.Input([3], batch_size=1)
    for name, last in (("nested", tf.keras.layers.Dense(3)), ("custom", Twice())):
        outputs = {"z": [x + 1, last(x)], "a": x * 3}
        tf.keras.Model(x, outputs).save(tmp_path / f"{name}.keras")
        lockstep.check_model(tmp_path / f"{name}.keras", backends=["tflite"]).assert_all_close()


def test_signatures_that_supply_arguments_or_take_none(check_json, tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([2])
    module.t = tf.Variable([1.0, 2.0])
    module.f = tf.function(lambda x, y: x - y, [spec, spec], autograph=False)
    fixed = tf.constant([3.0, 4.0])
    bound = tf.function(lambda x: module.f(x, fixed), [spec], autograph=False)
    none = tf.function(lambda: module.t * 2, [], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "m"), {"bound": bound, "none": none})
    code, result = check_json(tmp_path / "m", "--target_backends=tflite")
    assert (code, sorted(result["functions"])) == (0, ["bound", "f", "none"])


def test_a_sample_that_does_not_fit_hides_no_failure_of_quality(tmp_path):
    def module_with(factor):
        module = tf.Module()
        module.f = tf.function(lambda x: x * factor, [tf.TensorSpec([2])], autograph=False)
        module.g = tf.function(lambda x: x + 1, [tf.TensorSpec([None])], autograph=False)
        return module

    wrong = module_with(-3.0)
    tf.saved_model.save(wrong, str(tmp_path / "m"), {"f": wrong.f, "g": wrong.g})
    (tmp_path / "m.tflite").write_bytes(Converter.from_saved_model(str(tmp_path / "m")).convert())
    options = {"candidate": tmp_path / "m.tflite", "min_snr": 20}
    inputs = [np.float32([1, 2]), np.float32([1, 2, 3])]
    assert lockstep.check_model(module_with(2.0), inputs=inputs, **options).failed
