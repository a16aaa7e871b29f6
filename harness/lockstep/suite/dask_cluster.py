"""Runs jobs on an existing Dask cluster: the client's side, the worker's side, and the archives
that carry files between them. Dask places the jobs, and runs a lost worker's job again."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lockstep.archives import pack, unpack
from lockstep.backends.process import scratch_folder
from lockstep.errors import UsageError, first_line
from lockstep.outcome import Stage
from lockstep.record import manifest
from lockstep.record.results import Cell
from lockstep.settings import config_file
from lockstep.suite.job_runner import run_job
from lockstep.suite.jobs import Job, JobResult
from lockstep.suite.launching import Launcher
from lockstep.suite.survey import source_files
from lockstep.version import __version__

CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask. Run: pip install distributed") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot reach a Dask scheduler at {address}: {first_line(error)}. "
            "Give the address that `dask scheduler` printed, such as tcp://10.0.0.1:8786."
        ) from None


def _needs(job: Job) -> set[str]:
    return {*job.backends, job.reference} - {"tf"}


class Run:
    """A run's connection to the cluster, and the files that its tasks need."""

    def __init__(self, client: Any, files: Sequence[Path], artifacts_dir: Path) -> None:
        self.client, self._artifacts_dir = client, artifacts_dir
        self.id = uuid.uuid4().hex
        facts = {"id": self.id, "folder": os.getcwd(), "artifacts": str(artifacts_dir)}
        self.facts = json.dumps({**facts, "version": __version__})
        # A task, not scattered data, so that Dask can make it again when its worker is lost.
        self.files = client.submit(bytes, pack(files, Path("/")), key=f"lockstep-files-{self.id}")

    def offers(self) -> list[set[str]]:
        """The backends of each worker."""
        workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return [
            {n for n, amount in w["resources"].items() if amount >= 1} for w in workers.values()
        ]

    def submit(self, function: Callable[..., Any], task: Any, backends: Iterable[str]) -> Any:
        """Runs `function(facts, task as JSON, files)` on a worker that has these backends."""
        arguments = self.facts, json.dumps(task), self.files
        key, resources = f"lockstep-job-{uuid.uuid4().hex}", dict.fromkeys(backends, 1)
        return self.client.submit(function, *arguments, key=key, resources=resources)

    def result(self, job: Job, future: Any) -> JobResult:
        try:
            text, bundles = future.result()
        except Exception as error:
            hint = " Install the same Lockstep on every worker." * (
                "lockstep" in str(error).lower()
            )
            why = f"The worker could not run it: {type(error).__name__}: {first_line(error)}.{hint}"
            return JobResult.not_run(job, str(Stage.CRASH), why)
        unpack(bundles, self._artifacts_dir)
        data = json.loads(text)
        return JobResult(**{**data, "job": job, "cells": list(map(Cell.from_json, data["cells"]))})


def run_on_cluster(
    jobs: Sequence[Job],
    address: str,
    artifacts_dir: Path,
    patience: float,
    progress: Callable[[str], None],
) -> Generator[JobResult, None, None]:
    """Results come as the jobs finish. A job waits `patience` seconds for a worker to exist."""
    folders = {Path(job.file).parent for job in jobs}
    with shipping(address, files_for(folders, artifacts_dir / "failures"), artifacts_dir) as run:
        yield from _drive(run, list(jobs), patience, progress)


@contextlib.contextmanager
def shipping(address: str, files: Sequence[Path], artifacts_dir: Path) -> Iterator[Run]:
    """Connects, and afterwards has the workers drop the run's files and processes."""
    with _connect(address) as client, warnings.catch_warnings(action="ignore"):
        run = Run(client, files, artifacts_dir)
        try:
            yield run
        except (OSError, RuntimeError, AttributeError) as error:
            if client.status == "running" and not isinstance(error, OSError):
                raise
            raise UsageError(f"Lost the scheduler at {address}: {first_line(error)}") from None
        finally:
            with contextlib.suppress(Exception):
                client.run(release, run.id, on_error="ignore", callback_timeout=5)


def _drive(
    run: Run, waiting: list[Job], patience: float, progress: Callable[[str], None]
) -> Iterator[JobResult]:
    running: dict[Any, Job] = {}
    stranded: dict[frozenset[str], float] = {}
    while waiting or running:
        for future in [future for future in running if future.done()]:
            yield run.result(running.pop(future), future)
        offers = run.offers()
        for future, job in list(running.items()):
            if not _has_a_worker(job, offers) and not future.done():
                future.cancel()
                waiting.append(running.pop(future))
        pending, waiting = waiting, []
        for job in pending:
            needs = frozenset(_needs(job))
            if _has_a_worker(job, offers):
                stranded.pop(needs, None)
                if running and job.alone:
                    waiting.append(job)
                else:
                    running[run.submit(run_remotely, asdict(job), _needs(job))] = job
            elif parts := _split(job, offers):
                pending += parts
            elif needs not in stranded:
                stranded[needs] = time.monotonic()
                progress(f"Waiting {patience:g} s for a worker with {', '.join(needs) or 'tf'}")
                waiting.append(job)
            elif time.monotonic() - stranded[needs] < patience:
                waiting.append(job)
            else:
                yield JobResult.not_run(job, str(Stage.UNAVAILABLE), _no_worker(job, len(offers)))
        time.sleep(_POLL_SECONDS * bool(waiting or running))


