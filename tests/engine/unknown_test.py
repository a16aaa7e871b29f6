"""What the referee cannot judge is undecided, and what it can judge around still fails."""

import dataclasses
import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
from lockstep.backends.registry import BackendSpec
from lockstep.engine import audit
from lockstep.engine.runners import Runners, SourceRunner
from lockstep.judge import limits, suspects
from lockstep.outcome import Failure, Outcome, Stage
from lockstep.settings import resolve
from lockstep.sources import opening
from lockstep.sources.tensorflow.ops import TfOp

CPU, F16, BF16, F32 = "iree_llvmcpu", np.float16, ml_dtypes.bfloat16, np.float32


def normal(dtype, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def spoiled(expression, name="faulty", **options):
    factory = f"{Path(__file__).with_name('spoiling.py')}:Spoiled"
    spec = BackendSpec(name, factory).with_settings(resolve())
    return spec.with_options(result=expression, **options)


def changed(result, backend, change):
    """The comparison, as if the backend's first result had been another. An audit is honest."""
    first, *rest = result.outcomes[backend].outputs
    outcome = Outcome((np.asarray(change(first)).astype(first.dtype), *rest))
    return dataclasses.replace(result, outcomes={**result.outcomes, backend: outcome})


def test_other_random_numbers_are_undecided_and_never_ties():
    def dropout(x, seed):
        return tf.nn.experimental.stateless_dropout(x, 0.5, seed)

    result = lockstep.compare_backends(dropout, np.ones(64, F32), np.int32([1, 2]), backends=[CPU])
    assert not result.agrees and not result.failed
    assert "StatelessRandomUniform" in result.undecided[CPU]
    assert "Pass the random values in as an argument" in str(result)
    with pytest.raises(lockstep.UndecidedError, match="is random"):
        result.assert_all_close()


@pytest.mark.parametrize(
    "fault", ["y.astype(float) * 1.02", "y if rest else y.astype(float) * 1.02"]
)
def test_the_ops_around_a_random_op_are_judged(fault):
    def function(x):
        return tf.tanh(x) + 0 * tf.random.uniform(x.shape, dtype=x.dtype)

    result = lockstep.compare_backends(function, normal(BF16, 64), backends=[CPU, spoiled(fault)])
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result


def test_a_fault_after_a_random_op_fails_and_an_honest_backend_is_undecided():
    def function(x):
        return tf.exp(x + tf.random.normal(x.shape))

    backends = ["tf_xla", spoiled("y * 1.001")]
    result = lockstep.compare_backends(function, normal(F32, 16), backends=backends)
    assert result.failed == {"faulty": "mismatch"} and [*result.undecided] == ["tf_xla"]
    assert 'On its own inputs, Exp "Exp"' in str(result)


def test_a_rare_draw_is_not_taken_for_a_fault():
    def function(x):
        return tf.where(tf.random.uniform([]) < 1e-6, 2 * x, x)

    result = lockstep.compare_backends(function, F32([1, 2]), backends=["tf_again"])
    result = changed(result, "tf_again", lambda y: 2 * y)
    assert not result.failed and "is random" in result.undecided["tf_again"]


def test_the_ops_around_a_lookup_table_are_judged():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def function(x, key):
        found = table.lookup(key)
        table.insert(key, found + 1)
        return tf.tanh(x), 0 * found

    result = lockstep.compare_backends(
        function, normal(BF16, 64), np.int64([3]), backends=["tf_again"]
    )
    count = table.lookup(np.int64([3]))
    assert not changed(result, "tf_again", lambda y: y.astype(float) * 1.02).agrees
    assert changed(result, "tf_again", lambda y: y.astype(float) * 1.5).failed
    assert table.lookup(np.int64([3])) == count


def test_the_ops_around_a_python_function_are_judged():
    def function(x):
        return tf.exp(tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape))

    result = lockstep.compare_backends(function, normal(F16, 64), backends=["tf_again"])
    assert not changed(result, "tf_again", lambda y: y * 1.003).agrees
    assert changed(result, "tf_again", lambda y: y * 1.5).failed


