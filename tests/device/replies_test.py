"""A device may send anything. These take the place of its runner, from the first reply on."""

import json
import socket
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import lockstep
from lockstep.backends.remote import machine, replies
from lockstep.backends.wire import Channel, InvalidMessage

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


def received(header, data=b"", length=None):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        theirs.sendall(struct.pack("<Q", length or len(text)) + text + data)
        theirs.close()
        return Channel(ours, replies.LIMITS).receive()


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (["float32", [2], 4], "do not fit"),
        (["object", [1], 8], "do not fit"),
        (["V8", [1], 8], "do not fit"),
        (["string", [1 << 40], 8], "do not fit"),
        (["float32", [-1, -1], 4], "do not fit"),
        (["uint8", [1 << 40], 1 << 40], "over 8 GiB"),
        (["float8_none", [1], 1], "cannot be read"),
    ],
)
def test_an_array_must_be_what_its_header_says(layout, words):
    with pytest.raises(InvalidMessage, match=words):
        received({"arrays": [layout]}, bytes(8))


def test_a_header_is_refused_past_its_limits():
    with pytest.raises(InvalidMessage, match="limit of 64 MiB"):
        received(b"", length=1 << 60)
    with pytest.raises(InvalidMessage):
        received(b"[" * 100_000)


@given(JSON, st.sampled_from([*replies.MACHINE, *replies.FACTS, "arrays"]))
def test_any_reply_is_valid_or_refused(value, key):
    whole = {**machine.describe(), "notes": [], "known_limits": [], "cautions": [], "scheme": ""}
    try:
        message = received({**whole, "arrays": [], key: value})[0]
        found = replies.checked(message, {**replies.MACHINE, **replies.FACTS})
    except InvalidMessage:
        return
    assert all(type(found[name]) is type(whole[name]) for name in whole)


def test_a_device_cannot_add_a_compiler_flag():
    facts = {"architecture": "aarch64", "features": ["dotprod", "x --load-pass-plugin=/a.so"]}
    assert machine.Machine.from_json({**machine.describe(), **facts}).llvm_flags() == [
        "--iree-llvmcpu-target-triple=aarch64-linux-gnu",
        "--iree-llvmcpu-target-cpu=generic",
        "--iree-llvmcpu-target-cpu-features=+dotprod",
    ]


def run_with(board, change, when="reply.get('arrays')"):
    """`change` is code that edits `reply` on the device, by default after each run."""
    (board.folder / "sitecustomize.py").write_text(
        "import json\n"
        "def dumps(reply, real=json.dumps):\n"
        f"    if {when}: {change}\n"
        "    return real(reply)\n"
        "json.dumps = dumps\n"
    )
    board.configure(via=["env", f"PYTHONPATH={board.folder}"])
    return lockstep.compare_backends(tf.negative, np.ones(2, np.float32), backends=[board.spec])


def test_an_invalid_reply_fails_the_call(board):
    failure = run_with(board, "reply['notes'] = 3").failures["board"]
    assert failure.stage == "unavailable" and "notes is missing, or of the wrong" in failure.summary


def test_a_failure_from_a_device_names_no_file_here_and_controls_no_terminal(board):
    fields = {"stage": "run", "summary": "\x1b[2Jno", "log": "", "op": None}
    fields |= {"evidence": str(board.folder), "reproduce": ["true"]}
    failure = run_with(board, f"reply['failure'] = {fields!r}").failures["board"]
    assert (failure.summary, failure.evidence, failure.reproduce) == ("[2Jno", None, ())


def test_another_cpu_is_compiled_for_by_its_features(board):
    result = run_with(board, "reply['answer']['cpuinfo'] = 'another'", "'cpuinfo' in str(reply)")
    plan = result.runners["board"].made_plan(result.call)
    flags = result.runners.backend("board").describe(plan)["iree_flags"]
    assert result.agrees and "--iree-llvmcpu-target-cpu=generic" in flags
    assert any(flag.startswith("--iree-llvmcpu-target-cpu-features=+") for flag in flags)
