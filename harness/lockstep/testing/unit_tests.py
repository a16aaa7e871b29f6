"""Functions that carry their own test, as in IREE's current test API."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from lockstep.errors import UsageError
from lockstep.testing.declarations import MARKERS
from lockstep.testing.inputs import uniform

_ATTRIBUTE = "_lockstep_unit_test"


@dataclass(frozen=True)
class UnitTest:
    name: str | None
    make_args: Callable[[], Sequence[Any]]
    rtol: float | None
    atol: float | None
    markers: Callable[[], tuple[Any, ...]]

    def trace(self, attribute: str, module: Any) -> None:
        getattr(module, attribute)(*self.make_args(), rtol=self.rtol, atol=self.atol)


def tf_function_unit_test(
    input_signature: Sequence[Any] | None = None,
    input_generator: Callable[..., Any] | None = None,
    input_args: Sequence[Any] | None = None,
    static_signature: Sequence[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    name: str | None = None,
    **tf_function_kwargs: Any,
) -> Callable[[Callable[..., Any]], Any]:
    """A `tf.function` for which `generate_unit_tests` adds a test.

    Its inputs are `input_args`, or else `input_generator(shape, dtype)` for each argument, with
    shapes from `static_signature` where the signature has open dimensions.
    """
    if input_args is not None and input_generator is not None:
        raise UsageError("tf_function_unit_test takes input_args or input_generator, not both.")
    signature = input_signature if static_signature is None else static_signature

    def generate(spec: Any) -> Any:
        if not spec.shape.is_fully_defined():
            raise UsageError(f"The shape {spec.shape} is open. Give a static_signature.")
        return (input_generator or uniform)(spec.shape.as_list(), spec.dtype.as_numpy_dtype)

    def make_args() -> Sequence[Any]:
        if input_args is None and signature is None:
            raise UsageError("tf_function_unit_test needs an input_signature, or input_args.")
        return tf.nest.map_structure(generate, signature) if input_args is None else input_args

    def decorate(function: Callable[..., Any]) -> Any:
        traced = tf.function(function, input_signature=input_signature, **tf_function_kwargs)
        unit = UnitTest(name, make_args, rtol, atol, lambda: getattr(traced, MARKERS, ()))
        setattr(traced, _ATTRIBUTE, unit)
        return traced

    return decorate


def unit_tests_of(module_class: type) -> dict[str, UnitTest]:
    members = {name: inspect.getattr_static(module_class, name) for name in dir(module_class)}
    return {n: unit for n, member in members.items() if (unit := getattr(member, _ATTRIBUTE, None))}


class TestModule(tf.Module):  # type: ignore[misc]
    """A module whose functions may be `tf_function_unit_test`s."""

    __test__ = False

    @classmethod
    def get_tf_function_unit_tests(cls) -> list[str]:
        return list(unit_tests_of(cls))
