"""Opens `XlaCallModule` ops, so that the StableHLO inside is a function of single ops.

The graph itself keeps each such op as it is. To the interpreter it is a call. In a slice, each op
from inside it is an `XlaCallModule` op of its own. jaxlib is imported only for a graph with one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from packaging.version import Version

from lockstep.arrays import Spec
from lockstep.ir.ops import Block, Op, ProgramError, Role
from lockstep.sources import stablehlo
from lockstep.sources.stablehlo import Unreadable
from lockstep.sources.tensorflow.functions import NodeDef
from lockstep.sources.tensorflow.ops import TfOp

if TYPE_CHECKING:
    from lockstep.sources.stablehlo.ops import Contents

CALL_MODULE = "XlaCallModule"
CALLING_CONVENTION = 9

_ONE_OP = "_lockstep_op"
"""On a node that is one op of a slice."""


def make_module_node(
    node: NodeDef, module: bytes, arguments: Sequence[Spec], results: Sequence[Spec]
) -> None:
    node.op, attr = CALL_MODULE, node.attr
    attr["module"].s, attr["version"].i = module, CALLING_CONVENTION
    attr["platforms"].list.s.append(b"CPU")
    for key, specs in (("Tin", arguments), ("Tout", results)):
        attr[key].list.SetInParent()
        attr[key].list.type.extend(tf.as_dtype(spec.dtype).as_datatype_enum for spec in specs)
    attr["Sout"].list.SetInParent()
    attr["Sout"].list.shape.extend(tf.TensorShape(spec.shape).as_proto() for spec in results)


def make_op_node(node: NodeDef, op: Op, known: Sequence[Spec | None]) -> list[Spec]:
    """Makes a node run one StableHLO op, and returns the types of its results.

    `known` are the types of its inputs. Each is `None` where it is as it was traced.
    """
    from lockstep.sources.stablehlo import assembly, ops

    assert isinstance(op, ops.StableHloOp)
    given = [spec or own.spec for spec, own in zip(known, op.instruction.operands, strict=True)]
    results = op.results_for(given)
    try:
        text = assembly.alone(op.instruction, given, results, op.name, op.site)
    except Unreadable as error:
        raise ProgramError(str(error)) from None
    make_module_node(node, text.encode(), given, results)
    node.attr[_ONE_OP].b = True
    return results


class ModuleOp(TfOp):
    """One that cannot be opened stays a single op, which XLA runs."""

    def __init__(self, function: str, node: NodeDef) -> None:
        super().__init__(function, node)
        self.why_closed = self._why_closed()
        if not self.why_closed:
            assert isinstance(self.contents.block, Block)
            self.role, self.regions = Role.CALL, [self.contents.block]

    @functools.cached_property
    def contents(self) -> Contents:
        from lockstep.sources.stablehlo.ops import Contents

        platforms = self.attrs["platforms"]
        cpu = platforms.index(b"CPU") if b"CPU" in platforms else 0
        return Contents(self.attrs["module"], platform=cpu if len(platforms) > 1 else None)

    def _why_closed(self) -> str:
        if not stablehlo.is_installed():
            return f"To open it, install {stablehlo.INSTALL}"
        if self.attrs["function_list"]:
            return "It calls back into TensorFlow."
        if isinstance(block := self.contents.block, str):
            return block
        is_old = len(block.arguments) != len(self.input_types)
        return "It takes other arguments than its op does, as JAX wrote before 2023." * is_old

    @property
    def region_names(self) -> Sequence[str]:
        return ()

    @property
    def scope(self) -> str:
        return "" if _ONE_OP in self.node.attr else super().scope

    def callee(self, inputs: Sequence[Any]) -> Block:
        return self.contents.fixed(inputs)[1]

    def refuse_unrunnable(self) -> None:
        """Raises `Unreadable` if it could give no reference result on any inputs."""
        from tensorflow.compiler.mlir.stablehlo import stablehlo as in_tensorflow

        data, newest = self.attrs["module"], in_tensorflow.get_current_version()
        if (wanted := stablehlo.target_version(data)) and wanted > Version(newest):
            raise Unreadable(
                f"It is StableHLO {wanted}, and TensorFlow {tf.__version__} reads up to {newest}. "
                "Export it again with an older JAX, or for an older version of StableHLO."
            )
        if not stablehlo.is_installed():
            return
        try:
            self.contents.module  # noqa: B018
        except Unreadable:
            with contextlib.suppress(ValueError):  # TensorFlow's may be newer than jaxlib's.
                if wanted and in_tensorflow.deserialize_portable_artifact_str(data):
                    return
            raise
        self.contents.check_custom_calls()
