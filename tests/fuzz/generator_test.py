"""The programs themselves. No backend runs here."""

import re
from random import Random

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.corpus.ops import all_ops
from lockstep.engine.runners import Runners
from lockstep.fuzz import catalogue, generator, mutation
from lockstep.fuzz.generator import Builder
from lockstep.fuzz.steering import (
    ENOUGH_TRIES,
    Experience,
    features_of,
    feeding_features,
    pair_feature,
)
from lockstep.settings import resolve


def program_of(seed, experience=None):
    return generator.generate(Builder(Random(seed), experience or Experience()), index=100)


def experienced():
    """As after a long campaign on a backend that refuses nothing."""
    experience = Experience()
    experience.counts.update({f"first use:{dtype}": [10**6, 0] for dtype in catalogue.DTYPES})
    return experience


@pytest.fixture(scope="module")
def programs():
    return [program_of(seed, experienced()) for seed in range(40)]


def test_programs_are_valid_and_their_results_are_finite(programs):
    assert all(2 <= sum(len(s.ops) for s in p.statements) <= 50 for p in programs)
    runners = Runners(resolve(), ["tf"])
    for program in programs[:8]:
        outcome = runners.run(program.trace()).outcomes["tf"]
        assert not outcome.failure, program.source
        assert all(np.isfinite(value).all() for value in outcome.outputs), program.source


def test_a_seed_gives_one_program(programs):
    again = program_of(0, experienced())
    assert again.source == programs[0].source != programs[1].source
    assert all(again.inputs[n].tobytes() == v.tobytes() for n, v in programs[0].inputs.items())


@pytest.mark.parametrize(
    "pattern",
    [
        r"tf\.(cond|while_loop|switch_case)",
        r"grad\(lambda",
        r"w\d+\S*\.(assign|scatter)",
        r"# k\d+: constant",
        r"outputs = \[v\d+, v",
        r"\b(v\d+)\b.*\n(.*\n)*.*= .*\b\1\b.*\n(.*\n)*v.*= .*\b\1\b",
        r"argument (f16|bf16)",
        r"argument [iu]8",
    ],
    ids=["flow", "gradient", "update", "constant", "outputs", "shared", "16 bits", "8 bits"],
)
def test_what_programs_cover(programs, pattern):
    assert any(re.search(pattern, program.source) for program in programs)


def test_shapes_broadcast_and_are_odd(programs):
    features = {f for program in programs for s in program.statements for f in s.features}
    assert {"shape:scalar", "shape:many axes"} <= features
    assert any(feature.endswith(" broadcast") for feature in features)


def test_every_op_of_the_corpus_is_offered():
    drawn = {
        op.op.name
        for dtype in catalogue.DTYPES
        for op in catalogue.draw_ops(Random(0), dtype, 9000)
    }
    takes_numbers = {
        name for name, op in all_ops().items() if op.inputs and "string" not in op.dtypes
    }
    assert takes_numbers - drawn == set()


def test_a_refused_op_is_dropped_in_that_type_alone():
    experience = Experience()
    experience.learn(features_of("erf", ["float32"], [(3,)]) * 20, [])
    experience.learn(features_of("exp", ["float16"], [(3,)]) * 20, [])
    experience.learn([], features_of("erf", ["float16"], [(3,)]) * 3)

    def chance(op, dtype):
        return experience.chance(features_of(op, [dtype], [(3,)]))

    assert chance("erf", "float16") < 0.001
    assert min(chance("erf", "float32"), chance("exp", "float16")) > 0.5


def test_a_result_that_fails_after_many_ops_is_no_longer_passed_on():
    experience = Experience()
    experience.learn(feeding_features("relu", "add") * 200, [])
    for second in ("reshape", "pad", "erf", "slice"):
        experience.learn([], feeding_features("boolean_mask", second) * 3)
    experience.learn([], feeding_features("relu", "erf") * 3)
    assert experience.chance(feeding_features("boolean_mask", "tanh")) < 0.1
    assert experience.chance(feeding_features("relu", "tanh")) > 0.9


def test_programs_avoid_what_was_at_fault(programs):
    def features_in(programs):
        return [f for program in programs for s in program.statements for f in s.features]

    before, experience = features_in(programs[:10]), experienced()
    blamed = sorted({f for f in before if f.startswith("op:")}, key=before.count)[-5:]
    experience.learn([], blamed * 9)
    assert not {*blamed} & {*features_in(program_of(seed, experience) for seed in range(10))}


def test_programs_turn_to_pairs_that_are_untried(programs):
    def pairs_in(program):
        return {f for s in program.statements for f in s.features if f.startswith("pair:")}

    experience, names = experienced(), catalogue.fuzz_ops()
    tried = [pair_feature(a, b, True) for a in names for b in names if b < "m"]
    experience.learn(tried * ENOUGH_TRIES, [])

    def tried_share(programs):
        seconds = [pair.partition(">")[2] for program in programs for pair in pairs_in(program)]
        return sum(second < "m" for second in seconds) / len(seconds)

    steered = [program_of(seed, experience) for seed in range(10)]
    assert tried_share(steered) < 0.6 * tried_share(programs[:10])


def test_a_model_is_changed_and_keeps_its_own_ops():
    weights = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    result = lockstep.compare_backends(
        lambda x: tf.nn.softmax(tf.tanh(x @ weights)), np.ones((2, 6), np.float32), backends=["tf"]
    )
    steps = mutation.steps_of(result.call, "tf")
    changed = [mutation.mutate(Builder(Random(seed), experienced()), steps) for seed in range(6)]
    own = {"MatMul", "Tanh", "Softmax"}
    used = [{op for s in program.statements for op in s.ops} for program in changed]
    assert all(ops & own for ops in used)
    assert any(ops - own for ops in used)
    assert len({program.source for program in changed}) == 6
    assert not lockstep.Comparison.of(result.runners.run(changed[0].trace())).failed


def test_a_changed_model_keeps_its_own_ops_though_they_are_new_and_others_failed():
    result = lockstep.compare_backends(
        lambda x: tf.sin(tf.tanh(tf.cos(tf.exp(x)))), np.float32([1, 2]), backends=["tf"]
    )
    steps = mutation.steps_of(result.call, "tf")
    experience = Experience.from_corpus("iree_interpreter")
    changed = [mutation.mutate(Builder(Random(seed), experience), steps) for seed in range(20)]
    assert sum("tf.raw_ops." in program.source for program in changed) >= 16


def test_no_first_program_is_empty_though_every_op_is_a_risk():
    builders = (Builder(Random(seed), Experience()) for seed in range(12))
    assert all(generator.generate(builder, index=0).outputs for builder in builders)
