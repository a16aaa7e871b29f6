"""Runs jobs on an existing Dask cluster. Dask places them, and runs a lost worker's again."""

import contextlib
import json
import logging
import os
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lockstep
from lockstep.errors import UsageError, first_line
from lockstep.outcome import Stage
from lockstep.record.results import Cell
from lockstep.suite import remote, shipping
from lockstep.suite.jobs import Job, JobResult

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


class _Run:
    def __init__(self, client: Any, jobs: Sequence[Job], artifacts_dir: Path) -> None:
        self.client, self._artifacts_dir = client, artifacts_dir
        self.id = uuid.uuid4().hex
        facts = {"id": self.id, "folder": os.getcwd(), "artifacts": str(artifacts_dir)}
        self._facts = json.dumps({**facts, "version": lockstep.__version__})
        files = shipping.pack(shipping.files_for(jobs, artifacts_dir), Path("/"))
        # A task, not scattered data, so that Dask can make it again when its worker is lost.
        self._files = client.submit(bytes, files, key=f"lockstep-files-{self.id}")

    def offers(self) -> list[set[str]]:
        """The backends of each worker."""
        workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return [
            {n for n, amount in w["resources"].items() if amount >= 1} for w in workers.values()
        ]

    def submit(self, job: Job) -> Any:
        return self.client.submit(
            remote.run_remotely,
            self._facts,
            json.dumps(asdict(job)),
            self._files,
            key=f"lockstep-job-{uuid.uuid4().hex}",
            resources=dict.fromkeys(_needs(job), 1),
        )

    def result(self, job: Job, future: Any) -> JobResult:
        try:
            text, bundles = future.result()
        except Exception as error:
            hint = " Install the same Lockstep on every worker." * (
                "lockstep" in str(error).lower()
            )
            why = f"The worker could not run it: {type(error).__name__}: {first_line(error)}.{hint}"
            return JobResult.not_run(job, str(Stage.CRASH), why)
        shipping.unpack(bundles, self._artifacts_dir)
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
    with _connect(address) as client, warnings.catch_warnings(action="ignore"):
        run = _Run(client, jobs, artifacts_dir)
        try:
            yield from _drive(run, list(jobs), patience, progress)
        except (OSError, RuntimeError, AttributeError) as error:
            if client.status == "running" and not isinstance(error, OSError):
                raise
            raise UsageError(f"Lost the scheduler at {address}: {first_line(error)}") from None
        finally:
            with contextlib.suppress(Exception):
                client.run(remote.release, run.id, on_error="ignore", callback_timeout=5)


def _drive(
    run: _Run, waiting: list[Job], patience: float, progress: Callable[[str], None]
) -> Iterator[JobResult]:
    running: dict[Any, Job] = {}
    stranded: dict[frozenset[str], float] = {}
    while waiting or running:
        for future in [future for future in running if future.done()]:
            yield run.result(running.pop(future), future)
        offers = run.offers()

        def has_a_worker(job: Job, offers: list[set[str]] = offers) -> bool:
            return any(_needs(job) <= offer for offer in offers)

        for future, job in list(running.items()):
            if not has_a_worker(job) and not future.done():
                future.cancel()
                waiting.append(running.pop(future))
        pending, waiting = waiting, []
        for job in pending:
            needs = frozenset(_needs(job))
            if has_a_worker(job):
                stranded.pop(needs, None)
                if running and job.alone:
                    waiting.append(job)
                else:
                    running[run.submit(job)] = job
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
