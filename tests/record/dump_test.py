import csv
import json

import numpy as np
import pytest
import tensorflow as tf

from lockstep.engine.dumping import dumper_for
from lockstep.errors import UsageError
from lockstep.record.dump_files import DumpWriter, Tensor
from lockstep.settings import dump_config

X = np.int8([3, 14, 0])


class Net(tf.Module):
    def __init__(self):
        self.count = tf.Variable(0.0)

    @tf.function
    def energy(self, x):
        return tf.abs(x * x) + x

    @tf.function
    def tick(self, step):
        return self.count.assign_add(step) * 2


@pytest.fixture
def dump(run_body, tmp_path):
    def run(folder, x=X[[0, 2]], **settings):
        def body(m, test):
            for turn in range(3):
                m.all.energy(x)
                test.assertEqual(m.all.tick(np.float32(1)).iree_interpreter, 2 * (turn + 1))

        path = tmp_path / "dump.json"
        path.write_text(json.dumps({"path": folder, **settings}))
        dumper_for.cache_clear()  # As in a new process.
        run.report = run_body(Net, body, dump_config=str(path))
        dumper_for(dump_config.load(path)).writer.flush()
        return tmp_path / folder

    return run


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_two_graphs_in_turn(dump):
    folder = dump("sync")
    dump.report.assert_green()
    assert files(folder) == files(dump("async", mode="async"))
    for backend in ("tf", "iree_interpreter"):
        rank = folder / backend / "rank_0"
        order = {name: text.decode() for name, text in files(rank / "execution_order").items()}
        assert len(order) == 4
        assert [row[:3] for row in order["execution_order_graph_0.csv"].split()[1:]] == [
            "mul",
            "Abs",
            "add",
        ]
        for graph, iterations in enumerate(["024", "135"]):
            assert order[f"global_execution_order_graph_{graph}.csv"].split() == list(iterations)
            assert sorted(p.name for p in (rank / "m" / str(graph)).iterdir()) == list(iterations)
        assert np.load(rank / "m/1/5/Mul.mul.output.0.npy") == 6
        with (rank / "m/0/0/statistic.csv").open() as file:
            row = list(csv.DictReader(file))[2]
        assert list(row.values()) == [
            "mul",
            "Mul",
            "output",
            "0",
            "int8",
            "[2]",
            "0",
            "9",
            "4.5",
            "0",
            "0",
            "1",
        ]


def test_the_values_are_the_backends_own_and_diff_marks_the_jump(dump, cli):
    folder = dump("out", X)
    assert "Disagreements" in dump.report.text
    assert np.load(folder / "iree_interpreter/rank_0/m/0/0/Abs.Abs.output.0.npy")[1] == -60
    code, output, _ = cli("dump", "diff", folder / "tf", folder / "iree_interpreter")
    (marked,) = [line for line in output.splitlines() if "<- first jump" in line]
    assert code == 1 and "Abs" in marked
    assert cli("dump", "diff", folder / "tf", folder / "tf" / "rank_0")[0] == 0
    assert cli("dump", "diff", folder, folder)[0] == 2


def test_filters_and_ranks(dump):
    settings = {
        "iteration": "0|3-4",
        "kernels": ["A.s"],
        "input_output": "input",
        "saved_data": "tensor",
        "net_name": "../n",
    }
    dump("out", **settings)
    found = [name for name in files(dump("out", **settings) / "tf/rank_1") if name.startswith("n/")]
    assert sorted(found) == ["n/0/0/Abs.Abs.input.0.npy", "n/0/4/Abs.Abs.input.0.npy"]


@pytest.mark.parametrize(
    "text, complaint",
    [
        ('{"path": "d", "kernel": []}', "Did you mean 'kernels'"),
        ('{"path": "d", "iteration": "8-5"}', "rising range"),
        ('{"path": "d", "kernels": ["("]}', "no op name or regex"),
        ('{"path": "d", "path": "e"}', "twice"),
        ("[]", "where the dump goes"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, complaint):
    (tmp_path / "dump.json").write_text(text)
    with pytest.raises(UsageError, match=rf"dump\.json.*{complaint}"):
        dump_config.load(tmp_path / "dump.json")


@pytest.mark.slow
def test_a_bad_config_exits_2(tmp_path, python, root):
    (tmp_path / "dump.json").write_text('{"path": "d", "mode": "fast"}')
    for runner in ([], ["-m", "pytest"]):
        code, output = python(
            *runner, root / "examples/first_test.py", LOCKSTEP_DUMP_CONFIG="dump.json"
        )
        assert code == 2 and "Unknown value 'fast'" in output


def test_an_error_that_grows_large_without_a_jump_is_no_pass(cli, tmp_path):
    writer, ops = (
        DumpWriter(dump_config.DumpConfig(tmp_path), "a"),
        [(name, "Mul", "") for name in "pqr"],
    )
    for backend, errors in {"a": (0, 0, 0), "b": (1e-4, 5e-3, 0.4)}.items():
        writer.add_order(backend, 0, 0, ops)
        values = (np.float32([1 + error]) for error in errors)
        tensors = [Tensor(n, "Mul", "output", 0, v) for n, v in zip("pqr", values, strict=True)]
        writer.add_tensors(backend, "net", 0, 0, tensors)
    code, output, _ = cli("dump", "diff", tmp_path / "a", tmp_path / "b")
    assert code == 3 and 'grows to 40% by Mul "r"' in output
