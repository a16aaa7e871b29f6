"""A `.tflite` file as a model in its own right: its verdict, its ops at fault, and bad files."""

import functools
import json
import os
import re
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

import lockstep
from lockstep import tf_test_utils
from lockstep.backends.registry import BackendSpec, Options
from lockstep.settings import resolve

random = np.random.default_rng(0)


def normal(*shape):
    return (random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)


KERNEL, DEPTH, BIAS, MIDDLE, HEAD = (
    normal(3, 3, 3, 48),
    normal(3, 3, 48, 1),
    normal(1, 48)[0],
    normal(48, 64),
    normal(64, 20),
)
IMAGES = random.standard_normal([40, 1, 8, 8, 3]).astype(np.float32)


def net(x):
    with tf.name_scope("stem"):
        x = tf.nn.relu6(tf.nn.conv2d(x, KERNEL, 2, "SAME") + BIAS)
    x = tf.reshape(x + tf.nn.depthwise_conv2d(x, DEPTH, [1] * 4, "SAME"), [16, 48])
    with tf.name_scope("middle"):
        x = tf.tanh(x @ MIDDLE)
    return {"logits": x @ HEAD, "shares": tf.nn.softmax(x @ HEAD)}


def looped(x):
    def body(count, x):
        with tf.name_scope("middle"):
            y = tf.tanh(x @ MIDDLE)[:, :48]
        return count + 1, tf.cond(count > 0, lambda: y + x, lambda: -y)

    return {"y": tf.while_loop(lambda count, _: count < 3, body, [0, tf.reshape(x, [4, 48])])[1]}


def converter_of(function, specs, module=None):
    module = module or tf.Module()
    module.f = tf.function(function, specs, autograph=False)
    return tf.lite.TFLiteConverter.from_concrete_functions(
        [module.f.get_concrete_function()], module
    )


@functools.cache
def converted(function, kind):
    converter = converter_of(function, [tf.TensorSpec(IMAGES.shape[1:], name="x")])
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (kind != "float")
    converter.target_spec.supported_types = [tf.float16] * (kind == "float16")
    if "int" in kind:
        converter.representative_dataset = lambda: ([x] for x in IMAGES)
    if kind == "uint8 edges":
        converter.inference_input_type = converter.inference_output_type = tf.uint8
    if kind == "int16":
        ops = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [ops]
    return converter.convert()


@pytest.fixture
def write(tmp_path):
    def run(data, change=None):
        if change:
            change(model := schema.ModelT.InitFromPackedBuf(data))
            builder = flatbuffers.Builder()
            builder.Finish(model.Pack(builder), b"TFL3")
            data = builder.Output()
        (path := tmp_path / f"model{len(os.listdir(tmp_path))}.tflite").write_bytes(data)
        return path

    return run


def spoiled(op, **fault):
    factory = f"{Path(__file__).with_name('spoiled_tflite.py')}:Spoiled"
    return BackendSpec("spoiled", factory, options=Options({"op": op, **fault})).with_settings(
        resolve()
    )


def compare(path, *backends, x=IMAGES[0], **settings):
    return lockstep.compare_backends(
        lockstep.load_model(path), x, backends=backends or None, **settings
    )


@pytest.mark.parametrize("kind", ["float", "float16", "dynamic", "int8", "uint8 edges", "int16"])
def test_an_honest_file_agrees_op_by_op_and_the_reference_gives_the_models_result(write, kind):
    result = compare(write(converted(net, kind)), "tflite", "tflite_plain", audit=True)
    assert result.agrees and result.reference == "numpy", result
    most = {"float": 1e-5, "float16": 5e-3}.get(kind, 0.1)
    np.testing.assert_allclose(result.outputs["numpy"]["logits"], net(IMAGES[0])["logits"], 0, most)


@pytest.mark.parametrize(
    ("kind", "op", "fault"),
    [
        ("float", "stem", {"factor": 1.0001}),
        ("float", "middle", {"factor": 1.0001}),
        ("dynamic", "middle", {"factor": 1.03}),
        ("int8", "middle", {"factor": 1.02}),
        ("int8", "stem", {"steps": 1}),
    ],
)
def test_a_slightly_wrong_op_is_caught_and_located(write, kind, op, fault):
    result = compare(write(converted(net, kind)), spoiled(op, **fault))
    assert result.failed == {"spoiled": "mismatch"}, result
    (found,) = result.locate().ops
    assert op in found["name"] and found["type"] in ("CONV_2D", "FULLY_CONNECTED")


