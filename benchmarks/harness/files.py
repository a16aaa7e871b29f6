"""Writes test files in the API that both Lockstep and IREE's harness run."""

import textwrap

TEMPLATE = """\
import numpy as np
import tensorflow as tf

from {package} import tf_test_utils, tf_utils

layers = tf.keras.layers


def variable(*shape):
    return tf.Variable(tf_utils.uniform(shape) / 4)


class {name}(tf.Module):
    def __init__(self):
        super().__init__()
{state}
{functions}

class Test(tf_test_utils.TracedModuleTestCase):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._modules = tf_test_utils.compile_tf_module({name})
{tests}

if __name__ == "__main__":
    tf.test.main()
"""
FUNCTION = """
    @tf.function(input_signature=[{specs}])
    def f{number}(self, {names}):
        return {body}
"""
TEST = """
    def test_f{number}(self):
        def f{number}(module):
            for _ in range(3):
                module.f{number}({inputs}{tolerance})

        self.compare_backends(f{number}, self._modules)
"""

V, M, IMAGE = [16], [8, 16], [1, 8, 8, 4]

# For each file: what its constructor runs, then the body and the input shapes of each function.
FILES = {
    "multiply": ("", ("x * y", [4], [4])),
    "arithmetic": ("", ("x + y", M, M), ("x - y * 2", M, V), ("x / (y * y + 1)", M, M)),
    "activations": ("", ("tf.nn.relu(x)", M), ("tf.tanh(x)", M), ("tf.sigmoid(x)", M)),
    "exp_log": ("", ("tf.exp(x)", M), ("tf.math.log(x * x + 1)", M)),
    "comparisons": ("", ("tf.where(x > y, x, y)", M, M), ("tf.clip_by_value(x, 0.0, 0.5)", M)),
    "reductions": ("", ("tf.reduce_sum(x, 1)", M), ("tf.reduce_max(x, 0)", M)),
    "softmax": ("", ("tf.nn.softmax(x)", M), ("tf.nn.log_softmax(x)", M)),
    "matmul": ("", ("x @ y", M, [16, 4]), ("tf.matmul(x, y, transpose_b=True)", M, M)),
    "batch_matmul": ("", ("x @ y", [2, 8, 16], [2, 16, 4])),
    "einsum": ("", ("tf.einsum('ij,kj->ik', x, y)", M, M)),
    "concat": ("", ("tf.concat([x, y], 0)", M, M), ("tf.concat([x, y], 1)", M, M)),
    "transpose": ("", ("tf.transpose(x)", M), ("tf.reshape(x, [4, 32]) + 1", M)),
    "slices": ("", ("x[2:6, ::2]", M), ("tf.pad(x, [[1, 1], [2, 0]])", M)),
    "broadcast": ("", ("tf.broadcast_to(x, [8, 16])", V), ("tf.tile(x, [2, 1])", M)),
    "conv": ("self.k = variable(3, 3, 4, 8)", ("tf.nn.conv2d(x, self.k, 1, 'SAME')", IMAGE)),
    "depthwise": (
        "self.k = variable(3, 3, 4, 1)",
        ("tf.nn.depthwise_conv2d(x, self.k, [1] * 4, 'VALID')", IMAGE),
    ),
    "pooling": (
        "",
        ("tf.nn.max_pool2d(x, 2, 2, 'VALID')", IMAGE),
        ("tf.nn.avg_pool2d(x, 2, 2, 'VALID')", IMAGE),
    ),
    "batch_norm": ("", ("tf.nn.batch_normalization(x, y, y * y, y, y, 0.1)", M, V)),
    "counter": ("self.total = variable(16)", ("self.total.assign_add(x)", V)),
    "control_flow": (
        "",
        ("tf.cond(x[0] > 0, lambda: x + 1, lambda: x * 2)", V),
        ("tf.while_loop(lambda i, a: i < 5, lambda i, a: (i + 1, a / 2 + 1), (0, x))[1]", V),
    ),
    "mlp": (
        "self.a, self.b, self.c = variable(16, 64), variable(64), variable(64, 10)",
        ("tf.nn.softmax(tf.nn.relu(x @ self.a + self.b) @ self.c)", M),
    ),
    "attention": (
        "self.q, self.k = variable(16, 16), variable(16, 16)",
        ("tf.nn.softmax(x @ self.q @ tf.transpose(x @ self.k)) @ x", M),
    ),
}
SMALL = "multiply_test.py"


def write(folder, package, tolerance=", rtol=1e-4, atol=1e-4"):
    folder.mkdir()
    for name, (state, *functions) in FILES.items():
        facts = [
            {
                "number": number,
                "body": body,
                "tolerance": tolerance,
                "names": ", ".join("xy"[: len(shapes)]),
                "specs": ", ".join(f"tf.TensorSpec({shape})" for shape in shapes),
                "inputs": ", ".join(f"tf_utils.uniform({shape})" for shape in shapes),
            }
            for number, (body, *shapes) in enumerate(functions)
        ]
        (folder / f"{name}_test.py").write_text(
            TEMPLATE.format(
                package=package,
                name=name.title().replace("_", ""),
                state=textwrap.indent(state, " " * 8),
                functions="".join(FUNCTION.format(**own) for own in facts),
                tests="".join(TEST.format(**own) for own in facts),
            )
        )
    return sorted(folder.glob("*_test.py"))
