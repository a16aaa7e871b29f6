"""How modules, functions and exported programs are called, and what a call may change."""

import collections
import dataclasses
import importlib
import threading

import numpy as np
import pytest
import torch
from torch import nn

import lockstep
from lockstep import tf_test_utils
from lockstep.sources import opening

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    count: int = 0


class Cache:
    def __init__(self, keys=None):
        self.keys = keys


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    def forward(self, pair, *, extra, scale=1.0, cache=None):
        y = self.dense(pair.left) + pair.right * scale + extra["bias"][0]
        cache.keys = y if cache.keys is None else torch.cat([cache.keys, y])
        return {"result": Result(y.sum(), 3), "best": y.max(-1), "none": None, "rows": len(y)}


def test_arguments_and_results_keep_their_structure(exporter):
    module, pair, extra = Nested(), Pair(*torch.randn(2, 3, 4)), {"bias": [torch.ones(4)]}
    cache = Cache(torch.zeros(1, 4))
    result = lockstep.compare_backends(
        module, pair, extra=extra, scale=2, cache=cache, backends=exporter()
    )
    assert result.agrees and len(cache.keys) == 1, result
    own, right = result.outputs["exported"], module(pair, extra=extra, scale=2, cache=cache)
    assert (own["result"].count, own["none"], own["rows"]) == (3, None, 3)
    np.testing.assert_array_equal(own["best"].indices, right["best"].indices)
    np.testing.assert_array_equal(
        result.results("torch")["cache.keys after the call"], cache.keys.detach()
    )
    assert 'pair.left: f32[3,4], pair.right: f32[3,4], extra["bias"][0]' in result.call.title


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("last", torch.zeros(2))
        self.seen = []

    def forward(self, x):
        self.total += x
        self.last = x * 1
        x.mul_(2)
        return self.total + 1

    def read(self):
        self.seen.append(1)
        return self.total * self.last


def test_buffers_carry_over_and_the_users_module_and_tensors_never_change(exporter):
    module, x = Counting(), torch.tensor([1.0, 2.0])
    with lockstep.Session(module, exporter()) as session:
        results = [session.call("forward", x), session.call("forward", x), session.call("read")]
    assert all(result.agrees for result in results)
    assert results[1].results("exported")["x after the call"].tolist() == [2, 4]
    assert results[2].outputs["exported"].tolist() == [2, 8]
    assert not (module.total.any() or module.last.any() or module.seen) and x.tolist() == [1, 2]


def test_an_assignment_that_export_would_drop_is_a_failure_of_the_export(exporter):
    result = lockstep.compare_backends(
        nn.Sequential(Counting()), torch.ones(2), backends=exporter()
    )
    assert result.failed == {"exported": "import"}
    assert "would drop the assignment to the buffer last" in str(result)
    assert result.results("torch")["variable 0.last"].tolist() == [1, 1]


def test_a_wrong_change_to_an_argument_fails(exporter):
    def function(x):
        x.mul_(3)
        return torch.ones(2)

    result = lockstep.compare_backends(
        function, torch.ones(2), backends=exporter("aten.mul.Tensor")
    )
    assert result.failed and "x after the call" in str(result)


def test_a_changed_argument_that_shares_memory_with_another_is_refused(exporter):
    x = torch.ones(4)
    with pytest.raises(lockstep.UsageError, match="changes a, which shares its memory with b"):
        lockstep.compare_backends(lambda a, b: a.add_(1) + b, x, x[:], backends=exporter())


def by_autograd(module, x):
    return torch.autograd.grad(module(x).square().sum(), [x, module[0].weight])


def by_backward(module, x):
    module(x).square().sum().backward()
    return x.grad, module[0].weight.grad


def by_transform(module, x):
    return [torch.func.grad(lambda own: module(own).square().sum())(x)]


@pytest.mark.parametrize("how", [by_autograd, by_backward, by_transform])
def test_gradients_are_judged_and_leave_none_on_the_users_weights(how, exporter):
    module, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(5, 4, requires_grad=True)
    result = lockstep.compare_backends(lambda x: how(module, x), x, backends=exporter(), audit=True)
    assert result.agrees and module[0].weight.grad is None and x.grad is None, result
    np.testing.assert_allclose(result.outputs["exported"][0], by_autograd(module, x)[0], 1e-5, 1e-6)
    spoiled = exporter("aten.tanh_backward.default")
    wrong = lockstep.compare_backends(lambda x: how(module, x), x, backends=spoiled)
    assert [op["type"] for op in wrong.locate().ops] == ["aten.tanh_backward.default"]


def test_training_mode_is_named_as_the_cause(exporter):
    module, x = nn.Sequential(nn.Linear(8, 64), nn.Dropout()), torch.randn(4, 8)
    result = lockstep.compare_backends(module, x, backends=exporter())
    assert result.undecided and not result.failed
    assert "The module is in training mode" in str(result) and "eval()" in str(result)
    assert "training" not in str(lockstep.compare_backends(module.eval(), x, backends=exporter()))


def test_a_batch_norm_in_training_updates_its_own_statistics(exporter):
    result = lockstep.compare_backends(
        nn.BatchNorm1d(3), torch.randn(8, 3) + 5, backends=exporter()
    )
    assert result.agrees and "uses the statistics of the batch" in str(result), result
    assert (result.results("exported")["variable running_mean"] > 0.3).all()


def differs_when_exported(x):
    return x.sin() * (1.001 if torch.compiler.is_exporting() else 1)


