"""Finds the tokens, the mask and the cache among a decoder's inputs, by their usual names."""

import re
from collections.abc import Sequence

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.errors import UsageError
from lockstep.ir.models import Decoder, Function

_MASK, _POSITIONS, _HAS_CACHE = "attention_mask", "position_ids", "use_cache_branch"

_PADDED_AT_THE_END = "com.microsoft.GroupQueryAttention"


def decoder_of(function: Function) -> Decoder:
    binding = function.signature(function.name)
    assert binding
    specs, outputs = binding.program.arguments, binding.program.names[1]
    pasts = {
        own.name: re.sub("past(_key_values)?", "present", own.name)
        for own in specs
        if "past" in own.name
    }
    others = [own for own in specs if own.name not in (*pasts, _MASK, _POSITIONS, _HAS_CACHE)]
    scores = [name for name in outputs if name not in pasts.values()]
    if len(others) != 1 or "int" not in others[0].dtype or len(others[0].shape or ()) != 2:
        raise UsageError(
            f"A decoder takes one matrix of tokens, and may take {_MASK}, {_POSITIONS} and a cache "
            f"whose names have `past`. It takes: {', '.join(own.name for own in specs):.300}."
        )
    if lacking := [name for name in pasts.values() if name not in outputs]:
        raise UsageError(f"The file has no output {lacking[0]} to give the next step's cache.")
    if "logits" not in scores and len(scores) != 1:
        raise UsageError(
            f"Name the output with the scores `logits`. The file has: {scores!r:.300}."
        )
    if (others[0].shape or ())[1:] != (None,):
        raise UsageError(f"{others[0].name} is {others[0].type}. Export it with an open length.")
    axes = {own.name: _axis_of_positions(own) for own in specs if own.name in pasts}

    def arguments(
        tokens: Array, positions: Array, mask: Array, cache: Sequence[Array]
    ) -> list[Array]:
        given = {others[0].name: tokens, _MASK: mask, _POSITIONS: positions}
        given |= {_HAS_CACHE: np.array([bool(cache)]), **dict(zip(pasts, cache, strict=False))}
        return [
            given[own.name].astype(dtype_named(own.dtype), copy=False)
            if own.name in given
            else _empty(own, axes[own.name])
            for own in specs
        ]

    heeds = {_MASK, _POSITIONS} <= {own.name for own in specs} or not pasts
    return Decoder(
        function,
        arguments,
        lambda _: {outputs.index(pasts[name]): axis for name, axis in axes.items()},
        outputs.index("logits" if "logits" in scores else scores[0]),
        may_pad=heeds and all(op.type != _PADDED_AT_THE_END for op in binding.program.ops()),
    )


def _axis_of_positions(cache: Spec) -> int:
    """The batch's axis comes before it."""
    if not (axes := [axis for axis, size in enumerate(cache.shape or ()) if size is None]):
        raise UsageError(f"{cache.name} is {cache.type}. Export the cache with an open length.")
    return axes[-1]


def _empty(cache: Spec, axis: int) -> Array:
    shape = [0 if at == axis else size or 1 for at, size in enumerate(cache.shape or ())]
    return np.zeros(shape, dtype_named(cache.dtype))
