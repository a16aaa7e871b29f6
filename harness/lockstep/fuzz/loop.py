"""Runs a campaign: hands out programs until a limit is reached, and records each answer."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.backends.wire import Message
from lockstep.errors import UsageError, first_line
from lockstep.fuzz.campaign import Campaign, Stream
from lockstep.fuzz.findings import Finding
from lockstep.fuzz.jobs import Answer, Runner
from lockstep.fuzz.steering import Experience

MAX_LOSSES_IN_A_ROW = 10


def _answer(future: Any) -> Answer:
    try:
        answer, archive = future.result()
    except Exception as error:  # Dask raises whatever its worker met.
        return {"bug": f"{type(error).__name__}: {first_line(error)}"}, b""
    if "usage_error" in answer:
        raise UsageError(answer["usage_error"])
    return answer, archive


def start_backends(campaign: Campaign, runner: Runner, backends: Sequence[str]) -> None:
    """Checks that each can run, and gives a new one what the corpus knows of it."""
    futures = {name: runner.submit({"backend": name, "index": 0}) for name in backends}
    for name, future in futures.items():
        if "bug" in (answer := _answer(future)[0]):
            raise UsageError(f"Cannot start a job for {name}. {answer['bug']}")
        if name not in campaign.streams:
            campaign.streams[name] = Stream("", Experience.from_corpus(answer["built_in"]))
        campaign.streams[name].version = answer["version"]
    campaign.save()


@dataclass
class Loop:
    campaign: Campaign
    runner: Runner
    backends: Sequence[str]
    seconds: float
    programs: float
    """Of the whole campaign, counting those of its earlier runs. The backends share them evenly."""
    on_answer: Callable[[str, int, Message, Sequence[Finding]], None]
    _running: dict[Any, tuple[str, int]] = field(default_factory=dict)

    def run(self) -> None:
        """When the time is up, the programs that have started are still seen to their end."""
        deadline, finished, losses = time.monotonic() + self.seconds, threading.Event(), 0
        self.campaign.start_clock()
        while True:
            while len(self._running) < self.runner.slots() and time.monotonic() < deadline:
                if not (task := self._next_task()):
                    break
                future = self.runner.submit(task)
                self._running[future] = task["backend"], task["index"]
                future.add_done_callback(lambda _: finished.set())
            if not self._running:
                return
            finished.wait(1)
            finished.clear()
            for future in [future for future in self._running if future.done()]:
                (backend, index), (answer, archive) = self._running.pop(future), _answer(future)
                losses = losses + 1 if "bug" in answer else 0
                if losses > MAX_LOSSES_IN_A_ROW:
                    raise UsageError(f"The last {losses} jobs were all lost. {answer['bug']}")
                first = self.campaign.record(backend, index, answer, archive)
                self.on_answer(backend, index, answer, first)

    def _next_task(self) -> Message | None:
        """For the backend that has had the least time, of those that have a program ready."""
        campaign, running = self.campaign, set(self._running.values())
        order = {name: place for place, name in enumerate(self.backends)}
        for name in sorted(order, key=lambda name: campaign.streams[name].seconds.total()):
            stream = campaign.streams[name]
            index = stream.learned
            while stream.is_done(index) or (name, index) in running:
                index += 1
            is_within = (
                math.isinf(self.programs) or index * len(order) + order[name] < self.programs
            )
            if is_within and (experience := stream.experience_for(index)):
                return {
                    "seed": campaign.seed,
                    "backend": name,
                    "index": index,
                    "experience": experience.to_json(blamed_only=True),
                    "held": {key: f.rank for key, f in campaign.findings.items() if f.bundle},
                    "has_room": campaign.has_room,
                }
        return None
