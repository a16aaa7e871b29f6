"""Makes a program by changing a part of the user's model or bundle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lockstep.arrays import Array, dtype_name, frozen, is_inexact
from lockstep.check import samples
from lockstep.check.request import CheckRequest
from lockstep.comparison import Comparison
from lockstep.errors import UsageError
from lockstep.fuzz.catalogue import DTYPES
from lockstep.fuzz.draft import Value
from lockstep.fuzz.generator import MAX_OPS, MIN_OPS, Builder
from lockstep.fuzz.programs import ARGUMENT, CONSTANT, VARIABLE, Program
from lockstep.fuzz.steering import features_of, feeding_features
from lockstep.ir import trace as tracing
from lockstep.ir.rules import Kind
from lockstep.ir.trace import Inside, Step, trace_call
from lockstep.record import folders
from lockstep.record.call import Call
from lockstep.session import Session
from lockstep.settings import Settings
from lockstep.sources.tensorflow.ops import TfOp
from lockstep.sources.tensorflow.reduced_code import raw_op_call

MAX_VALUES = 1 << 22
"""An op with a larger input or result is left out."""

_INSIDES = 4
"""How many turns of a loop give ops to start from."""


def save_calls(request: CheckRequest, settings: Settings, folder: Path) -> None:
    """Writes one call of each of a model's functions as a bundle, which any job can read."""
    model, functions = samples.open_model(request)
    if model.functions[functions[0]].format in ("onnx", "tflite"):
        raise UsageError(
            f"{request.model} has no TensorFlow ops. Give the model that it came from."
        )
    session = Session(model, [settings.reference_backend], settings=settings)
    planned, left_out = samples.plan_samples(session, functions, request, seed=0, least=1)
    if not planned:
        raise UsageError(
            " ".join([f"{request.model} has no function to call.", *left_out.values()])
        )
    with folders.writing(folder) as partial:
        for number, (function, stream) in enumerate(planned.items()):
            comparison = Comparison.of(session.runners.run(Call.of(next(iter(stream)).binding)))
            comparison.save(partial / f"{number}-{folders.safe_name(function)}")


def steps_of(call: Call, reference: str) -> list[Step]:
    """The ops of a call that can stand in a program, with those inside its loops and branches."""
    traces, found = [trace_call(call.program, call.values(reference))], []
    for trace in traces:
        for step in trace.steps:
            values = [*step.inputs, *step.results]
            if step.op.is_control_flow:
                traces += (
                    turn for _, turn in zip(range(_INSIDES), Inside(trace, step), strict=False)
                )
            elif not isinstance(step.op, TfOp):
                continue  # The fuzzer writes its programs in TensorFlow's ops.
            elif not (step.variables or step.op.rule.kind is Kind.RANDOM) and all(
                not v.opaque and v.array.size <= MAX_VALUES and dtype_name(v.array.dtype) in DTYPES
                for v in values
            ):
                found.append(step)
    if not found:
        raise UsageError(
            f"{call.program.name} has no TensorFlow op on numbers that could be changed."
        )
    return found


def mutate(builder: Builder, steps: Sequence[Step]) -> Program:
    """Takes a run of the steps, changes some, and adds random ops to what they compute."""
    random = builder.random
    count = random.randint(1, min(len(steps), MAX_OPS - 10))
    start = random.randint(0, len(steps) - count)
    builder.most_values, builder.largest = MAX_VALUES, np.inf
    rate = random.choice((0.5, 1, 3)) / max(count, 3)
    known: dict[tracing.Value, Value] = {}
    for step in steps[start : start + count]:
        if builder.size > MAX_OPS - 3:
            break
        for value in (value for value in step.inputs if value not in known):
            known[value] = _input_for(builder, value)
        inputs = [known[value] for value in step.inputs]
        if inputs and is_inexact(inputs[0].array.dtype) and random.random() < rate:
            if trial := builder.similar(inputs[0]):
                inputs[0] = builder.add(trial)[0]
                # The new op comes before the step, or else takes its place.
                same = [v for v in step.results if _type(v.array) == _type(inputs[0].array)]
                if same == step.results and random.random() < 0.5:
                    known.update(dict.fromkeys(same, inputs[0]))
                    continue
        name = step.op.type
        features = features_of(name, [v.dtype for v in inputs], [v.shape for v in inputs])
        features += [f for value in inputs if value.op for f in feeding_features(value.op, name)]
        assert isinstance(step.op, TfOp)
        text = raw_op_call(step.op, [value.text for value in inputs], named=False)
        if trial := builder.attempt(text, [name], features, is_users=True):
            results = builder.add(trial)
            known.update((value, results[index]) for index, value in step.outputs.items())
    builder.grow(min(MAX_OPS, max(MIN_OPS, builder.size + random.choice((0, 1, 2, 4, 10)))))
    return builder.program()


def _type(array: Array) -> object:
    return array.dtype, array.shape


def _input_for(builder: Builder, value: tracing.Value) -> Value:
    """Floats may be shuffled or scaled down. Integers are often shapes or indices, and stay."""
    array, random = value.array, builder.random
    if not is_inexact(array.dtype):
        return builder.new_input(array, CONSTANT if value.origin == "literal" else ARGUMENT)
    if (change := random.random()) < 0.2:
        shuffler = np.random.default_rng(random.getrandbits(64))
        array = shuffler.permutation(array.reshape(-1)).reshape(array.shape)
    elif change < 0.3:
        array = np.asarray(array * random.choice((0, 0.01, 0.5))).astype(array.dtype)
    kind = {"literal": CONSTANT, "weight": VARIABLE}.get(value.origin, ARGUMENT)
    kind = random.choice((ARGUMENT, CONSTANT, VARIABLE)) if random.random() < 0.25 else kind
    return builder.new_input(frozen(array), kind)
