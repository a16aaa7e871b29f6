"""A campaign's folder: its counts, what it has learned, and its findings.

See docs/guides/fuzzing.md.

`campaign.json` is the state at some moment, and `journal.jsonl` has a line for each program since.
Both are safe against a kill at any time, so no finished program is lost or counted twice.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.archives import unpack
from lockstep.backends.wire import Message
from lockstep.errors import UsageError
from lockstep.fuzz.findings import KINDS, LOST, UNDECIDED, Finding
from lockstep.fuzz.steering import Experience
from lockstep.record import folders
from lockstep.record.results import read_versioned

FORMAT_VERSION = 2
"""Version 1 had no undecided programs."""

FILE_NAME, JOURNAL, FINDINGS, SOURCES = "campaign.json", "journal.jsonl", "findings", "sources"

_JOURNAL_LINES = 200
_MAX_KEPT = 20
_MAX_UNDECIDED_KEPT = 200


def learned_from(index: int) -> int:
    """How many of a backend's programs steer the one with this index.

    It lags behind, so that programs can run side by side and still be the same in every run. The
    lag grows, so that a long campaign can keep a cluster busy.
    """
    return max(0, index - min(max(6, index // 12), 256))


@dataclass
class Stream:
    """One backend's programs."""

    version: str
    experience: Experience
    """From the first `learned` programs."""
    learned: int = 0
    lessons: dict[int, list[list[str]]] = field(default_factory=dict)
    """For each later program that is done: the features that agreed, and those to blame."""
    counts: Counter[str] = field(default_factory=Counter)
    seconds: Counter[str] = field(default_factory=Counter)

    @property
    def done(self) -> int:
        return self.learned + len(self.lessons)

    def is_done(self, index: int) -> bool:
        return index < self.learned or index in self.lessons

    def experience_for(self, index: int) -> Experience | None:
        """`None` while a program that it depends on is still running."""
        needed = range(self.learned, learned_from(index))
        if not all(number in self.lessons for number in needed):
            return None
        experience = self.experience.copy() if needed else self.experience
        for number in needed:
            experience.learn(*self.lessons[number])
        return experience

    def add(self, index: int, lesson: list[list[str]]) -> None:
        self.lessons[index] = lesson
        first_open = next(n for n in range(self.learned, self.done + 1) if n not in self.lessons)
        while self.learned < learned_from(first_open):
            self.experience.learn(*self.lessons.pop(self.learned))
            self.learned += 1

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "experience": self.experience.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Stream:
        lessons = {int(index): [[*a], [*b]] for index, (a, b) in data["lessons"].items()}
        experience = Experience.from_json(data["experience"])
        totals = Counter(data["counts"]), Counter(data["seconds"])
        return cls(str(data["version"]), experience, int(data["learned"]), lessons, *totals)


