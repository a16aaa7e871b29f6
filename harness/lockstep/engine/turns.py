"""Decides whether a call's backends fit in memory side by side, one at a time, or not at all."""

from collections.abc import Mapping
from dataclasses import replace

from lockstep.arrays import HUGE_WEIGHTS_BYTES
from lockstep.backends import client
from lockstep.backends.client import Client
from lockstep.engine.plans import form_for
from lockstep.errors import UsageError
from lockstep.outcome import Failure, Outcome, Stage
from lockstep.record.call import Call
from lockstep.settings import Settings


def is_large(call: Call) -> bool:
    return _weight_bytes(call) > HUGE_WEIGHTS_BYTES


def _weight_bytes(call: Call) -> int:
    return sum(call.state[name].nbytes for name in call.program.state_names)


def must_take_turns(call: Call, clients: Mapping[str, Client], settings: Settings) -> bool:
    """Raises `UsageError` if one of them does not fit even alone."""
    if not is_large(call):
        return False
    needs, held = dict[str, float](), dict[str, int]()
    for name, own in clients.items():
        if not isinstance(ready := own.status(settings.backend_timeout, peek=True), Failure):
            copies = ready.info.weight_copies.get(form_for(call.program, ready), 1)
            needs[name], held[name] = copies * _weight_bytes(call), own.held_bytes
    room = client.room(settings.memory_limit)
    # What a worker holds already is either these weights, or gone once it has been stopped.
    for name, need in needs.items():
        if (more := max(need, held[name]) - sum(held.values())) > room.free:
            raise UsageError(room.refusal(f"{call.program.name} on {name}", more))
    return sum(max(needs[name] - held[name], 0) for name in needs) > room.free


def without_blame(call: Call, outcome: Outcome) -> Outcome:
    """A worker that takes half of the machine has crashed only if the call is a small one."""
    if (failure := outcome.failure) and failure.lacks_memory:
        if _weight_bytes(call) + sum(value.nbytes for value in call.args) > HUGE_WEIGHTS_BYTES:
            return replace(outcome, failure=replace(failure, stage=Stage.UNAVAILABLE))
    return outcome


def check_room_to_open(what: object, size: int, settings: Settings) -> None:
    if size > HUGE_WEIGHTS_BYTES and size > (room := client.room(settings.memory_limit)).free:
        raise UsageError(room.refusal(f"Opening {what}", size))
