"""What a `lockstep_test` target runs: `python -m lockstep.cli.bazel TARGET.json [ARGS]`."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lockstep.backends import registry
from lockstep.cli.suite_run import SuiteRun
from lockstep.errors import UsageError
from lockstep.report.outputs import Outputs
from lockstep.settings import resolve
from lockstep.suite import matrix, planning
from lockstep.suite.job_runner import run_job
from lockstep.suite.jobs import Policy
from lockstep.suite.launching import Launcher

_NO_TIMEOUT = 1e7


def _plan(target_file: str, args: Sequence[str]) -> planning.Plan:
    target = json.loads(Path(target_file).read_text("utf-8"))
    file = matrix.absolute(target["file"])
    settings = resolve(start=file.parent)
    table = dict(matrix.read_table(target["table"], target["label"], settings))
    # Each additional backend has a target of its own, and Bazel does the sharding.
    additional = table.pop("additional_backends", ())
    table.pop("shard_count", None)
    own = target["backend"] and registry.canonical(target["backend"], settings, target["label"])
    table["additional_backends"] = (own,) if own in additional else ()
    # Bazel has picked this target, so no tier leaves any of it out.
    patterns = Policy.of_flags(False, "", os.environ.get("TESTBRIDGE_TEST_ONLY", "")).patterns
    request = planning.Request(Policy(patterns=patterns), args=tuple(args))
    plan = planning.plan([matrix.Entry(target["label"], file, [table])], request)
    shard = int(os.environ.get("TEST_SHARD_INDEX", 0))
    shard_count = int(os.environ.get("TEST_TOTAL_SHARDS", 1))
    # Ending a little before Bazel would leaves time to write the results.
    timeout = max(float(os.environ.get("TEST_TIMEOUT", _NO_TIMEOUT)) * 0.95 - 1, 1)
    jobs = []
    for job in plan.jobs:
        if not own or own in job.backends:
            if own:
                scope = dataclasses.replace(job.scope, only=(own,))
                job = dataclasses.replace(job, scope=scope, backends=(own,))
            job = dataclasses.replace(job, shard=shard, shard_count=shard_count)
            jobs.append(dataclasses.replace(job, fresh=True, timeout=timeout))
    return planning.Plan(jobs, [item for item in plan.left_out if own in ("", item[1])])


def main(argv: Sequence[str]) -> int:
    environ = os.environ
    if marker := environ.get("TEST_SHARD_STATUS_FILE"):
        Path(marker).touch()
    if temporary := environ.get("TEST_TMPDIR"):
        environ["TMPDIR"] = temporary
        # Unless LOCKSTEP_CACHE_DIR is passed in, the compile cache is temporary too.
        environ["XDG_CACHE_HOME"] = temporary
    outputs_dir = environ.get("TEST_UNDECLARED_OUTPUTS_DIR")
    paths = {
        "results": outputs_dir and Path(outputs_dir, "results.json"),
        "junit_xml": environ.get("XML_OUTPUT_FILE"),
    }
    try:
        plan = _plan(argv[0], [word for word in argv[1:] if word != "--"])
        outputs = Outputs(f"bazel test {environ.get('TEST_TARGET', '')}", paths)
        suite = SuiteRun(plan, outputs, "streamed", skipping_passes=True)
        with contextlib.closing(Launcher()) as launcher:
            for job in plan.jobs:
                suite.add(run_job(job, launcher, lambda _, line: print(line, flush=True)))
    except UsageError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 2
    status = suite.finish()
    # Bazel has no way to skip. A spare shard, a filter or a `disable` may rightly leave nothing.
    explained = "TESTBRIDGE_TEST_ONLY" in environ or int(environ.get("TEST_SHARD_INDEX", 0))
    if status == 2 and outputs.written and (explained or plan.left_out or outputs.results.cells):
        return 0
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
