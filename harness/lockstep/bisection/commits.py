"""Drives `git bisect` in a work tree of its own, building each commit with the user's command."""

import contextlib
import dataclasses
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.backends.process import describe_exit, scratch_folder, watched_group
from lockstep.backends.registry import BackendSpec, Options
from lockstep.bench.dependents import git
from lockstep.bisection.trials import Answer, Test, Trial, table_of
from lockstep.errors import UndecidedError, UsageError

_LOG_BYTES = 600


@dataclass(frozen=True)
class CommitRange:
    root: Path
    good: str
    bad: str

    @classmethod
    def of(cls, typed: str, folder: Path) -> "CommitRange":
        ends = [end.strip() for end in re.split(r"\.{2,3}", typed)]
        if len(ends) != 2 or not ends[0]:
            raise UsageError(f"--commits={typed}: write GOOD..BAD, as in --commits=v3.1.0..HEAD.")
        try:
            root = Path(git(folder, "rev-parse", "--show-toplevel").rstrip("\n"))
        except UsageError as error:
            raise UsageError(f"{error} Give the compiler's repository as --source_dir.") from None
        good, bad = (_commit(root, end or "HEAD") for end in ends)
        if good == bad or git(root, "rev-list", "-1", good, "--not", bad, "--").strip():
            raise UsageError(
                f"--commits={typed}: GOOD must be an ancestor of BAD. Write the older commit first."
            )
        return cls(root, good, bad)


def _commit(root: Path, name: str) -> str:
    try:
        return git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except UsageError:
        raise UsageError(
            f"--commits: {root} has no commit {name!r}. Fetch it, or correct it."
        ) from None


@contextlib.contextmanager
def _work_tree(commits: CommitRange) -> Iterator[Path]:
    """The user's own checkout, and any bisection of theirs, stay as they are."""
    tree = scratch_folder("bisect") / commits.root.name
    git(commits.root, "worktree", "add", "--detach", str(tree), commits.bad)
    try:
        yield tree
    finally:
        with contextlib.suppress(UsageError):
            git(commits.root, "worktree", "remove", "--force", "--force", str(tree))


def _moved(spec: BackendSpec, root: Path, tree: Path, commit: str) -> BackendSpec:
    """Each path of the backend that is in the repository becomes the same path in the work tree."""

    def move(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(move, value)]
        return (
            value.replace(f"{root}{os.sep}", f"{tree}{os.sep}") if isinstance(value, str) else value
        )

    own, shared = (
        {key: move(value) for key, value in o.items()} for o in (spec.options, spec.shared)
    )
    return dataclasses.replace(
        spec,
        factory=move(spec.factory),
        python=move(spec.python),
        options=Options(own),
        # No backend has this option. It keeps one commit's compile errors from another's.
        shared=Options({**shared, "bisected_commit": commit}),
    )


def _build(command: str, tree: Path, shows_output: bool) -> str:
    """Why the build failed, or nothing."""
    with (tree.parent / "build.log").open("w+b") as log:
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=tree,
            stdin=subprocess.DEVNULL,
            stdout=2 if shows_output else log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with watched_group(process.pid):
            code = process.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        last = log.read().decode(errors="replace").strip().splitlines()[-1:]
    return f"the build {describe_exit(code)}{''.join(f': {line}' for line in last)}" if code else ""


def search(
    spec: BackendSpec,
    commits: CommitRange,
    command: str,
    test: Test,
    progress: Callable[[str], None],
    shows_output: bool,
) -> dict[str, Any]:
    """Both ends are built and tried first, as `git bisect` takes them on trust."""
    trials: dict[str, Trial] = {}

    def title(commit: str) -> str:
        return git(commits.root, "log", "-1", "--format=%h %s", commit, "--").strip()

    with _work_tree(commits) as tree:

        def try_commit(commit: str) -> Answer:
            progress(f"building {title(commit)}")
            try:
                # A build may have changed tracked files, or made one that this commit tracks.
                git(tree, "checkout", "--quiet", "--force", "--detach", commit)
                problem = _build(command, tree, shows_output)
            except UsageError as error:
                problem = str(error)
            moved = _moved(spec, commits.root, tree, commit)
            trials[commit] = Trial(Answer.SKIPPED, problem) if problem else test(moved)
            progress(f"{commit[:10]}: {trials[commit].answer}")
            return trials[commit].answer

        for commit, wanted in ((commits.bad, Answer.BAD), (commits.good, Answer.GOOD)):
            if try_commit(commit) is not wanted:
                error = UndecidedError if trials[commit].is_undecided else UsageError
                raise error(_wrong_end(title(commit), wanted, trials[commit], spec, commits))
        git(tree, "bisect", "start", "--no-checkout", commits.bad, commits.good, "--")
        # When it is done, git stays on the commit that was tried last.
        while (commit := git(tree, "rev-parse", "BISECT_HEAD").strip()) not in trials:
            verb = {Answer.SKIPPED: "skip"}.get(answer := try_commit(commit), answer)
            with contextlib.suppress(UsageError):  # It exits with 2 if only skipped ones are left.
                git(tree, "bisect", verb, commit)
        bad = git(tree, "rev-parse", "refs/bisect/bad").strip()
    goods = [commit for commit, trial in trials.items() if trial.answer is Answer.GOOD]
    edge = git(
        commits.root, "rev-list", "--topo-order", "--boundary", bad, "--not", *goods, "--"
    ).split()
    suspects = [commit for commit in edge if not commit.startswith("-")]
    if untried := [commit for commit in suspects if commit not in trials]:
        raise UndecidedError(f"git bisect stopped before it had tried {title(untried[0])}.")
    before = [commit[1:] for commit in edge if commit.startswith("-")]
    last_good = next((commit for commit in before if commit in goods), before[0])
    first = "First commit that is known to be bad" if suspects[1:] else "First bad commit"
    text = [f"{first}: {title(bad)}", f"Last good commit: {title(last_good)}"]
    if len(suspects) > 1:
        text.append("It may have come in one of these instead, which had to be skipped:")
        text += [f"  {title(commit)}" for commit in suspects[1:]]
    tried = [trial.to_json(commit) for commit, trial in trials.items()]
    return {
        "status": "regression",
        "last_good": last_good,
        "first_bad": bad,
        "suspects": suspects,
        "skipped": [entry["name"] for entry in tried if entry["answer"] == Answer.SKIPPED],
        "tried": tried,
        "text": [*text, "", *table_of([{**t, "name": t["name"][:10]} for t in tried])],
    }


def _wrong_end(
    title: str, wanted: Answer, trial: Trial, spec: BackendSpec, commits: CommitRange
) -> str:
    if trial.answer is Answer.SKIPPED:
        return f"The {wanted} commit ({title}) cannot be tried: {trial.why}. See --verbose."
    found = "has the fault too" if wanted is Answer.GOOD else "does not have the fault"
    advice = "Widen --commits."
    if _moved(spec, commits.root, Path("/work tree"), "") == _moved(
        spec, commits.root, commits.root, ""
    ):
        advice = (
            f"Nothing that {spec.name} runs is inside {commits.root}. Name what the build makes, "
            f"as in --iree_compile={commits.root}/build/tools/iree-compile."
        )
    return f"The {wanted} commit ({title}) {found}. {advice}"