def test_a_loop_agrees_and_a_fault_inside_it_is_located(write):
    path = write(converted(looped, "float"))
    honest = compare(path, audit=True)
    assert honest.agrees, honest
    np.testing.assert_allclose(honest.outputs["numpy"]["y"], looped(IMAGES[0])["y"], 0, 1e-5)
    found = compare(path, spoiled("middle", factor=1.001)).locate()
    assert [op["type"] for op in found.ops] == ["FULLY_CONNECTED"] and "turn 0 of WHILE" in str(
        found
    )


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_bundle_outlives_the_file(write, cli, tmp_path, kind):
    result = compare(
        path := write(converted(net, kind)),
        spoiled("stem", factor=1.1, steps=3) if kind == "int8" else "tflite",
    )
    bundle = result.save(tmp_path / "bundle")
    path.unlink()
    assert cli("replay", bundle)[0] == (kind == "int8")
    assert cli("replay", bundle, "--target_backends=tflite")[0] == 0


@pytest.mark.slow
def test_xnnpack_is_named_and_the_reduced_file_needs_only_litert(write, cli, tmp_path):
    path = write(
        converter_of(lambda x: tf.exp(x * 2) + 1, [tf.TensorSpec([3], name="x")]).convert()
    )
    np.save(tmp_path / "x.npy", np.float32([0, np.nan, 1]))
    code, output, _ = cli("check", path, "--inputs", tmp_path / "x.npy")
    if code == 0:
        pytest.skip("On this CPU, XNNPACK's exp keeps NaN.")
    assert "The result is right without XNNPACK" in output
    bundle = Path(re.search(r"lockstep locate (\S+)", output)[1])
    assert (
        "reproduce.py was run, and shows the fault" in cli("reduce", bundle, "--time_budget=2")[1]
    )
    reduced = lockstep.load_model(bundle / "reduced" / "reduced.tflite").signature("f").program
    assert [op.type for op in reduced.ops()] == ["EXP"]
    assert "lockstep" not in (bundle / "reduced" / "reproduce.py").read_text().lower()


class Counter(tf.Module):
    def __init__(self):
        self.total = tf.Variable([1.0, 2.0])
        keys = tf.lookup.KeyValueTensorInitializer(np.int64([5, 7]), ["five", "seven"])
        self.names = tf.lookup.StaticHashTable(keys, "other")

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
    def add(self, x):
        for _ in tf.range(2):
            self.total.assign_add(x)
        return {"y": self.total * 2}

    @tf.function(input_signature=[tf.TensorSpec([2], tf.int64, name="key")])
    def name_of(self, key):
        return {"name": self.names.lookup(key)}


def test_signatures_variables_and_tables(write, tmp_path):
    module = Counter()
    tf.saved_model.save(
        module, folder := str(tmp_path / "m"), {"add": module.add, "name_of": module.name_of}
    )
    model = lockstep.load_model(
        path := write(tf.lite.TFLiteConverter.from_saved_model(folder).convert())
    )
    for is_there in (True, False):
        with lockstep.Session(model, audit=True) as session:
            results = [session.call("add", [1, 1]) for _ in range(2)]
            results.append(session.call("name_of", [7, 6]))
        assert all(results), results
        assert results[1].outputs["tflite"]["y"].tolist() == [10, 12]
        assert results[2].outputs["numpy"]["name"].tolist() == [b"seven", b"other"]
        assert ("the file as it is" in results[0].routes["tflite"]) == is_there
        path.unlink(missing_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "dynamic", "int8"])
