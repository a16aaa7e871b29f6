"""Searches the published releases of a runtime for the ones that have a fault."""

import contextlib
import functools
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.bench import environments
from lockstep.bench.environments import PIP, run_tool
from lockstep.bisection.trials import Answer, Test, Trial, table_of
from lockstep.errors import UsageError, first_line
from lockstep.outcome import Failure
from lockstep.settings import Settings

_MEGABYTES_EACH = 400
"""About the size of a release of IREE. As many are kept as `cache_megabytes` has room for."""


@dataclass(frozen=True)
class Project:
    name: str
    package: str
    companion: str = ""
    """A package that must be of the same release, or else the last one before it."""
    oldest: str = "0"
    """Earlier releases do not load beside NumPy 2."""


IREE = Project("IREE", "iree-base-compiler", "iree-base-runtime")
LITERT = Project("LiteRT", "ai-edge-litert")
ONNX_RUNTIME = Project("ONNX Runtime", "onnxruntime", oldest="1.19")
OPENVINO = Project("OpenVINO", "openvino")


def project_of(spec: BackendSpec, built_in: str) -> Project:
    if "launcher" in spec.options or spec.options.get("arm64") or built_in.endswith("_arm64"):
        raise UsageError(
            f"--releases installs each runtime on this machine, and {spec.name} runs on another. "
            "Run it on such a device itself, or use --flags or --commits."
        )
    if built_in.startswith("iree_") or spec.factory.endswith(":VmfbFile"):
        return IREE
    if built_in == "tflite" or spec.factory.endswith(":TfLiteFile"):
        return LITERT
    if built_in == "onnxruntime" or spec.factory.endswith(":OnnxFile"):
        return ONNX_RUNTIME
    if built_in == "openvino":
        return OPENVINO
    raise UsageError(
        f"--releases searches the releases of IREE, LiteRT, ONNX Runtime and OpenVINO, and "
        f"{spec.name} is none of them. For a backend of your own, use --commits."
    )


def release_in(version_text: str, whole: bool = False) -> str:
    """The release that a backend's own account of its version names, or nothing.

    `whole` keeps an ending such as `rc20261115`. In IREE, releases have one just as nightlies do.
    """
    found = re.search(
        r"(?:compiler|LiteRT|[Rr]untime|OpenVINO) (\d+\.\d+\.\d+)((?:rc|\.dev)\d+)?", version_text
    )
    return found[1] + (found[2] or "") * whole if found else ""


@functools.cache
def published(package: str) -> list[str]:
    """Oldest first, from the index that pip is set up to use."""
    headline = f"Cannot list the releases of {package}. Check that pip can reach its index."
    said = run_tool([*PIP, "index", "versions", package], headline)
    listed = re.search(r"^Available versions: (.+)", said, re.MULTILINE)
    with contextlib.suppress(InvalidVersion):
        if listed:
            return sorted(listed[1].strip().split(", "), key=Version)
    raise UsageError(f"{headline} It said: {first_line(said)}")