@pytest.mark.parametrize("dtype, factor", [(BF16, 1.02), (F16, 1.003), (F32, 1.00005)])
def test_out_of_time_nothing_that_could_matter_passes(dtype, factor):
    def judged(**options):
        result = lockstep.compare_backends(
            tf.tanh, normal(dtype, 64), backends=["tf_again"], **options
        )
        return changed(result, "tf_again", lambda y: y.astype(float) * factor)

    assert judged().failed
    late = judged(referee_timeout=1e-9)
    assert not late.agrees and not late.failed
    assert "--referee_timeout=1e-09. Raise that" in late.undecided["tf_again"]


def test_a_bug_in_the_referee_is_undecided(monkeypatch):
    monkeypatch.setattr("lockstep.judge.evidence.Evidence.against_yardstick", lambda *_: [][0])
    result = lockstep.compare_backends(tf.exp, F32([1, 2]), backends=[spoiled("y * 1.01")])
    assert "a bug in Lockstep (IndexError" in result.undecided["faulty"]


def test_an_audit_stops_before_it_holds_too_much(monkeypatch):
    ran = []
    monkeypatch.setattr(limits, "MAX_AUDIT_BYTES", 1000)
    run = TfOp.run
    monkeypatch.setattr(TfOp, "run", lambda op, x: ran.append(op) or run(op, x))

    def function(x):
        for _ in range(20):
            x = tf.tanh(x)
        return x

    result = lockstep.compare_backends(function, normal(F32, 100), backends=[CPU], audit=True)
    assert "intermediates take more than" in result.undecided[CPU]
    assert len(ran) == 3


def test_a_chaotic_result_that_only_fusion_changed_cannot_pass():
    def logistic(x):
        for _ in range(60):
            x = 3.9 * x * (1 - x)
        return x

    x, backends = np.linspace(0.1, 0.9, 32, dtype=F32), [CPU, spoiled("y if rest else y[::-1]")]
    result = lockstep.compare_backends(logistic, x, backends=backends)
    assert result.verdicts[CPU].agrees and not result.verdicts["faulty"].agrees, result


def count_of_large(x):
    return tf.reduce_sum(tf.cast(tf.exp(x) > 4, tf.int32))


def with_ties(count):
    return F32([*np.linspace(-1, 3, 30), *[np.log(4)] * count])


@pytest.fixture(params=["with an audit", "with none"])
def any_audit(request, monkeypatch):
    if request.param == "with none":
        monkeypatch.setattr(limits, "MAX_AUDIT_BYTES", 0)


@pytest.mark.parametrize("ties", [1, 3, 150])
def test_each_tie_in_a_count_excuses_a_difference_of_one(any_audit, ties):
    result = lockstep.compare_backends(count_of_large, with_ties(ties), backends=["tf_again"])
    sure = int(np.sum(np.exp(with_ties(0)) > 4))
    for count in {sure, sure + 1, sure + ties // 2, sure + ties}:
        assert changed(result, "tf_again", lambda _, n=count: n).agrees, count
    for count in (sure - 1, sure + ties + 1):
        wrong = changed(result, "tf_again", lambda _, n=count: n)
        assert wrong.failed or (ties > 3 and wrong.undecided), count
    assert changed(result, "tf_again", lambda y: y + 1000).failed


@pytest.mark.parametrize("added", [0, 3, 1000])
def test_one_tie_excuses_no_other_error_in_a_shipped_file(tmp_path, added):
    def module(function):
        own = tf.Module()
        own.f = tf.function(function, input_signature=[tf.TensorSpec([31])], autograph=False)
        return own

    shipped = module(lambda x: count_of_large(x) + added)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [shipped.f.get_concrete_function()], shipped
    )
    (file := tmp_path / "count.tflite").write_bytes(converter.convert())
    result = lockstep.check_model(module(count_of_large), candidate=file, inputs=[with_ties(1)])
    assert result.failed == ({"candidate": "mismatch"} if added else {}) and not result.undecided


def test_a_tie_excuses_no_float_between_its_two_results(any_audit):
    def function(x):
        return tf.where(tf.exp(x) > 4, 100.0, 0.0) + x

    result = lockstep.compare_backends(function, with_ties(1), backends=["tf_again"])
    last = np.arange(31) == 30
    for added, agrees in ((0, True), (100, True), (40, False), (100.01, False), (200, False)):
        own = changed(result, "tf_again", lambda y, n=added: np.where(last, np.log(4) + n, y))
        assert own.agrees == agrees and not own.undecided, own


