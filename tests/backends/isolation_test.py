import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

from lockstep import tf_test_utils
from lockstep.backends.wire import Channel


class Double(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def f(self, x):
        return 2 * x

    @tf.function(input_signature=[tf.TensorSpec([6])])
    def spectrum(self, x):
        return tf.abs(tf.signal.rfft(x))  # The op at fault.


def bad_then_good():
    @tf_test_utils.compile_modules(m=Double)
    class Case(tf_test_utils.SavedModelTestCase):
        def test_1(self):
            self.modules.m.all.f([13, 0])

        def test_2(self):
            self.modules.m.all.f([1, 0]).assert_all_equal()

    return Case


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_segfault_fails_one_test(run_case):
    report = run_case(bad_then_good(), "segfaults,iree_interpreter")
    assert list(report.problems) == ["test_1"]
    for part in ("crash: The worker died of SIGSEGV", "last words", "iree_interpreter   agrees"):
        assert part in report.text
    assert "Disagreements" not in report.text
    assert "last words" in (report.folders[0] / "segfaults" / "log.txt").read_text()
    assert "1 call compared, 1 agreed, 1 failed" in report.summary


def test_a_hang_fails_one_test(run_case, tmp_path, monkeypatch):
    marker, is_readable = tmp_path / "pid", Channel.is_readable
    monkeypatch.setenv("HANG_MARKER", str(marker))

    def wait_until_it_hangs(channel, seconds):
        """The time is up once the backend hangs, however slow the steps before that are."""
        is_ready = is_readable(channel, seconds)
        if not is_ready and marker.exists() and threading.current_thread().name == "lockstep":
            marker.unlink()
            channel.deadline = 0
        return is_ready

    monkeypatch.setattr(Channel, "is_readable", wait_until_it_hangs)
    # Another setting gives another worker, which sees the variable.
    report = run_case(bad_then_good(), "hangs", backend_timeout=500, cache_megabytes=4001)
    assert list(report.problems) == ["test_1"]
    assert "timeout: No answer within 500 s while running" in report.text
    assert "planted.py" in report.text
    assert not marker.exists()


def test_a_worker_killed_in_a_call_fails_one_test(run_case, tmp_path, monkeypatch):
    marker = tmp_path / "pid"
    monkeypatch.setenv("HANG_MARKER", str(marker))

    def kill():
        wait_for(lambda: marker.exists() and marker.read_text())
        os.kill(int(marker.read_text()), signal.SIGKILL)

    threading.Thread(target=kill).start()
    # Another setting gives another worker, which sees the variable.
    report = run_case(bad_then_good(), "hangs", cache_megabytes=4000)
    assert list(report.problems) == ["test_1"]
    assert "died of SIGKILL" in report.text


HANGING_TEST = """
import tensorflow as tf
from lockstep import tf_test_utils
class M(tf.Module):
    f = tf.function(lambda self, x: x + 1, autograph=False)
@tf_test_utils.compile_modules(m=M)
class T(tf_test_utils.SavedModelTestCase):
    def test(self):
        self.modules.m.all.f(tf.constant([13.0]))
tf.test.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_test_process(how, tmp_path, root):
    for name in ("lockstep.toml", "planted.py"):
        shutil.copy(root / "tests" / name, tmp_path)
    (tmp_path / "x_test.py").write_text(HANGING_TEST)
    marker, scratch = tmp_path / "pid", tmp_path / "scratch"
    scratch.mkdir()
    process = psutil.Popen(
        [sys.executable, tmp_path / "x_test.py", "--target_backends=hangs,iree_interpreter"],
        env={**os.environ, "HANG_MARKER": str(marker), "TMPDIR": str(scratch)},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(marker.exists)
    children = process.children(recursive=True)
    assert len(children) >= 3
    process.send_signal(how)
    process.wait(60)

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)) and not list(scratch.glob("lockstep-*")))


def test_the_printed_command_reproduces_a_compile_error(run_body, root):
    report = run_body(Double, lambda m, _: m.all.spectrum(np.arange(6)), "iree_llvmcpu")
    message = report.text.partition("BackendError: ")[2]
    assert len(message.splitlines()) <= 20
    assert "m.spectrum(x: f32[6])" in message
    file, line = message.partition("Op:  RFFT")[2].splitlines()[0].rpartition(" at ")[2].split(":")
    with open(file) as source:
        assert "The op at fault" in source.readlines()[int(line) - 1]
    error = message.partition("compile: ")[2].splitlines()[0]
    command = message.partition("Reproduce:  ")[2].splitlines()[0]
    assert "iree-opt" in command
    replay = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert replay.returncode
    assert error[:50] in replay.stderr
    files = {path.name for path in (report.folders[0] / "iree_llvmcpu").iterdir()}
    assert files >= {"input.mlir", "log.txt", "reproducer.mlir"}


def test_a_compiler_that_segfaults_is_a_crash(run_body, tmp_path):
    compiler = tmp_path / "iree-compile"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] || kill -SEGV $$\n')
    compiler.chmod(0o755)
    report = run_body(Double, lambda m, _: m.all.f([1, 2]), iree_compile=str(compiler))
    assert "crash: iree-compile died of SIGSEGV" in report.text


def test_a_wrong_compiler_flag_is_named(run_body):
    report = run_body(Double, lambda m, _: m.all.f([1, 2]), iree_compile_flags="--iree-nonsense")
    assert "compile: " in report.text
    assert "--iree-nonsense" in report.text
