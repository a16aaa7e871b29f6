"""Large weights, the memory limit, and the audit of a deep model."""

import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper

import lockstep
from lockstep import store
from lockstep.backends import client, memory
from lockstep.backends.registry import BackendSpec, Options
from lockstep.check import input_roles
from lockstep.engine import source_worker
from lockstep.engine.evaluation import Budget, Evaluation
from lockstep.errors import UsageError
from lockstep.ir import parts
from lockstep.ir.trace import trace_call
from lockstep.judge import evidence, float64, limits
from lockstep.judge.noise import Kernels
from lockstep.settings import resolve
from lockstep.settings.options import OPTIONS


def save_dense(path, layers, width, dequantises=False):
    random, first, nodes, held = np.random.default_rng(0), [], [], []
    for n in range(layers):
        weight = random.uniform(-1, 1, [width, width]).astype("f") / np.float32(width**0.5)
        held.append(numpy_helper.from_array(weight.astype("e" if dequantises else "f"), f"w{n}"))
        first += [helper.make_node("Cast", [f"w{n}"], [f"wide{n}"], to=1)] * dequantises
        nodes += [
            helper.make_node(
                "MatMul", [f"x{n}", f"{'wide' if dequantises else 'w'}{n}"], [f"product{n}"]
            ),
            helper.make_node("Tanh", [f"product{n}"], [f"tanh{n}"]),
            helper.make_node("Mul", [f"tanh{n}", f"tanh{n}"], [f"square{n}"]),
            helper.make_node("Sub", [f"x{n}", f"square{n}"], [f"x{n + 1}"]),
        ]
    sides = ([helper.make_tensor_value_info(f"x{n}", 1, [32, width])] for n in (0, layers))
    graph = helper.make_graph(first + nodes, "dense", *sides, held)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path
    )
    return path


def inputs(width):
    return np.random.default_rng(1).standard_normal([32, width], np.float32)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """40 MB of weights."""
    return save_dense(tmp_path_factory.mktemp("wide") / "wide.onnx", 10, 1000)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """120 ops."""
    return save_dense(tmp_path_factory.mktemp("deep") / "deep.onnx", 30, 160)


def plugin(name, file, **options):
    factory = f"{Path(__file__).parents[1]}/{file}"
    return BackendSpec(name, factory, options=Options(options)).with_settings(resolve())


def greedy(name="greedy", **options):
    return plugin(name, "engine/greedy.py:Greedy", **options)


def call(path, width, backends, **settings):
    with lockstep.Session(lockstep.load_model(path), backends, **settings) as session:
        return session.call("predict", inputs(width))


