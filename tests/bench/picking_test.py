"""What the gate picks in a sample source tree, through `lockstep gate --list`."""

import json
import subprocess

import pytest

from lockstep.corpus import ops

QUICK = [op.name for op in ops.named("quick")]
TREE = {
    "include/util/simd.h": '#include "util/math.h"',
    "include/util/math.h": '  #  include <util/simd.h>\n#include "util/base.h"',
    "include/util/base.h": "",
    "include/util/shapes.h": "",
    "kernels/add_op.cc": '#include "util/math.h"',
    "kernels/MatMulOp.cpp": '\ufeff#include "../include/util/simd.h"\r\n',
    "kernels/gemm.cu": '#include "util/shapes.h"',
    "kernels/relu.cc": '// #include "util/simd.h"\n#include "base.h"',
    "kernels/base.h": "",
    "kernels/fill.cc": "",
    "kernels/lrn.cc": "",
    "passes/FoldTranspose.cpp": "",
    "passes/Transpose.cpp": "",
    "include/seed.h": "",
    "docs/generated.h": '#include "project/include/seed.h"',
    "kernels/cos_op.cc": "#include <docs/generated.h>",
    "python/tiles.py": "",
    "python/layout.py": "from . import tiles",
    "python/ops/softmax.py": "import python.layout",
    "docs/add.md": "",
    "lockstep.toml": """
        [gate]
        skip = ["docs/"]
        map = { "gemm.cu" = ["matmul", "batch_matmul"], "kernels/lrn.*" = "lrn" }
    """,
}


def git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def picked(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name, text in TREE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*arguments):
        code, out, errors = cli("gate", "--list", "--json", f"--source_dir={tmp_path}", *arguments)
        if code:
            return code, errors
        return json.loads(out)["ops"], "\n".join(json.loads(out)["picked"])

    return run


@pytest.mark.parametrize(
    ("changed", "expected", "why"),
    [
        (
            "include/util/base.h",
            ["add", "matmul"],
            "Picked add: include/util/base.h changed, which is used by include/util/math.h, "
            "which is used by kernels/add_op.cc",
        ),
        ("kernels/base.h", ["relu"], "Picked relu"),
        ("include/util/shapes.h,docs/add.md", ["matmul", "batch_matmul"], "skip list: docs/add.md"),
        ("python/tiles.py", ["softmax"], "used by python/layout.py"),
        ("kernels/fill.cc", ["fill"], "Warning: fill has no benchmark"),
        ("kernels/lrn.cc", QUICK, "Warning: lrn has no benchmark"),
        ("passes/FoldTranspose.cpp", QUICK, "maps to no op"),
        ("passes/Transpose.cpp", QUICK, "maps to no op"),
        ("include/seed.h kernels/base.h", ["cos", "relu"], "used by docs/generated.h"),
        ("docs/add.md", QUICK, "never passes by running nothing"),
    ],
)
def test_changed_files(picked, changed, expected, why):
    names, reasons = picked(f"--changed_files={changed}")
    assert names == expected
    assert why in reasons


def test_changed_since_sees_commits_edits_deletions_and_new_files(picked, tmp_path):
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "Start")
    git("switch", "-c", "work")
    (tmp_path / "kernels/add_op.cc").write_text("")
    git("commit", "-am", "Change add")
    git("switch", "main")
    (tmp_path / "kernels/gemm.cu").write_text("")
    git("commit", "-am", "Someone else's change")
    git("switch", "work")
    (tmp_path / "kernels/base.h").unlink()
    (tmp_path / "kernels/tanh.cc").write_text("")
    assert sorted(picked("--changed_since=main")[0]) == ["add", "relu", "tanh"]
    code, errors = picked("--changed_since=nowhere")
    assert (code, "--changed_since=nowhere" in errors) == (2, True)


def test_bad_input(picked, tmp_path):
    assert "Did you mean 'matmul'?" in picked("--ops=matmull")[1]
    (tmp_path / "lockstep.toml").write_text("[gate]\nskipp = []")
    assert "[gate]: Unknown key 'skipp'" in picked()[1]