@contextlib.contextmanager
def installed(
    spec: BackendSpec,
    project: Project,
    release: str,
    settings: Settings,
    progress: Callable[[str], None],
) -> Iterator[BackendSpec]:
    """The backend with that release in front of this Python's packages.

    So it keeps this TensorFlow, whose converter `tflite` needs, and installs in seconds.
    """
    wanted = [f"{project.package}=={release}"]
    if project.companion:
        older = [v for v in published(project.companion) if Version(v) <= Version(release)]
        # The two are yanked together, and pip installs a yanked release if it is pinned.
        older += [release] * (release not in published(project.package))
        wanted += [f"{project.companion}=={version}" for version in older[-1:]]

    def build(folder: Path) -> None:
        progress(f"installing {project.name} {release}")
        flags = "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder / 'lib'}"
        run_tool([*PIP, "install", *flags, *wanted], f"Cannot install {wanted[0]}.")
        (folder / "bin").mkdir()
        script = (
            f'PYTHONPATH={shlex.quote(str(folder / "lib"))} exec {shlex.quote(sys.executable)} "$@"'
        )
        (folder / "bin" / "python").write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / "python").chmod(0o755)

    kept = max(2, int(settings.cache_megabytes // _MEGABYTES_EACH))
    name = environments.identity(wanted, sys.executable)
    folder = settings.cache_dir / environments.RELEASES / str(name)
    with environments.held(folder, build, kept) as python:
        yield environments.with_python(spec, python, f"{project.name} {release}")


@dataclass
class Search:
    """Asks about as few releases as it can. Its answers rest only on releases that it ran."""

    releases: Sequence[str]
    try_release: Callable[[str], Trial]
    trials: dict[int, Trial] = field(default_factory=dict)

    def _answer(self, at: int) -> Answer:
        if at not in self.trials:
            self.trials[at] = self.try_release(self.releases[at])
        return self.trials[at].answer

    def _first_usable(self, order: Sequence[int]) -> int | None:
        return next((at for at in order if self._answer(at) is not Answer.SKIPPED), None)

    def _look_back(self, start: int, wanted: Answer) -> int | None:
        """An earlier release with this answer. Steps double, and the oldest usable one is tried."""
        step = 1
        while start - step > 0:
            if self._answer(start - step) is wanted:
                return start - step
            step *= 2
        oldest = self._first_usable(range(start))
        return oldest if oldest is not None and self._answer(oldest) is wanted else None

    def _narrow(self, low: int, high: int) -> tuple[int, int]:
        """Two releases with different answers, and only skipped ones between them."""
        while True:
            middle = (low + high) / 2
            between = sorted(
                range(low + 1, high), key=lambda at: (at not in self.trials, abs(at - middle))
            )
            if (at := self._first_usable(between)) is None:
                return low, high
            low, high = (at, high) if self._answer(at) is self._answer(low) else (low, at)

    def run(self, seen_in: str, good: str = "") -> dict[str, Any]:
        """`seen_in` is the release that showed the fault, and `good` one that is known not to."""
        count, names = len(self.releases), self.releases
        start = names.index(seen_in) if seen_in in names else count - 1
        facts: dict[str, Any] = dict.fromkeys(["last_good", "first_bad", "fixed_in", "oldest_bad"])
        anchor = self._first_usable([*range(start, count), *range(start - 1, -1, -1)])
        newest = self._first_usable(range(count - 1, -1, -1))
        if anchor is None or newest is None:
            return self._finish(facts, "unknown")
        bad = next((at for at in (anchor, newest) if self._answer(at) is Answer.BAD), None)
        if bad is None and (bad := self._look_back(anchor, Answer.BAD)) is None:
            return self._finish(facts, "never failed")
        if self._answer(newest) is Answer.GOOD:
            facts["fixed_in"] = names[self._narrow(bad, newest)[1]]
        known = names.index(good) if good in names[:bad] else None
        if known is None or self._answer(known) is not Answer.GOOD:
            known = self._look_back(bad, Answer.GOOD)
        if known is None:
            oldest = min(at for at, trial in self.trials.items() if trial.answer is Answer.BAD)
            facts["oldest_bad"] = names[oldest]
        else:
            facts["last_good"], facts["first_bad"] = (names[at] for at in self._narrow(known, bad))
        status = (
            "fixed" if facts["fixed_in"] else "always failed" if known is None else "regression"
        )
        return self._finish(facts, status)

    def _finish(self, facts: dict[str, Any], status: str) -> dict[str, Any]:
        tried = [trial.to_json(self.releases[at]) for at, trial in sorted(self.trials.items())]
        skipped = [entry["name"] for entry in tried if entry["answer"] == Answer.SKIPPED]
        return {"status": status, **facts, "skipped": skipped, "tried": tried}


def search(
    spec: BackendSpec,
    project: Project,
    test: Test,
    seen_on: str,
    settings: Settings,
    progress: Callable[[str], None],
    good: str = "",
) -> dict[str, Any]:
    """`seen_on` is the version text of the build that showed the fault.

    The index lists neither nightly nor yanked releases. So the release that showed the fault is
    asked for by name, and the build that is installed here is tried as well.
    """

    @functools.cache
    def try_release(release: str) -> Trial:
        if release == own_name:
            return own_trial
        with contextlib.ExitStack() as stack:
            try:
                own = stack.enter_context(installed(spec, project, release, settings, progress))
            except UsageError as error:
                return Trial(Answer.SKIPPED, " ".join(str(error).split())[:400])
            trial = test(own)
        progress(f"{project.name} {release}: {trial.answer}")
        return trial

    seen_in = release_in(seen_on)
    usable = (own for own in published(project.package) if Version(own) >= Version(project.oldest))
    order = {name: Version(name) for name in (*usable, seen_in) if name}
    status = client_for(spec).status(settings.backend_timeout)
    here = "" if isinstance(status, Failure) else status.info.version
    progress(f"trying the installed {project.name}")
    own_name, own_trial = f"{release_in(here, whole=True)} (installed)".strip(), test(spec)
    if own_trial.answer is Answer.BAD:
        twin = release_in(here)
        if twin not in order or try_release(twin).answer is not Answer.BAD:
            order[own_name] = Version(release_in(here, whole=True) or "9999")
            seen_in = own_name if seen_in in (twin, "") else seen_in
    names = sorted(order, key=lambda name: (order[name], name))
    facts = (found := Search(names, try_release)).run(seen_in, good)
    doubt, fixed = "", facts["fixed_in"]
    later = names.index(fixed) + 1 if fixed else 0
    if facts["status"] in ("fixed", "never failed"):
        is_same_build = bool(here) and seen_on.startswith(here) and own_trial.answer is Answer.GOOD
        if unsure := [at for at, t in found.trials.items() if t.is_undecided and at >= later]:
            doubt = f"{project.name} {names[max(unsure)]} could not be judged"
        elif own_trial.is_undecided:
            doubt = f"the installed {project.name} is {own_trial.why.rstrip('.')}"
        elif not is_same_build and (not fixed or seen_in in names[later:]):
            doubt = (
                f"the fault was seen with {seen_on or 'an unknown build'}, which may be a nightly "
                "or a yanked release. Install that build and run this again, or use --commits"
            )
    if doubt:
        facts.update(status="unknown", fixed_in=None)
    return {"project": project.name, **facts, "text": _lines(project.name, facts, doubt)}


def _lines(project: str, facts: dict[str, Any], doubt: str) -> list[str]:
    names = [entry["name"] for entry in facts["tried"]]
    text = []
    if facts["first_bad"]:
        text.append(
            f"First bad release: {project} {facts['first_bad']}. "
            f"Last good release: {facts['last_good']}."
        )
        if unsure := names[names.index(facts["last_good"]) + 1 : names.index(facts["first_bad"])]:
            text.append(
                f"It may have come in {' or '.join(unsure)} instead, which had to be skipped."
            )
    elif facts["oldest_bad"]:
        which = "that was not skipped" if names[0] != facts["oldest_bad"] else "that is published"
        which += " and loads beside NumPy 2" * (project == ONNX_RUNTIME.name)
        text.append(
            f"It always failed. {project} {facts['oldest_bad']} has the fault, and is the oldest "
            f"release {which}.{' So has each later one that was tried.' * (not facts['fixed_in'])}"
        )
    elif facts["status"] == "unknown" and not doubt:
        text.append(f"Cannot tell: no release of {project} gave a result that could be judged.")
    else:
        text.append(f"No release of {project} that was tried has this fault.")
    text += [f"It was fixed in {project} {facts['fixed_in']}."] * bool(facts["fixed_in"])
    text += [f"Cannot tell whether the fault is gone: {doubt}."] * bool(doubt)
    return [*text, "", *table_of(facts["tried"])]
