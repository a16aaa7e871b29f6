"""The checks, on a program of one op whose runs are made with NumPy alone."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.compare.verdict import Answer
from lockstep.ir import rules
from lockstep.judge import checks, limits, quirks
from lockstep.judge.case import Audited, Case
from lockstep.judge.evidence import CannotAudit, CannotJudge, Cause, Evidence, Exact
from lockstep.judge.fusion import Fusion
from lockstep.judge.noise import Noise
from lockstep.judge.op_checks import OpCase, OpReport
from lockstep.judge.outputs import TOO_SMALL_TO_MATTER

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
PASS, FAIL, UNKNOWN = Answer.PASS, Answer.FAIL, Answer.UNKNOWN
X = np.random.default_rng(0).standard_normal(256)


class OneOp:
    """The `Runs` of `function(x)`. Those named in `broken` run out of time."""

    def __init__(self, dtype, function=np.tanh, rule=rules.ELEMENTWISE, x=X, causes=(), broken=()):
        self.dtype, self.rule, self.causes, self.broken = np.dtype(dtype), rule, causes, broken
        x = x.astype(dtype).astype(float)
        self.use = rules.Use([x], function(x))

    def _needs(self, name):
        if name in self.broken:
            raise CannotJudge(f"no time for {name}", is_final=False)

    @property
    def expected(self):
        self._needs("expected")
        return {"out": self.use.result.astype(self.dtype)}

    @property
    def exact(self):
        self._needs("exact")
        ops = frozenset({(self.rule, self.dtype.name)})
        return Exact(
            {"out": self.use.result}, {"out": dict.fromkeys(self.causes, "op")}, {}, 1, ops
        )

    def _errors(self, kernels, runs):
        y, error = self.use.result, self.rule.error(self.use)
        if kernels.poorest:
            roundoff = ml_dtypes.finfo(self.dtype).eps.astype(float) / 2
            lost = quirks.loss_of(kernels.quirks, self.rule, self.dtype.name, self.use, roundoff)
        error = error + lost / roundoff if kernels.poorest else error * limits.TYPICAL_SHARE
        return np.array([Noise(n, kernels).add(y, error, self.dtype) - y for n in range(runs)])

    def typical(self, kernels):
        self._needs("typical")
        errors, y = self._errors(kernels, limits.TYPICAL_RUNS), self.use.result
        slopes = errors @ y / (y @ y)
        return {"out": np.sqrt(np.mean(errors**2, 0))}, {"out": np.sqrt(np.mean(slopes**2))}

    def worst(self, kernels, runs):
        self._needs("worst")
        return {"out": np.abs(self._errors(kernels, runs)).max(0)}

    def describe(self, op):
        return f'Draw "{op}"'


def op_report(runs, actual, own_quirks=()):
    evidence = Evidence(runs, "out")
    return OpCase("Op", runs.rule, evidence, lambda: runs.use, None, own_quirks, "tf").judge(actual)


def ruling(runs, actual, audited=None, report=None, error=None, own_quirks=()):
    """The audit's program gives `audited`, which by default is the same as `actual`."""
    actual = np.asarray(actual).astype(runs.dtype)
    audited = actual if audited is None else np.asarray(audited).astype(runs.dtype)

    def audit(_):
        if error:
            raise error
        runs._needs("audit")
        reports = [("Op", report or op_report(runs, audited, own_quirks))]
        return Audited(audited, reports, lambda: -1, lambda: 0.0)

    return checks.rule_on(Case(Evidence(runs, "out"), actual, "tf", audit, own_quirks))


def with_steps(runs, steps):
    """The right result, with each value moved by up to this many representable values."""
    right = runs.expected["out"]
    moves = np.random.default_rng(1).integers(-steps, steps + 1, right.size)
    return (right.view(f"i{right.itemsize}") + moves.astype(f"i{right.itemsize}")).view(right.dtype)


@pytest.mark.filterwarnings("error")
def test_an_infinity_on_both_sides_prints_no_warning():
    runs = OneOp(F32, lambda x: np.where(x > 2, np.inf, x))
    evidence = Evidence(runs, "out")
    assert evidence.against_yardstick(evidence.expected, evidence.expected).passes


