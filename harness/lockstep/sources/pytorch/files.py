"""Reads a `.pt2` file without running any of it.

`torch.export.load` unpickles example inputs, weights and objects. It also evaluates the text of
each symbolic size and of each guard, calls any function that a node names, and writes names into
code. So this reads the weights as raw bytes, and gives PyTorch a graph whose text it has checked.
"""

from __future__ import annotations

import ast
import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from lockstep import store
from lockstep.errors import UsageError, first_line
from lockstep.ir.models import Function
from lockstep.model_source import why_unreadable
from lockstep.sources.pytorch import graphs, tracing
from lockstep.sources.pytorch.functions import OfExported
from lockstep.sources.pytorch.graphs import Unsupported
from lockstep.sources.pytorch.tensors import Leaf

MAX_GRAPH_BYTES = 512 << 20

_NAME = re.compile(r"[\w.\-]*", re.ASCII)
_FREE_TEXT = "as_string", "as_strings"
"""PyTorch writes these into code as `repr` gives them."""

_IN_SIZES = """Abs Add And BitwiseFn_bitwise_and BitwiseFn_bitwise_or CeilDiv CeilToInt CleanDiv
    Equality ExprCondPair Float FloatPow FloatTrueDiv FloorDiv FloorToInt GreaterThan Identity
    IntTrueDiv Integer LShift LessThan Max Min Mod ModularIndexing Mul Not OpaqueUnaryFn_sqrt Or
    Piecewise Pow PowByNatural PythonMod RShift Rational RoundDecimal RoundToInt StrictGreaterThan
    StrictLessThan Symbol ToFloat TruncToFloat TruncToInt Unequality Where false true""".split()

_AGAIN = "Export it again with this PyTorch, and save it with torch.export.save."


def read_file(path: Path) -> Function:
    try:
        with zipfile.ZipFile(path) as archive, tracing.quietly():
            return _read(archive, path.stat().st_size)
    except Unsupported as error:
        raise UsageError(f"Lockstep does not open {path}. {error}") from None
    except Exception as error:  # PyTorch's reader raises any error for a file that is damaged.
        raise UsageError(why_unreadable(path, "PyTorch", first_line(error))) from None


def _read(archive: zipfile.ZipFile, size: int) -> Function:
    entries = {own.filename.partition("/")[2]: own for own in archive.infolist()}
    if sum(own.file_size for own in entries.values()) > 8 * size + MAX_GRAPH_BYTES:
        raise Unsupported(f"It unpacks to far more than its own size. {_AGAIN}")

    def read(name: str) -> bytes:
        if name.endswith(".json") and entries[name].file_size > MAX_GRAPH_BYTES:
            raise Unsupported(f"Its graph is over the limit of {MAX_GRAPH_BYTES >> 20} MiB.")
        return archive.read(entries[name])

    if "data/weights/model_weights_config.json" not in entries:
        is_compiled = any(name.startswith("data/aotinductor") for name in entries)
        what = "compiled code" if is_compiled else "pickled weights, or no exported program"
        raise Unsupported(f"It holds {what}. {_AGAIN}")
    data = json.loads(read("models/model.json"))
    module = data["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    (args, kwargs), result = (_nested(signature[key]) for key in ("in_spec", "out_spec"))
    # PyTorch would import the classes that these name. It gets flat arguments and results.
    module.update(module_call_graph=[], metadata={}, treespec_namedtuple_fields={})
    data.update(guards_code=[], torch_version="")
    _check(data)
    counts = [
        sum(own.keys() & kinds != set() for own in module["signature"][f"{side}_specs"])
        for side, kinds in (
            ("input", {"user_input", "constant_input"}),
            ("output", {"user_output"}),
        )
    ]
    flat: Any = (((0,) * counts[0], {}), (0,) * counts[1])
    specs = [pytree.treespec_dumps(pytree.tree_structure(own)) for own in flat]
    signature = {"inputs": [], "outputs": [], "in_spec": specs[0], "out_spec": specs[1]}
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]
    held = []
    for kind in ("weights", "constants"):
        config = json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"]
        _check([*config])
        held.append(
            {
                name: _tensor(name, own, read(f"data/{kind}/{own['path_name']}"))
                for name, own in config.items()
            }
        )
    parsed = serialize._bytes_to_dataclass(schema.ExportedProgram, json.dumps(data).encode())
    exported = serialize.ExportedProgramDeserializer().deserialize(parsed, *held)
    return OfExported(exported, (list(args), kwargs), result)