def test_values_that_hang_on_one_tie_must_follow_it_together(any_audit):
    def function(x):
        return tf.one_hot(tf.argmax(tf.exp(x)), 3)

    result = lockstep.compare_backends(function, F32([1, 1, 0]), backends=["tf_again"])
    answers = [0, 1, 0], [0, 0, 0], [1, 1, 0], [0, 0, 1]
    agree = [changed(result, "tf_again", lambda _, y=y: y).agrees for y in answers]
    assert agree == [True, False, False, False]


@pytest.mark.parametrize("keys", [F32, np.int32])
def test_an_unstable_sort_may_put_equal_keys_in_any_order(keys):
    jax = pytest.importorskip("jax")
    x, backends = keys(np.arange(40) % 3), ["tf_xla", "jax", spoiled("np.roll(y, 1)")]
    unstable = jax.jit(lambda x: jax.numpy.argsort(x, stable=False))
    result = lockstep.compare_backends(unstable, x, backends=backends)
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result
    stable = lockstep.compare_backends(jax.jit(jax.numpy.argsort), x, backends=["tf_xla"])
    assert changed(stable, "tf_xla", lambda y: y[[1, 0, *range(2, 40)]]).failed


NEAR_TIE = F32([0, 1e-9, -3])


def best(x):
    return tf.argmax(tf.exp(x))


def self_equal(x):
    y = tf.exp(x)
    return tf.equal(y, y)


NEVER_RIGHT = {
    "float64 is NaN": (lambda x: tf.sqrt((x - 1e-9) - 1), F32([1, 2, 5]), lambda _: [1000, 1, 2]),
    "no boolean": (lambda x: tf.cast(tf.exp(x) > 4, tf.int32), with_ties(1)[-1:], lambda _: [1000]),
    "one index twice": (lambda x: tf.math.top_k(tf.exp(x), 2).indices, NEAR_TIE, lambda _: [0, 0]),
    "two winners": (lambda x: tf.one_hot(best(x), 3, 1, 0), NEAR_TIE, lambda _: [1, 1, 0]),
    "no winner": (lambda x: tf.one_hot(best(x), 3), NEAR_TIE, lambda _: [0, 0, 0]),
    "two rows mixed": (
        lambda x: tf.gather(F32([[1, 2], [3, 4], [5, 6]]), best(x)),
        NEAR_TIE,
        lambda _: [1, 4],
    ),
    "beside an ill-conditioned value": (
        lambda p: tf.math.log(1 - tf.sigmoid(p) + 1e-7),
        F32([1, 2, 30]),
        lambda y: y * 1.01,
    ),
    "a value against itself": (self_equal, normal(F32, 16), np.logical_not),
}


@pytest.mark.parametrize("function, x, change", NEVER_RIGHT.values(), ids=NEVER_RIGHT)
def test_no_rounding_and_no_tie_gives_this(any_audit, function, x, change):
    result = lockstep.compare_backends(function, x, backends=["tf_again"])
    wrong = changed(result, "tf_again", change)
    assert not wrong.agrees and "a bug in Lockstep" not in str(wrong), wrong


@pytest.mark.parametrize(
    "function, fault",
    [(lambda x: tf.floor(x * 2), "y - 1"), (lambda x: x + 1 > 3, "y | [0, 1, 0]")],
)
def test_a_decision_on_values_that_did_not_round_has_no_ties(function, fault):
    result = lockstep.compare_backends(function, F32([1, 2, 5]), backends=[spoiled(fault)])
    assert result.failed == {"faulty": "mismatch"}, result


def test_a_draw_that_matters_only_in_the_middle_of_its_range_is_still_random():
    def banded(x, seed):
        u = tf.random.stateless_uniform([], seed)
        return tf.where((u > 0.33) & (u < 0.67), 2 * x, x)

    result = lockstep.compare_backends(banded, F32([1, 2]), np.int32([1, 3]), backends=["tf_xla"])
    assert "is random" in result.undecided["tf_xla"]

    def one_in_many(x):
        return x * tf.cast(tf.random.uniform([], 0, 10**6, tf.int32, seed=1) == 3, tf.int32)

    result = lockstep.compare_backends(one_in_many, np.int32([1, 2]), backends=["tf_again"])
    assert changed(result, "tf_again", lambda _: [1, 2]).undecided