def test_a_fused_lstm_agrees(write, kind):
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential(
        [tf_keras.Input([8, 24], 1), tf_keras.layers.LSTM(48, return_sequences=True)]
    )
    converter, x = tf.lite.TFLiteConverter.from_keras_model(model), IMAGES.reshape(-1, 1, 8, 24)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (kind != "float")
    converter.representative_dataset = (lambda: ([own] for own in x)) if kind == "int8" else None
    path = write(converter.convert())
    result = compare(path, x=x[0], audit=True)
    assert result.agrees and "LSTM" in str([op.type for op in result.call.program.ops()]), result
    (own,) = result.outputs["numpy"].values()
    np.testing.assert_allclose(own, model(x[0]), 0, 1e-5 if kind == "float" else 0.05)


def to_four_bits(model, factor=1):
    """Of the weights named `middle`, in a file of dynamic range."""
    (tensor,) = (
        own
        for own in model.subgraphs[0].tensors
        if own.type == schema.TensorType.INT8 and list(own.shape) == [64, 48]
    )
    whole = np.rint(model.buffers[tensor.buffer].data.view("i1") / 127 * 7).astype("i1") & 15
    model.buffers[tensor.buffer].data = (whole[::2] | whole[1::2] << 4).view("u1")
    tensor.type, tensor.quantization.scale = (
        schema.TensorType.INT4,
        tensor.quantization.scale * np.float32(127 / 7 * factor),
    )


def test_four_bit_weights_get_a_fair_bar_and_their_layers(write):
    model, options = write(converted(net, "float")), {"inputs": list(IMAGES[:8]), "layers": True}
    honest = write(converted(net, "dynamic"), to_four_bits)
    alone = compare(honest, audit=True)
    assert alone.agrees, alone
    result = lockstep.check_model(model, candidate=honest, **options)
    assert result.agrees and re.search("cost the output most:\n +middle", str(result)), result
    wrong = write(converted(net, "dynamic"), functools.partial(to_four_bits, factor=1.8))
    result = lockstep.check_model(model, candidate=wrong, **options)
    assert result.failed and "middle" in result.at_fault[0], result


def to_composite(model):
    """Moves the whole graph into a subgraph that a composite op names."""
    inner = model.subgraphs[0]
    options = schema.StableHLOCompositeOptionsT("my.net", 1, np.zeros(0, "u1"))
    kind, count = schema.BuiltinOptions2.StableHLOCompositeOptions, len(inner.outputs)
    op = schema.OperatorT(
        len(model.operatorCodes),
        [0],
        [*range(1, count + 1)],
        builtinOptions2Type=kind,
        builtinOptions2=options,
    )
    model.operatorCodes.append(
        schema.OperatorCodeT(127, builtinCode=schema.BuiltinOperator.STABLEHLO_COMPOSITE)
    )
    tensors = [inner.tensors[at] for at in (*inner.inputs, *inner.outputs)]
    model.subgraphs.insert(0, schema.SubGraphT(tensors, [0], op.outputs, [op]))
    for own in model.signatureDefs[0].outputs:
        own.tensorIndex = 1 + list(inner.outputs).index(own.tensorIndex)


def test_layers_go_into_a_composite_op(write):
    def change(model):
        (tensor,) = (own for own in model.subgraphs[0].tensors if list(own.shape) == [64, 48])
        model.buffers[tensor.buffer].data = (MIDDLE.T * np.float32(1.01)).ravel().view("u1")
        to_composite(model)

    data = converted(net, "float")
    honest = compare(write(data, to_composite), audit=True)
    assert honest.agrees, honest
    result = lockstep.check_model(write(data), candidate=write(data, change), layers=True)
    assert len(result.layers) > 4 and "middle" in result.at_fault[0], result


def test_an_op_that_only_the_runtime_has_cannot_pass_on_that_runtime(write, cli):
    data = converter_of(lambda x: tf.bitcast(x, tf.int32), [tf.TensorSpec([3], name="x")]).convert()
    code, output, _ = cli("check", write(data))
    assert code == 3 and "no kernel for BITCAST" in output, output


