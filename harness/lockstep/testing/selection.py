"""Which backends one test runs on, and which of them it expects to fail."""

import dataclasses
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.engine.runners import Runners
from lockstep.ir.models import Model
from lockstep.outcome import Stage
from lockstep.run_state import run_state
from lockstep.settings import Settings
from lockstep.sources.opening import settings_for
from lockstep.testing.declarations import Marker


@dataclass(frozen=True)
class Selection:
    settings: Settings
    reference: str
    specs: Mapping[str, BackendSpec]
    """The backends that run, the reference first."""
    left_out: Mapping[str, str]
    """Backends that only `backends=` named, and why each cannot run here."""
    skipped: Mapping[str, str]
    """Backends that `skip_on` took away, and the reason given."""
    markers: Sequence[Marker]
    elsewhere: Sequence[str] = ()
    """Backends that the test would run on alone, and that this job leaves to others."""

    def name_of(self, spelling: str) -> str:
        return registry.unaliased(spelling, self.settings)

    def skip_if_unselected(self, name: str) -> None:
        """A test that names a real backend which this run does not use is skipped."""
        name = self.name_of(name)
        if name not in self.specs and name in registry.known_names(self.settings):
            raise unittest.SkipTest(self.why_not(name))

    def why_not(self, name: str) -> str:
        if name in self.skipped:
            return f"skipped on {name}: {self.skipped[name]}"
        if name in self.left_out:
            return f"{name} cannot run here: {self.left_out[name]}"
        if name in self.elsewhere:
            return f"{name} is not in this job: it is disabled, or its settings differ"
        return f"{name} is not selected (this test runs on {', '.join(self.specs)})"


def select(
    settings: Settings,
    limits: Sequence[Sequence[str]],
    markers: Sequence[Marker],
    models: Callable[[], Iterable[Model]] = tuple,
) -> Selection:
    """`limits` holds each `backends=` of the class.

    `models` builds its modules, which is left undone for a test that is skipped whatever they are.
    """
    at_most = _select(dataclasses.replace(settings, has_jit=True), limits, markers)
    if at_most.reference in at_most.skipped or (at_most.skipped and len(at_most.specs) < 2):
        return _select(settings, limits, markers)
    return _select(settings_for(settings, models()), limits, markers)


def _select(
    settings: Settings, limits: Sequence[Sequence[str]], markers: Sequence[Marker]
) -> Selection:
    reference = registry.reference_name(settings)
    limits = [registry.canonical_names(limit, settings, "backends=") for limit in limits]
    from_class = bool(limits) and settings.target_backends is None
    wanted = limits[0] if from_class else registry.selected_names(settings)
    added = run_state.scope.add if run_state.scope else ()
    wanted = tuple(n for n in (*wanted, *added) if all(n in limit for limit in limits))
    names = [reference, *(name for name in wanted if name in run_state.in_this_job(wanted))]
    elsewhere = [name for name in wanted if name not in names]
    if set(names) == {reference} and elsewhere:
        raise unittest.SkipTest(f"its backends ({', '.join(elsewhere)}) are not in this job")
    markers = [
        dataclasses.replace(marker, backends=tuple(_marked(marker, names, settings)))
        for marker in markers
    ]
    skipped = {
        name: marker.reason
        for marker in markers
        for name in marker.backends
        if not marker.stage and name in names
    }
    specs = {name: registry.spec_of(name, settings) for name in names if name not in skipped}
    left_out = {}
    # A device that does not answer is a failure, unlike a backend that is not installed.
    required = {reference, *added, *(n for n, spec in specs.items() if "launcher" in spec.options)}
    if optional := [name for name in specs if from_class and name not in required]:
        runners = Runners(settings, specs.values())
        for name in optional:
            problem = runners[name].problem_starting(peek=True)
            if problem and problem.stage is Stage.UNAVAILABLE:
                left_out[name] = problem.summary
                del specs[name]
    selection = Selection(settings, reference, specs, left_out, skipped, markers, elsewhere)
    # A test that is left with no backend to judge must not pass. With `strict` it goes on, to fail.
    asked = [name for limit in limits for name in limit if name != reference]
    selects_others = from_class or set(registry.selected_names(settings)) != {reference}
    if asked and selects_others and list(specs) == [reference] and not (skipped or settings.strict):
        raise unittest.SkipTest(selection.why_not(asked[0]))
    return selection


def _marked(marker: Marker, running: Sequence[str], settings: Settings) -> list[str]:
    """The backends that a marker is for: those that it names, wherever they run."""
    origin = "expect_failure" if marker.stage else "skip_on"
    named = registry.canonical_names(marker.backends, settings, origin)
    alike = (n for n in running if set(named) & set(registry.same_backend_as(n, settings)))
    return list(dict.fromkeys([*named, *alike]))


class Expectations:
    """Keeps track of one test's `expect_failure` markers."""

    def __init__(self, selection: Selection) -> None:
        self._reference = selection.reference
        self.markers: dict[tuple[str, Stage], Marker] = {
            (name, marker.stage): marker
            for marker in selection.markers
            for name in marker.backends
            if marker.stage and name in selection.specs
        }
        self.met: set[tuple[str, Stage]] = set()
        self._ran: set[str] = set()

    def note_call(self, ran: Iterable[str], failed: Mapping[str, Stage]) -> list[str]:
        """Returns the backends that failed as expected."""
        self._ran.update(ran)
        met = [pair for pair in failed.items() if pair in self.markers]
        self.met.update(met)
        return [name for name, _ in met]

    def remarks(self, failed: Mapping[str, str]) -> str:
        """Lines for a message, on backends that were expected to fail in another way."""
        return "".join(
            f"\n  {name} is expected to fail at the {stage} stage, not at {failed[name]}."
            for name, stage in self.markers
            if name in failed
        )

    def unexpected_passes(self) -> dict[str, str]:
        return {
            name: f"  {name} did not fail at the {stage} stage ({marker.reason})"
            for (name, stage), marker in self.markers.items()
            if (name, stage) not in {*self.met, (self._reference, Stage.MISMATCH)}
            and (name in self._ran or not marker.on_class)
            and not marker.depends_on_hardware
        }
