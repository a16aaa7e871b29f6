"""The outputs as their user uses them: without their padding, or after the user's own function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.quality import Thresholds
from lockstep.engine.runners import Run
from lockstep.errors import UsageError, first_line
from lockstep.ir.program import key_path
from lockstep.ir.sites import raised_at

AFTER = "after"
"""The path of what the user's function returns."""

NO_MASK = "none"

_USUAL_MASKS = "attention_mask", "input_mask"


@dataclass(frozen=True, eq=False)
class View:
    run: Run
    thresholds: Thresholds
    after: Callable[..., Any] | None = None

    @property
    def _inputs(self) -> dict[str, Array]:
        call = self.run.call
        return dict(zip((spec.name for spec in call.program.arguments), call.args, strict=True))

    @property
    def mask_name(self) -> str:
        """The input that says which places are padding, if there is one."""
        if stated := self.thresholds.mask:
            return "" if stated == NO_MASK else stated
        usual = ((n, v) for n, v in self._inputs.items() if n.partition(":")[0] in _USUAL_MASKS)
        return next((n for n, v in usual if v.ndim == 2 and np.isin(v, (0, 1)).all()), "")

    def has_padding(self, value: Array) -> bool:
        """Unless the mask is stated, a pooled output whose width equals the length has none."""
        mask = self._inputs.get(self.mask_name)
        if mask is None or value.shape[: mask.ndim] != mask.shape or mask.all():
            return False
        return value.ndim > mask.ndim or bool(self.thresholds.mask)

    def without_padding(self, value: Array) -> Array:
        """The places that the mask keeps become one row."""
        return value[self._inputs[self.mask_name] != 0][None] if self.has_padding(value) else value

    def of(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """From one side's outputs, in the model's order."""
        if not self.after:
            paths = self.run.call.program.outputs
            return dict(zip(paths, map(self.without_padding, outputs), strict=False))
        given = self.run.pack([value.copy() for value in outputs]), self._inputs
        try:
            found = self.after(*given[: len(inspect.signature(self.after).parameters)])
            parts = found if isinstance(found, Mapping) else {None: found}
            return {AFTER + key_path(k) * (k is not None): _as_array(v) for k, v in parts.items()}
        except Exception as error:
            cause = f"{type(error).__name__}{raised_at(error)}: {first_line(error)}"
            raise UsageError(f"The function of --after fails. {cause}") from None

    def notes(self, backend: str) -> list[str]:
        is_cut = not self.after and any(map(self.has_padding, self.run.outcomes[backend].outputs))
        return [f"places where {self.mask_name} is 0 are padding, and are left out"] * is_cut

    def on(self, backend: str) -> dict[str, Array]:
        """With the variables that the backend shows."""
        outputs = self.of(self.run.outcomes[backend].outputs)
        return outputs if self.after else {**self.run.results(backend), **outputs}


def _as_array(value: Any) -> Array:
    if (found := np.asarray(value)).dtype == object and not all(
        isinstance(v, bytes | str) for v in found.flat
    ):
        raise TypeError("It must return numbers, text, an array, or a dict of those.")
    return found