def test_a_tie_may_change_how_many_values_a_mask_picks():
    x = normal(F32, 64)
    result = lockstep.compare_backends(
        lambda x, t: tf.reduce_sum(tf.boolean_mask(x, tf.tanh(x) >= t)),
        x,
        tf.tanh(x).numpy(),
        backends=["onnxruntime"],
    )
    assert result.agrees, result


def test_a_result_with_another_shape_in_float64_is_judged_by_the_audit():
    x = normal(F32, 64)
    factory = f"{Path(__file__).with_name('spoiling.py')}:SpoiledOnnx"
    faulty = BackendSpec("faulty", factory).with_settings(resolve())
    result = lockstep.compare_backends(
        lambda x, t: tf.sigmoid(-9 * tf.abs(tf.boolean_mask(x, x * x >= t))),
        x,
        x * x,
        backends=["onnxruntime", faulty],
    )
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result
    assert result.verdicts["onnxruntime"].findings[0].ruling.check == "audit"
    assert "Sigmoid" in str(result)


def test_a_misspelt_quirk_is_refused():
    result = lockstep.compare_backends(
        tf.exp, F32([1]), backends=[spoiled("y", quirks=["narrow_prod"])]
    )
    assert result.failed == {"faulty": "unavailable"}
    assert "Did you mean 'narrow_products'" in str(result)


def test_a_quirk_excuses_only_the_backend_that_has_it():
    x = F32([-17, -15, -12, 0, 3])
    result = lockstep.compare_backends(tf.sigmoid, x, backends=["onnxruntime", spoiled("y + 6e-8")])
    assert result.failed == {"faulty": "mismatch"}, result
    assert "keeps few digits of a small result" in result.verdicts["onnxruntime"].notes[0]
    assert lockstep.compare_backends(tf.sigmoid, 2 * x.astype(float), backends=["onnxruntime"])
    declared = spoiled("y + 6e-8", quirks=["coarse_sigmoid"])
    assert lockstep.compare_backends(tf.sigmoid, x, backends=[declared]).agrees


def test_a_float16_sigmoid_may_be_zero_only_where_its_exp_overflows():
    flushed = spoiled("np.where(y < 6e-5, 0, y)")
    x = np.linspace(-17, -9.5, 16).astype(F16)
    result = lockstep.compare_backends(tf.sigmoid, x, backends=[CPU, "tf_xla", flushed])
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result
    assert "gives zero for a result below" in result.verdicts["tf_xla"].notes[0]
    assert lockstep.compare_backends(tf.nn.silu, x, backends=[CPU, "tf_xla"]).agrees


@pytest.mark.parametrize("function", [tf.sin, tf.cos, tf.tan])
def test_a_large_angle_may_be_rounded_while_its_sine_keeps_two_digits(function):
    backends = [CPU, spoiled("y * 1.02")]
    result = lockstep.compare_backends(function, 3e3 * normal(F32, 32), backends=backends)
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result
    assert "rounds a large angle" in result.verdicts[CPU].notes[0]
    assert lockstep.compare_backends(function, 3e7 * normal(F32, 32), backends=[CPU]).failed


def test_xla_may_compute_the_inputs_of_a_ranking_again():
    def ranked(x, bias):
        values, indices = tf.math.top_k(tf.nn.bias_add(tf.square(x), bias), 4)
        return values, tf.transpose(indices, [2, 0, 1, 3])

    x = np.random.default_rng(0).uniform(-4, 4, (3, 2, 3, 6)).astype(BF16)
    bias = np.array([-3.6875, -1.64844, 3.17188, 1.89062, -0.032959, -3.98438], BF16)
    backends = ["tf_xla", spoiled("y.astype(float) * 1.03", quirks=["recomputed_inputs"])]
    result = lockstep.compare_backends(ranked, x, bias, backends=backends, audit=True)
    assert result.failed == {"faulty": "mismatch"} and not result.undecided, result


