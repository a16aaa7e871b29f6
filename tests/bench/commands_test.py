"""`lockstep bench` and `lockstep gate`. No test here depends on how fast the machine is: where a
time matters, a planted backend moves its worker's clock forward by far more than any noise."""

import importlib.metadata
import json
import sys

import pytest

from lockstep.bench import environments

PLUGIN = """
import time
from lockstep.backends import Executable, Stage, StageError
from lockstep.backends.iree import Interpreter

skipped, real_clock = 0, time.perf_counter
time.perf_counter = lambda: skipped + real_clock() / 1e6

class Planted(Interpreter):
    defaults = {**Interpreter.defaults, "fault": ""}

    def compile(self, program):
        if self.options["fault"] == "refuses":
            raise StageError(Stage.COMPILE, "not today")
        return Wrapped(super().compile(program), self.options["fault"])

class Wrapped(Executable):
    def __init__(self, honest, fault):
        self.honest, self.fault, self.count = honest, fault, 0

    def run(self, inputs):
        (value,) = (v.copy() for v in self.honest.run(inputs))
        wrong = {"wrong": value.size, "nearly": 1, "tires": self.count}.get(self.fault, 0)
        value.reshape(-1)[:wrong] = value.reshape(-1)[:wrong] == 0
        if value.dtype == "float32" and self.fault in ("off", "far_off"):
            value *= 1.001 if self.fault == "off" else 1.5
        return [value]

    def prepare(self, inputs):
        def run():
            global skipped
            self.count += 1
            assert self.fault != "raises"
            erratic = 3 if self.count % 8 < 4 else 60
            skipped += {"slow": 80, "erratic": erratic}.get(self.fault, 15) / 1000
        return run
"""
FAULTS = "steady", "slow", "erratic", "wrong", "nearly", "tires", "raises", "refuses"
FAULTS += "off", "far_off"


@pytest.fixture
def planted(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    table = '[backends.{0}]\nclass = "plugin.py:Planted"\nfault = "{0}"\n'
    (tmp_path / "lockstep.toml").write_text("".join(map(table.format, FAULTS)))
    monkeypatch.setattr("lockstep.settings._START", tmp_path)


@pytest.fixture
def gate(cli, planted):
    def run(baseline, candidate, *more):
        sides = f"--baseline={baseline}", f"--candidate={candidate}"
        code, out, errors = cli("gate", *sides, "--ops=tile", "--seconds=0", "--json", *more)
        assert out, errors
        data = json.loads(out)
        failed = {cell["stage"] for cell in data["cells"] if cell["status"] == "failed"}
        (row,) = data["gate"]["benchmarks"]
        return code, failed, row["verdict"], len(row.get("attempts", ()))

    return run


@pytest.mark.slow
def test_a_slowdown_is_measured_again_and_a_speedup_is_not(gate):
    assert gate("steady", "slow") == (1, set(), "slower", 2)
    assert gate("slow", "steady") == (0, set(), "ok", 1)


@pytest.mark.slow
def test_too_noisy_is_its_own_answer(gate):
    assert gate("steady", "erratic", "--retries=1") == (3, set(), "too noisy", 2)


@pytest.mark.slow
def test_new_failures_fail_and_old_ones_do_not(gate):
    assert gate("steady", "wrong") == (1, {"mismatch"}, "not timed", 0)
    assert gate("steady", "refuses") == (1, {"compile"}, "not timed", 0)
    assert gate("refuses", "steady") == (0, set(), "not timed", 0)


@pytest.mark.slow
def test_a_wrong_baseline_does_not_excuse_a_worse_candidate(gate):
    assert gate("nearly", "wrong")[:2] == (1, {"mismatch"})
    assert gate("nearly", "nearly")[:2] == (3, set())


@pytest.mark.slow
def test_a_candidate_that_breaks_while_it_is_timed(gate):
    assert gate("steady", "tires")[:3] == (1, {"mismatch"}, "not timed")
    assert gate("steady", "raises")[:3] == (1, {"run"}, "not timed")


def test_a_larger_error_in_the_same_values_is_a_new_failure(gate):
    assert gate("off", "far_off")[:2] == (1, {"mismatch"})


def test_an_old_failure_says_that_the_baseline_has_it(cli, planted):
    sides = "--baseline=refuses", "--candidate=refuses"
    cells = json.loads(cli("gate", *sides, "--ops=tile", "--json")[1])["cells"]
    said = {(c["message"], c["error"]) for c in cells if c["backend"] == "candidate"}
    assert said == {("The baseline fails too (compile), so this failure is not new.", "not today")}


def test_another_python_brings_its_own_compiler(cli, planted, tmp_path):
    (old := tmp_path / "old-compile").write_text("#!/bin/sh\nexit 1")
    old.chmod(0o755)
    sides = "--baseline=steady", f"--candidate=python:{sys.executable}", f"--iree_compile={old}"
    data = json.loads(cli("gate", *sides, "--ops=fill", "--json")[1])
    assert [str(old) in data["backends"][side] for side in ("baseline", "candidate")] == [
        True,
        False,
    ]


def test_the_gate_cannot_pass_when_nothing_gave_a_result(gate):
    assert gate("refuses", "refuses") == (3, set(), "not timed", 0)


def test_a_side_may_be_another_python(gate, cli):
    assert gate("slow", f"python:{sys.prefix}", "--backend=steady") == (0, set(), "ok", 1)
    code, _, errors = cli("gate", "--baseline=steady", "--candidate=python:/no/such")
    assert (code, "/no/such is not a Python" in errors) == (2, True)


@pytest.mark.slow
def test_a_pip_side_that_cannot_be_installed(cli, tmp_path):
    (wheel := tmp_path / "broken-1-py3-none-any.whl").write_text("no zip")
    arguments = "--baseline=iree_llvmcpu", f"--candidate=pip:--no-index {wheel}"
    code, _, errors = cli("gate", *arguments)
    assert (code, "Cannot install" in errors) == (2, True), errors
    assert not list(importlib.metadata.distributions(name="broken"))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("a==1,b==2", ["a==1", "b==2"]),
        ("a >= 1,<2  b[x,y]", ["a>=1,<2", "b[x,y]"]),
        ("--pre -f dist a", ["--pre", "-f", "dist", "a"]),
    ],
)
def test_requirements_are_split(typed, expected):
    assert environments.split(typed) == expected