@pytest.mark.parametrize(
    ("attrs", "axis"),
    [({"data_format": b"NHWC"}, 3), ({"data_format": b"NCHW"}, 1), ({"feature_index": 2}, 2)],
)
def test_a_batch_norm_rounds_at_the_size_of_the_terms_that_cancel(attrs, axis):
    def spread(values):
        return np.moveaxis(np.asarray(values).reshape(1, 1, 1, -1), -1, axis)

    scale, offset, mean, variance = F32([[1, 2, 3, 4], [0, 1, 0, 0], [3e3, 0, 40, -900], [3] * 4])
    x = X.reshape(4, 4, 4, 4).astype(F32) + spread(mean)
    factor = scale / np.sqrt(variance.astype(float))
    runs = OneOp(F32, rule=rules.BATCH_NORM)
    inputs = [value.astype(float) for value in (x, scale, offset, mean, variance)]
    exact = (inputs[0] - spread(mean)) * spread(factor) + spread(offset)
    runs.use = rules.Use(inputs, exact, {"epsilon": 0, **attrs})
    folded = x * spread(F32(factor)) + spread(offset - mean * F32(factor))
    assert not op_report(runs, folded).fault
    assert op_report(runs, F32(exact + spread([0, 1e-3, 0, 0]))).fault


def test_a_quirks_loss_may_differ_between_the_fused_and_the_audited_result():
    runs = OneOp(F32, lambda x: 1 / (1 + np.exp(-x)), rules.SIGMOID, np.float64([-12, -13, -9]))
    evidence, y = Evidence(runs, "out"), runs.use.result
    audited, fused = (F32(y + np.array([error, 0, 0])) for error in (2e-8, -8e-8))
    coarse = quirks.of_backend("onnxruntime")
    assert Fusion(evidence, audited, coarse, True).judge(fused).answer is PASS
    assert Fusion(evidence, audited, coarse, True).judge(F32(y * 1.02)).answer is FAIL
    assert Fusion(evidence, audited, (), True).judge(fused).answer is FAIL


def test_each_check_answers_under_its_own_name():
    runs = OneOp(F32)
    y = runs.use.result
    one_wrong = np.where(np.arange(y.size) == 3, y * 1.00005, y)
    found = [
        ruling(runs, y),
        ruling(OneOp(np.int32, np.rint), np.rint(X) + 1),
        ruling(runs, y * 1.01),
        ruling(runs, with_steps(runs, 40)),
        ruling(runs, one_wrong),
        ruling(runs, one_wrong, error=CannotAudit("no")),
    ]
    assert [(r.check, r.answer) for r in found] == [
        ("equal", PASS),
        ("exact", FAIL),
        ("far off", FAIL),
        ("audit", FAIL),
        ("audit", FAIL),
        ("poorest kernel", FAIL),
    ]


def test_an_honest_kernel_that_rounds_twice_passes():
    runs = OneOp(F16)
    assert ruling(runs, runs.use.result.astype(F32).astype(F16)).answer is PASS
    found = ruling(runs, with_steps(runs, 1))
    assert found.answer is PASS and "rounds to float16 several times" in found.notes[0]


@given(
    st.sampled_from([(BF16, 1.02), (F16, 1.003), (F32, 1.0001)]),
    st.sets(st.sampled_from(["expected", "exact", "typical", "worst", "audit"])),
    st.sampled_from([None, CannotAudit("refused"), CannotAudit("crashed", is_final=False)]),
    st.booleans(),
)
def test_a_wrong_result_never_passes_whatever_evidence_is_missing(fault, broken, error, is_hidden):
    runs = OneOp(fault[0], broken=broken)
    y = runs.use.result
    found = ruling(runs, y * fault[1], y if is_hidden else None, error=error)
    assert found.answer is not PASS
    assert found.answer is FAIL or found.reason.endswith(".")
    assert found.answer is FAIL or broken or error


def test_a_few_values_may_be_visibly_off_only_if_an_honest_result_is_as_far_off():
    runs = OneOp(F32)
    evidence, y = Evidence(runs, "out"), runs.use.result
    honest, own = (y + 0.004 * np.random.default_rng(n).standard_normal(y.size) for n in (1, 2))
    near_zero = np.argsort(np.abs(y))[:2]
    own[near_zero[0]] += 0.09
    assert evidence.is_visibly_off(own, y) and not evidence.errs_like(own, honest)
    honest[near_zero[1]] += 0.08
    assert evidence.errs_like(own, honest)
    assert not evidence.errs_like(y[::-1], -y)


