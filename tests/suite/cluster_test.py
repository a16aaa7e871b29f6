"""A real Dask scheduler and two worker processes, on loopback."""

import json
import os
import subprocess
import sys

import psutil
import pytest

VM = "iree_interpreter"
LOCAL = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"


@pytest.fixture
def cluster(project, tmp_path):
    processes = {}

    def start(name, *arguments):
        (folder := tmp_path / name).mkdir()
        processes[name] = subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *LOCAL, f"--scheduler-file={address}"],
            cwd=folder,
            env={**project.environment, "WORKER": name, "DASK_TEMPORARY_DIRECTORY": str(folder)},
            stderr=subprocess.DEVNULL,
        )

    address = tmp_path / "scheduler.json"
    try:
        start("scheduler", "scheduler", "--port=0")
        project.wait_for(lambda: address.exists() and address.read_text().endswith("}"))
        for name, own in (("doomed", "iree_llvmcpu"), ("survivor", "scale")):
            resources = f"--resources={VM}=1,{own}=1"
            start(name, "worker", f"--name={name}", "--no-nanny", "--nthreads=1", resources)
        yield json.loads(address.read_text())["address"], processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_results(project, cluster, tmp_path):
    address, processes = cluster
    project.configure("""
        [tests."many_test.py"]
        shard_count = 4
        [tests."wrong_test.py"]
        additional_backends = ["scale"]
        [tests."stranded_test.py"]
        additional_backends = ["hang"]
    """)
    (project.folder / "helper.py").write_text("FIRST = 13")
    body = """
def test_{}(self):
    log("ran", os.environ.get("WORKER"), os.getpid(), __file__)
    time.sleep(600 if os.environ.get("WORKER") == "doomed" else 0)
    self.call()
"""
    project.write("many_test.py", "".join(map(body.format, range(6))))
    project.write(
        "wrong_test.py", "def test_it(self): self.call(FIRST)", "from helper import FIRST"
    )
    project.write("stranded_test.py", "def test_it(self): self.call()")
    files = "many_test.py", "wrong_test.py"
    assert project.run(*files, "--artifacts_dir=../local") == 1, project.output
    local = [project.verdicts(file) for file in files]
    project.log_file.unlink()

    from distributed import Client

    with Client(address) as client:
        client.wait_for_workers(2, timeout=120)
    with project.start(f"--scheduler={address}", "--worker_wait=1") as process:
        try:
            project.wait_for(lambda: project.logged("ran", "doomed"))
            processes["doomed"].kill()
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert process.returncode == 1, output
    assert [project.verdicts(file) for file in files] == local
    assert len(project.logged("ran", "survivor")) == 6
    assert f"{VM}   8 calls compared" in output
    ((pid, file),) = project.logged("ran", "doomed")
    assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie"
    assert file != str(project.folder / "many_test.py")

    assert project.verdicts("stranded_test.py") == {
        ("it", VM): "passed",
        ("(file)", "hang"): "unavailable",
    }
    assert "--resources=hang=1" in output

    cell = project.cells("wrong_test.py")["it", "scale"]
    assert 'File "wrong_test.py"' in cell["message"]
    assert os.path.dirname(cell["bundle"]) == str(project.folder / ".lockstep" / "failures")
    replay = [sys.executable, "-m", "lockstep", "replay", cell["bundle"]]
    done = subprocess.run(replay, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "Disagreements" in done.stdout) == (1, True), done.stderr