@pytest.mark.parametrize("function", [tf.exp, tf.math.log, tf.math.rsqrt])
def test_a_table_of_16_bit_values_and_a_dequantisation_agree(write, function):
    x = np.geomspace(0.01, 8, 500, dtype=np.float32)
    converter = converter_of(lambda x: function(x), [tf.TensorSpec(x.shape, name="x")])
    converter.representative_dataset = [[x]].__iter__
    wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    converter.optimizations, converter.target_spec.supported_ops = (
        [tf.lite.Optimize.DEFAULT],
        [wide],
    )
    result = compare(write(converter.convert()), "tflite", "tflite_plain", x=x, audit=True)
    assert result.agrees, result


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_mediapipes_transposed_convolution_has_a_reference(write, padding):
    size = 16 + (padding == "VALID")

    def grow(x):
        return (
            tf.nn.conv2d_transpose(x, KERNEL.swapaxes(2, 3), [1, size, size, 48], 2, padding) + BIAS
        )

    def to_custom(model):
        (op,), (code,) = model.subgraphs[0].operators, model.operatorCodes
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode, code.version = b"Convolution2DTransposeBias", 1
        op.inputs, op.builtinOptions, op.builtinOptionsType = op.inputs[[2, 1, 3]], None, 0
        op.customOptions = np.int32([1 + (padding == "VALID"), 2, 2]).view(np.uint8)

    data = converter_of(grow, [tf.TensorSpec(IMAGES.shape[1:], name="x")]).convert()
    result = compare(write(data, to_custom))
    assert result.agrees, result
    (found,) = result.outputs["numpy"].values()
    np.testing.assert_allclose(found, grow(IMAGES[0]), 0, 1e-5)


def test_a_test_class_bench_and_dumps_take_a_file(write, run_case, cli, tmp_path):
    path = write(converted(net, "int8"))

    @tf_test_utils.compile_modules(net=lambda: lockstep.load_model(path))
    class Case(tf_test_utils.SavedModelTestCase):
        def test_predict(self):
            self.modules.net.all.serving_default(IMAGES[0]).assert_all_close()

    assert "tflite" in run_case(Case, ("tflite",)).assert_green().summary
    code, output, errors = cli("bench", path, "--json", "--seconds=0")
    assert code == 0 and "tflite" in json.dumps(json.loads(output)), errors
    (tmp_path / "dump.json").write_text(json.dumps({"path": str(tmp_path / "dumps")}))
    assert compare(path, "tflite", dump_config=tmp_path / "dump.json").agrees
    assert list((tmp_path / "dumps").glob("**/tflite/**/TANH*"))


def test_no_process_imports_tensorflow(write, python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def stop(event, args):\n"
        "    if event == 'import' and args[0] == 'tensorflow':\n"
        "        os.abort()\n"
        "sys.addaudithook(stop)\n"
    )
    site = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    model, int8 = (write(converted(net, kind)) for kind in ("float", "int8"))
    for flags in ([int8], [model, "--candidate", int8, "--layers"]):
        code, output = python("-m", "lockstep", "check", *flags, "--seed=1", PYTHONPATH=site)
        assert code == 0, output


def loop_into_itself(model):
    (op,) = (own for own in model.subgraphs[0].operators if "While" in str(own.builtinOptions))
    op.builtinOptions.bodySubgraphIndex = 0


def set_first(name, value):
    def change(model):
        graph = model.subgraphs[0]
        setattr(graph.tensors[graph.operators[0].inputs[1]], name, value)

    return change


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (looped, loop_into_itself, "Its subgraphs run themselves"),
        (net, set_first("shape", [2**30, 2**30]), "does not fit its type and shape"),
        (net, set_first("shape", [-5]), "has the shape [-5]"),
        (net, set_first("buffer", 0), "before anything makes it"),
        (net, set_first("buffer", 10**6), "damaged or cut short"),
        (net, set_first("externalBuffer", 1), "in another file"),
    ],
)
def test_a_file_that_breaks_the_rules_is_refused(write, cli, function, change, message):
    code, _, errors = cli("check", write(converted(function, "float"), change))
    assert code == 2 and message in errors, errors


def test_a_damaged_file_opens_or_is_refused(write):
    data, refused = converted(net, "int8"), 0
    for turn in range(60):
        own = np.frombuffer(data, np.uint8).copy()
        own[random.integers(8, len(own), 30)] = random.integers(0, 256, 30)
        try:
            lockstep.load_model(write(own[: len(own) // 2 if turn < 3 else None].tobytes()))
        except lockstep.UsageError as error:
            assert "Cannot load" not in str(error)
            refused += 1
    assert refused > 20
