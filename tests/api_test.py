"""The plain API, as docs/reference/api.md describes it."""

import collections
import functools
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends import registry
from lockstep.settings import resolve

GOOD, BAD = np.float32([1, 2]), np.float32([13, 2])
VM = "iree_interpreter"


def energy(x):
    return tf.abs(x * x)


def branching(x):
    if x[0] > 5:
        return -x
    return x


class Counter(tf.Module):
    def __init__(self):
        self.total = tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def __call__(self, x):
        return self.total.assign_add(x)

    def plain(self, x):
        return x + self.total


def test_a_result_has_the_functions_own_structure():
    pair = collections.namedtuple("Pair", "low high")

    def function(x, y):
        return {"sum": x + y["offset"], "ends": pair(tf.reduce_min(x), tf.reduce_max(x))}

    result = lockstep.compare_backends(function, GOOD, {"offset": BAD}, backends=[VM, "tflite"])
    assert result.agrees is True and result.failed == {}
    assert list(result.outputs) == ["tf", VM, "tflite"]
    assert result.outputs["tflite"]["sum"].tolist() == [14, 4]
    assert result.outputs[VM]["ends"].high == 2
    assert result.assert_all_close().assert_all_equal() is result
    assert "nothing to locate" in str(result.locate())


def test_a_real_bug_from_the_call_to_the_command_line(cli, tmp_path):
    result = lockstep.compare_backends(energy, np.int8([3, 14]), backends=f"{VM},iree_llvmcpu")
    assert not result and repr(result.failed) == "{'iree_interpreter': 'mismatch'}"
    assert result.signature(VM).kind == "value"
    with pytest.raises(lockstep.MismatchError, match=r"Disagreements with tf in energy\(x: i8"):
        result.assert_all_close()
    assert [op["type"] for op in result.locate().ops] == ["Mul", "Abs"]
    assert "return tf.abs(x * x)" in str(result.locate())
    assert not (tmp_path / "artifacts").exists()
    assert cli("locate", result.save(tmp_path / "bundle"))[0] == 1
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(lockstep.UsageError, match="in use"):
        result.save(tmp_path)
    assert (tmp_path / "mine.txt").exists()


def test_a_backends_failure_is_in_the_result():
    result = lockstep.compare_backends(lambda x: 2 * x, BAD, backends=["segfaults", "absent", VM])
    assert result.failed == {"segfaults": "crash", "absent": "unavailable"}
    assert result.outputs["segfaults"].stage == "crash"
    signature = result.signature("segfaults")
    assert (signature.signal, signature.frames[:2]) == ("SIGSEGV", ("string_at", "run"))
    with pytest.raises(lockstep.BackendError):
        result.assert_all_close()


def test_a_compilers_crash_is_signed_with_its_pass():
    result = lockstep.compare_backends(tf.matmul, np.ones([3, 0], "f4"), np.ones([0, 2], "f4"))
    signature = result.signature(VM)
    assert (signature.signal, signature.compiler_pass) == ("SIGFPE", "AnnotateDispatchesPass")
    assert len(signature.frames) == 3


def test_tolerances():
    def compare(**keywords):
        return lockstep.compare_backends(lambda x: 2 * x, BAD, backends=["scales"], **keywords)

    assert not compare().agrees and compare(rtol=0.01).agrees
    assert compare(tolerances=[lockstep.Tolerance(rtol=0.01, backend="scales")]).agrees
    compare().assert_all_close(rtol=0.01)
    with pytest.raises(lockstep.MismatchError):
        compare(rtol=0.01).assert_all_equal()


def test_what_proves_nothing_is_no_agreement():
    alone = lockstep.compare_backends(energy, GOOD, backends=["tf"])
    assert not alone.agrees
    with pytest.raises(lockstep.VerdictError, match="Nothing was compared"):
        alone.assert_all_close()
    with pytest.warns(UserWarning, match="all zeros"):
        lockstep.compare_backends(energy, 0 * GOOD).assert_all_close()
    assert not lockstep.compare_backends(energy, 0 * GOOD, strict=True).agrees


