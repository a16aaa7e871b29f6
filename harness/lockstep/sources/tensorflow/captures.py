"""Names and snapshots what a module's functions capture."""

import functools
import gc
import itertools
from collections import deque
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util
from tensorflow.python.trackable import resource

from lockstep import store
from lockstep.arrays import Array, Spec, same_bits
from lockstep.errors import UsageError
from lockstep.ir.program import Slot
from lockstep.sources.tensorflow.runtime import to_array


class Captures:
    """Every captured variable and tensor of one module, with its initial value.

    Calls never touch the module's own variables, so a value is still the initial one whenever a
    function first captures it. Going by captures finds what `module.variables` misses: Keras 3
    weights, and models that are reached only through a closure.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self._slots: dict[int, tuple[Any, Slot]] = {}
        self.initial: dict[str, Array] = {}
        self.resources: dict[str, Any] = {}
        self._constants: dict[str, list[str]] = {}
        self._tables: list[tuple[Any, Any, Any]] = []

    def restore_tables(self) -> None:
        """Calls do change a mutable table in place, so each test first puts its contents back."""
        for handle, keys, values in self._tables:
            tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)

    def slots_of(self, concrete: Any) -> list[Slot]:
        variables = {id(v.handle): v for v in concrete.graph.variables if hasattr(v, "handle")}
        paths = functools.cache(self._attribute_paths)
        for tensor in concrete.captured_inputs:
            if id(tensor) not in self._slots:
                variable = variables.get(id(tensor))
                hint = paths().get(id(tensor)) or getattr(variable, "name", "").removesuffix(":0")
                # The tensor is kept so that its id is never reused.
                self._slots[id(tensor)] = tensor, self._new_slot(tensor, variable, hint)
        return [self._slots[id(tensor)][1] for tensor in concrete.captured_inputs]

    def add_constant(self, hint: str, value: Array) -> Slot:
        """For a constant that was part of a function. Each trace of it brings an equal copy."""
        same = (
            n for n in self._constants.setdefault(hint, []) if same_bits(self.initial[n], value)
        )
        if not (name := next(same, "")):
            self._constants[hint].append(name := self._unique(hint))
            self.initial[name] = store.weight(value)
        return Slot("constant", Spec.of(name, value))

    def _new_slot(self, tensor: Any, variable: Any, hint: str) -> Slot:
        if tensor.dtype == tf.variant:
            raise UsageError(
                "The function captures a dataset or a TensorArray that was made outside it. "
                "Create it inside the function, or pass its values as an argument."
            )
        if tensor.dtype != tf.resource:
            name = self._unique("captured_tensor")
            self.initial[name] = store.weight(to_array(tensor))
            return Slot("constant", Spec.of(name, self.initial[name]))
        if variable is not None:
            dtype = variable.dtype
        elif owner := self._resource_owner(tensor):
            name = self._unique(type(owner).__name__)
            self.resources[name] = owner
            if hasattr(owner, "insert"):
                self._tables.append((tensor, *owner.export()))
            return Slot("resource", Spec(name, "resource", ()))
        elif held := handle_data_util.get_resource_handle_data(tensor).shape_and_type:
            dtype = held[0].dtype
        else:
            raise UsageError(
                "The function uses a lookup table or another resource that the module does not "
                "hold. Assign it to an attribute of the module."
            )
        name = self._unique(hint or "variable")
        value = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
        self.initial[name] = store.weight(to_array(value))
        return Slot("variable", Spec.of(name, self.initial[name]))

    def _unique(self, hint: str) -> str:
        name, count = hint, 0
        while name in self.initial or name in self.resources:
            count += 1
            name = f"{hint}_{count}"
        return name

    def _resource_owner(self, handle: Any) -> Any:
        is_tracked = isinstance(self._root, tf.__internal__.tracking.Trackable)
        held = tf.train.TrackableView(self._root).descendants() if is_tracked else ()
        # A plain function may reach its table through any closure, global or attribute, and a trace
        # keeps only the table's handle. So nothing but the heap leads back to the table.
        for item in itertools.chain(held, () if is_tracked else gc.get_objects()):
            if (
                issubclass(type(item), resource.CapturableResource)
                and item._resource_handle is handle
            ):
                return item
        return None

    def _attribute_paths(self) -> dict[int, str]:
        """Variables by the attribute that holds them. Keras names its own, so it is not entered."""
        paths: dict[int, str] = {}
        seen, queue = set(), deque([("", self._root)])
        while queue:
            path, item = queue.popleft()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, tf.Variable):
                if type(item).__module__.startswith("tensorflow") and hasattr(item, "handle"):
                    paths[id(item.handle)] = path.lstrip(".")
            elif isinstance(item, dict):
                queue.extend((f'{path}["{key}"]', value) for key, value in item.items())
            elif isinstance(item, list | tuple):
                queue.extend((f"{path}[{index}]", value) for index, value in enumerate(item))
            elif isinstance(item, tf.Module):
                fields = vars(item).items()
                queue.extend((f"{path}.{k}", v) for k, v in fields if not k.startswith("_self_"))
        return paths
