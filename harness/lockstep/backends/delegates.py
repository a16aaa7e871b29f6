"""LiteRT delegates from a shared library: loading one, and how much of a graph it took."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.backends.interface import StageError
from lockstep.errors import LockstepError
from lockstep.outcome import Stage


@dataclass(frozen=True)
class Delegate:
    """A shared library that takes over some of a graph's ops."""

    library: str
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Delegate | None":
        """From a backend's options."""
        library, given = options.get("delegate"), options.get("delegate_options") or {}
        if given and not library:
            raise LockstepError("The option delegate_options is for a `delegate`. Name one.")
        texts = ((k, str(v).lower() if isinstance(v, bool) else str(v)) for k, v in given.items())
        return cls(library, tuple(texts)) if library else None

    @property
    def name(self) -> str:
        return self.library.rpartition("/")[2]

    def load(self, litert: Any) -> Any:
        """Each interpreter needs one of its own. `litert` is LiteRT's interpreter module."""
        try:
            library = ctypes.CDLL(self.library)
            # LiteRT's own message for these two is followed by a traceback from its destructor.
            _ = library.tflite_plugin_create_delegate, library.tflite_plugin_destroy_delegate
            return litert.load_delegate(self.library, dict(self.options))
        except (OSError, AttributeError, ValueError) as error:
            summary = (
                f"Cannot load the delegate {self.library}: {' '.join(str(error).split())[:300]}. "
                "It must be a library for this CPU with tflite_plugin_create_delegate, that takes "
                "these delegate_options."
            )
            raise StageError(Stage.UNAVAILABLE, summary) from None


@dataclass(frozen=True)
class Share:
    """The main graph's ops that a delegate took, those that it left, and its own nodes."""

    taken: Sequence[str] = ()
    left: Sequence[str] = ()
    parts: int = 0

    def text(self, delegate: Delegate, ops_in_all_graphs: int) -> str:
        count = len(self.taken) + len(self.left)
        text = f"the delegate {delegate.name} took {len(self.taken)} of {count} ops"
        text += f" in {self.parts} parts" * (self.parts > 1)
        text += " of the main graph" * (ops_in_all_graphs > count)
        text += f", and left {', '.join(sorted(set(self.left)))}" * bool(self.left)
        return text

    def untested(self, delegate: Delegate) -> str:
        """Why the result says nothing about the delegate, if it does not."""
        return (
            f"the delegate {delegate.name} took no op, so it was not tested. Check that it "
            "supports this model's ops and types, or leave it out."
        ) * (not self.taken)


def share_in(interpreter: Any) -> Share:
    """LiteRT lists a delegate's node beside the ops that it replaced: those between its inputs
    and its outputs."""
    nodes = interpreter._get_ops_details()
    ops = [node for node in nodes if node["op_name"] != "DELEGATE"]
    makers, taken = {int(tensor): op for op in ops for tensor in op["outputs"]}, set[int]()
    for node in nodes[len(ops) :]:
        given, wanted = set(map(int, node["inputs"])), list(map(int, node["outputs"]))
        for op in (makers.get(tensor) for tensor in wanted if tensor not in given):
            if op and op["index"] not in taken:
                taken.add(op["index"])
                wanted += map(int, op["inputs"])
    names = [[op["op_name"] for op in ops if (op["index"] in taken) is x] for x in (True, False)]
    return Share(names[0], names[1], len(nodes) - len(ops))
