"""What goes over a launcher's link, and each way in which the link can fail."""

import importlib.metadata
import signal
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends.client import client_for
from lockstep.comparison import Comparison
from lockstep.outcome import Failure

X = np.arange(4, dtype=np.float32)
LARGE = np.random.default_rng(0).random(1 << 20, np.float32)


class Small(tf.Module):
    @tf.function
    def double(self, x):
        return x * 2

    @tf.function
    def triple(self, x):
        return x * 2 + x

    @tf.function
    def count_to(self, n):
        """With a large n, it keeps a device busy and TensorFlow is never asked."""
        return tf.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, tf.sin(x)), (0, 1.0))[1]


SMALL = Small()


def session_on(board, module=SMALL, **settings):
    return lockstep.Session(module, [board.spec], **settings)


def assert_one_failure(board, session, result, stage, words):
    assert result.failed == {"board": stage}
    assert words in result.failures["board"].summary
    board.assert_nothing_is_left()
    assert session.call("double", X).agrees


def start_failure(board):
    status = client_for(board.spec).status(60)
    assert isinstance(status, Failure) and status.stage == "unavailable"
    return status.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (("cut", "up", 1 << 20), "was lost while sending 4 MB"),
        (("cut", "down", 1 << 20), "It said: Connection reset by peer."),
        (("freeze", "up", 1 << 20), "was silent for 3 s while sending 4 MB"),
        (("freeze", "down", 1 << 20), "was silent for 3 s while running"),
        (("flip", "down", 1 << 20), "bytes that the runner did not send"),
        (("text", "down", 0), "Broadcast message from root"),
    ],
    ids=lambda value: " ".join(value[:2]) if isinstance(value, tuple) else "",
)
def test_a_damaged_link_fails_one_call(board, ssh, fault, words):
    board.configure(via=ssh, **{"launcher_timeout": 3} if fault[0] == "freeze" else {})
    session = session_on(board)
    assert session.call("double", X).agrees
    board.plant(*fault)
    assert_one_failure(board, session, session.call("double", LARGE), "unavailable", words)


def run_for_ever(board, session, meanwhile=None, timeout=600):
    """`meanwhile` is called once the runner is busy with the call. `timeout` is for that alone."""
    call, client = (
        session.call("count_to", np.int32(2)).call,
        session.runners.backend("board").client,
    )
    exchange, runner = client._exchange, board.processes()[1]

    def once_busy(idle):
        while runner.cpu_times().user < idle + 0.2:
            time.sleep(0.02)
        meanwhile()

    def watched(request, arrays, seconds, doing):
        if doing == "running" and meanwhile:
            threading.Thread(target=once_busy, args=[runner.cpu_times().user], daemon=True).start()
        return exchange(request, arrays, timeout if doing == "running" else seconds, doing)

    endless = type(call)(call.program, (np.array(2**31 - 1, np.int32),), {}, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_exchange", watched)
        return Comparison.of(session.runners.run(endless, ["board"]))


@pytest.mark.slow
def test_a_link_that_is_cut_in_a_call_ends_the_busy_runner(board, ssh):
    board.configure("iree_interpreter", via=ssh, launcher_timeout=4)
    session = session_on(board)
    result = run_for_ever(board, session, lambda: board.plant("cut", "down"))
    assert_one_failure(board, session, result, "unavailable", "was lost while running")


def test_a_call_that_hangs_is_a_timeout_and_no_silent_link(board, ssh):
    board.configure("iree_interpreter", via=ssh, launcher_timeout=3)
    session = session_on(board)
    result = run_for_ever(board, session, timeout=5)
    assert_one_failure(board, session, result, "timeout", "No answer within 5 s")


@pytest.mark.parametrize(
    ("victim", "stage", "words"),
    [(0, "unavailable", "was lost while running"), (1, "crash", "on the device died of SIGSEGV")],
    ids=["a reboot", "a crash of the runtime"],
)
def test_a_device_that_dies_is_told_from_a_runtime_that_crashes(board, ssh, victim, stage, words):
    board.configure("iree_interpreter", via=ssh)
    session = session_on(board)

    def kill():
        board.processes()[victim].send_signal(signal.SIGSEGV if victim else signal.SIGKILL)

    assert_one_failure(board, session, run_for_ever(board, session, kill), stage, words)


def test_a_lost_link_is_no_expected_failure(board, run_body):
    from lockstep import tf_test_utils

    board.configure("iree_interpreter")
    assert session_on(board).call("double", X).agrees
    board.plant("cut", "down")
    source = board.folder / "own_test.py"
    source.write_text("def body(module, test):\n    module.all.double([1.0]).assert_all_close()\n")
    module = type(sys)("own_test")
    module.__file__ = str(source)
    exec(source.read_text(), vars(module))
    expected = tf_test_utils.expect_failure(["board"], "crash", "It has a bug.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "own_test", module)
        assert "was lost while" in run_body(Small, module.body, "board", expected).text
        run_body(Small, module.body, "board").assert_green()
        board.configure(via=["false"])
        assert "did not open" in run_body(Small, module.body, declare={"backends": ["board"]}).text


def test_a_device_that_is_down_at_first_is_tried_again(board):
    board.configure(via=["sh", "-c", 'test -e up || { echo No route >&2; exit 255; }; "$@"', "-"])
    assert "did not open: the launcher exited with status 255. It said: No route." in start_failure(
        board
    )
    (board.folder / "up").touch()
    assert session_on(board).call("double", X).agrees


def test_a_login_banner_is_skipped(board):
    board.configure(via=["sh", "-c", r'printf "Welcome\377\n\0>>> lockstep-0 3"; exec "$@"', "-"])
    assert session_on(board).call("double", X).agrees


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"launcher": ["no-such-ssh", "x"]}, "Cannot start the launcher 'no-such-ssh'"),
        ({"launcher": ["ssh board"]}, "Give each word its own item"),
        (
            {"launcher": ["sh", "-c", "exec yes Welcome"]},
            "printed over 1 MiB before Python started",
        ),
        ({"launcher": ["sh", "-c", "sleep 99"], "launcher_timeout": 0.5}, "silent for 0.5 s"),
        ({"launcher": ["sh", "-c", '"$@" </dev/null', "-"]}, "pass on its standard input"),
        ({"python": "/no/python"}, "needs Python 3.11 or later, with NumPy"),
        ({"launcher": ["sh", "-c", '"$1" -S -i', "-"]}, "No module named 'numpy'"),
        ({"launcher_timeout": 0}, "above zero"),
        ({"base": "tf_xla"}, "cannot run through a launcher"),
        ({"base": "iree_llvmcpu_arm64"}, "this backend is for aarch64"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_launcher_that_cannot_work_says_why(board, options, words):
    board.configure(**options)
    assert words in start_failure(board)


def test_a_terminal_is_refused(board, ssh):
    board.configure(via=[ssh[0], "-tt", *ssh[1:]])
    assert "Take -t out of it" in start_failure(board)
    board.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("base", "package"), [("iree_llvmcpu", "iree-base-runtime"), ("tflite", "ai-edge-litert")]
)
def test_a_runtime_of_another_release_is_refused_unless_it_is_named(board, base, package):
    (record := board.folder / "old" / f"{package.replace('-', '_')}-1.9.0.dist-info").mkdir(
        parents=True
    )
    (record / "METADATA").write_text(f"Name: {package}\nVersion: 1.9.0\n")
    board.configure(base, ["env", f"PYTHONPATH={record.parent}"])
    assert f"has {package} 1.9.0, and needs {importlib.metadata.version(package)}" in start_failure(
        board
    )
    board.assert_nothing_is_left()
    board.configure(base, ["env", f"PYTHONPATH={record.parent}"], runtime_version="1.9")
    assert "1.9.0" in client_for(board.spec).status(60).info.version


