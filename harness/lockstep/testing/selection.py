"""Decides which backends one test runs on."""

import dataclasses
import unittest
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lockstep.backends import registry
from lockstep.backends.cache import Cache
from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.outcome import Failure
from lockstep.settings import Settings
from lockstep.suite.policy import Scope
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

    @property
    def twins(self) -> list[str]:
        own = self.specs[self.reference].computes_like
        return [name for name, spec in self.specs.items() if spec.computes_like == own]

    def skip_if_unselected(self, name: str) -> None:
        """A test that names a real backend which this run does not use is skipped."""
        name = registry.ALIASES.get(name, name)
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
    settings: Settings, limits: Sequence[Sequence[str]], markers: Sequence[Marker], scope: Scope
) -> Selection:
    """`limits` holds each `backends=` of the class."""
    reference = registry.reference_name(settings)
    limits = [registry.canonical_names(limit, settings, "backends=") for limit in limits]
    from_class = bool(limits) and settings.target_backends is None
    wanted = limits[0] if from_class else registry.selected_names(settings)
    wanted = tuple(n for n in (*wanted, *scope.add) if all(n in limit for limit in limits))
    names = [reference, *filter(scope.covers, wanted)]
    elsewhere = [name for name in wanted if name not in names]
    if set(names) == {reference} and elsewhere:
        raise unittest.SkipTest(f"its backends ({', '.join(elsewhere)}) are not in this job")
    markers = [
        dataclasses.replace(
            marker, backends=registry.canonical_names(marker.backends, settings, origin)
        )
        for marker in markers
        for origin in ["expect_failure" if marker.stage else "skip_on"]
    ]
    skipped = {
        name: marker.reason
        for marker in markers
        for name in marker.backends
        if not marker.stage and name in names
    }
    specs = {name: registry.spec_of(name, settings) for name in names if name not in skipped}
    clients = {name: client_for(spec) for name, spec in specs.items() if spec.factory}
    if clients:
        Cache(settings.cache_dir, settings.cache_megabytes).check_writable()
    for client in clients.values():
        client.start()
    left_out = {}
    for name, client in clients.items():
        if from_class and name not in (reference, *scope.add):
            if isinstance(status := client.status(settings.backend_timeout), Failure):
                left_out[name] = status.summary
                del specs[name]
    return Selection(settings, reference, specs, left_out, skipped, markers, elsewhere)
