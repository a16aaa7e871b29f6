"""Remembers which jobs were red, for `--last_failed`."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from lockstep.errors import UsageError
from lockstep.record.folders import replace_text
from lockstep.record.results import read_versioned
from lockstep.suite.jobs import Job, JobResult
from lockstep.suite.matrix import absolute

FORMAT_VERSION = 1


class LastFailed:
    """A job stays red until a run of all its tests passes."""

    def __init__(self, artifacts_dir: Path) -> None:
        self._path = artifacts_dir / "last_failed.json"
        self._red: set[tuple[str, str, int, int]] = set()
        with contextlib.suppress(UsageError, KeyError, TypeError, ValueError):
            jobs = read_versioned(self._path, "list of failures", FORMAT_VERSION)["jobs"]
            self._red = {(str(n), str(b), int(shard), int(count)) for n, b, shard, count in jobs}

    def narrow(self, jobs: Sequence[Job]) -> list[Job]:
        narrowed = []
        for job in jobs:
            # With another shard count, a red test may be in any shard.
            red = {
                backend
                for name, backend, shard, count in self._red
                if name == str(absolute(job.name))
                if shard == job.shard or count != job.shard_count
            }
            if backends := [name for name in job.backends if name in red]:
                narrowed.append(job.on(backends))
        return narrowed

    def add(self, result: JobResult) -> None:
        job, name = result.job, str(absolute(result.job.name))
        red = set(self._red)
        if not (job.policy.patterns or job.policy.needs):
            red -= {
                key
                for key in red
                if key[0] == name and key[1] in job.backends
                if key[2] == job.shard or key[3] != job.shard_count
            }
        failed = [b if b in job.backends else job.backends[0] for b in result.failed]
        red |= {(name, backend, job.shard, job.shard_count) for backend in failed}
        if red != self._red:
            self._red = red
            data = {"format_version": FORMAT_VERSION, "jobs": sorted(red)}
            replace_text(self._path, json.dumps(data))
