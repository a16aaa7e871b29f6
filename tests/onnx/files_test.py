"""ONNX files as people have them: split, unsorted, damaged or made to do harm."""

import numpy as np
import onnx
import pytest

import lockstep

X = np.float32([[1, -2, 3, -4] * 5])
W = np.arange(400, dtype=np.float32).reshape(20, 20)
DENSE = "(float[N, 20] x) => (float[N, 20] y) { m = MatMul(x, w) y = Abs(m) }"


def assert_is_dense(path):
    result = lockstep.compare_backends(lockstep.load_model(path), X, audit=True)
    assert result.agrees, result
    np.testing.assert_array_equal(result.outputs["numpy"]["y"], np.abs(X @ W))
    return result


def refusal(cli, path):
    code, _, errors = cli("check", path)
    assert code == 2 and "Traceback" not in errors
    return errors


@pytest.fixture
def split(write, tmp_path):
    """A model in a folder of its own, with its weight in a second file."""
    (tmp_path / "own").mkdir()
    path = tmp_path / "own" / "model.onnx"
    onnx.save(onnx.load(write(DENSE, w=W)), path, save_as_external_data=True, location="w.bin")
    return path


def test_external_data_is_read_and_the_runtime_gets_the_file_itself(split):
    assert assert_is_dense(split).routes == {"onnxruntime": "the file as it is"}


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "missing", "short"])
def test_external_data_must_be_a_whole_file_in_the_models_folder(split, cli, way):
    outside = split.with_name("w.bin").rename(split.parents[1] / "w.bin")
    model = onnx.load(split, load_external_data=False)
    location = {"parent": "../w.bin", "absolute": str(outside)}.get(way, "w.bin")
    model.graph.initializer[0].external_data[0].value = location
    split.write_bytes(model.SerializeToString())
    if way == "link":
        split.with_name("w.bin").symlink_to(outside)
    if way == "short":
        split.with_name("w.bin").write_bytes(outside.read_bytes()[:100])
    assert 'Cannot read the external data of "w"' in refusal(cli, split)


def test_a_file_that_changes_after_it_is_opened_is_not_what_runs(write):
    model = lockstep.load_model(write(DENSE, w=W))
    write(DENSE.replace("Abs", "Sigmoid"), w=W)
    assert lockstep.compare_backends(model, X).agrees


def test_nodes_may_be_out_of_order(write):
    assert_is_dense(
        write("(float[N, 20] x) => (float[N, 20] y) { y = Abs(m) m = MatMul(x, w) }", w=W)
    )


def test_an_input_may_have_no_rank_and_a_weight_may_be_listed_as_an_input(write):
    assert_is_dense(write(DENSE.replace("float[N, 20] x", "float[] x, float[20, 20] w"), w=W))


FUNCTION = '<domain: "my", opset_import: ["" : 18, "my" : 1]> f%d (a) => (c) { %s } '


def test_functions_are_followed(write):
    assert_is_dense(write(DENSE.replace("Abs", "my.f0") + FUNCTION % (0, "c = Abs(a)"), w=W))


def test_a_functions_attribute_has_its_default(write):
    leaky = FUNCTION.replace("(a)", "<slope: float = -1.0> (a)") % (
        0,
        "c = LeakyRelu<alpha: float = @slope>(a)",
    )
    assert_is_dense(write(DENSE.replace("Abs", "my.f0") + leaky, w=W))


def test_a_candidate_with_other_labels_fails(write, cli):
    text = """(float[N, 2] x) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["%s", "dog"]>(x) }"""
    for label, status in (("cat", 0), ("ant", 1)):
        candidate = write(text % label, name=label)
        assert cli("check", write(text % "cat"), f"--candidate={candidate}")[0] == status


DOUBLING = "".join(FUNCTION % (n, f"b = my.f{n + 1}(a) c = my.f{n + 1}(b)") for n in range(40))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ y = Abs(z) }", 'Abs "y" uses "z", which nothing makes'),
        ("{ y = Add(x, z) z = Abs(y) }", "depends on a circle of nodes"),
        ("{ y = Abs(x) y = Neg(x) }", "Two nodes make a value of the same name"),
        ("{ z = Cast<to = 7>(x) y = Add(x, z) }", 'is not valid ONNX. Add "y"'),
        ("{ y = If(x) }", "is not valid ONNX. It lacks an attribute"),
        ('{ y = Loop("", "", x) <body = b (i, c, s) => (c, s) {}> }', "so it never ends"),
        ("{ y = my.Mystery(x) }", 'nor ONNX Runtime can run the op my.Mystery "y"'),
        ("{ y = my.f0(x) }" + FUNCTION % (0, "c = my.f0(a)"), "Its functions call themselves"),
        ("{ y = my.f0(x) }" + DOUBLING, "more than 1,000,000 nodes"),
    ],
    ids=[
        "no value",
        "circle",
        "twice",
        "types",
        "no branch",
        "endless",
        "unknown op",
        "recursion",
        "doubling",
    ],
)
def test_a_graph_that_cannot_run_is_refused(write, cli, body, message):
    assert message in refusal(cli, write(f"(float[2] x) => (float[2] y) {body}"))


def test_a_damaged_file_is_refused(write, cli):
    data = (path := write(DENSE, w=W)).read_bytes()
    for damaged, message in (
        (data[:-300], "cut short"),
        (b"", "empty"),
        (b"1234TFL3", "Name it .tflite"),
    ):
        path.write_bytes(damaged)
        assert message in refusal(cli, path)


def test_a_weight_that_claims_more_than_it_holds_is_refused(write, cli):
    model = onnx.load(path := write(DENSE, w=W))
    model.graph.initializer[0].dims[0] = 10**12
    onnx.save(model, path)
    assert 'The data of "w" does not fit its type and shape' in refusal(cli, path)


def test_a_sparse_weight_is_read(write):
    model = onnx.load(path := write("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }"))
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.int64([1, 5])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    onnx.save(model, path)
    result = lockstep.compare_backends(lockstep.load_model(path), np.ones([2, 3]))
    assert result.agrees and result.outputs["numpy"]["y"].tolist() == [[1, 6, 1], [1, 1, 8]]
