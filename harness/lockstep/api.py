"""The plain API, for scripts, pytest functions and notebooks. See docs/reference/api.md."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from lockstep import console
from lockstep.check import checking
from lockstep.check.request import CheckRequest
from lockstep.check.result import CheckResult
from lockstep.compare.tolerance import Tolerance
from lockstep.comparison import Comparison, stated_tolerances
from lockstep.engine import source_worker
from lockstep.generation.judging import Generator
from lockstep.generation.result import Generation
from lockstep.ir.sites import calling_file
from lockstep.run_state import run_state
from lockstep.session import Session
from lockstep.settings.options import OPTIONS
from lockstep.sources import opening
from lockstep.sources.opening import load_model

__all__ = [
    "CheckResult",
    "Comparison",
    "Generation",
    "Session",
    "Tolerance",
    "check_model",
    "compare_backends",
    "compare_generation",
    "load_model",
]


def compare_backends(
    fn: Any,
    /,
    *args: Any,
    backends: Iterable[str] | None = None,
    tolerances: Tolerance | Sequence[Tolerance] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Comparison:
    """Runs `fn(*args)` on the reference and on each backend, and compares the results.

    Args:
        fn: A Python function of tensors, a `tf.function`, a `jax.jit` function, a Keras model, a
            PyTorch module or an `ExportedProgram`.
        backends: Those to compare with the reference. The default is the usual selection.
        tolerances, rtol, atol: Limits to judge by, in place of the referee.
        **settings: Any setting of docs/reference/settings.md, by its name. Any other keyword that
            is a parameter of `fn` is passed to it.

    A backend's failure is in the result, and is not raised. Bad usage raises `UsageError`.
    """
    source_worker.start_servers()
    model = opening.model_of_function(fn, [*args, *settings.values()])
    ((name, function),) = model.functions.items()
    own = (key for key in list(settings) if key not in OPTIONS and key in function.parameters)
    kwargs = {key: settings.pop(key) for key in own}
    with Session(model, backends, tolerances=tolerances, rtol=rtol, atol=atol, **settings) as one:
        return one.call(name, *args, **kwargs)


def compare_generation(
    model: Any,
    prompt: Any,
    steps: int = 64,
    *,
    backends: Iterable[str] | None = None,
    candidate: Any = None,
    min_top_k: float | None = None,
    max_kl: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Generation:
    """Generates from a prompt on each backend, with the cache, and judges every step.

    The reference takes the likeliest token at each step, and all backends are fed that one.

    Args:
        model: A PyTorch language model, or the path of an `.onnx` one.
        prompt: The numbers of its tokens.
        backends: Those to compare with the reference. The default is the source's usual one, or
            none if there is a `candidate`.
        candidate: A quantised copy of the model, as a module or an `.onnx` file.
        min_top_k, max_kl: The least top-1 agreement and the largest KL divergence that it may have.
        rtol, atol: Limits to judge the backends by, in place of the referee.
        **settings: Any setting of docs/reference/settings.md, by its name.
    """
    own = run_state.settings_for(
        calling_file(), settings, ["candidate", "min_top_k", "max_kl", "steps"]
    )
    source_worker.start_servers()
    tolerances = stated_tolerances(rtol=rtol, atol=atol)
    return Generator(
        model, prompt, steps, own, backends, tolerances, candidate, min_top_k, max_kl
    ).run()


def check_model(
    model: Any, *, backends: Iterable[str] | None = None, **options: Any
) -> CheckResult:
    """Does what `lockstep check` does. Each of its flags and settings is a keyword.

    Args:
        model: A path as `lockstep check` takes it, a `tf.Module`, or a Keras model.
        backends: Those to compare with the reference. The default is the usual selection, or none
            if there is a `candidate`.
        **options: Such as `candidate="model.tflite"`. `inputs` also takes a list with one item for
            each call: an array, a tuple of arrays, or a dict by input name.
    """
    own = {field.name for field in dataclasses.fields(CheckRequest)}
    request = CheckRequest(model, **{key: value for key, value in options.items() if key in own})
    keywords = {key: value for key, value in options.items() if key not in own}
    if backends is not None:
        keywords["target_backends"] = backends if isinstance(backends, str) else list(backends)
    settings = request.adjust(run_state.settings_for(calling_file(), keywords, own))
    specs = request.backends(settings, named="target_backends" in keywords)
    source_worker.start_servers(map(opening.formats().__getitem__, request.likely_sources))
    try:
        return checking.check(request, settings, specs, console.progress)
    finally:
        console.progress.clear()
