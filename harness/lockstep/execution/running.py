"""Runs one call on several backends, side by side."""

import dataclasses
import weakref
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from lockstep.arrays import Array
from lockstep.backends.client import Client, client_for
from lockstep.backends.registry import BackendSpec
from lockstep.execution.call import slot_values
from lockstep.execution.plans import Plan, plan_for
from lockstep.model.graph import Graph
from lockstep.model.runtime import Runner, error_text, failing_op
from lockstep.outcome import Failure, Outcome, Stage, State

_runners: weakref.WeakKeyDictionary[Graph, Runner] = weakref.WeakKeyDictionary()


def run_on_tf(graph: Graph, args: Sequence[Array], state: State) -> Outcome:
    if graph not in _runners:
        _runners[graph] = Runner(graph)
    try:
        return Outcome(*_runners[graph].run(args, state))
    except tf.errors.OpError as error:
        summary = f"{type(error).__name__}: {error_text(error)}"
        op = graph.describe_op(name) if (name := failing_op(error)) else None
        return Outcome(failure=Failure(Stage.RUN, summary, op=op, error=error))


def run_everywhere(
    graph: Graph,
    args: Sequence[Array],
    backends: Sequence[BackendSpec],
    states: Mapping[str, State],
    initial: State,
    timeout: float,
    unexplained: Collection[str] = (),
) -> dict[str, Outcome]:
    """Each backend's outcome. Failures on the `unexplained` ones will not be shown in full."""
    clients = [client_for(spec) for spec in backends if spec.factory]
    outcomes: dict[str, Outcome] = {}
    routes: dict[str, str] = {}
    waiting: dict[str, Future[Outcome]] = {}
    for client in clients:
        client.start()
    # The threads only wait on sockets. All use of TensorFlow stays on this one.
    with ThreadPoolExecutor(len(clients) or 1, "lockstep") as threads:
        try:
            for client in clients:
                name = client.spec.name
                values, ready = slot_values(graph, args, states[name]), client.status(timeout)
                plan = (
                    ready if isinstance(ready, Failure) else plan_for(graph, values, initial, ready)
                )
                routes[name] = "" if isinstance(ready, Failure) else ready.info.shapes
                if isinstance(plan, Failure):
                    outcomes[name] = Outcome(failure=plan)
                else:
                    job = client, graph, plan, values, timeout, name not in unexplained
                    waiting[name] = threads.submit(_run_in_worker, *job)
            for spec in backends:
                if not spec.factory:
                    outcomes[spec.name] = run_on_tf(graph, args, states[spec.name])
            outcomes.update((name, future.result()) for name, future in waiting.items())
        except BaseException:
            for client in clients:
                if client.spec.name in waiting and not waiting[client.spec.name].done():
                    client.interrupt()
            raise
    return {
        spec.name: _complete(graph, outcomes[spec.name], spec, routes.get(spec.name, ""))
        for spec in backends
    }


def _complete(graph: Graph, outcome: Outcome, spec: BackendSpec, route: str) -> Outcome:
    """Adds the route that ran, and the type and source line of an op that a worker named."""
    failure = outcome.failure
    if failure and failure.op and spec.factory and failure.stage is not Stage.IMPORT:
        failure = dataclasses.replace(failure, op=graph.describe_op(failure.op))
    if failure and route == "dynamic":
        failure = dataclasses.replace(failure, summary=f"{failure.summary} (with dynamic shapes)")
    return dataclasses.replace(outcome, failure=failure, route=route)


def feed(graph: Graph, plan: Plan, values: Sequence[Array | None]) -> tuple[list[Array], list[int]]:
    """A program's inputs, and the positions of those that are state and not arguments."""
    inputs = [value for slot in plan.inputs if (value := values[slot]) is not None]
    return inputs, [i for i, slot in enumerate(plan.inputs) if graph.slots[slot].kind != "argument"]


def _run_in_worker(
    client: Client,
    graph: Graph,
    plan: Plan,
    values: Sequence[Array | None],
    timeout: float,
    explain: bool,
) -> Outcome:
    inputs, hold = feed(graph, plan, values)
    result = plan.refusals.get((client.spec, explain)) or client.run(
        plan.program, inputs, hold, timeout, explain
    )
    if isinstance(result, Failure):
        if result.stage is Stage.COMPILE:
            plan.refusals[client.spec, explain] = result
        return Outcome(failure=result)
    results, notes = result
    if len(results) != len(plan.program.outputs):
        summary = (
            f"It returned {len(results)} results. The program has {len(plan.program.outputs)}."
        )
        return Outcome(failure=Failure(Stage.RUN, summary))
    count = len(graph.outputs)
    if plan.updates is None:
        return Outcome(tuple(results), notes=notes, hides_variables=True)
    pairs = zip(graph.slots, values, strict=True)
    updates = {s.name: value for s, value in pairs if graph.writes(s) and value is not None}
    updates.update(zip(plan.updates, results[count:], strict=True))
    return Outcome(tuple(results[:count]), updates, notes=notes, precomputed=plan.precomputed)
