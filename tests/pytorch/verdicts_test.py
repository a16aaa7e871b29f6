"""The referee, `locate` and `reduce` on ATen ops, and each backend's route."""

import json
import os
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import lockstep
from lockstep.backends import litert_torch, registry
from lockstep.judge import float64
from lockstep.judge.evidence import Cause
from lockstep.settings import resolve
from lockstep.sources import opening


def gate(x):
    return x + torch.sigmoid(x)  # the gate


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 5)
        self.eval()

    def forward(self, x):
        h = self.stem(x).flatten(2).transpose(1, 2)  # the stem
        h = self.norm(gate(h)).unflatten(1, (2, 8))  # the norm
        h = h + functional.scaled_dot_product_attention(h, h, h, is_causal=True)  # attention
        with torch.autocast("cpu", enabled=False):
            h = torch.tanh(h)  # inside autocast
        y = self.head(functional.gelu(h).mean((1, 2))) * 0.1
        return {"y": y, "top": y.argmax(-1)}


def image(dtype=torch.float32):
    return torch.randn(2, 3, 6, 6).to(dtype)


@pytest.mark.parametrize(
    ("op", "name", "code"),
    [
        ("aten.conv2d.default", "stem.0/conv2d", "the stem"),
        ("aten.sigmoid.default", "sigmoid", "the gate"),
        ("aten.layer_norm.default", "norm/layer_norm", "the norm"),
        ("aten.scaled_dot_product_attention.default", "scaled_dot_product_attention", "attention"),
        ("aten.tanh.default", "tanh", "inside autocast"),
    ],
)
def test_a_fault_is_named_by_its_op_its_module_and_its_line(exporter, op, name, code):
    result = lockstep.compare_backends(Block(), image(), backends=exporter(op))
    assert result.failed == {"exported": "mismatch"}, result
    (found,) = result.locate().ops
    assert (found["type"], found["name"]) == (op, name) and found["code"].endswith(f"# {code}")
    assert re.search(r"verdicts_test\.py:\d+$", found["source"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fault_of_a_few_roundings_is_caught_in_16_bits(exporter, dtype):
    spoiled = exporter("aten.linear.default", 1 + 8 * torch.finfo(dtype).eps)
    result = lockstep.compare_backends(Block().to(dtype), image(dtype), backends=spoiled)
    assert [op["name"] for op in result.locate().ops] == ["head/linear"], result


def with_control_flow(x):
    y = torch.cond(x.sum() > 0, lambda own: own.exp(), lambda own: own.sin(), (x,))
    _, y = torch.while_loop(
        lambda n, own: n < 3, lambda n, own: (n + 1, own.cos() + x), (torch.tensor(0), y)
    )
    return y[y > 0].sum()


@pytest.mark.parametrize(("op", "where"), [("exp", "the branch taken"), ("cos", "turn 0")])
def test_a_fault_is_found_inside_a_branch_or_a_loop(exporter, op, where):
    x = torch.rand(16)
    assert lockstep.compare_backends(with_control_flow, x, backends=exporter(), audit=True).agrees
    spoiled = exporter(f"aten.{op}.default", 1.01)
    found = lockstep.compare_backends(with_control_flow, x, backends=spoiled).locate()
    assert [own["type"] for own in found.ops] == [f"aten.{op}.default"] and where in str(found)


def test_a_norm_of_a_few_rows_that_is_scaled_by_two_steps_fails(exporter):
    spoiled = exporter("aten.linalg_vector_norm.default", 1.002)
    result = lockstep.compare_backends(
        lambda x: torch.linalg.vector_norm(x, dim=-1), torch.randn(12, 32).half(), backends=spoiled
    )
    assert result.failed, result


def test_the_values_of_an_empty_tensor_are_no_fault_and_hide_none(exporter):
    def filled(x):
        (y := torch.empty(2, 8))[:] = x
        return y.sin()

    spoiled = exporter("aten.sin.default")
    found = lockstep.compare_backends(filled, torch.randn(8), backends=spoiled).locate()
    assert [op["code"] for op in found.ops] == ["return y.sin()"]
    result = lockstep.compare_backends(
        lambda x: x + torch.empty(4096), torch.ones(1), backends=spoiled
    )
    assert not result.failed, result


COMMON = {
    "norms": lambda x: (
        functional.group_norm(x, 2),
        functional.rms_norm(x, [6]),
        x.var(1),
        x.norm(),
    ),
    "activations": lambda x: (
        functional.silu(x),
        functional.leaky_relu(x),
        functional.hardswish(x),
    ),
    "numbers": lambda x: (1 - x, x / 3, 2**x, x.long() / 3, torch.add(x, x, alpha=0.3), x > 0.1),
    "decisions": lambda x: (*x.max(1), *x.topk(2), x.argmin(), x % 0.25, x.round(decimals=1)),
    "windows": lambda x: (
        functional.avg_pool2d(x, 2),
        functional.interpolate(x, 9, mode="bilinear"),
    ),
    "products": lambda x: (torch.einsum("abcd,abed->abce", x, x), x.logsumexp(1), x.softmax(2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", COMMON)
def test_common_ops_have_rules_and_float64_gives_what_pytorch_does(name, dtype):
    x = torch.randn(2, 4, 6, 6).to(dtype)
    model = opening.model_of_function(COMMON[name], [x])
    binding = model.bind(next(iter(model.functions)), [x], {})
    run = float64.exact(binding.program, binding.program.values(binding.args, binding.initial))
    assert not any(Cause.NO_BOUND in causes for causes in run.causes.values())
    rights = COMMON[name](x.double())
    for path, right in zip(binding.program.outputs, rights, strict=True):
        if right.is_floating_point():
            np.testing.assert_allclose(run.results[path], right, 1e-5, 1e-6, err_msg=path)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 2


ROUTES = ["inductor", "onnxruntime", "iree_llvmcpu", "executorch", "openvino", "tflite"]


def needs(backend):
    if backend == "tflite" and not litert_torch.python_in(resolve().cache_dir).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run: lockstep setup litert_torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ROUTES)
def test_each_route_is_audited_and_carries_buffers(backend):
    needs(backend)
    result = lockstep.compare_backends(Block(), image(), backends=[backend], audit=True)
    assert result.agrees, result
    with lockstep.Session(Total(), [backend]) as session:
        results = [session.call("forward", torch.tensor([1, 2])) for _ in range(2)]
    assert all(result.agrees for result in results), results
    assert results[1].results(backend)["variable total"].tolist() == [2, 4]


@pytest.mark.slow
def test_a_real_fault_of_conversion_is_blamed_on_it_and_reduced_to_a_script(cli, tmp_path):
    """torch.onnx.export 2.13 gives a batch norm in training the statistics of one in evaluation."""
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    result = lockstep.compare_backends(module, torch.randn(8, 3) + 5, backends=["onnxruntime"])
    result.save(bundle := tmp_path / "bundle")
    code, output, _ = cli("reduce", bundle, "--time_budget=1")
    assert code == 1 and "The conversion is at fault" in output, output
    assert "reproduce.py was run, and shows the fault" in output
    assert "lockstep" not in (bundle / "reduced/reproduce.py").read_text()


@pytest.mark.slow
def test_a_wrong_type_is_blamed_on_the_conversion():
    """torch.onnx.export 2.13 leaves a float16 sum in float32."""
    x = torch.randn(2, 3).half()
    result = lockstep.compare_backends(lambda x: x.sum(-1), x, backends=["onnxruntime"])
    assert "gives another type. The conversion is at fault" in str(result.locate())


def branching(x):
    y = x.sin() * 2
    if y.sum() > 0:  # The graph breaks here.
        return y.exp() + 1
    return y.cos() - 1


@pytest.mark.slow
def test_inductor_runs_what_export_refuses():
    for x in (torch.rand(8), -torch.rand(8)):
        result = lockstep.compare_backends(branching, x, backends=["inductor", "onnxruntime"])
        assert "2 compiled graphs ran" in str(result), result
        np.testing.assert_allclose(result.outputs["inductor"], branching(x), 1e-6, 5e-7)
        assert result.failed == {"onnxruntime": "import"} and not result.undecided
        assert re.search(r"torch.export refuses it at \S*verdicts_test.py:\d+", str(result))


@pytest.mark.slow
def test_a_function_of_pytorchs_that_the_code_holds_is_compiled():
    pool = nn.functional.max_pool2d
    result = lockstep.compare_backends(lambda x: pool(x, 2), image(), backends=["inductor"])
    assert result.agrees, result


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_bfloat16_goes_in_and_comes_out(backend):
    def function(x, y):
        return (x.float() * 3).bfloat16(), y.float() + 1, y.clone()

    x, y = torch.randn(2, 3).bfloat16(), torch.tensor(1e30).bfloat16()
    result = lockstep.compare_backends(function, x, y, backends=[backend])
    assert result.agrees, result


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["iree_llvmcpu", "executorch"])
def test_a_sum_in_16_bits_is_a_known_habit(backend):
    x = torch.randn(1, 1, 8, 256).half()
    result = lockstep.compare_backends(lambda x: x.cumsum(-1), x, backends=[backend])
    assert result.agrees and "accumulates in float16" in str(result), result


@pytest.mark.slow
def test_a_norm_whose_sum_stalls_fails_and_one_that_is_a_little_off_does_not():
    def norm(x):
        return nn.functional.layer_norm(x, x.shape[1:])

    x = torch.randn(8, 1024)
    assert lockstep.compare_backends(norm, x.bfloat16(), backends=["executorch"]).failed
    result = lockstep.compare_backends(norm, x.half(), backends=["iree_llvmcpu"])
    assert not result.failed and "underflows" not in str(result), result


@pytest.mark.slow
def test_a_batch_norm_whose_channels_round_unevenly_agrees():
    module = nn.BatchNorm2d(2048).eval()
    module.running_var.uniform_(1e-4, 1e-3)
    module.running_mean.normal_()
    module.weight.data.uniform_(0.5, 2)
    module.weight.data[256:] = 0  # As in a trained network, where many channels are dead.
    module.bias.data.normal_()
    x = torch.randn(1, 2048, 4, 4).bfloat16() * 8
    result = lockstep.compare_backends(module.bfloat16(), x, backends=["openvino"], audit=True)
    assert result.agrees, result


def test_what_torch_compile_leaves_in_eager_mode_is_not_tested():
    class Skipped(nn.Module):
        def forward(self, x):
            return torch.compiler.disable(torch.sin)(x)

    result = lockstep.compare_backends(Skipped(), torch.ones(2), backends=["inductor"])
    assert "compiled none of it" in result.undecided["inductor"], result


@pytest.mark.slow
@pytest.mark.parametrize("backend", ROUTES[1:])
def test_a_refusal_names_its_op_and_its_line(backend):
    needs(backend)

    def function(x):
        return torch.special.zeta(x.exp() + 2, x + 1)

    result = lockstep.compare_backends(function, torch.rand(4), backends=[backend])
    assert result.failed.keys() == {backend}
    (op,) = result.locate().ops
    assert "zeta" in op["type"] and "verdicts_test.py" in op["source"]


def test_a_bundle_holds_no_pickle_and_is_replayed_and_reduced(exporter, cli, tmp_path):
    result = lockstep.compare_backends(Block(), image(), backends=exporter("aten.sigmoid.default"))
    result.save(bundle := tmp_path / "bundle")
    assert {file.suffix for file in bundle.rglob("*.*")} <= {".json", ".npy", ".txt"}
    code, output, _ = cli("reduce", bundle, "--time_budget=3")
    assert code == 1 and "# the gate" in output, output
    reduced = json.loads((bundle / "reduced/bundle/aten/graph.json").read_text())
    assert [node["op"] for node in reduced["nodes"]] == ["aten.sigmoid.default"]


def test_every_name_of_the_reference_stands_for_eager_pytorch():
    settings = opening.settings_for(resolve(), [opening.model_of(nn.ReLU())])
    assert {registry.canonical(name, settings, "") for name in ("tf", "torch")} == {"torch"}
