"""Wraps a language model, so that its tokens, positions, mask and cache are plain tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep.arrays import Array
from lockstep.errors import UsageError
from lockstep.ir.models import Decoder
from lockstep.sources.pytorch import functions


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__()
        self.model, self.steps, self.training = model, steps, False

    def last_logits(self, result: Any) -> Any:
        logits = result["logits"] if isinstance(result, Mapping) else result
        logits = logits[0] if isinstance(logits, tuple | list) else logits
        if not (torch.is_tensor(logits) and logits.ndim == 3 and logits.is_floating_point()):
            raise UsageError("A decoder returns logits of the shape [1, tokens, vocabulary] first.")
        return logits[:, -self.steps :]


class WithoutCache(_Wrapper):
    def forward(self, tokens: Any) -> Any:
        return self.last_logits(self.model(tokens))


class WithOwnCache(_Wrapper):
    """As gpt-fast's and ExecuTorch's models are: the cache is in their buffers."""

    def forward(self, tokens: Any, positions: Any) -> Any:
        return self.last_logits(self.model(tokens, input_pos=positions))


class WithCache(_Wrapper):
    """For a causal model of the `transformers` package."""

    def forward(self, tokens: Any, positions: Any, mask: Any, cache: Sequence[Any]) -> Any:
        from transformers import DynamicCache

        past = DynamicCache()
        for layer in range(len(cache) // 2):
            past.update(cache[2 * layer], cache[2 * layer + 1], layer)
        given = {"attention_mask": mask, "past_key_values": past, "use_cache": True}
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            given["position_ids"] = positions
        logits = self.last_logits(self.model(tokens, **given, return_dict=True))
        return {"logits": logits, "cache": [(own.keys, own.values) for own in past.layers]}


def decoder_of(model: Any, steps: int) -> Decoder:
    if not isinstance(model := getattr(model, "_orig_mod", model), torch.nn.Module):
        raise UsageError("To generate, pass the module itself, and not an exported program.")
    taken = inspect.signature(model.forward).parameters
    is_causal_lm = "past_key_values" in taken and hasattr(model, "config")
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise UsageError(f"{type(model).__name__} has an encoder. Pass a model that only decodes.")
    kind = WithCache if is_causal_lm else WithOwnCache if "input_pos" in taken else WithoutCache
    function = functions.functions_of(kind(model, steps))["forward"]

    def arguments(
        tokens: Array, positions: Array, mask: Array, cache: Sequence[Array]
    ) -> list[Any]:
        if kind is WithCache:
            return [tokens, positions, mask, list(cache)]
        return [tokens, positions[0]] if kind is WithOwnCache else [tokens]

    def cache_of(program: Any) -> dict[int, int]:
        return dict.fromkeys(range(1, len(program.outputs)) if kind is WithCache else (), 2)

    # A model that takes no positions may count them from the length of its cache.
    pads = "position_ids" in taken if kind is WithCache else kind is WithoutCache
    return Decoder(
        function, arguments, cache_of, 0, kind is WithOwnCache, may_pad=pads, must_pad=pads
    )