@pytest.mark.parametrize("has_shell", [True, False])
def test_a_path_stays_text_with_or_without_a_remote_shell(board, ssh, has_shell):
    python = board.home / "it's $(touch hit); `touch hit` *" / "py thon"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    board.configure(via=ssh * has_shell, python=f"~/{python.relative_to(board.home)}")
    assert session_on(board).call("double", X).agrees


class Table(tf.Module):
    """100 MB of weights."""

    def __init__(self):
        self.rows = tf.Variable(np.random.default_rng(0).random((25_000, 1000), np.float32))

    @tf.function
    def look_up(self, ids):
        return tf.gather(self.rows, ids) * 2

    @tf.function
    def decay(self):
        return self.rows.assign(self.rows * 0.5)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "weights"),
    [("iree_llvmcpu", "argument"), ("iree_llvmcpu", "constant"), ("tflite", None)],
)
def test_each_weight_is_sent_once(board, base, weights):
    board.configure(base, **{"iree_weights": weights} if weights else {})
    session = session_on(board, Table())
    assert session.call("look_up", np.int32([1, 2])).agrees
    assert 100e6 < board.sent() < 101e6
    for ids in ([3, 4], [5, 6, 7]):  # The second needs another program.
        assert session.call("look_up", np.int32(ids)).agrees
        assert board.sent() < 50e3
    if weights == "argument":  # Nor do the values that the device has computed go back to it.
        assert session.call("decay").agrees and session.call("decay").agrees
        assert board.sent() < 50e3


def test_an_idle_vulkan_runner_is_paused(board, vulkan):
    board.configure("iree_vulkan")
    session = session_on(board)
    for _ in range(2):
        assert session.call("double", X).agrees
    deadline = time.monotonic() + 10
    while board.processes()[1].status() != "stopped":
        assert time.monotonic() < deadline
    client_for(board.spec).stop()
    board.assert_nothing_is_left()


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_link_that_drops_while_a_result_is_judged_never_lets_it_pass_unjudged(board, comes_back):
    board.configure(via=["sh", "-c", 'test ! -e down && exec "$@"', "-"])
    session = session_on(board, audit=True)
    run = session.advance(session.model.bind("triple", [X], {}))
    board.plant("cut", "down")
    if not comes_back:
        (board.folder / "down").touch()
    result = Comparison.of(run)
    assert result.failed == ({} if comes_back else {"board": "unavailable"})
    assert result.agrees is comes_back and not result.warnings
    assert not (board.folder / "fault").exists()
