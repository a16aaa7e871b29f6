import os
import shutil

import pytest

from lockstep.arrays import Spec
from lockstep.backends import Context, Program, StageError
from lockstep.backends.cache import Cache
from lockstep.backends.iree.compiler import Compiler

FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
PROGRAM = Program(
    "f",
    (Spec("x", "float32", ()),),
    (Spec("out", "float32", ()),),
    "func.func @main(%arg0: tensor<f32>) -> (tensor<f32>) {\nreturn %arg0 : tensor<f32>\n}\n",
)


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1024)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:40], lambda data: b"", lambda data: data[:-1] + b"!"]
)
def test_a_damaged_entry_is_built_again(cache, damage):
    cache.program("key", lambda: b"program" * 10)
    assert cache.program("key", pytest.fail) == b"program" * 10
    (entry,) = cache.root.rglob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.program("key", lambda: b"again") == b"again"


def test_the_least_recently_used_go_first(tmp_path):
    cache = Cache(tmp_path, 1)
    for key in "abacad":
        cache.program(key, lambda: bytes(300_000))
        for entry in tmp_path.rglob("*.entry"):
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert cache.usage()[1] <= cache.limit
    assert cache.program("a", pytest.fail)
    assert cache.program("b", lambda: b"gone") == b"gone"


def test_four_writers_never_read_a_wrong_entry(tmp_path, python):
    script = f"""
import multiprocessing, pathlib
from lockstep.backends.cache import Cache
def work(seed):
    cache = Cache(pathlib.Path({str(tmp_path / "cache")!r}), 0.5)
    for step in range(200):
        key = step * (seed + 1) % 12
        wanted = bytes([key]) * 100_000
        assert cache.program(key, lambda: wanted) == wanted
    return cache.hits
hits = multiprocessing.get_context("fork").Pool(4).map(work, range(4), 1)
assert sum(hits)
"""
    assert python("-c", script) == (0, "")
    assert Cache(tmp_path / "cache", 0.5).usage()[1] <= 2**19


def test_clear_spares_other_files(cache):
    cache.program("key", lambda: b"x")
    (cache.root / "mine.txt").write_text("keep")
    cache.clear()
    assert cache.usage() == (0, 0)
    assert (cache.root / "mine.txt").exists()


def compiles(compiler, cache, flags=()):
    before = cache.misses
    assert compiler.compile(PROGRAM, [*FLAGS, *flags])
    return cache.misses > before


def test_a_flag_or_a_file_that_it_names_is_part_of_the_key(cache, tmp_path):
    compiler, response = Compiler(None, Context(cache, tmp_path)), tmp_path / "flags.txt"
    assert [compiles(compiler, cache) for _ in range(2)] == [True, False]
    for text in ("--iree-opt-level=O1", "--iree-opt-level=O2"):
        response.write_text(text)
        assert [compiles(compiler, cache, [f"@{response}"]) for _ in range(2)] == [True, False]


def test_a_swapped_binary_or_library_is_never_served_from_the_cache(cache, tmp_path):
    """The copies differ from the originals only by bytes at the end, so the version is the same."""
    context = Context(cache, tmp_path)
    installed = Compiler(None, context).path
    binary, library = tmp_path / "iree-compile", tmp_path / "libIREECompiler.so"
    shutil.copy(installed, binary)
    shutil.copy(installed.with_name(library.name), library)
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\nexec "$(dirname "$0")/iree-compile" "$@"\n')
    wrapper.chmod(0o755)
    compiler = Compiler(str(wrapper), context)
    assert [compiles(compiler, cache) for _ in range(2)] == [True, False]
    for path in (binary, library):
        with path.open("ab") as file:
            file.write(b"rebuilt")
        assert [compiles(compiler, cache) for _ in range(2)] == [True, False]
    library.unlink()


def test_a_question_that_kills_the_compiler_once_is_asked_again(cache, tmp_path):
    context, marker = Context(cache, tmp_path), tmp_path / "killed"
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(
        f'#!/bin/sh\n[ "$1" = - ] && mkdir {marker} && kill -KILL $$\n'
        f'exec {Compiler(None, context).path} "$@"\n'
    )
    wrapper.chmod(0o755)
    question = PROGRAM.template, [*FLAGS, "--compile-to=flow"]
    with pytest.raises(StageError, match="SIGKILL"):
        Compiler(str(wrapper), context).ask(*question)
    assert "hal.device.target" in Compiler(str(wrapper), context).ask(*question)
