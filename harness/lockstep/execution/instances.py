"""One test's use of one module: its variables, on each backend separately."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from lockstep.arrays import Array, Spec
from lockstep.backends.registry import BackendSpec
from lockstep.execution.call import Call, Receipt
from lockstep.execution.running import run_everywhere
from lockstep.model.tracing import Binding, Model


class Instances:
    def __init__(self, model: Model, reference: str, timeout: float) -> None:
        self.model = model
        model.restore_tables()
        self._reference, self._timeout = reference, timeout
        self._changed: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        self._writers: defaultdict[str, dict[str, Receipt]] = defaultdict(dict)

    def call(
        self, binding: Binding, backends: Sequence[BackendSpec], unexplained: Collection[str] = ()
    ) -> Call:
        graph, initial = binding.graph, self.model.initial
        names = [spec.name for spec in backends]
        states = {
            name: {key: self._changed[name].get(key, initial[key]) for key in graph.state_names}
            for name in names
        }
        writers = {name: [self._writers[name].get(k) for k in graph.state_names] for name in names}
        outcomes = run_everywhere(
            graph, binding.args, backends, states, initial, self._timeout, unexplained
        )
        call = Call(graph, binding.args, self._reference, states, outcomes, writers=writers)
        reference = outcomes.get(self._reference)
        for name, outcome in outcomes.items():
            updates = outcome.updates
            if reference and (outcome.failure or reference.failure):
                # A backend that missed a call, or made one that the reference refused, would
                # otherwise be blamed for every later call as well.
                updates = reference.updates
            for key, value in updates.items():
                if Spec.of(key, value).dtype == Spec.of(key, initial[key]).dtype:
                    self._changed[name][key], self._writers[name][key] = value, call.receipt
        return call
