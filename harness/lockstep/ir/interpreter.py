"""Runs a program one op at a time, so that a caller can watch or change each op."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence

from lockstep.arrays import Array
from lockstep.ir.ops import Block, Op, Role, Tensor, Variable
from lockstep.ir.program import Program, Runner, Values, variable_path
from lockstep.outcome import Outcome, State


class OutOfSteps(Exception):
    """The program ran more ops than its budget."""


Apply = Callable[[Op, list[Tensor]], list[Tensor]]


class Interpreter:
    """For one run. It follows calls, loops and branches, and hands every other op to `apply`."""

    def __init__(self, apply: Apply = Op.execute, budget: int = sys.maxsize) -> None:
        self.steps, self._budget, self._apply = 0, budget, apply
        self.written: dict[str, Tensor] = {}
        """Each variable among the results."""
        self.selectors: list[Tensor] = []
        """The tensors that chose a branch, or whether a loop went on."""

    def run(self, program: Program, values: Values) -> dict[str, Tensor]:
        """Returns the outputs and the written variables, by their paths."""
        inputs = []
        for slot, value in zip(program.slots, values, strict=True):
            if value is None:
                inputs.append(Tensor(program.handle(slot)))
            else:
                inputs.append(Tensor(Variable(value) if slot.kind == "variable" else value))
            if program.writes(slot):
                self.written[variable_path(slot.name)] = inputs[-1]
        results = dict(zip(program.outputs, self.call(program.main, inputs), strict=True))
        return results | {path: Tensor(own.value.array) for path, own in self.written.items()}

    def _count_step(self) -> None:
        self.steps += 1
        if self.steps > self._budget:
            raise OutOfSteps

    def call(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(block.arguments, inputs, strict=True))
        for node, finished in zip(block.nodes, block.last_uses, strict=True):
            self._count_step()
            outputs = self.step(node.op, [values[name] for name in node.inputs])
            values.update(zip(node.outputs, outputs, strict=True))
            for name in finished:
                del values[name]
        return [values[name] for name in block.results]

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op.role in (Role.CALL, Role.COMPOSITE):
            return self.call(op.callee([tensor.value for tensor in inputs]), inputs)
        if op.role in (Role.IF, Role.CASE):
            self.selectors.append(inputs[0])
            return self.call(op.branch(inputs[0].array), inputs[1:])
        if op.role is Role.LOOP:
            while True:
                self.selectors.append(proceed := self.call(op.regions[0], inputs)[0])
                if not op.is_true(proceed.array):
                    return inputs
                inputs = self.call(op.regions[1], inputs)
        if op.role is Role.REPEAT:
            turns, results = op.turns(inputs), None
            while True:
                try:
                    turn = turns.send(results)  # type: ignore[arg-type]
                except StopIteration as end:
                    return list(end.value)
                self.selectors += filter(None, turn.selectors)
                self._count_step()
                results = self.call(turn.block, turn.inputs) if turn.block else []
        if op.role is Role.FORWARD:
            return inputs[: len(op.output_types)]
        return self._apply(op, inputs)


class _OpByOp:
    def __init__(self, program: Program) -> None:
        # A worker keeps a runner for as long as its program lives.
        self._program = weakref.ref(program)

    def run(self, args: Sequence[Array], state: State) -> Outcome:
        program, on_xla = self._program(), dict[str, None]()
        assert program

        def apply(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            if op.on_xla:
                on_xla[op.on_xla] = None
            return op.execute(inputs)

        results = Interpreter(apply).run(program, program.values(args, state))
        outputs = tuple(results[path].array for path in program.outputs)
        updates = {name: results[variable_path(name)].array for name in program.written}
        return Outcome(outputs, updates, ops_on_xla=tuple(on_xla))

    def prepare(self, args: Sequence[Array], state: State) -> Callable[[], object]:
        return functools.partial(self.run, args, state)


def runner_for(program: Program, is_timed: bool = False) -> Runner:
    """How the reference runs a program."""
    return program.runner(is_timed) or _OpByOp(program)
