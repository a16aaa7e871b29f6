"""Whole campaigns, on IREE's interpreter with planted faults."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

from lockstep.fuzz.campaign import Campaign

pytestmark = pytest.mark.slow

PROGRAMS = 16
FAULTS = '{wrong = ["tanh"], crashes = ["sine"], refuses = ["cosine"]}'


def signature_of(op):
    """Each fault has a function of its own, so that none hides another in so few programs."""
    function = tf.function(lambda x: op(op(x + np.float32([1, 2, 3]))), autograph=False)
    return function.get_concrete_function(tf.TensorSpec([2, 3]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "faulty.py").write_text((request.path.parents[1] / "faulty.py").read_text())
    (folder / "lockstep.toml").write_text(
        f'[backends.faulty]\nclass = "faulty.py:Faulty"\nfaults = {FAULTS}\n'
    )
    signatures = {op.__name__: signature_of(op) for op in (tf.tanh, tf.sin, tf.cos)}
    tf.saved_model.save(tf.Module(), folder / "model", signatures)
    return folder


def start(folder, out, *flags):
    command = "fuzz", "model", "--target_backends=faulty", "--json", "--verbose", f"--out={out}"
    with (folder / f"{out}.log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "lockstep", *command, f"--programs={PROGRAMS}", *flags],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=log,
        )


def finish(folder, out, *flags):
    with start(folder, out, *flags) as process:
        output = process.communicate(timeout=600)[0]
    assert output, (folder / f"{out}.log").read_text()
    return process.returncode, json.loads(output)


def programs_in(log):
    found = re.findall(r"^# Program (\d+) .*\n((?:.* = .*\n)+)", log.read_text(), re.MULTILINE)
    return dict(found)


def gist(result):
    return {f["key"]: (f["ops"], f["seen"], f["program"]) for f in result["findings"]}


@pytest.fixture(scope="module")
def first(folder):
    return finish(folder, "first", "--jobs=2")


def test_planted_faults_are_found_reduced_and_sorted(first, folder):
    code, result = first
    assert (code, result["programs"], result["losses"]) == (1, PROGRAMS, [])
    found = {(f["kind"], *f["ops"]): f for f in result["findings"]}
    for planted in (("wrong result", "Tanh"), ("crash", "Sin"), ("unsupported", "Cos")):
        finding = found[planted]
        assert finding["new"]
        assert planted[1] in (folder / finding["bundle"] / "reduced" / "report.md").read_text()
        assert finding["name"][-6:] in (folder / "first" / "report.html").read_text()
    assert found["wrong result", "Tanh"]["owner"] == "backend"
    assert result["backends"]["faulty"]["agreed"], "It must steer around what it has found."


def test_a_finding_is_a_bundle_that_replays(first, folder, cli):
    bundle = next(f["bundle"] for f in first[1]["findings"] if f["ops"] == ["Tanh"])
    assert cli("replay", folder / bundle)[0] == 1


def test_after_a_kill_a_cluster_goes_on_to_the_same_end(first, folder, tmp_path):
    """And against the first campaign as its baseline, nothing is new."""

    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with start(folder, "second", "--jobs=1") as killed:
        wait_for(lambda: len(programs_in(folder / "second.log")) >= 3)
        family = psutil.Process(killed.pid).children(recursive=True)
        killed.send_signal(signal.SIGKILL)
    assert 3 <= Campaign.read(folder / "second").programs < PROGRAMS
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))

    address, cluster = tmp_path / "scheduler.json", []
    local = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
    worker = "worker", "--no-nanny", "--nthreads=1", "--resources=faulty=1"
    try:
        for arguments in (("scheduler", "--port=0"), worker):
            command = [sys.executable, "-m", "dask", *arguments, *local]
            cluster.append(
                subprocess.Popen(
                    [*command, f"--scheduler-file={address}"],
                    cwd=tmp_path,
                    env={**os.environ, "DASK_TEMPORARY_DIRECTORY": str(tmp_path)},
                    stderr=subprocess.DEVNULL,
                )
            )
        wait_for(lambda: address.exists() and address.read_text().endswith("}"))
        scheduler = f"--scheduler={json.loads(address.read_text())['address']}"
        code, result = finish(folder, "second", scheduler, "--baseline=first")
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    assert (code, result["programs"]) == (0, PROGRAMS)
    assert gist(result) == gist(first[1])
    programs = programs_in(folder / "second.log")
    assert len(programs) >= PROGRAMS - 1  # The kill may come between recording one and printing it.
    assert programs.items() <= programs_in(folder / "first.log").items()