def test_an_export_that_changes_the_result_is_blamed(exporter):
    result = lockstep.compare_backends(differs_when_exported, torch.randn(64), backends=exporter())
    assert result.failed == {"exported": "mismatch"}
    for text in (str(result), str(result.locate())):
        assert "The export is at fault. torch.export changes the result" in text


def test_an_exported_program_takes_any_size_in_its_range(exporter):
    class Halves(nn.Module):
        def forward(self, x, *, times):
            return {"y": x.reshape(x.shape[0] * 2, -1).sum(1) * times / x.shape[0]}

    rows = torch.export.Dim("rows", max=9)
    shapes = {"x": {0: rows}, "times": None}
    program = torch.export.export(
        Halves(), (torch.ones(3, 4),), {"times": 3}, dynamic_shapes=shapes
    )
    with lockstep.Session(program, exporter(), audit=True) as session:
        for count in (2, 5):
            result = session.call("forward", torch.ones(count, 4), times=3)
            assert result.agrees, result
            np.testing.assert_allclose(result.outputs["exported"]["y"], [6 / count] * 2 * count)
        assert "must be from 0 to 9" in str(session.call("forward", torch.ones(10, 4), times=3))
        with pytest.raises(lockstep.UsageError, match="exported with 3 in place of 4"):
            session.call("forward", torch.ones(2, 4), times=4)


def test_shared_and_parametrised_weights_and_autocast_are_kept(exporter):
    first = nn.Linear(4, 4)
    module = nn.Sequential(first, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), first)
    x = torch.randn(2, 4)
    with torch.autocast("cpu"):
        result, right = lockstep.compare_backends(module, x, backends=exporter()), module(x)
    assert result.agrees and result.outputs["torch"].dtype.name == "bfloat16", result
    np.testing.assert_array_equal(result.outputs["torch"].astype("f"), right.float().detach())


def test_a_function_is_a_model_for_a_session_and_for_a_check(exporter):
    def halve(x):
        return torch.div(x, 2)

    with lockstep.Session(halve, exporter()) as session:
        assert session.call("halve", np.ones(2)).outputs["exported"].tolist() == [0.5, 0.5]
    result = lockstep.check_model(halve, inputs=[np.ones(2), np.zeros(2)], backends=["openvino"])
    assert result.agrees and "your own code, through openvino.convert_model" in str(result), result


CUSTOM = """
import torch

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)

twice.register_fake(torch.empty_like)
"""


def test_the_ops_around_a_custom_op_are_judged(exporter, tmp_path, monkeypatch):
    (tmp_path / "my_custom_op.py").write_text(CUSTOM)
    monkeypatch.syspath_prepend(tmp_path)
    from my_custom_op import twice

    spoiled = exporter("aten.sin.default")
    result = lockstep.compare_backends(lambda x: twice(x).sin(), torch.randn(32), backends=spoiled)
    assert [op["type"] for op in result.locate().ops] == ["aten.sin.default"], result


def test_the_module_of_an_exported_program_is_a_model(exporter):
    module = torch.export.export(nn.Linear(3, 3), (torch.ones(2, 3),)).module()
    result = lockstep.compare_backends(module, np.ones((2, 3)), backends=exporter())
    assert result.agrees, result
    np.testing.assert_array_equal(result.outputs["torch"], module(torch.ones(2, 3)).detach())


def test_a_quantised_graph_that_differs_is_undecided(exporter):
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    ops, grid = torch.ops.quantized_decomposed, (0.01, 0, -128, 127, torch.int8)

    def function(x):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x.sin(), *grid), *grid)

    spoiled = exporter("aten.sin.default", 1.01)
    result = lockstep.compare_backends(function, torch.randn(64), backends=spoiled)
    assert "as its candidate" in result.undecided["exported"], result


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LazyLinear(3), "Call it once"),
        (lambda: torch.jit.script(nn.ReLU()), "TorchScript"),
        (lambda: lambda x: None, "nothing to compare"),
        (lambda: nn.Linear(4, 4), r"arguments\. RuntimeError: mat1"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_compared_is_refused(exporter, build, message):
    with pytest.raises(lockstep.UsageError, match=message):
        lockstep.compare_backends(build(), torch.ones(3), backends=exporter())


def test_a_timed_call_is_the_users_own():
    binding = opening.model_of(nn.Softmax(0)).bind("forward", [torch.ones(2)], {})
    timed = binding.program.runner(True).prepare(binding.args, binding.initial)
    assert timed().tolist() == [0.5, 0.5]


def test_bad_calls_name_the_cause(exporter):
    with pytest.raises(lockstep.UsageError, match=r"does not take these arguments.*shapes cannot"):
        lockstep.compare_backends(nn.Linear(4, 4), torch.ones(3), backends=exporter())
    with pytest.raises(lockstep.UsageError, match="dense tensors"):
        lockstep.compare_backends(nn.ReLU(), torch.ones(3).to_sparse(), backends=exporter())
    (locked := nn.ReLU()).lock = threading.Lock()
    with pytest.raises(lockstep.UsageError, match=r"cannot make one.*lock.*torch\.export"):
        lockstep.compare_backends(locked, torch.ones(3), backends=exporter())


def test_a_test_class_takes_a_module(run_body):
    def body(module, test):
        first = module.all.forward(np.ones(2)).assert_all_close()
        assert module.torch.read().tolist() == [1, 1] and first.iree_llvmcpu.tolist() == [2, 2]

    run_body(Counting, body, "iree_llvmcpu").assert_green()
    tf_test_utils.set_random_seed(3)
    drawn = torch.rand(2)
    tf_test_utils.set_random_seed(3)
    assert torch.equal(drawn, torch.rand(2))
