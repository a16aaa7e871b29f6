"""Plants 20 faults that each need two particular ops, and counts those that a campaign finds.

Usage: python benchmarks/fuzz/planted.py [--seed=0] [--seconds=600] [--out=FOLDER]

A fault needs one op to take the result of another. The seed draws the pairs from ops that models
commonly have, which the fuzzer favours too. So it also prints how many pairs of all the corpus's
ops reached the backend, which is the most that it could have found of faults in rarer ops.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from lockstep.corpus.calls import FUNCTION, inputs_of, model_of
from lockstep.corpus.ops import all_ops

FAULTS, CRASHES = 20, 4
COMMON = """Abs AddV2 AvgPool BiasAdd ConcatV2 Conv2D Cos Erf Exp ExpandDims Floor GatherV2
LeakyRelu Log MatMul Max MaxPool Maximum Mean Min Minimum Mul Neg Pad Pow RealDiv Relu Relu6 Reshape
ReverseV2 Rsqrt Sigmoid Sin Slice Softmax Sqrt Square StridedSlice Sub Sum Tanh Tile
Transpose""".split()


def single_ops():
    """For each TensorFlow op that takes float32, whether it also gives float32."""
    found = {}
    for op in (op for op in all_ops().values() if op.dtypes[0] == "float32" and "x" in op.inputs):
        graph = model_of(op).bind(FUNCTION, inputs_of(op.cases[0]), {}).program
        if len(types := graph.op_types - {"Const", "Identity"}) == 1 and "Cast" not in types:
            found[min(types)] = graph.main.signature.output_arg[0].type == 1
    return found


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    ops = single_ops()
    every = [[a, b] for a in sorted(ops) for b in sorted(ops) if ops[a] and a != b]
    common = [[a, b] for a in COMMON for b in COMMON if a != b]
    pairs = random.Random(arguments.seed).sample(common, FAULTS)
    with tempfile.TemporaryDirectory() as scratch:
        backend = json.dumps(f"{Path(__file__).absolute().with_name('pair_faults.py')}:PairFaults")
        Path(scratch, "lockstep.toml").write_text(
            f"[backends.planted]\nclass = {backend}\nlog = {json.dumps(f'{scratch}/log')}\n"
            f"crashing = {json.dumps(pairs[:CRASHES])}\nwrong = {json.dumps(pairs[CRASHES:])}\n"
        )
        flags = [f"--{name}={getattr(arguments, name)}" for name in ("seed", "seconds")]
        flags += [f"--out={arguments.out.absolute()}"] if arguments.out else []
        command = [sys.executable, "-m", "lockstep", "fuzz", "--target_backends=planted", "--json"]
        done = subprocess.run([*command, *flags], cwd=scratch, stdout=subprocess.PIPE, check=False)
        programs = [json.loads(line) for line in Path(scratch, "log").read_text().splitlines()]
    result = json.loads(done.stdout)
    fed = {tuple(edge) for edges in programs for edge in edges}
    types = ({op for edge in edges for op in edge} for edges in programs)
    together = {(a, b) for own in types for a in own for b in own}
    reduced = [sorted(finding["ops"]) for finding in result["findings"]]
    for pair in pairs:
        print(f"{' -> '.join(pair):50} {'found' if sorted(pair) in reduced else 'MISSED'}")
    found = sum(sorted(pair) in reduced for pair in pairs)
    print(f"{found} of {FAULTS} found and reduced to exactly their two ops.")
    print(f"{result['programs']} programs ran, in {result['seconds']:.0f} s.")
    for name, own in (("common", common), ("all", every)):
        shares = (sum(tuple(pair) in seen for pair in own) / len(own) for seen in (fed, together))
        text = "one fed the other in {:.0%}, and both were in one program in {:.0%}".format(*shares)
        print(f"Of the {len(own)} pairs of {name} ops, {text}.")


if __name__ == "__main__":
    main()