class Product(tf.keras.layers.Layer):
    def call(self, a, b=None):
        return tf.identity(a) if b is None else a * b


def keras_model():
    inputs = [tf.keras.Input([], name=name) for name in "ab"]
    return tf.keras.Model(inputs, tf.keras.layers.Subtract()(inputs))


@pytest.mark.parametrize(
    "make, args, expected",
    [
        (lambda: tf.function(energy), [BAD], [169, 4]),
        (lambda: tf.function(energy).get_concrete_function(tf.TensorSpec([2])), [BAD], [169, 4]),
        (lambda: functools.partial(tf.multiply, y=2.0), [BAD], [26, 4]),
        (lambda: tf.subtract, [BAD, GOOD], [12, 0]),
        (lambda: branching, [BAD], [-13, -2]),
        (Counter, [BAD], [13, 2]),
        (lambda: Counter().plain, [BAD], [13, 2]),
        (keras_model, [BAD, GOOD], [12, 0]),
        (lambda: tf.keras.layers.Dropout(0.5), [BAD], [13, 2]),
        (Product, [BAD, GOOD], [13, 4]),
        (keras_model, [np.float64(BAD), np.float64(GOOD)], [12, 0]),
    ],
    ids="tf.function concrete partial op autograph module method keras layer pair f64".split(),
)
def test_each_kind_of_function(make, args, expected):
    result = lockstep.compare_backends(make(), *args)
    assert result.agrees and result.outputs[VM].tolist() == expected


def dense():
    return tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(2)])


def test_a_keras_model_that_has_run_predict():
    model, x = dense(), np.float32([[1, 2, 3]])
    expected = model.predict(x, verbose=0)
    result = lockstep.Session(model, atol=1e-5).call("predict", x).assert_all_close()
    np.testing.assert_allclose(result.outputs[VM], expected, atol=1e-5)


def test_the_users_tables_and_seeded_random_ops_are_left_as_they_were():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def count(key):
        table.insert(key, table.lookup(key) + 1)
        return table.lookup(key)

    tf.random.set_seed(3)
    first = float(tf.random.normal([], seed=1))
    assert [lockstep.compare_backends(count, np.int64(5)).outputs["tf"] for _ in "ab"] == [1, 1]
    assert float(tf.random.normal([], seed=1)) != first


def test_the_reference_reads_files_from_the_current_folder(tmp_path, monkeypatch):
    lockstep.compare_backends(energy, GOOD)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "n.txt").write_text("7")
    result = lockstep.compare_backends(lambda: tf.strings.to_number(tf.io.read_file("n.txt")))
    assert result.outputs["tf"] == 7


def test_a_mismatch_can_be_sent_to_another_process():
    with pytest.raises(lockstep.MismatchError) as caught:
        lockstep.compare_backends(energy, np.int8([14])).assert_all_close()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_each_comparison_sees_the_variables_as_they_are_then():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False)])
    for weight in (1, 2):
        lockstep.compare_backends(model, BAD[None])
        model.set_weights([np.full([2, 1], weight)])
        result = lockstep.compare_backends(model, BAD[None], iree_weights="constant")
        assert result.outputs[VM].tolist() == [[15 * weight]]


def test_a_session_carries_each_backends_variables():
    module = Counter()
    with lockstep.Session(module, backends=["iree_llvmcpu"]) as session:
        session.call("__call__", GOOD).assert_all_close()
        assert session.call("__call__", x=GOOD).outputs["iree_llvmcpu"].tolist() == [2, 4]
        session.reset()
        assert session.call("__call__", GOOD).outputs["tf"].tolist() == [1, 2]
    assert module.total.numpy().tolist() == [0, 0]
    with pytest.raises(lockstep.UsageError, match="closed"):
        session.call("__call__", GOOD)


def test_the_usual_selection_applies(monkeypatch):
    monkeypatch.setenv("IREE_TEST_BACKENDS", "llvm_o3")
    assert list(lockstep.compare_backends(energy, GOOD).outputs) == ["tf", "llvm_o3"]
    result = lockstep.compare_backends(energy, GOOD, backends=["tf"], reference_backend=VM)
    assert list(result.outputs) == [VM, "tf"] and result.agrees


