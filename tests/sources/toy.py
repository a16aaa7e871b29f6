"""A whole source of models, for a text language of three ops on float32 tensors.

    input x 2 3          # An argument, and its shape
    weight w 0.5 1.5     # A vector, and its values
    y = multiply x x     # add, multiply or power, of two values that have one shape
    output y

docs/contributing/sources.md describes each member.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep import UsageError, ir

OPS = {
    "add": (np.add, ir.rules.ADD),
    "multiply": (np.multiply, ir.rules.MULTIPLY),
    "power": (np.power, ir.rules.POWER),
}
FLOAT32 = np.dtype("float32")


class ToyOp(ir.Op):
    def __init__(self, type, name, site):
        self.type, self.name, self.site = type, name, site
        self.rule = OPS[type][1]
        self.input_types, self.output_types = (FLOAT32, FLOAT32), (FLOAT32,)

    def run(self, inputs):
        common_shape(self, [value.shape for value in inputs])
        with np.errstate(all="ignore"):
            return [np.asarray(OPS[self.type][0](*inputs), self.output_types[0])]


def common_shape(op, shapes):
    first, second = shapes
    if first != second:
        raise ir.ProgramError(f"{op.type} {op.name} takes equal shapes, not {first} and {second}")
    return first


def shapes_in(block, argument_shapes):
    """The shape of each value, by name. Raises ProgramError if an op does not take its inputs."""
    shapes = dict(zip(block.arguments, map(tuple, argument_shapes), strict=True))
    for node in block.nodes:
        shapes[node.outputs[0]] = common_shape(node.op, [shapes[name] for name in node.inputs])
    return shapes


def tensor(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


def stablehlo(block, shapes):
    # A slice's value names are any text, so they are replaced.
    ids = {name: f"%arg{index}" for index, name in enumerate(block.arguments)}
    parameters = ", ".join(f"{ids[name]}: {tensor(shapes[name])}" for name in block.arguments)
    types = ", ".join(tensor(shapes[name]) for name in block.results)
    lines = [f"func.func @main({parameters}) -> ({types}) {{"]
    for index, node in enumerate(block.nodes):
        op, (made,) = node.op, node.outputs
        call = f"{op.type} {', '.join(ids[name] for name in node.inputs)}"
        ids[made] = f"%{index}"
        location = json.dumps(op.name, ensure_ascii=False)
        lines.append(f"  %{index} = stablehlo.{call} : {tensor(shapes[made])} loc({location})")
    lines.append(f"  return {', '.join(ids[name] for name in block.results)} : {types}")
    return "\n".join([*lines, "}\n"])


def node_to_json(node):
    op = node.op
    row = {"name": op.name, "inputs": node.inputs, "outputs": node.outputs}
    return {**row, "type": op.type, "site": [op.site.file, op.site.line, op.site.code]}


def node_from_json(row):
    op = ToyOp(row["type"], row["name"], ir.Site(*row["site"]))
    return ir.Node(op, tuple(row["inputs"]), tuple(row["outputs"]))


@dataclass(frozen=True, eq=False)
class ToyProgram(ir.Program):
    block: ir.Block

    format = "toy"
    forms = ("stablehlo",)

    @property
    def main(self):
        return self.block

    def cut(self, block, **fields):
        # The language has no literals, so the block has no `Constant`.
        shapes_in(block, [slot.spec.shape for slot in fields["slots"]])
        return ToyProgram(block=block, **fields)

    def export(self, request):
        try:
            shapes = shapes_in(self.block, [value.shape for value in request.values])
        except ir.ProgramError as error:
            raise ir.ExportError(str(error)) from error
        outputs = tuple(
            ir.Spec(path, "float32", shapes[name])
            for path, name in zip(self.outputs, self.block.results, strict=True)
        )
        inputs = tuple(range(len(self.slots)))
        return ir.Exported(inputs, outputs, "toy to StableHLO", stablehlo(self.block, shapes))

    def save(self, folder, values):
        return self.to_json()

    def contents(self):
        return [json.dumps(self.to_json()).encode()]

    def to_json(self):
        nodes = [node_to_json(node) for node in self.block.nodes]
        return {"arguments": self.block.arguments, "nodes": nodes, "results": self.block.results}


class ToyFormat(ir.Format):
    name = "toy"
    title = "Toy"
    suffixes = (".toy",)

    def open(self, path, options):
        slots, weights, nodes, results, shapes = [], {}, [], [], {}
        for number, line in enumerate(Path(path).read_text().splitlines(), 1):
            try:
                match line.partition("#")[0].split():
                    case []:
                        pass
                    case ["input", name, *sizes] if name not in shapes:
                        shapes[name] = tuple(map(int, sizes))
                        slots.append(ir.Slot("argument", ir.Spec(name, "float32", shapes[name])))
                    case ["weight", name, *values] if name not in shapes:
                        weights[name], shapes[name] = np.array(values, FLOAT32), (len(values),)
                        slots.append(ir.Slot("constant", ir.Spec(name, "float32", shapes[name])))
                    case [name, "=", kind, first, second] if name not in shapes:
                        op = ToyOp(kind, name, ir.Site(str(path), number, line.strip()))
                        shapes[name] = common_shape(op, [shapes[first], shapes[second]])
                        nodes.append(ir.Node(op, (first, second), (name,)))
                    case ["output", name] if name in shapes and name not in results:
                        results.append(name)
                    case _:
                        raise ValueError(f"cannot read {line.strip()!r}")
            except KeyError as error:
                raise UsageError(f"{path}:{number}: {error} is not defined") from None
            except (ValueError, ir.ProgramError) as error:
                raise UsageError(f"{path}:{number}: {error}") from None
        if not results:
            raise UsageError(f"{path} has no output")
        block = ir.Block(tuple(slot.spec.name for slot in slots), tuple(nodes), tuple(results))
        program = ToyProgram(Path(path).stem, tuple(slots), tuple(results), block)
        return ir.FixedFunction(program, weights)

    def load(self, folder, facts, **fields):
        nodes = tuple(map(node_from_json, facts["nodes"]))
        block = ir.Block(tuple(facts["arguments"]), nodes, tuple(facts["results"]))
        return ToyProgram(block=block, **fields)
