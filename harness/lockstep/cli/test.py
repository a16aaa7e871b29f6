"""Run test files as jobs of file, backend and shard: here, or on a Dask cluster."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli.arguments import add_results_files, number, print_json
from lockstep.cli.suite_run import SuiteRun
from lockstep.console import progress, table
from lockstep.errors import UsageError
from lockstep.record import folders
from lockstep.report.outputs import Outputs
from lockstep.settings import Settings, dump_config, options, resolve
from lockstep.settings.config_file import FILE_NAME
from lockstep.suite import planning
from lockstep.suite.job_runner import run_locally
from lockstep.suite.jobs import Job, Policy
from lockstep.suite.launching import Launcher
from lockstep.suite.planning import Plan, Request
from lockstep.suite.reruns import LastFailed, Watcher

OPTIONS = tuple(options.OPTIONS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", default=["."], help="Test files, or folders to search (default: .).")
    add("--jobs", "-j", type=number(int, 1, 4096), help="Processes at a time (default: cores).")
    add("--test_output", choices=("errors", "all", "streamed", "summary"), default="errors")
    add("--test_filter", default="", help="Parts of Class.method names, or patterns with *.")
    add("--test_tag_filters", default="", help="Tags to run, and with a - to leave out: a,-b.")
    add("--test_env", action="append", default=[], help="NAME=VALUE for each job. Repeatable.")
    add("--test_arg", action="append", default=[], help="An argument for each file. Repeatable.")
    add("--run_distributed_tests", action="store_true", help="Run the distributed tests only.")
    add("--list", action="store_true", help="Print the jobs, and why any is left out.")
    add("--last_failed", action="store_true", help="Run the jobs that were red.")
    add("--watch", action="store_true", help="Stay, and run a file again when it is saved.")
    add("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
    add(
        "--worker_wait",
        type=number(float, 0, 1e6),
        default=20,
        help="Seconds that a job waits for a Dask worker with its backends to exist (default 20).",
    )
    add_results_files(parser)


def _request(arguments: argparse.Namespace) -> Request:
    env, inherited = {}, {}
    for item in arguments.test_env:
        name, equals, value = item.partition("=")
        if not name or not (equals or name in os.environ):
            raise UsageError(f"--test_env={item}: write NAME=VALUE, or a NAME that is set here.")
        env[name] = value if equals else os.environ[name]
    flags = {name: v for name in OPTIONS if (v := getattr(arguments, name)) is not None}
    if arguments.scheduler:
        # Workers have their own environment, and their own folders.
        own = ("artifacts_dir", "cache_dir")
        flags = {name: value for name, value in flags.items() if name not in own}
        variables = (options.OPTIONS[name].variable for name in OPTIONS if name not in own)
        inherited = {name: os.environ[name] for name in variables if name in os.environ}
    distributed = arguments.run_distributed_tests
    policy = Policy.of_flags(distributed, arguments.test_tag_filters, arguments.test_filter)
    repeat = [f"--test_env={item}" for item in arguments.test_env]
    repeat += [f"--test_arg={item}" for item in arguments.test_arg]
    repeat += ["--run_distributed_tests"] * distributed
    return Request(policy, flags, env, tuple(arguments.test_arg), tuple(repeat), inherited)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.watch and (arguments.scheduler or arguments.list):
        raise UsageError("--watch runs the jobs here. Leave out --scheduler and --list.")
    first = Path(os.path.abspath(arguments.paths[0]))
    settings = resolve(vars(arguments), first if first.is_dir() else first.parent)
    if settings.dump_config:
        dump_config.load(settings.dump_config)
    watcher = Watcher(arguments.paths if arguments.watch else ())
    last = LastFailed(settings.artifacts_dir)
    if arguments.last_failed and last.needs_full_tests:
        arguments.full_tests = True
    request = _request(arguments)
    if not (entries := planning.find_entries(arguments.paths)):
        where = ", ".join(arguments.paths)
        raise UsageError(f"No test ran: {where} holds no *_test.py or test_*.py file.")
    plan = planning.plan(entries, request)
    if arguments.last_failed:
        plan = Plan(last.narrow(plan.jobs))
        if not plan.jobs:
            raise UsageError("No test ran: none of these jobs was red in its last run.")
    if arguments.list:
        _list(plan, arguments.json)
        return 0 if plan.jobs else 2
    folders.check_writable(settings.artifacts_dir)
    count = arguments.jobs or len(os.sched_getaffinity(0))

    def stream(job: Job, line: str) -> None:
        progress.clear()
        label = f"{job.label}: " if count > 1 and len(plan.jobs) > 1 else ""
        print(f"{label}{line}\n", end="", file=sys.stderr if arguments.json else sys.stdout)
        sys.stdout.flush()

    imports: dict[str, set[str]] = {}

    def run_once(plan: Plan) -> int:
        outputs, shown = Outputs(arguments.typed, vars(arguments)), arguments.test_output
        if arguments.scheduler:
            from lockstep.suite.dask_cluster import run_on_cluster

            cluster = arguments.scheduler, settings.artifacts_dir, arguments.worker_wait
            results = run_on_cluster(plan.jobs, *cluster, progress)
            shown = "all" if shown == "streamed" else shown
        else:
            streamed = stream if shown == "streamed" else None
            results = run_locally(plan.jobs, launcher, count, streamed)
        suite = SuiteRun(plan, outputs, shown, quiet=arguments.json)
        with contextlib.closing(results):
            for result in results:
                suite.add(result)
                last.add(result)
                imports.setdefault(result.job.file, {result.job.file}).update(result.modules)
                watcher.add(imports[result.job.file])
        status = suite.finish()
        print(outputs.results.to_text() if arguments.json else "", end="", flush=True)
        return status

    with contextlib.closing(Launcher()) as launcher:
        status = run_once(plan)
        while arguments.watch:
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            changed = watcher.wait()
            try:
                entries = planning.find_entries(arguments.paths)
                if not any(path.name == FILE_NAME for path in changed):
                    names = set(map(str, changed))
                    entries = [
                        e for e in entries if names & imports.get(str(e.file), {str(e.file)})
                    ]
                if entries:
                    run_once(planning.plan(entries, request))
            except UsageError as error:
                print(f"lockstep: {error}", file=sys.stderr)
    return status


def _list(plan: Plan, as_json: bool) -> None:
    jobs = [(job, backend) for job in plan.jobs for backend in job.backends]
    jobs.sort(key=lambda pair: (pair[0].name, pair[1], pair[0].shard))
    if as_json:
        keys = "name", "file", "shard", "shard_count", "timeout", "clients", "args"
        listed = [
            {"backend": backend, "env": dict(job.env), **{key: getattr(job, key) for key in keys}}
            for job, backend in jobs
        ]
        left_out = [{"name": n, "backend": b, "reason": why} for n, b, why in plan.left_out]
        print_json(jobs=listed, left_out=left_out)
        return
    rows = [[job.name, backend, _facts(job)] for job, backend in jobs]
    rows += [[name, backend, f"left out: {why}"] for name, backend, why in plan.left_out]
    print(*table(rows), sep="\n")


def _facts(job: Job) -> str:
    facts: Sequence[object] = [
        job.shard_count > 1 and f"shard {job.shard + 1} of {job.shard_count}",
        f"timeout {job.timeout:g} s",
        job.clients > 1 and f"{job.clients} clients",
        *(f"{name}={value}" for name, value in job.env),
        " ".join(job.args),
        *(f"only tests tagged {' or '.join(tags)}" for tags in job.policy.needs),
    ]
    return ", ".join(str(fact) for fact in facts if fact)