def bench(cli, *arguments):
    code, out, errors = cli("bench", *arguments, "--seconds=0", "--json")
    assert out, errors
    return code, {(row["name"], row["backend"]): row for row in json.loads(out)["benchmarks"]}


def test_bench_times_only_right_results(cli, planted, tmp_path):
    saved = tmp_path / "bench.json"
    code, rows = bench(cli, "--ops=tile", "--target_backends=slow,wrong", "--results", saved)
    assert code == 1
    assert json.loads(saved.read_text())["format_version"] == 1
    assert rows["tile", "wrong"]["status"] == "mismatch"
    assert "median_seconds" not in rows["tile", "wrong"]
    low, high = rows["tile", "slow"]["interval_seconds"]
    assert 0.0799 <= low <= rows["tile", "slow"]["median_seconds"] <= high


@pytest.mark.parametrize(
    ("target", "name"),
    [("first_test.py", "dense.predict(x: f32[8,16])"), ("first_test.py:Dense", "predict")],
)
def test_bench_takes_a_test_file_or_a_model(cli, root, target, name):
    backends = ["tf", "iree_llvmcpu", "tflite"]
    code, rows = bench(cli, root / "examples" / target, f"--target_backends={','.join(backends)}")
    assert (code, list(rows)) == (0, [(name, backend) for backend in backends])
    assert all(row["median_seconds"] > 0 for row in rows.values())
    assert rows[name, "tflite"]["compile_seconds"] > 0


def test_list_ops(cli):
    lines = cli("bench", "--list_ops")[1].splitlines()
    assert len(lines) == len(set(lines)) >= 200
    assert {"matmul", "add"} <= set(lines)


@pytest.mark.slow
def test_a_gates_bundle_replays_under_the_tolerances_that_it_was_judged_by(cli, planted, tmp_path):
    config = tmp_path / "lockstep.toml"
    original = config.read_text()
    config.write_text(f"{original}[[tolerances]]\natol = 0\nrtol = 0\n")
    sides = "--baseline=tf", "--candidate=iree_llvmcpu"
    code, out, _ = cli("gate", *sides, "--ops=erf", "--seconds=0", "--retries=0", "--json")
    bundle = next(
        c["bundle"]
        for c in json.loads(out)["cells"]
        if "/float32/odd" in c["test"] and "bundle" in c
    )
    config.write_text(original)
    assert (code, cli("replay", bundle)[0]) == (1, 1)


def test_a_result_that_cannot_be_judged_exits_3_and_is_not_timed(cli, gate):
    no_time = "--referee_timeout=1e-9"
    assert gate("steady", "off", no_time) == (3, set(), "not timed", 0)
    code, rows = bench(cli, "--ops=tile", "--target_backends=off", no_time)
    assert (code, rows["tile", "off"]["status"]) == (3, "undecided")
    assert "median_seconds" not in rows["tile", "off"]