def test_options_are_values():
    plain = registry.spec_of("iree_llvmcpu", resolve())
    specs = [plain.with_options(iree_compile_flags=f"--iree-{f}") for f in ("opt-level=O1", "no")]
    assert specs[0] == plain.with_options(iree_compile_flags=["--iree-opt-level=O1"]) != plain
    results = [lockstep.compare_backends(energy, GOOD, backends=[spec]) for spec in specs]
    assert [result.failed for result in results] == [{}, {"iree_llvmcpu": "compile"}]


def test_a_notebook_shows_a_table_in_which_text_stays_text():
    result = lockstep.compare_backends(lambda x: {"<b>": 2 * x}, BAD, backends=["scales", VM])
    page = result._repr_html_()
    assert page.count("<tr>") == 4 and "FAILS: mismatch" in page and ">agrees<" in page
    assert "<b>" not in page and "&lt;b&gt;" in page


@pytest.mark.parametrize(
    "use, complaint",
    [
        (lambda: lockstep.compare_backends(energy, GOOD, backends=["tflight"]), "mean 'tflite'"),
        (lambda: lockstep.compare_backends(energy, GOOD, backends=[]), "names no backend"),
        (lambda: lockstep.compare_backends(energy, GOOD, backends=3), "backends="),
        (lambda: lockstep.compare_backends(energy, GOOD, backend=VM), "mean 'backends'"),
        (lambda: lockstep.compare_backends(energy, GOOD, backend_timeout=-1), "above zero"),
        (lambda: lockstep.compare_backends(energy), "cannot trace energy"),
        (lambda: lockstep.compare_backends("model"), "check_model"),
        (lambda: lockstep.compare_backends(energy, GOOD).assert_all_close(rtl=1), "mean 'rtol'"),
        (lambda: lockstep.compare_backends(energy, GOOD).signature("t"), "Unknown backend"),
        (lambda: lockstep.compare_backends(dense(), GOOD[None]), "expected axis -1"),
        (lambda: lockstep.Session(Counter()).call(energy, GOOD), "name of a function"),
        (lambda: lockstep.Session("folder"), "load_model"),
        (lambda: lockstep.Session(Counter()).call("plain", GOOD), "@tf.function"),
        (lambda: lockstep.check_model("no/such/model"), "There is no"),
        (lambda: lockstep.check_model(Counter(), input=[GOOD]), "mean 'inputs'"),
        (lambda: lockstep.check_model(Counter(), inputs=[]), "no sample"),
        (lambda: lockstep.check_model(Counter(), samples=0), "samples must be"),
        (lambda: lockstep.check_model(Counter(), inputs=[np.ones(3)]), "wrong shape"),
    ],
)
def test_bad_usage(use, complaint):
    with pytest.raises(lockstep.UsageError, match=complaint):
        use()


def test_check_model_with_a_candidate_and_samples_in_memory(tmp_path, cli):
    def saved(factor):
        module = tf.Module()
        module.f = tf.function(lambda x: x * factor, input_signature=[tf.TensorSpec([2], name="x")])
        tf.saved_model.save(module, str(folder := tmp_path / f"model{factor}"), module.f)
        converted = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
        (file := tmp_path / f"{factor}.tflite").write_bytes(converted)
        return folder, file

    (model, right), (_, wrong) = saved(2.0), saved(2.5)
    samples = [GOOD, {"x": BAD}, (GOOD,)]
    result = lockstep.check_model(model, candidate=right, inputs=iter(samples))
    assert result.agrees and result.table["f"]["candidate"].compared == 3
    assert GOOD.flags.writeable and "<table>" in result._repr_html_()
    result = lockstep.check_model(str(model), candidate=str(wrong), inputs=samples)
    assert result.failed == {"candidate": "mismatch"} and not result
    assert json.loads(json.dumps(result.to_json()))["passed"] is False
    with pytest.raises(lockstep.MismatchError, match="Inputs: sample 1"):
        result.assert_all_close()
    assert lockstep.check_model(Counter(), backends=[VM], range={"x": (1, 2)}, seed=0).agrees
