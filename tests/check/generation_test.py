"""Inputs that can show a fault."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf

import lockstep

ROWS = 30_000


def encoder(zeroed_from=ROWS):
    draw, module = np.random.default_rng(0), tf.Module()
    words = draw.standard_normal([ROWS, 4], np.float32) * (np.arange(ROWS) < zeroed_from)[:, None]
    module.words, module.kinds = tf.Variable(words), tf.Variable(words[:2])

    def encode(ids, token_type_ids, keep):
        x = tf.gather(module.words, ids) + tf.one_hot(token_type_ids, 2) @ module.kinds
        return x - tf.expand_dims(1 - tf.cast(keep, tf.float32), -1)

    module.encode = tf.function(
        encode, [tf.TensorSpec([None, None], tf.int32)] * 3, autograph=False
    )
    return module


def test_ids_cover_their_table_and_masks_look_like_masks(tmp_path, check_json):
    for name, module in (("right", encoder()), ("wrong", encoder(zeroed_from=1000))):
        tf.saved_model.save(module, str(tmp_path / name), module.encode)
    file = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "wrong")).convert()
    (tmp_path / "wrong.tflite").write_bytes(file)
    flags = tmp_path / "right", f"--candidate={tmp_path}/wrong.tflite"
    code, result = check_json(*flags)
    inputs = result["inputs"]["encode"]
    assert code == 1
    assert [inputs[name]["high"] for name in ("ids", "token_type_ids")] == [ROWS - 1, 1]
    code, result = check_json(*flags, "--range=ids=0,999")
    *_, warning = result["functions"]["encode"]["candidate"]["warnings"]
    assert code == 0 and "ids leaves most of" in warning
    code, result = check_json(
        flags[0], "--target_backends=tf_xla", f"--write_test={tmp_path}/a_test.py"
    )
    assert not result["functions"]["encode"]["tf_xla"]["warnings"]
    ids, _, mask = list(np.load(tmp_path / "a_test_inputs.npz").values())[:3]
    assert len(np.unique(ids // (ROWS // 8))) == 8
    assert mask[0].all() and 0 < mask[1].sum() < 8 and (np.diff(mask) <= 0).all()


TABLE = np.arange(70, dtype=np.float32).reshape(7, 10)
IDS = tf.TensorSpec([6], tf.int32)


@pytest.mark.parametrize(
    "function, spec, ends",
    [
        (lambda i: tf.gather(TABLE, i, axis=1), IDS, (0, 9)),
        (lambda i: tf.gather(TABLE, i - 1), IDS, (1, 7)),
        (lambda i: tf.gather(TABLE, tf.reshape(i, [2, 3]) + 2), IDS, (0, 4)),
        (lambda i: tf.gather_nd(TABLE, i[:, None]), IDS, (0, 6)),
        (
            lambda i: tf.map_fn(lambda n: tf.gather(TABLE, n), i, fn_output_signature="float32"),
            IDS,
            (0, 6),
        ),
        (lambda i: tf.math.unsorted_segment_sum(TABLE[:6], i, 4), IDS, (0, 3)),
        (tf.keras.layers.Embedding(5000, 2), tf.TensorSpec([1, 6]), (0, 4999)),
    ],
)
def test_an_index_gets_the_range_of_what_it_indexes(function, spec, ends):
    module = tf.Module()
    module.f = tf.function(lambda x: function(x), [spec], autograph=False)
    found = lockstep.check_model(module, backends=["tf_again"]).to_json()["inputs"]["f"]["x"]
    assert (found["low"], found["high"]) == ends


@pytest.mark.parametrize("edge", [tf.int8, tf.float32])
def test_a_quantised_candidate_states_its_range(tmp_path, check_json, edge):
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.Input([16], name="x"), tf.keras.layers.Dense(8, use_bias=False)
    (model := tf.keras.Sequential(layers)).save(tmp_path / "m.keras")
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations, converter.inference_input_type = [tf.lite.Optimize.DEFAULT], edge
    pixels = np.random.default_rng(0).integers(0, 256, [200, 1, 16]).astype(np.float32)
    converter.representative_dataset = lambda: ([x] for x in pixels)
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    code, result = check_json(tmp_path / "m.keras", f"--candidate={tmp_path}/m.tflite")
    assert (code, result["inputs"]["predict"]["x"]["high"]) == (0, 255)


def test_an_output_that_hardly_moves_gets_other_ranges_or_a_warning():
    module, bias = tf.Module(), np.float32([0] + [-9] * 7)
    module.f = tf.function(lambda x: tf.nn.relu(x + bias), [tf.TensorSpec([8, 8])], autograph=False)
    run = functools.partial(lockstep.check_model, module, backends=["tf_again"], seed=0)
    result = run()
    assert result.table["f"]["tf_again"].compared > 2 and "places" not in str(result)
    assert "7 of the 8 places" in str(run(range=(-1, 1)))


def test_a_single_index_gets_enough_samples_to_cover_its_table():
    result = checked(lambda i: tf.gather(TABLE.reshape(-1), i), tf.TensorSpec([1], tf.int32))
    assert result.table["f"]["tf_again"].compared == 16 and "untouched" not in str(result)


def test_a_generator_is_read_one_sample_at_a_time(cli, root, tmp_path):
    (tmp_path / "data.py").write_text(
        "import itertools, numpy\n"
        "def endless():\n"
        "    yield from ([numpy.full([1, 16], n / 9)] for n in itertools.count())\n"
        "def broken():\n"
        "    yield numpy.ones([1, 16])\n"
        "    raise KeyError('photo')\n"
    )
    model = root / "examples" / "first_test.py:Dense"
    code, _, errors = cli("check", model, f"--inputs={tmp_path}/data.py:endless", "--samples=5")
    assert code == 0 and "sample 5" in errors and "sample 6" not in errors
    code, _, errors = cli("check", model, f"--inputs={tmp_path}/data.py:broken")
    assert code == 2 and "raised KeyError at" in errors and "data.py:6" in errors


def test_each_column_covers_its_own_table():
    def score(x):
        ids = tf.cast(x, tf.int32)
        return tf.gather(TABLE.reshape(-1), ids[:, 0]) * tf.gather(TABLE[0], ids[:, 1]) + x[:, 2]

    module = tf.Module()
    module.f = tf.function(score, [tf.TensorSpec([32, 3])], autograph=False)
    text = str(lockstep.check_model(module, backends=["tf_xla"]))
    assert re.search("-1 to 1; in column 0, 0 to 69, .*; in column 1, 0 to 9, ", text)
    text = str(lockstep.check_model(module, backends=["tf_xla"], range=(0, 9)))
    assert "column 0 of x leaves most" in text and "column 1 of x leaves" not in text


def checked(function, *specs, **options):
    module = tf.Module()
    module.f = tf.function(function, specs, autograph=False)
    return lockstep.check_model(module, **{"backends": ["tf_again"], "seed": 0, **options})


def converted(path, function, *specs):
    traced = tf.function(function, specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [traced.get_concrete_function()], traced
    )
    path.write_bytes(converter.convert())
    return {"candidate": path, "backends": None}


ROW = tf.TensorSpec([1, 6], name="x")


@pytest.mark.parametrize(
    "function",
    [lambda x, k: tf.nn.relu(x - 3) * k, lambda x, k: tf.reduce_sum(tf.math.log(x - 1)) * k],
    ids=["constant", "NaN"],
)
def test_other_ranges_are_tried_until_an_output_changes(tmp_path, function):
    wrong = converted(tmp_path / "m.tflite", lambda x: function(x, 2.0), ROW)
    result = checked(lambda x: function(x, 3.0), ROW, **wrong)
    assert result.failed and "a further sample with x from" in str(result)
    assert checked(lambda x: function(x, 2.0), ROW, **wrong).agrees


def test_an_output_that_no_range_changes_is_undecided(tmp_path, cli):
    (tmp_path / "m.py").write_text(
        "import tensorflow as tf\n"
        "class M(tf.Module):\n"
        "    @tf.function(input_signature=[tf.TensorSpec([4])], autograph=False)\n"
        "    def f(self, x): return {'a': x + 1, 'b': tf.sqrt(-1 - x * x)}\n"
    )
    flags = "check", f"{tmp_path}/m.py:M", "--target_backends=tf_xla"
    code, output, errors = cli(*flags, "--write_test", tmp_path / "a_test.py")
    assert code == 3 and 'leave out["b"] NaN or infinite' in output, errors
    assert "raise lockstep.UndecidedError(" in (tmp_path / "a_test.py").read_text()
    np.save(tmp_path / "x.npy", np.ones(4, np.float32))
    assert cli(*flags, "--inputs", tmp_path / "x.npy")[0] == 0


def test_an_output_that_does_not_depend_on_the_inputs_may_be_constant():
    assert checked(lambda x: (x * 2, tf.shape(x), tf.zeros_like(x), tf.range(3)), ROW).agrees


def test_a_length_is_drawn_within_its_sequence(tmp_path):
    def pool(x, length, extra):
        mask = tf.sequence_mask((length + extra) // 2, 6, tf.float32)
        return tf.reduce_sum(x[:, ::2] * mask[..., None], 1)

    specs = tf.TensorSpec([1, 12, 3], name="x"), tf.TensorSpec([1], tf.int32, name="length")
    wrong = converted(tmp_path / "m.tflite", lambda x, length: pool(x, length, 0), *specs)
    run = functools.partial(checked, lambda x, length: pool(x, length, 1), *specs, **wrong)
    assert all(run(seed=seed).failed for seed in range(3))
    assert "no generated value of length" in run(range="length=500,999").undecided["candidate"]
    assert checked(lambda x, length: pool(x, length, 0), *specs, **wrong).agrees


def test_a_mask_that_comes_from_zeros_gets_a_padded_sample(tmp_path):
    def masked(x):
        return (x + 1) * tf.cast(tf.reduce_any(x != 0, -1, keepdims=True), tf.float32)

    spec = tf.TensorSpec([1, 6, 3], name="x")
    assert checked(masked, spec, **converted(tmp_path / "m.tflite", lambda x: x + 1, spec)).failed


def test_a_function_that_was_not_checked_is_undecided():
    module = tf.Module()
    module.f = tf.function(lambda x: x + 1, [ROW], autograph=False)
    module.g = tf.function(tf.strings.length, [tf.TensorSpec([1], tf.string)], autograph=False)
    result = lockstep.check_model(module, backends=["tf_again"])
    assert not result.agrees and "g was not checked" in result.undecided["tf_again"]
    assert [cell.status for cell in result.to_cells("m", "")] == ["passed", "undecided"]
    assert lockstep.check_model(module, backends=["tf_again"], functions="f").agrees