def _tensor(name: str, facts: dict[str, Any], data: bytes) -> torch.Tensor:
    if facts["use_pickle"] or not (meta := facts["tensor_meta"]):
        raise Unsupported(
            f"{name} is stored as a pickle, which can run any code as it is opened. If you trust "
            "the file, pass Lockstep the result of torch.export.load."
        )
    dtype = serialize._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]]
    sizes, strides = ([own["as_int"] for own in meta[key]] for key in ("sizes", "strides"))
    if math.prod(sizes) * dtype.itemsize > max(len(data), MAX_GRAPH_BYTES):
        raise ValueError(f"{name} is larger than its data")
    own = store.writable(store.weight(np.frombuffer(data, np.uint8)))
    flat = torch.frombuffer(own, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"] * bool(data))
    return torch.nn.Parameter(tensor, False) if facts["is_param"] else tensor


def _nested(text: str) -> Any:
    """One of PyTorch's `TreeSpec`s as lists and dicts, with a `Leaf` for each value."""
    numbers = iter(range(len(text)))

    def built(spec: dict[str, Any]) -> Any:
        if spec["type"] is None:
            return Leaf(next(numbers))
        items = [*map(built, spec["children_spec"])]
        keys = json.loads(own) if str(own := spec["context"]).startswith("[") else ()
        keys = keys[0] if keys and isinstance(keys[0], list) else keys  # That of a dataclass.
        is_named = len(keys) == len(items) and all(isinstance(key, str | int) for key in keys)
        if is_named and (items or "dict" in spec["type"]):
            return dict(zip(keys, items, strict=True))
        return items if spec["type"] == "builtins.list" else tuple(items)

    return built(json.loads(text)[1])


def _check(value: Any, key: str = "") -> None:
    """Raises `Unsupported` for any text that PyTorch could run as code."""
    if key in _FREE_TEXT:
        return
    if key == "metadata":
        for name in value.keys() - {"stack_trace", "nn_module_stack"}:
            del value[name]
    elif isinstance(value, dict):
        if "target" in value and "inputs" in value:
            _check_op(value["target"])
        for name, item in value.items():
            _check("" if key == "range_constraints" else name)
            _check(item, name if key not in _BY_NAME else "")
    elif isinstance(value, list):
        for item in value:
            _check(item)
    elif key == "expr_str":
        _check_size(value)
    elif key == "as_operator":
        _check_op(value)
    elif isinstance(value, str) and not _NAME.fullmatch(value):
        raise Unsupported(f"It has the name {value!r:.80}, with characters that no name has.")


_BY_NAME = "tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"
"""Tables whose keys are the program's own names, which may be any word."""


def _check_op(name: str) -> None:
    if name != "_operator.getitem":
        graphs.target_of(name.removeprefix("torch.ops.").removeprefix("_"))


def _check_size(text: str) -> None:
    """SymPy evaluates it as Python, and does the same to a text that most of its classes get."""
    tree = ast.parse(text, mode="eval")
    calls = [own for own in ast.walk(tree) if isinstance(own, ast.Call)]
    names = {
        id(n.args[0]) for n in calls if getattr(n.func, "id", "") in ("Symbol", "Float") and n.args
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_plain = id(node) in names and bool(re.fullmatch(r"[\w.+\-]+", node.value))
        elif isinstance(node, ast.Call) and re.search("Pow|LShift", getattr(node.func, "id", "")):
            exponent = ast.unparse(node.args[-1])
            is_plain = bool(re.fullmatch(r"Integer\(-?\d\d?\)|Rational\(-?\d, \d\)", exponent))
            is_plain = is_plain and not re.search("Pow|LShift", ast.unparse(node.args[0]))
        elif isinstance(node, ast.Name):
            is_plain = node.id in _IN_SIZES
        else:
            kinds = (
                ast.Expression,
                ast.Call,
                ast.Constant,
                ast.keyword,
                ast.UnaryOp,
                ast.USub,
                ast.Load,
            )
            is_plain = isinstance(node, kinds)
        if not is_plain:
            raise Unsupported(f"It has the size {text!r:.120}, which is more than arithmetic.")