def looped(x):
    return tf.while_loop(lambda n, _: n < 1, lambda n, y: (n + 1, tf.tanh(y)), (0, x))[1]


WRONG = {
    "a function": (tf.tanh, [normal(BF16, 64)], "y.astype(float) * 1.02"),
    "a narrow sum": (
        lambda a, b: tf.tanh(a @ b / 16),
        [normal(BF16, 4, 256), normal(BF16, 256, 8, seed=1)],
        "y.astype(float) * 1.02",
    ),
    "one sum": (tf.reduce_sum, [normal(F16, 4000)], "y * 1.004"),
    "a loop": (looped, [normal(F16, 8, 8)], "y * 1.005"),
    "a count": (count_of_large, [with_ties(1)], "y if rest else y + 2"),
    "a hidden op": (lambda x: tf.exp(x) + 1, [normal(F32, 8)], "y if rest else y * 1.0001"),
}


BREAKAGES = {
    "crash": "__import__('os').abort()",
    "timeout": "__import__('time').sleep(600)",
    "run": "1 / 0",
}


@pytest.mark.parametrize("stage", BREAKAGES)
def test_a_backend_that_breaks_during_its_audit_does_not_agree(stage):
    def function(x):
        return tf.exp(x) + 1

    faulty = spoiled(f"{BREAKAGES[stage]} if rest else y * 1.002")
    session = lockstep.Session(opening.model_of_function(function), [faulty])
    run = session.advance(session.model.bind("function", [normal(F16, 64)], {}))
    if stage == "timeout":
        impatient = dataclasses.replace(session.settings, backend_timeout=1)
        run = dataclasses.replace(run, runners=Runners(impatient, [faulty]))
    result = lockstep.Comparison.of(run)
    assert f"the audit needs fails ({stage}" in result.undecided["faulty"]


def bug(*_):
    raise ZeroDivisionError


class Saboteur:
    """Counts the steps of judging that run a program, and spoils one or all from there on."""

    def __init__(self, patch, step=-1, kind="", goes_on=False):
        self.steps = 0
        on_values, run_again, trace_call = (
            SourceRunner.on_values,
            Runners.run_again,
            audit.trace_call,
        )

        def is_spoiled():
            number, self.steps = self.steps, self.steps + 1
            return number == step or (goes_on and number > step)

        def in_worker(session, task, *args, **options):
            only_explains = task in (suspects.undefined_behaviour, suspects.beyond_float16)
            if only_explains or not is_spoiled():
                return on_values(session, task, *args, **options)
            return Failure(kind, "planted") if kind != "raise" else bug()

        def on_backend(session, call, backends):
            comparison = run_again(session, call, backends)
            if is_spoiled():
                comparison.outcomes[backends[0]] = (
                    Outcome(failure=Failure(kind, "planted")) if kind != "raise" else bug()
                )
            return comparison

        patch.setattr(SourceRunner, "on_values", in_worker)
        patch.setattr(Runners, "run_again", on_backend)
        patch.setattr(audit, "trace_call", lambda *a: bug() if is_spoiled() else trace_call(*a))


@pytest.mark.parametrize("function, args, fault", WRONG.values(), ids=WRONG)
def test_whichever_step_of_judging_breaks_a_wrong_backend_never_agrees(function, args, fault):
    result = lockstep.compare_backends(function, *args, backends=[spoiled(fault)])
    with pytest.MonkeyPatch.context() as patch:
        counter = Saboteur(patch)
        assert dataclasses.replace(result).failed == {"faulty": "mismatch"}

    def is_red(step, kind, goes_on=False, audits=False):
        with pytest.MonkeyPatch.context() as patch:
            Saboteur(patch, step, kind, goes_on)
            again = dataclasses.replace(result, audits=audits)
            return not again.agrees and bool(again.failed or again.undecided)

    kinds = Stage.TIMEOUT, Stage.RUN, Stage.CRASH, "raise"
    for step, kind in itertools.product(range(counter.steps), kinds):
        assert is_red(step, kind), (step, kind)

    @settings(max_examples=8)
    @given(st.integers(0, counter.steps), st.sampled_from(kinds), st.booleans())
    def from_any_step_on(step, kind, audits):
        assert is_red(step, kind, True, audits)

    from_any_step_on()
