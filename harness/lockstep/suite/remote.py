"""What a Dask worker does with a job."""

import dataclasses
import json
import shutil
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lockstep
from lockstep.backends.process import scratch_folder
from lockstep.record import manifest
from lockstep.suite import shipping
from lockstep.suite.jobs import Job
from lockstep.suite.launching import Launcher
from lockstep.suite.running import run_job

IDLE_SECONDS = 60
"""A run's files and fork servers go once no job has used them for this long, as the run's client
may have been killed."""


@dataclass
class _Site:
    root: Path
    launcher: Launcher
    users: int = 0
    timer: threading.Timer | None = None


_sites: dict[str, _Site] = {}
_lock = threading.Lock()


def release(run: str) -> None:
    with _lock:
        site = _sites.pop(run, None)
    if site:
        site.launcher.close()
        shutil.rmtree(site.root, ignore_errors=True)


def _enter(run: Mapping[str, str], files: bytes) -> _Site:
    with _lock:
        if run["id"] not in _sites:
            root = scratch_folder("run")
            shipping.unpack(files, root)
            (folder := root / run["folder"].lstrip("/")).mkdir(parents=True, exist_ok=True)
            _sites[run["id"]] = _Site(root, Launcher(folder))
        site = _sites[run["id"]]
        site.users += 1
        if site.timer:
            site.timer.cancel()
        return site


def _leave(run: str, site: _Site) -> None:
    with _lock:
        site.users -= 1
        if not site.users:
            site.timer = threading.Timer(IDLE_SECONDS, release, [run])
            site.timer.daemon = True
            site.timer.start()


def run_remotely(run_text: str, job_text: str, files: bytes) -> tuple[str, bytes]:
    """Returns the job's result as JSON, and its bundles as an archive.

    The files lie here under their whole path on the client's machine, below a scratch folder. So
    taking that folder out of any text gives the path that the client knows.
    """
    import distributed

    run, job = json.loads(run_text), Job.from_json(json.loads(job_text))
    if run["version"] != lockstep.__version__:
        raise RuntimeError(f"it has Lockstep {lockstep.__version__}, not {run['version']}")
    site, artifacts = _enter(run, files), scratch_folder("artifacts")
    try:
        flags: dict[str, Any] = {**job.flags, "artifacts_dir": str(artifacts)}
        here = dataclasses.replace(job, file=f"{site.root}{job.file}", flags=flags)
        result = run_job(here, site.launcher)
        result.worker = str(distributed.get_worker().name)

        def at_home(text: str) -> str:
            text = text.replace(str(artifacts), json.dumps(run["artifacts"])[1:-1])
            return text.replace(str(site.root), "")

        for name in (f"*/*/{manifest.FILE_NAME}", "*/*/*/located.json"):
            for file in artifacts.glob(name):
                file.write_text(at_home(file.read_text("utf-8")), "utf-8")
        bundles = shipping.pack(filter(Path.is_file, artifacts.rglob("*")), artifacts)
        return at_home(json.dumps(asdict(result))), bundles
    finally:
        shutil.rmtree(artifacts, ignore_errors=True)
        _leave(run["id"], site)