@pytest.mark.parametrize("dequantises", [False, True])
def test_float64_widens_one_weight_at_a_time_and_gives_the_same(tmp_path, monkeypatch, dequantises):
    model = lockstep.load_model(save_dense(tmp_path / "m.onnx", 20, 1000, dequantises))
    binding = model.bind("m", [inputs(1000)], {})
    values = binding.program.values(binding.args, binding.initial)
    tracemalloc.start()
    streamed = float64.exact(binding.program, values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 8e6
    monkeypatch.setattr(limits, "HELD_WEIGHTS", 1 << 40)
    (held,) = float64.exact(binding.program, values).results.values()
    assert held.dtype == np.float64 and np.array_equal(*streamed.results.values(), held)


def test_large_weights_stay_out_of_the_text_that_iree_is_given(wide):
    result = call(wide, 1000, ["iree_llvmcpu"], iree_weights="constant")
    assert result.agrees, result
    assert "large weights are arguments" in result.routes["iree_llvmcpu"]
    assert len(result.runners["iree_llvmcpu"].made_plan(result.call).program.template) < 100_000


def test_bundles_share_their_weights_and_each_is_whole(wide, tmp_path, cli):
    result = call(wide, 1000, [plugin("bad", "onnx/spoiled_onnx.py:Scaling", op="Tanh")])
    first, second = (result.save(tmp_path / name) for name in "ab")
    weights = [file for file in (second / "arrays").iterdir() if file.stat().st_size > 1e6]
    assert len(weights) == 10
    assert all(file.samefile(first / "arrays" / file.name) for file in weights)
    subprocess.run(["cp", "-r", second, tmp_path / "sent"], check=True)
    subprocess.run(["rm", "-r", first, second], check=True)
    assert cli("replay", tmp_path / "sent")[0] == 1


def test_a_loaded_saved_model_holds_one_copy_and_can_still_be_trained(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(weight := inputs(4000))
    module.f = tf.function(lambda x: x * module.w, [tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path), module.f)
    loaded = lockstep.load_model(tmp_path)
    stored = loaded.loaded.w.read_value()._numpy()
    assert store.place_of(stored)
    loaded.loaded.w.assign_add(np.ones_like(weight))
    assert np.array_equal(loaded.f(np.float32(1)), weight + 1) and np.array_equal(stored, weight)


def limit(more):
    """What this process and its workers use now, with none of them idle, and this many bytes."""
    for own in list(client._connections):
        own.stop_if_idle()
    return f"{(client.room(None).used + more) / 1e6:.0f}MB"


def test_a_call_that_cannot_fit_is_refused_before_it_is_compiled(wide):
    spec = greedy(copies=1000.0)
    with pytest.raises(UsageError, match=r"predict on greedy needs about 4\d\.\d GB.* is 20\.0 GB"):
        call(wide, 1000, [spec], memory_limit="20GB")
    assert not client.client_for(spec).compiled
    with pytest.raises(UsageError, match="this machine has room for"):
        call(wide, 1000, [greedy(copies=1e6)])


def test_a_file_that_cannot_be_opened_within_the_limit_is_refused(wide, cli):
    status, _, errors = cli("check", wide, "--memory_limit=50MB")
    assert status == 2 and "Opening" in errors and "--memory_limit is 50.0 MB" in errors


def test_backends_that_do_not_fit_together_take_turns(wide):
    specs = [greedy(name, copies=100.0) for name in ("first", "second")]
    assert call(wide, 1000, specs, memory_limit=limit(6e9)).agrees
    assert [bool(client.client_for(spec).pid) for spec in specs] == [False, True]
    assert call(wide, 1000, specs, memory_limit=limit(12e9)).agrees
    assert all(client.client_for(spec).pid for spec in specs)


@pytest.mark.slow
def test_backends_that_outgrow_the_limit_run_again_alone_or_are_stopped(deep):
    specs = [greedy(name, megabytes=1200) for name in ("first", "second")]
    assert call(deep, 160, specs, rtol=1e-3, atol=1e-3, memory_limit=limit(2.3e9)).agrees
    result = call(deep, 160, specs[:1], memory_limit=limit(0.9e9))
    assert result.failed == {"first": "unavailable"}
    assert "stopped while compiling, as the run went past --memory_limit" in str(result)


def test_memory_that_other_programs_have_taken_is_no_crash(deep, monkeypatch):
    monkeypatch.setattr(memory, "free_in_containers", lambda: [0])
    assert call(deep, 160, [greedy(megabytes=300)], rtol=1).failed == {"greedy": "unavailable"}


@pytest.mark.parametrize(
    ("line", "folder", "names", "prefix"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/docker/1",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_a_containers_limit_is_found_in_any_group_above(tmp_path, line, folder, names, prefix):
    (groups := tmp_path / "groups").write_text(f"2:cpu:/\n{line}\n")
    (own := tmp_path / folder).mkdir()
    (own / "memory.stat").write_text(
        f"anon 500\n{prefix}active_file 30\n{prefix}inactive_file 70\n"
    )
    (own / names[1]).write_text("600\n")
    for text, expected in (("1000\n", [500]), ("max\n", [])):
        (own / names[0]).write_text(text)
        assert list(memory.free_in_containers(groups, tmp_path)) == expected


def test_a_memory_limit_needs_its_unit():
    read = OPTIONS["memory_limit"].read
    assert [read(own, Path(), "") for own in ("16GB", " 1.5 g", "512MiB")] == [16e9, 1.5e9, 2**29]
    for typed in (16, "0GB", "-1GB", "much", "16kB"):
        with pytest.raises(UsageError, match="such as 16GB"):
            read(typed, Path(), "")


def test_repeated_layers_are_found_and_hand_on_one_value(deep):
    binding = lockstep.load_model(deep).bind("m", [inputs(160)], {})
    steps = trace_call(binding.program, binding.program.values(binding.args, binding.initial)).steps
    layers = parts.by_layer(steps)
    assert [[step.op.type for step in own] for own in layers] == [
        ["MatMul", "Tanh", "Mul", "Sub"]
    ] * 30
    assert parts.by_layer(steps[:7]) == [steps[:7]]
    assert [*map(len, parts.by_size(steps[:7], 3 * 32 * 160 * 4))] == [3, 3, 1]


def test_the_search_for_indices_ends_at_their_last_use(tmp_path):
    """The last op would fail, if it were run."""
    text = """<ir_version: 10, opset_import: ["" : 18]> main (int64[2] ids) => (float[1, 2] y)
        <float[5, 2] table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, int64 one = {1}, float[1] ten = {10}> {
        next = Add(ids, one) rows = Gather(table, next) most = ReduceMax<keepdims = 0>(rows)
        far = Add(most, ten) beyond = Cast<to = 7>(far) y = Gather(rows, beyond) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "lookup.onnx")
    binding = lockstep.load_model(path).signature("predict")
    values = binding.program.values([np.int64([0, 1])], binding.initial)
    (found,) = input_roles.find_roles(binding.program, values).indices.values()
    assert (found.low, found.high) == (0, 3)


def test_two_threads_find_evidence_at_once():
    class Meeting:
        both = threading.Barrier(2, timeout=60)

        @evidence.found_once
        def place(self):
            return self.both.wait()

    other = source_worker.in_background(lambda: Meeting().place)
    assert {Meeting().place, other.result()} == {0, 1}


def test_more_simulated_runs_go_on_from_the_earlier_ones(deep):
    run = lockstep.compare_backends(lockstep.load_model(deep), inputs(160))
    found = []
    for counts in ((2, 6), (6,)):
        (budget := Budget(600)).begin("a test")
        evaluation = Evaluation(run.runners, run.call, run.reference, budget)
        found.append([evaluation.typical(Kernels(runs=count)) for count in counts][-1])
        budget.end()
    for in_steps, at_once in zip(*found, strict=True):
        np.testing.assert_allclose(*in_steps.values(), *at_once.values(), rtol=1e-6)


def test_an_audit_compiles_a_repeated_layer_once(deep):
    spec = plugin("own", "engine/one_layer.py:OneLayer")
    assert call(deep, 160, [spec], audit=True, iree_weights="argument").agrees
    assert (own := client.client_for(spec)).compiled + own.cached == 2


@pytest.mark.parametrize("factor", [1.001, 0.5])
def test_a_fault_in_one_of_many_equal_layers_is_located(deep, factor):
    weight = lockstep.load_model(deep).signature("m").initial["w17"]
    spec = plugin("bad", "engine/one_layer.py:OneLayer", first=float(weight[0, 0]), factor=factor)
    result = call(deep, 160, [spec])
    assert result.failed == {"bad": "mismatch"}
    assert 'this op is at fault\n\n  MatMul "product17"' in str(result.locate())


def test_an_audit_in_parts_of_bounded_size_names_the_op(deep, monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 500_000)
    monkeypatch.setattr(store, "LEAST_BYTES", 1 << 12)
    monkeypatch.setattr(store, "_IN_MEMORY_BYTES", 0)
    assert call(deep, 160, ["onnxruntime"], audit=True).agrees
    result = call(deep, 160, [plugin("bad", "onnx/spoiled_onnx.py:Scaling", op="Tanh")], audit=True)
    assert "30 ops at fault" in str(result) and "MatMul" not in str(result)


@pytest.mark.slow
def test_ctrl_c_in_an_audit_leaves_no_process_and_no_file(tmp_path):
    model, temporary = save_dense(tmp_path / "m.onnx", 300, 300), tmp_path / "tmp"
    temporary.mkdir()
    words = "check", model, "--audit", "--samples=50", f"--artifacts_dir={tmp_path}/artifacts"
    with subprocess.Popen(
        [sys.executable, "-m", "lockstep", *words],
        env={**os.environ, "TMPDIR": str(temporary), "MARK": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        line = next(line for line in process.stderr if " left" in line)
        assert "about" in line
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait(30) == 130

    def left():
        marked = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
        return [*temporary.iterdir(), *(own for own in marked if own.get("MARK") == str(tmp_path))]

    for _ in range(100):
        time.sleep(0.1 * bool(left()))
    assert not left() and not (tmp_path / "artifacts").exists()
