"""Measures each layer of a file against the reference, on one sample."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import StageError
from lockstep.backends.layers import causes
from lockstep.backends.layers.causes import Cause, Kind
from lockstep.backends.layers.file_graph import FileGraph, Key
from lockstep.backends.layers.matching import Match, Matcher, ReferenceValue, plain_name, powers

EFFECT_SECONDS = 30.0
"""Each layer's effect takes a run of the rest of the file. The likeliest layers go first."""

_EXPLAINED = 40
"""How many layers, those of the largest effect, get their causes looked for."""

_NEGLIGIBLE = 1e-11
"""A ratio of noise to signal that float32's own rounding reaches."""


def measure_layers(
    file: FileGraph,
    inputs: Sequence[Array],
    references: Sequence[ReferenceValue],
    outputs: Sequence[int],
    only_weights: bool = False,
) -> dict[str, Any]:
    """As JSON. Every error is a mean square. `outputs` are indices into `references`."""
    with np.errstate(all="ignore"):
        return _Measurer(file, inputs, references, outputs).measure(only_weights)


class _Measurer:
    def __init__(
        self,
        file: FileGraph,
        inputs: Sequence[Array],
        references: Sequence[ReferenceValue],
        outputs: Sequence[int],
    ) -> None:
        self._file, self._inputs, self._references = file, inputs, references
        self._exact = file.in_float()
        matcher = Matcher(file, references, dict(zip(file.inputs, inputs, strict=True)), outputs)
        self._built_up = file.run_all(inputs)
        matcher.match(self._built_up)
        self._matches, self._known = matcher.matches, matcher.known
        self._taken = {match.index for match in self._matches.values()}
        self._rounded = {key: file.tensors[key].rounded(v) for key, v in self._known.items()}

    def measure(self, only_weights: bool) -> dict[str, Any]:
        file, built_up = self._file, self._built_up
        keys = [key for key in file.producers if key in self._matches]
        keys = [key for key in keys if built_up[key].shape == self._known[key].shape]
        errors = {key: self._own_error(key, file) for key in keys}
        rows: dict[Key, dict[str, Any]] = {}
        for key in keys:
            right = self._known[key]
            signal, noise = powers(right, built_up[key])
            rows[key] = {
                "tensor": file.tensors[key].name,
                "key": key,
                "reference": self._matches[key].index,
                "op": file.producers[key].type,
                "ops": len(file.ops_for(key, self._known)),
                "first": min(n for n in self._reference_steps(key) if self._is_own(n, key)),
                "signal": signal,
                "noise": noise,
                "local_noise": _mean_square(errors[key]),
            }
        suspects = {
            key
            for key in keys
            if any(cause.is_far_off for cause in self._weight_causes(key, _ratio(rows[key])))
        }
        order = sorted(suspects if only_weights else keys, key=lambda key: -_ratio(rows[key]))
        self._add_effects(
            rows, errors, sorted(order, key=lambda key: key not in suspects), suspects
        )
        apart = self._output_noise(built_up)
        try:
            plain = self._output_noise(
                dict(zip(file.outputs, file.run_plain(self._inputs), strict=True))
            )
        except StageError:  # Only the accelerator has a kernel for some op.
            plain = [np.inf] * len(apart)
        self._blames_accelerator = 10 * sum(plain) < sum(apart)
        size = {
            key: _ratio(row) * (not row.get("effects")) + self._share(row)
            for key, row in rows.items()
        }
        largest = [] if only_weights else sorted(keys, key=lambda key: -size[key])[:_EXPLAINED]
        for key in {*largest, *suspects}:
            rows[key]["causes"] = self._causes(key, errors[key], _ratio(rows[key]))
        for key in keys:
            rows[key]["keep_float"] = self._to_keep_float(key)
            rows[key]["range_from"] = self._range_source(key)
        floats = [key for key in file.producers if built_up[key].dtype.kind == "f"]
        return {
            "layers": list(rows.values()),
            "unmatched": [file.tensors[key].name for key in floats if key not in rows],
            "accelerator": file.accelerator,
            "op_by_op": apart,
            "plain": plain,
        }

    def _share(self, row: dict[str, Any]) -> float:
        signals = (
            powers(v, v)[0] if (v := self._known.get(k)) is not None else 0
            for k in self._file.outputs
        )
        pairs = zip(row.get("effects", ()), signals, strict=False)
        return max((noise / signal for noise, signal in pairs if signal), default=0.0)

    def _output_noise(self, values: dict[Key, Array]) -> list[float]:
        pairs = ((self._known.get(key), values.get(key)) for key in self._file.outputs)
        return [_noise(right, value) for right, value in pairs]

    def _own_error(self, key: Key, file: FileGraph) -> Array:
        """A layer rounds its inputs as the layers before it did. That error is theirs."""
        known, ops = self._known, file.ops_for(key, self._known)
        error = np.subtract(value := file.compute(key, known), known[key], dtype=float)
        if any(file.tensors[k].step for op in ops for k in op.inputs if k in self._matches):
            theirs = self._exact.compute(key, self._rounded), self._exact.compute(key, known)
            error -= np.nan_to_num(np.subtract(*theirs, dtype=float), posinf=0, neginf=0)
        lacks_nan = np.isnan(known[key]) & ~np.isnan(value)
        return np.where(np.isfinite(known[key]), error, np.where(lacks_nan, np.inf, 0))

    def _add_effects(
        self,
        rows: dict[Key, dict[str, Any]],
        errors: dict[Key, Array],
        keys: Sequence[Key],
        suspects: set[Key],
    ) -> None:
        """How far each layer's own error moves the outputs, with every other layer in float."""
        exact, deadline = self._exact, time.monotonic() + EFFECT_SECONDS
        base = exact.run_all(self._inputs) if keys else {}
        for key in keys:
            if _ratio(rows[key]) < _NEGLIGIBLE and not self._file.tensors[key].step:
                continue
            if time.monotonic() > deadline and key not in suspects:
                break
            rows[key]["effects"] = [np.inf] * len(exact.outputs)
            if not np.isfinite(errors[key]).all():
                continue
            # After an earlier fault, the file's own value is no sound place to start from.
            start = base[key] if np.isfinite(base[key]).all() else self._known[key]
            # A variance, say, must not become negative.
            least = min(start.min(initial=0), (self._known[key] + errors[key]).min(initial=0))
            # The file's value may hold the error already, and then only taking it out shows.
            ways = (np.maximum(start + sign * errors[key], least) for sign in (1, -1))
            moved = max(ways, key=lambda way: float(np.nansum(np.abs(way - start))))
            changed = {key: np.asarray(moved, start.dtype)}
            try:
                for op in exact.ops if errors[key].any() else ():
                    if not changed.keys().isdisjoint(op.inputs):
                        given = {name: changed.get(name, base[name]) for name in op.inputs}
                        changed.update(exact.results(op, given))
            except (RuntimeError, ValueError):
                continue
            rows[key]["effects"] = [_noise(base.get(k), changed.get(k)) for k in exact.outputs]

    def _causes(self, key: Key, error: Array, ratio: float) -> list[Cause]:
        file, right = self._file, self._known[key]
        if self._blames_accelerator:
            if 10 * _mean_square(self._own_error(key, file.plain())) < _mean_square(error):
                return [Cause(Kind.ACCELERATOR, f"it is wrong only with {file.accelerator}")]
        if missing := self._missing_op(key, right + error, ratio):
            return [Cause(Kind.MISSING_OP, missing)]
        ops = file.ops_for(key, self._known)
        found = causes.range_causes(file.tensors[key], right, error)
        for earlier in (op.outputs[0] for op in ops[:-1] if not found):
            value, tensor = self._exact.compute(earlier, self._known), file.tensors[earlier]
            if (
                tensor.step
                and 100 * powers(value, tensor.rounded(value))[1] > powers(value, value)[0]
            ):
                own = causes.range_causes(tensor, value, tensor.rounded(value) - value)
                found += [Cause(c.kind, f"{c.details} (in {tensor.name}, before it)") for c in own]
        differing = self._weight_causes(key, ratio)
        is_wrong = any(cause.kind is Kind.WEIGHTS for cause in differing)
        return differing + [cause for cause in found if not is_wrong or cause.kind is Kind.CLIPPING]

    def _weight_causes(self, key: Key, ratio: float) -> list[Cause]:
        if ratio < _NEGLIGIBLE:
            return []
        ops = self._file.ops_for(key, self._known)
        weights = [weight for op in ops for weight in self._file.weights_of(op)]
        used = (self._references[index] for index in self._reference_steps(key))
        return causes.weight_causes(weights, [v for v in used if v.is_weight], ratio**0.5)

    def _missing_op(self, key: Key, value: Array, ratio: float) -> str:
        match, references = self._matches[key], self._references
        last = references[match.index]
        for index in self._reference_steps(key)[1:]:
            earlier = references[index]
            if not earlier.is_weight and earlier.array.shape == last.array.shape:
                signal, noise = powers(Match(index, match.axes).laid_out(references, value), value)
                if 30 * noise < ratio * signal:
                    given = plain_name(earlier.name)
                    return f"it gives {given}, with no {last.op} after it"
        return ""

    def _is_own(self, index: int, key: Key) -> bool:
        is_others = index in self._taken or not self._references[index].parents
        return index == self._matches[key].index or not (
            is_others or self._references[index].is_weight
        )

    def _reference_steps(self, key: Key) -> list[int]:
        """What the reference computes, and uses, since the matched values before this one."""
        start = self._matches[key].index
        found = [start]
        for index in found:
            if index == start or index not in self._taken:
                found += [n for n in self._references[index].parents if n not in found]
        return found

    def _range_source(self, key: Key) -> Key | None:
        """The next tensor, if this one has its range and only that one's values need it."""
        file, own = self._file, self._file.tensors[key]

        def fills(name: Key) -> bool:
            return name in self._known and 4 * np.ptp(self._known[name]) > own.high - own.low

        if not own.step or not self._known[key].size or fills(key):
            return None
        later = (op.outputs[0] for op in file.consumers[key])
        return next((k for k in later if file.tensors[k].step == own.step and fills(k)), None)

    def _to_keep_float(self, key: Key) -> list[str]:
        """A tensor stays in float only if the ops that make it and that use it all do."""
        file, found = self._file, [key]
        for name in found:
            for op in (
                file.consumers[name] if file.tensors[name].step == file.tensors[key].step else ()
            ):
                found += [output for output in op.outputs if output not in found]
        made = [op.outputs[0] for op in file.ops_for(key, self._known)]
        names = (file.tensors[n].name for n in (*made, *found) if file.tensors[n].step)
        return list(dict.fromkeys(names)) if file.tensors[key].step else []


def _mean_square(error: Array) -> float:
    return float(powers(np.zeros(error.shape), error)[1])


def _noise(right: Array | None, value: Array | None) -> float:
    if right is None or value is None or right.dtype.kind in "OSU":
        return 0.0
    return float(powers(right, value)[1]) if right.shape == value.shape else np.inf


def _ratio(row: dict[str, Any]) -> float:
    noise, signal = row["local_noise"], row["signal"]
    return float(noise / signal if signal else np.inf if noise else 0.0)
