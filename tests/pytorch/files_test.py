"""`.pt2` files as models, and a module against the files that were made from it."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import lockstep


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
        self.eval()

    def forward(self, ids):
        return {"logits": self.body(self.table(ids)).reshape(ids.shape[0] * 6, -1)}


IDS = torch.arange(18).reshape(3, 6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shapes = ({0: torch.export.Dim("batch")},)
    path = tmp_path_factory.mktemp("saved") / "net.pt2"
    torch.export.save(torch.export.export(module := Net(), (IDS,), dynamic_shapes=shapes), path)
    return module, path


def test_a_file_computes_what_its_module_does(saved, exporter):
    module, path = saved
    result = lockstep.compare_backends(lockstep.load_model(path), IDS[:2], backends=exporter())
    assert result.agrees, result
    np.testing.assert_array_equal(
        result.outputs["torch"]["logits"], module(IDS[:2])["logits"].detach()
    )


@pytest.mark.slow
def test_a_file_is_checked_on_generated_indices_without_tensorflow(saved, python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "tensorflow.py").write_text("raise ImportError('blocked')")
    flag = "--target_backends=inductor,onnxruntime,iree_llvmcpu,openvino,executorch"
    command = "-m", "lockstep", "check", saved[1], flag
    code, output = python(*command, PYTHONPATH=tmp_path / "site")
    assert code == 0 and output.count("agrees") == 5, output
    assert "0 to 49, the indices of table.weight" in output


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def rewritten(path, target, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_the_pickled_inputs_and_the_guards_of_a_file_are_never_run(saved, tmp_path):
    def change(name, data):
        if name.endswith("model.json"):
            guard = f"open({str(tmp_path / 'ran')!r}, 'w')"
            return json.dumps({**json.loads(data), "guards_code": [guard]})
        return pickle.dumps(Payload(tmp_path / "ran")) if "sample_inputs" in name else data

    model = lockstep.load_model(rewritten(saved[1], tmp_path / "other.pt2", change))
    assert model.signature("f").program.outputs == ('out["logits"]',)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"use_pickle": false', '"use_pickle": true', "stored as a pickle"),
        ("Symbol('s", "open('{ran}', 'w') or Symbol('s", "more than arithmetic"),
        (
            "Symbol('s",
            'Abs(\'open(\\"{ran}\\", \\"w\\")\', Symbol(\'s',
            "more than arithmetic|no whole",
        ),
        ("aten.relu.default", "torch.os.system", "has no op"),
        ("aten.relu.default", "aten.from_file.default", "reaches outside the model"),
        ('"name": "ids"', "\"name\": \"ids=open('{ran}', 'w')\"", "characters that no name has"),
        ('"graph_module"', '"graph_modules"', "no whole PyTorch model"),
    ],
)
def test_a_file_that_holds_code_is_refused(saved, tmp_path, old, new, message):
    def change(name, data):
        is_text = name.endswith(".json")
        return data.decode().replace(old, new.format(ran=tmp_path / "ran")) if is_text else data

    with pytest.raises(lockstep.UsageError, match=message):
        lockstep.load_model(rewritten(saved[1], tmp_path / "other.pt2", change))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pt", "model.pth"])
def test_a_pickle_is_refused_with_the_lines_that_export_it(cli, tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    code, _, errors = cli("check", tmp_path / name)
    assert code == 2 and 'torch.export.save(program, "model.pt2")' in errors
    assert not (tmp_path / "ran").exists()


def to_onnx(module, path):
    torch.onnx.export(module, (IDS,), path, dynamo=True, verbose=False)


def to_pte(module, path, example=IDS):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(
        torch.export.export(module, (example,)), partitioner=[XnnpackPartitioner()]
    )
    path.write_bytes(edge.to_executorch().buffer)


def to_vmfb(module, path):
    from iree.turbine import aot

    aot.export(module, IDS).compile(save_to=str(path))


SAMPLES = [np.random.default_rng(seed).integers(0, 50, (3, 6)) for seed in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "convert"), [("onnx", to_onnx), ("pte", to_pte), ("vmfb", to_vmfb)]
)
def test_a_module_is_checked_against_its_file(tmp_path, suffix, convert):
    convert(module := Net(), path := tmp_path / f"net.{suffix}")
    result = lockstep.check_model(module, candidate=path, inputs=SAMPLES)
    assert result.agrees, result
    with torch.no_grad():
        module.body[2].weight[:4] *= 1.01
    result = lockstep.check_model(module, candidate=path, inputs=SAMPLES, layers=suffix == "onnx")
    assert result.failed == {"candidate": "mismatch"}
    if suffix == "onnx":
        cell = result.to_json()["functions"]["forward"]["candidate"]
        assert cell["at_fault"] == ["body.2/linear_1"] and "body.2.weight is off by" in str(result)


@pytest.mark.slow
def test_executorch_gets_channels_last_if_it_was_exported_so(tmp_path):
    module = nn.Conv2d(3, 2, 2)
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    to_pte(module, path := tmp_path / "last.pte", x)
    for result in (
        lockstep.compare_backends(module, x, backends=["executorch"]),
        lockstep.check_model(module, candidate=path, inputs=[x.numpy()]),
    ):
        assert result.agrees, result


@pytest.mark.slow
def test_a_quantised_pte_file_is_judged_by_the_quality_that_is_stated(tmp_path):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    tool = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(module := Net(), (IDS,)).module(), tool)
    for sample in SAMPLES:
        prepared(torch.from_numpy(sample))
    to_pte(convert_pt2e(prepared), path := tmp_path / "int8.pte")
    result = lockstep.check_model(module, candidate=path, inputs=SAMPLES)
    assert "--min_snr" in result.undecided["candidate"], result
    assert lockstep.check_model(module, candidate=path, inputs=SAMPLES, min_snr=25).agrees
    assert lockstep.check_model(module, candidate=path, inputs=SAMPLES, min_snr=60).failed
