"""Plants wrong values, crashes, hangs and killed workers, on every kind of thread and runner.

Each fault must give exactly one red test, hurt no other test, and leave no process behind. By
default this plants a seeded sample. `MIXED_FAULTS=1000 pytest tests/mixed_faults_test.py` plants
1,000.
"""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

RUNNERS = {
    "script": ["faults_test.py"],
    "unittest": ["-m", "unittest", "faults_test"],
    "pytest": ["-m", "pytest", "-q", "-rfE", "--tb=no", "-p", "no:cacheprovider"],
    "xdist": ["-m", "pytest", "-q", "-rfE", "--tb=no", "-n", "2"],
    "lockstep": ["-m", "lockstep", "test", "--results=results.json", "--test_output=summary"],
}
FAULTS = {"wrong": 11, "crash": 12, "hang": 13, "killed": 14}
STAGES = {"wrong": "mismatch", "crash": "crash", "hang": "timeout", "killed": "crash"}
PLACES = "direct unasserted joined unjoined unread_pool read_pool task among_others".split()
COUNT = int(os.environ.get("MIXED_FAULTS", 30))

BACKEND = """
import ctypes, os, pathlib, time
from lockstep.backends import Executable
from lockstep.backends.iree import Interpreter

class Faulty(Interpreter):
    def compile(self, program):
        return Wrapped(super().compile(program))

class Wrapped(Executable):
    def __init__(self, honest):
        self.honest = honest

    def run(self, inputs):
        code = inputs[0][0]
        if code == 12:
            ctypes.string_at(0)
        if code == 14:
            pathlib.Path(__file__).with_name(f"kill.{os.getpid()}").touch()
        if code in (13, 14):
            time.sleep(600)
        return [value + (code == 11) for value in self.honest.run(inputs)]
"""

TESTS = """
import asyncio, json, pathlib, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import tensorflow as tf
from lockstep import tf_test_utils
from lockstep.backends.client import Client

# Only a call that hangs gets a short timeout, so that a slow machine fails no other.
def request(self, message, program, inputs, hold, timeout, *more, real=Client.request, **options):
    timeout = 0.5 if inputs and inputs[0].flat[0] == 13 else timeout
    return real(self, message, program, inputs, hold, timeout, *more, **options)

Client.request = request

class Twice(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def f(self, x):
        return 2 * x

@tf_test_utils.compile_modules(m=Twice)
class Case(tf_test_utils.SavedModelTestCase):
    def call(self, code):
        return self.modules.m.all.f(np.float32([code, 2]))

    def check(self, code):
        self.call(code).assert_all_close()

    direct, unasserted = check, call

    def joined(self, code):
        thread = threading.Thread(target=self.check, args=[code])
        thread.start()
        thread.join()

    def unjoined(self, code):
        threading.Thread(target=lambda: (time.sleep(0.05), self.check(code))).start()

    def unread_pool(self, code):
        ThreadPoolExecutor(2).map(self.check, [1, code, 2])

    def read_pool(self, code):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self.check, [1, code, 2]))

    def task(self, code):
        async def check():
            self.check(code)

        async def main():
            asyncio.create_task(check())
            await asyncio.sleep(0)

        asyncio.run(main())

    def among_others(self, code):
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(self.check, n) for n in (1, 2, 3, code, 4, 5, 6)]
        del futures[3]
        hurt = [repr(error) for future in futures if (error := future.exception())]
        if hurt:
            pathlib.Path(__file__).with_name("hurt").write_text(str(hurt))

PLAN = json.loads(pathlib.Path(__file__).with_name("plan.json").read_text())
for name, (place, code) in PLAN.items():
    setattr(Case, name, lambda self, place=place, code=code: getattr(self, place)(code) and None)

if __name__ == "__main__":
    tf.test.main()
"""


def processes_with(token):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if token in process.environ():
                found.append(process.cmdline())
    return found


@pytest.mark.slow
@pytest.mark.parametrize("runner", RUNNERS)
def test_each_fault_gives_one_red_test(runner, tmp_path):
    draw, plan, planted = random.Random(runner), {}, {}
    for number in range(COUNT // len(RUNNERS)):
        fault = draw.choice(list(FAULTS))
        planted[f"test_{number:04}_bad"] = fault
        plan[f"test_{number:04}_bad"] = draw.choice(PLACES), FAULTS[fault]
        plan[f"test_{number:04}_good"] = draw.choice(PLACES), 1
    config = (
        'target_backends = ["faulty"]\n[defaults]\nsize = "enormous"\n'
        '[backends.faulty]\nclass = "faulty.py:Faulty"\n'
    )
    files = {"faulty.py": BACKEND, "faults_test.py": TESTS, "lockstep.toml": config}
    for name, text in {**files, "plan.json": json.dumps(plan)}.items():
        (tmp_path / name).write_text(text)
    token, log = f"MARK_{uuid.uuid4().hex}", tmp_path / "log"
    with log.open("w") as file:
        command = [sys.executable, *RUNNERS[runner]]
        options = {"cwd": tmp_path, "env": {**os.environ, token: "1"}}
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
        deadline = time.monotonic() + 300 + 30 * len(planted)
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.kill()
                pytest.fail(f"The run hangs.\n{log.read_text()}")
            for request in tmp_path.glob("kill.*"):
                request.unlink()
                os.kill(int(request.suffix[1:]), signal.SIGKILL)
            time.sleep(0.02)
    output = log.read_text()

    assert process.returncode == 1, output
    if runner == "lockstep":
        cells = json.loads((tmp_path / "results.json").read_text())["cells"]
        stages = {c["test"].removeprefix("Case."): c.get("stage", c["status"]) for c in cells}
        assert stages == {name: STAGES.get(planted.get(name), "passed") for name in plan}
    else:
        red = re.findall(r"^(?:FAIL: |ERROR: |(?:FAILED|ERROR) \S+::)(test_\w+)", output, re.M)
        assert sorted(red) == list(planted), output
        ran = f"{len(planted)} passed" if "pytest" in command else f"Ran {len(plan)} tests"
        assert ran in output
    assert len(list(tmp_path.glob("artifacts/failures/*"))) == len(planted)
    assert not (tmp_path / "hurt").exists()
    deadline = time.monotonic() + 30
    while (left := processes_with(token)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left