@dataclass
class Campaign:
    folder: Path
    seed: int
    mutates: str = ""
    """What identifies the model or bundle that its programs come from."""
    streams: dict[str, Stream] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    inherited: dict[str, list[str]] = field(default_factory=dict)
    """The keys of its baselines' findings, each with the backends that showed it."""
    losses: list[str] = field(default_factory=list)
    """Why the first few programs were lost."""
    undecided: list[dict[str, Any]] = field(default_factory=list)
    """The first programs that could not be judged: `backend`, `program`, `reason` and `source`."""
    seconds: float = 0.0
    limit: float = float("inf")
    """The bytes that its findings' bundles may take."""
    _used: int = 0
    _lines: int = 0
    _clock: float | None = None

    @property
    def programs(self) -> int:
        return sum(stream.done for stream in self.streams.values())

    def count(self, result: str) -> int:
        return sum(stream.counts[result] for stream in self.streams.values())

    @property
    def has_room(self) -> bool:
        return self._used < self.limit

    def listed(self) -> list[Finding]:
        """The gravest first, and the new before the known."""
        return sorted(
            self.findings.values(),
            key=lambda f: (KINDS.index(f.kind), not self.is_new(f), f.backend, f.key),
        )

    def is_new(self, finding: Finding) -> bool:
        in_baseline = finding.seen.keys() <= {*self.inherited.get(finding.key, ())}
        return not (in_baseline or finding.known_as)

    def inherit(self, baseline: Campaign) -> None:
        own = ((key, finding.seen) for key, finding in baseline.findings.items())
        for key, backends in (*baseline.inherited.items(), *own):
            self.inherited[key] = sorted({*self.inherited.get(key, ()), *backends})

    def record(self, backend: str, index: int, answer: Message, archive: bytes) -> list[Finding]:
        """Stores what became of a program. Returns the findings that it is the first to show."""
        found = [Finding(**data) for data in answer.get("findings", ())]
        first = [finding for finding in found if finding.key not in self.findings]
        replaced = self._store_bundles(found, archive) if archive else []
        now = time.monotonic()
        entry = {
            "backend": backend,
            "index": index,
            "result": answer.get("result", LOST),
            "lesson": [answer.get("agreed", []), answer.get("blamed", [])],
            "ops": answer.get("ops", 0),
            "seconds": answer.get("seconds", {}),
            "findings": [dataclasses.asdict(finding) for finding in found],
            "loss": answer.get("bug", ""),
            "total_seconds": self.seconds + now - (self._clock or now),
        }
        if entry["result"] == UNDECIDED:
            entry["undecided"] = {"reason": answer["why"], "source": answer["source"]}
        self._clock = now
        try:
            with (self.folder / JOURNAL).open("a") as journal:
                journal.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        self._apply(entry)
        for folder in replaced:
            self._used -= _size(folder)
            shutil.rmtree(folder, ignore_errors=True)
        self._lines += 1
        if self._lines >= _JOURNAL_LINES:
            self.save()
        return first

    def _store_bundles(self, found: list[Finding], archive: bytes) -> list[Path]:
        """Returns the bundles that these replace, which stay until the journal has the new ones."""
        replaced, partial = [], self.folder / FINDINGS / ".partial"
        try:
            unpack(archive, partial)
            for number, finding in enumerate(found):
                held, source = self.findings.get(finding.key), partial / str(number)
                size = _size(source)
                if size and _is_better(finding, held) and self._used + size <= self.limit:
                    finding.bundle = f"{FINDINGS}/{finding.name}"
                    if held and held.bundle:
                        finding.bundle += "_" * (finding.bundle == held.bundle)
                        replaced.append(self.folder / held.bundle)
                    source.rename(self.folder / finding.bundle)
                    self._used += size
        except OSError as error:
            raise UsageError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return replaced

    def _apply(self, entry: Mapping[str, Any]) -> None:
        backend, stream = entry["backend"], self.streams[entry["backend"]]
        if stream.is_done(entry["index"]):
            return
        stream.add(entry["index"], entry["lesson"])
        stream.counts.update({entry["result"]: 1, "ops": entry["ops"]})
        stream.seconds.update(entry["seconds"])
        self.seconds = entry["total_seconds"]
        if entry["loss"] and len(self.losses) < _MAX_KEPT:
            self.losses.append(f"Program {entry['index']} of {backend}: {entry['loss']}")
        if "undecided" in entry and len(self.undecided) < _MAX_UNDECIDED_KEPT:
            self.undecided += [
                {"backend": backend, "program": entry["index"], **entry["undecided"]}
            ]
        for finding in (Finding(**data) for data in entry["findings"]):
            held = self.findings.setdefault(finding.key, finding)
            held.seen[backend] = held.seen.get(backend, 0) + 1
            kept = dataclasses.replace(finding, seen=held.seen) if finding.bundle else held
            others = (ops for ops in (*held.other_ops, held.ops, finding.ops) if ops != kept.ops)
            kept.other_ops = [[*ops] for ops in dict.fromkeys(map(tuple, others)) if ops][
                :_MAX_KEPT
            ]
            self.findings[finding.key] = kept

    def start_clock(self) -> None:
        self._clock = time.monotonic()

    def save(self) -> None:
        data = {
            "format_version": FORMAT_VERSION,
            **{
                key: getattr(self, key)
                for key in ("seed", "mutates", "seconds", "inherited", "losses", "undecided")
            },
            "versions": folders.versions(),
            "findings": [dataclasses.asdict(finding) for finding in self.listed()],
            "backends": {name: stream.to_json() for name, stream in self.streams.items()},
        }
        folders.replace_text(self.folder / FILE_NAME, json.dumps(data))
        folders.replace_text(self.folder / JOURNAL, "")
        self._lines = 0

    @classmethod
    def read(cls, folder: Path) -> Campaign:
        if not (folder / FILE_NAME).is_file():
            raise UsageError(
                f"{folder} is no campaign: it has no {FILE_NAME}. Give an --out folder."
            )
        data = read_versioned(folder / FILE_NAME, "campaign", FORMAT_VERSION)
        try:
            campaign = cls(folder, int(data["seed"]), str(data["mutates"]))
            campaign.seconds, campaign.losses = float(data["seconds"]), [*data["losses"]]
            campaign.undecided = [
                {key: entry[key] for key in ("backend", "program", "reason", "source")}
                for entry in data.get("undecided", ())
            ]
            campaign.inherited = {key: [*names] for key, names in data["inherited"].items()}
            campaign.streams = {name: Stream.from_json(s) for name, s in data["backends"].items()}
            campaign.findings = {entry["key"]: Finding(**entry) for entry in data["findings"]}
            with contextlib.suppress(FileNotFoundError):
                # The last line is empty, or was cut short by a kill.
                for line in (folder / JOURNAL).read_text("utf-8").split("\n")[:-1]:
                    campaign._apply(json.loads(line))
            for finding in campaign.listed():
                if finding.bundle and finding.bundle.rstrip("_") != f"{FINDINGS}/{finding.name}":
                    raise ValueError(f"a bundle is at {finding.bundle}")
        except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
            raise UsageError(
                f"The campaign {folder} is damaged ({type(error).__name__}: {error}). Its bundles "
                "still work. Copy the folder again, or start a campaign in another."
            ) from None
        return campaign

    def tidy(self) -> None:
        """Removes the bundles that a kill left unrecorded, and forgets those that are gone."""
        kept = {self.folder / finding.bundle for finding in self.findings.values()}
        for path in (self.folder / FINDINGS).glob("*"):
            if path not in kept and (path.name == ".partial" or (path / "program.py").exists()):
                if path.stat().st_ctime >= (self.folder / FILE_NAME).stat().st_mtime:
                    shutil.rmtree(path, ignore_errors=True)
        for finding in self.findings.values():
            finding.bundle *= (self.folder / finding.bundle).is_dir()
        self._used = _size(self.folder / FINDINGS)


def _is_better(finding: Finding, held: Finding | None) -> bool:
    return not (held and held.bundle) or finding.rank < held.rank


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def opened(folder: Path, seed: int | None, mutates: str) -> Iterator[Campaign]:
    """The campaign in this folder, or a new one. No other process can open it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--out: cannot use the folder {folder}: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another campaign is running in {folder}. Give another --out."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        if is_resumed := (folder / FILE_NAME).exists():
            campaign = Campaign.read(folder)
        elif any(not path.name.endswith(".partial") for path in folder.iterdir()):
            raise UsageError(f"{folder} has other files in it. Give --out a new or empty folder.")
        else:
            campaign = Campaign(folder, seed or 0, mutates)
        if seed not in (None, campaign.seed):
            raise UsageError(
                f"{folder} holds a campaign with --seed={campaign.seed}. Give that seed to go on "
                "with it, or another --out."
            )
        if campaign.mutates != mutates:
            had = f"changes {campaign.mutates}" if campaign.mutates else "has no model or bundle"
            raise UsageError(f"{folder} holds a campaign that {had}. Give another --out.")
        if is_resumed:
            campaign.tidy()
        campaign.save()  # The journal may end in a line that a kill cut short.
        yield campaign
    finally:
        os.close(lock)