def _has_a_worker(job: Job, offers: Sequence[set[str]]) -> bool:
    return any(_needs(job) <= offer for offer in offers)


def _split(job: Job, offers: Sequence[set[str]]) -> list[Job]:
    """The most that one worker can take of a job, and the rest."""
    shares = [[name for name in job.backends if _needs(job.on([name])) <= own] for own in offers]
    most = max(shares, key=len, default=[])
    return [job.on(most), job.on([n for n in job.backends if n not in most])] if most else []


def _no_worker(job: Job, workers: int) -> str:
    resources = ",".join(f"{name}=1" for name in sorted(_needs(job)))
    flag = f" --resources={resources}" if resources else ""
    return (
        f"No worker can take this job, of the {workers} that the scheduler has. "
        f"Start one where it can run: dask worker ADDRESS{flag}"
    )


IDLE_SECONDS = 60
"""A run's files and fork servers go once no job has used them for this long, as the run's client
may have been killed."""


@dataclass
class Site:
    """What a worker keeps for one run."""

    root: Path
    launcher: Launcher
    """Its folder is the copy of the one that the run was started in."""
    users: int = 0
    timer: threading.Timer | None = None
    pool: Any = None
    """A campaign's processes, which stay from one task to the next."""


_sites: dict[str, Site] = {}
_lock = threading.Lock()


def release(run: str) -> None:
    with _lock:
        site = _sites.pop(run, None)
    if site:
        site.launcher.close()
        shutil.rmtree(site.root, ignore_errors=True)


@contextlib.contextmanager
def site_of(run_text: str, files: bytes) -> Iterator[Site]:
    run = json.loads(run_text)
    if run["version"] != __version__:
        raise RuntimeError(f"it has Lockstep {__version__}, not {run['version']}")
    with _lock:
        if run["id"] not in _sites:
            root = scratch_folder("run")
            unpack(files, root)
            (folder := root / run["folder"].lstrip("/")).mkdir(parents=True, exist_ok=True)
            _sites[run["id"]] = Site(root, Launcher(folder))
        site = _sites[run["id"]]
        site.users += 1
        if site.timer:
            site.timer.cancel()
    try:
        yield site
    finally:
        with _lock:
            site.users -= 1
            if not site.users:
                site.timer = threading.Timer(IDLE_SECONDS, release, [run["id"]])
                site.timer.daemon = True
                site.timer.start()


def run_remotely(run_text: str, job_text: str, files: bytes) -> tuple[str, bytes]:
    """Returns the job's result as JSON, and its bundles as an archive.

    The files lie here under their whole path on the client's machine, below a scratch folder. So
    taking that folder out of any text gives the path that the client knows.
    """
    import distributed

    run, job = json.loads(run_text), Job.from_json(json.loads(job_text))
    with site_of(run_text, files) as site, contextlib.ExitStack() as stack:
        artifacts = scratch_folder("artifacts")
        stack.callback(shutil.rmtree, artifacts, ignore_errors=True)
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
        bundles = pack(filter(Path.is_file, artifacts.rglob("*")), artifacts)
        return at_home(json.dumps(asdict(result))), bundles


MAX_SHIPPED_BYTES = 512 << 20


def files_for(folders: Iterable[Path], left_out: Path) -> list[Path]:
    """All that lies in or under each of these folders, and the folder of its lockstep.toml."""
    roots, files = set(), set()
    for folder in folders:
        config = config_file.find(folder)
        roots |= {folder, config.path.parent if config.path else folder}
        classes = ((v.factory or "").rpartition(":")[0] for v in config.variants.values())
        files |= {Path(os.path.abspath(name)) for name in classes if os.path.isfile(name)}
    size = 0
    for root in roots:
        for file in source_files(root):
            if file not in files and not file.is_relative_to(left_out):
                files.add(file)
                if (size := size + file.stat().st_size) > MAX_SHIPPED_BYTES:
                    raise UsageError(
                        f"{root} holds more than the {MAX_SHIPPED_BYTES >> 20} MiB that can be "
                        "sent to workers. Move the tests and their lockstep.toml to a folder of "
                        "their own."
                    )
    return sorted(files)