def test_a_fused_result_may_be_as_noisy_as_the_poor_kernels_that_the_audit_found():
    runs = OneOp(F16)
    evidence, y = Evidence(runs, "out"), runs.use.result
    signs, step = np.where(np.arange(y.size) % 2, 1, -1), 2 * evidence.deviation(slice(None), y)
    audited, actual = (y + step * signs).astype(F16), (y - step * signs).astype(F16)
    at = np.abs(y - 0.6).argmin()
    actual[at] = y[at] + 7 * step[at]

    def answer(actual, is_imprecise):
        return Fusion(evidence, audited, (), is_imprecise).judge(actual).answer

    assert [answer(actual, True), answer(actual, False)] == [PASS, FAIL]
    assert answer(actual * F16(1.004), True) is FAIL


def test_a_large_model_may_be_as_noisy_as_its_audit_if_that_is_small_beside_the_whole(monkeypatch):
    runs, noise = OneOp(BF16), np.random.default_rng(1).standard_normal((2, X.size))
    evidence, y = Evidence(runs, "out"), runs.use.result

    def share(own, theirs):
        return evidence.errs_like_as_a_whole(y + own * noise[0], y + theirs * noise[1])

    assert not share(0.015, 0.015)
    monkeypatch.setattr(Evidence, "is_large", True)
    assert 0.03 < share(0.015, 0.015) <= limits.BLUNT
    assert not share(0.015, 0.005) and not share(0.05, 0.05)


def test_an_op_that_could_not_be_judged_does_not_count_as_clean():
    runs = OneOp(F16)
    found = ruling(runs, with_steps(runs, 1), report=OpReport(unknown="it timed out."))
    assert (found.answer, found.reason) == (UNKNOWN, "it timed out.")


@pytest.mark.parametrize("cause", [Cause.SEEDED_DRAW, Cause.FRESH_DRAW])
@pytest.mark.parametrize("error", [None, CannotAudit("refused")])
def test_a_result_that_follows_other_random_numbers_is_unknown(cause, error):
    runs = OneOp(F32, causes=[cause])
    found = ruling(runs, -runs.use.result, report=OpReport(drew='Draw "op"'), error=error)
    assert found.answer is UNKNOWN and 'Draw "op" is random' in found.reason


def test_an_op_with_no_rule_fails_only_on_a_gross_error():
    runs = OneOp(F32, rule=rules.UNLISTED, causes=[Cause.NO_BOUND])
    answers = [ruling(runs, runs.use.result * (1 + e)).answer for e in (2e-7, 2e-4, 2e-2)]
    assert answers == [PASS, UNKNOWN, FAIL]


def test_a_quirk_is_for_its_own_backend_op_and_type_and_says_so():
    runs = OneOp(F32, lambda x: 1 / (1 + np.exp(-x)), rules.SIGMOID, X * 8)
    actual = (runs.use.result + 8e-8).astype(F32)
    assert (
        "keeps few digits" in op_report(runs, actual, quirks.of_backend("onnxruntime")).imprecise[1]
    )
    assert not op_report(runs, actual, quirks.of_backend("", ["coarse_sigmoid"])).fault
    assert op_report(runs, actual, quirks.of_backend("tflite")).fault
    assert op_report(runs, actual * F32(1.001), quirks.of_backend("onnxruntime")).fault
    runs.rule = rules.ELEMENTWISE
    assert op_report(runs, actual, quirks.of_backend("onnxruntime")).fault


def test_a_rule_is_the_same_rule_in_another_process():
    assert pickle.loads(pickle.dumps({rules.SVD, rules.EIGH})) == {rules.SVD, rules.EIGH}


def test_the_manual_has_every_check_in_order_and_every_quirk():
    docs = Path(__file__).parents[2] / "docs"
    verdicts = (docs / "concepts/verdicts.md").read_text()
    listed = re.findall(r"^\d+\. \*\*(.+?)\.\*\*", verdicts, re.MULTILINE)
    names = [check.__name__.replace("_", " ") for check in checks.CHECKS]
    assert [name.lower() for name in listed] == [*names, TOO_SMALL_TO_MATTER]
    page = (docs / "reference/referee.md").read_text()
    assert all(f"`{quirk.name}`" in page and quirk.measured for quirk in quirks.QUIRKS)


def test_the_referee_imports_no_framework():
    code = "import sys, lockstep.judge.checks; print(*{m.partition('.')[0] for m in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "jax", "jaxlib", "iree", "scipy"} & {*loaded}
