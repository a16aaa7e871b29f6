"""Turns a check into a test file, with its inputs stored beside it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.check.request import CheckRequest
from lockstep.check.samples import Sample
from lockstep.compare.tolerance import Tolerance
from lockstep.errors import UsageError
from lockstep.session import Session
from lockstep.settings.options import words

_TEMPLATE = '''"""Compares a model on every backend, with the inputs of one `lockstep check`."""

from pathlib import Path

import numpy as np
import tensorflow as tf

{imports}from lockstep import tf_test_utils

HERE = Path(__file__).parent


def load():
    return tf_test_utils.load_model({arguments})


@tf_test_utils.compile_modules(model=load, backends={backends!r}, {routes})
class ModelTest(tf_test_utils.SavedModelTestCase):
    def check(self, function, inputs):
        with np.load(HERE / {inputs!r}) as stored:
            for keys in inputs:
                args = [stored[key] for key in keys]
                self.modules.model.all[function](*args).assert_all_close({limits})
{tests}

if __name__ == "__main__":
    tf.test.main()
'''


_WITH_CANDIDATE = '''"""Compares a shipped file with its model, as one `lockstep check` did."""

from pathlib import Path

import numpy as np
import tensorflow as tf

import lockstep
from lockstep import tf_test_utils

HERE = Path(__file__).parent


class CandidateTest(tf_test_utils.SavedModelTestCase):
    def check(self, function, inputs):
        with np.load(HERE / {inputs!r}) as stored:
            samples = [tuple(stored[key] for key in keys) for keys in inputs]{labels}
        result = lockstep.check_model(
            {arguments},
            functions=function,
            inputs=samples,
        )
        result.assert_all_close()
{tests}

if __name__ == "__main__":
    tf.test.main()
'''


def write_test(
    request: CheckRequest,
    samples: Mapping[str, Sequence[Sample]],
    session: Session,
    tolerance: Tolerance,
    labels: Sequence[Array],
    untested: Mapping[str, str],
) -> None:
    """A function that is `untested` gets a test that says why, and does not pass."""
    path, model = Path(request.write_test or ""), str(request.model)
    lists = {key: words(getattr(request, key)) for key in ("tags", "input_names", "output_names")}
    load_options = {"allow_code": request.allow_code, **lists}
    routes = {key: getattr(session.settings, key) for key in ("iree_weights", "iree_shapes")}
    file, colon, name = model.rpartition(":") if ".py:" in model else (model, "", "")
    relative = os.path.relpath(file, path.absolute().parent) + colon + name
    arrays: dict[str, Any] = {}
    tests: list[str] = []
    for function in {**samples, **untested}:
        keys = []
        for call in samples.get(function, ()):
            keys.append([f"input_{len(arrays) + i}" for i in range(len(call.binding.args))])
            for key, value in zip(keys[-1], call.binding.args, strict=True):
                kinds = {"O": bytes, "V": np.float32}  # What NumPy cannot store without pickle.
                arrays[key] = value.astype(kinds.get(value.dtype.kind, value.dtype))
        method = f"test_{len(tests) + 1}_{re.sub('[^A-Za-z0-9]+', '_', function).strip('_')}"
        body = [f"self.check({function!r}, {keys!r})"] * bool(keys)
        if function in untested:
            body.append(f"raise lockstep.UndecidedError({untested[function]!r})")
        tests.append(f"\n    def {method}(self):\n" + "".join(f"        {line}\n" for line in body))
    options = "".join(f", {key}={value!r}" for key, value in load_options.items() if value)
    text = _TEMPLATE.format(
        arguments=f"HERE / {relative!r}{options}",
        imports="import lockstep\n" * bool(untested),
        backends=list(session.backends),
        routes=", ".join(f"{key}={value!r}" for key, value in routes.items()),
        inputs=request.inputs_of_test.name,
        limits=", ".join(f"{key}={value!r}" for key, value in tolerance.to_json().items()),
        tests="".join(tests),
    )
    if request.candidate:
        files = (
            os.path.relpath(own, path.absolute().parent) for own in request.candidates.values()
        )
        candidate = ", ".join(f"HERE / {own!r}" for own in files)
        others = [name for name in list(session.backends)[1:] if name not in request.candidates]
        given = {
            **load_options,
            "candidate_function": request.candidate_function,
            "candidate_on": request.candidate_on,
            "transpose": request.transpose,
            "backends": others,
        }
        given = {key: value for key, value in given.items() if value}
        given.update(request.thresholds, **tolerance.to_json())
        lines = [
            f"HERE / {relative!r}",
            f"candidate={candidate if len(request.candidates) == 1 else f'[{candidate}]'}",
        ]
        if request.after:
            lines.append(
                f"after=HERE / {os.path.relpath(str(request.after), path.absolute().parent)!r}"
            )
        lines += [f"{key}={value!r}" for key, value in given.items()]
        if labels:
            arrays["labels"] = np.concatenate(labels)
            lines.append("labels=labels")
        text = _WITH_CANDIDATE.format(
            inputs=request.inputs_of_test.name,
            labels='\n            labels = stored["labels"]' * bool(labels),
            arguments=",\n            ".join(lines),
            tests="".join(tests),
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(request.inputs_of_test, allow_pickle=False, **arrays)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
