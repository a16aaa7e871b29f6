"""The reduced cases of docs/evidence/bugs.md. When a backend fixes one, its test fails."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils

VMVX, CPU, VULKAN = IREE = "iree_interpreter", "iree_llvmcpu", "iree_vulkan"
XLA, LITE, ONNX = "tf_xla", "tflite", "onnxruntime"
NAN, INF = np.nan, np.inf


def f32(*values):
    return np.float32(values)


def ones(*shape):
    return np.ones(shape, np.float32)


def conv(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "VALID")


def sigmoid_gradient(y):
    return tf.raw_ops.SigmoidGrad(y=y, dy=y)


def overwrite(x):
    return tf.tensor_scatter_nd_update(x, [[0]], x[1:])


def segment_sum(x, ids):
    return tf.math.unsorted_segment_sum(x, ids, 2)


# Each has a function, its arguments, and the stage at which each backend fails.
BUGS = {
    "cast": (lambda x: tf.cast(x, tf.int32), [f32(1.8)], {"mismatch": [VMVX]}),
    "remainder": (tf.truncatemod, [f32(2), f32(3)], {"mismatch": [VMVX], "compile": [LITE]}),
    "is_nan": (tf.math.is_nan, [f32(NAN)], {"mismatch": [VMVX]}),
    "greater_equal": (tf.greater_equal, [f32(NAN), f32(0)], {"mismatch": [VMVX]}),
    "pow": (tf.pow, [f32(-3, 0, 2), f32(2, 0, 2)], {"mismatch": [CPU, VULKAN]}),
    "atan2": (tf.atan2, [f32(0), f32(0)], {"mismatch": [CPU, VULKAN]}),
    "cos": (tf.cos, [f32(1e30)], {"mismatch": [CPU, VULKAN, LITE]}),
    "top_k": (lambda x: tuple(tf.math.top_k(x, 3)), [np.int32([0, 0, 0, 0])], {"mismatch": IREE}),
    "grouped_conv": (conv, [ones(1, 2, 2, 4), ones(1, 1, 2, 2)], {"mismatch": [VULKAN]}),
    "empty_matmul": (tf.matmul, [ones(3, 0), ones(0, 2)], {"crash": IREE}),
    "permutation": (
        tf.math.invert_permutation,
        [np.arange(37, dtype=np.int32)],
        {"crash": [VULKAN]},
    ),
    "negative_id": (segment_sum, [f32(1, 20, 300), np.int32([0, -1, 1])], {"crash": [VMVX, CPU]}),
    "float16_exp": (tf.exp, [np.float16([-20, 1])], {"compile": [VMVX]}),
    "long_sum": (tf.reduce_sum, [ones(100_003)], {}),
    "reduce_max": (
        lambda x: tf.stack([tf.reduce_max(x), x[0]]),
        [f32(2, NAN, 8, 5)],
        {"mismatch": [XLA, LITE]},
    ),
    "is_inf": (tf.math.is_inf, [f32(INF)], {"mismatch": [LITE]}),
    "log1p": (tf.math.log1p, [f32(1e-9)], {"mismatch": [LITE]}),
    "rsqrt": (tf.math.rsqrt, [f32(0)], {"mismatch": [LITE]}),
    "sqrt": (tf.sqrt, [f32(3e38)], {"mismatch": [LITE]}),
    "softplus": (tf.nn.softplus, [f32(100)], {"mismatch": [LITE]}),
    "sigmoid": (tf.sigmoid, [f32(1e30)], {}),
    "overwrite": (overwrite, [f32(INF, 1)], {"mismatch": [LITE]}),
    "sigmoid_gradient": (sigmoid_gradient, [np.float64([0.5])], {"crash": [LITE]}),
}


def normalise(x):
    return x / tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True) + 1e-6)


def normalise_all(x):
    return x / tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(x), [1, 0], keepdims=True), 1e-12))


def update_a_result(x, y, indices, updates):
    total = tf.reduce_sum(x, 0)
    return total, tf.tensor_scatter_nd_update(total, indices, updates), tf.nn.relu(y)


def swap_in_a_loop(a, b, turns):
    return tf.while_loop(lambda i, *_: i < turns, lambda i, a, b: (i + 1, b, a), (0, a, b))[1:]


def broadcast_squares(x):
    return tf.reduce_sum(tf.square(tf.broadcast_to(x, [1, 7, 5, 5])), [2, 1, 0], keepdims=True)


# The cases that `lockstep fuzz` found, in the same form.
FUZZED_BUGS = {
    "gather_from_a_result": (lambda x: (-x, tf.gather(-x, [0, 0])), [ones(5)], {"mismatch": IREE}),
    "update_a_result": (
        update_a_result,
        [ones(1, 1, 1), ones(1, 1, 1), np.int32([[0]]), f32([2])],
        {"mismatch": IREE},
    ),
    "modulo_one": (lambda x: x % 1, [f32(0.25)], {"mismatch": [VMVX]}),
    "sum_of_a_slice": (
        lambda x: tf.reduce_sum(x[:, 3:, 3:]),
        [np.arange(105, dtype=np.float32).reshape(3, 5, 7)],
        {"mismatch": [VULKAN]},
    ),
    "padded_sum": (
        lambda x, y: tf.pad(x + y, [[0, 0], [2, 2]]),
        [ones(1, 1), np.arange(32, dtype=np.float32).reshape(8, 4)],
        {"mismatch": [VULKAN]},
    ),
    "normalise_all": (normalise_all, [ones(2, 1)], {"mismatch": [LITE]}),
    "normalise": (normalise, [f32([1e-3, 1e-3])], {"mismatch": [LITE]}),
    "matmul_relu": (
        lambda x, y: tf.nn.relu6(x @ y),
        [-ones(2, 3), ones(3, 2)],
        {"mismatch": [LITE]},
    ),
    "divide_transposed": (lambda x: 2 / tf.transpose(x), [ones(2, 3)], {"mismatch": [LITE]}),
    "fake_quant": (
        lambda x: tf.quantization.fake_quant_with_min_max_args(x, 0, 6, 4, narrow_range=True),
        [f32(-3)],
        {"mismatch": [LITE], "compile": [ONNX]},
    ),
    "swap_in_a_loop": (swap_in_a_loop, [f32(1), f32(2), np.int32(1)], {"mismatch": [LITE]}),
    "broadcast_squares": (broadcast_squares, [ones(7, 5, 5)], {"mismatch": [LITE]}),
    "maximum_shape": (lambda x: tf.maximum(x, tf.zeros([3, 1])), [f32(1)], {"mismatch": [LITE]}),
    "short_rfft": (tf.signal.rfft, [f32(1)], {"mismatch": [LITE], "compile": [VMVX, ONNX]}),
    "uint8_equal": (tf.equal, [np.uint8([1]), np.uint8([1])], {"crash": [LITE]}),
    "top_zero": (lambda x: tf.math.top_k(x, 1).indices, [f32(-0.0, 0)], {"mismatch": [XLA, *IREE]}),
    "diagonal_shape": (
        lambda x: tf.linalg.diag(x, k=1),
        [ones(1, 1, 1, 1)],
        {"mismatch": [ONNX], "compile": [LITE]},
    ),
    "two_casts": (lambda x: tf.cast(tf.cast(x, tf.int32), bool), [f32(0.25)], {"mismatch": [ONNX]}),
    "squared_pool": (
        lambda x: tf.square(tf.nn.max_pool2d(x, 2, 1, "SAME")),
        [ones(1, 1, 1, 2)],
        {"mismatch": [ONNX]},
    ),
    "scatter_from_itself": (
        lambda x, indices: tf.tensor_scatter_nd_sub(x, indices, x),
        [f32(5, 7), np.int32([[1], [0]])],
        {"mismatch": [ONNX], "compile": [LITE]},
    ),
    # The reference has this bug, so every backend disagrees with it.
    "power_shape": (
        lambda x: tf.pow(x, [2.0]),
        [np.float32(3)],
        {"mismatch": [*IREE, XLA, LITE, ONNX]},
    ),
    "large_sum": (tf.reduce_sum, [np.int64([2**60 + 1, 2])], {"mismatch": [ONNX]}),
    "large_top_k": (
        lambda x: tf.math.top_k(x, 1).indices,
        [np.int32([2**30, 2**30 + 1])],
        {"mismatch": [ONNX]},
    ),
}

# The arm64 backends have the bugs of their x86 namesakes, except for these.
RIGHT_ON_ARM = {(name, "tflite_arm64") for name in ("reduce_max", "rsqrt", "sqrt")}

# The backend and stage of each failure that only some CPUs or Vulkan drivers have.
ON_SOME_HARDWARE = {
    "negative_id": (VULKAN, "crash"),
    "long_sum": (VULKAN, "mismatch"),
    "reduce_max": (VULKAN, "mismatch"),
    "sigmoid": (LITE, "mismatch"),
    "float16_exp": (LITE, "mismatch"),
}


def module_of(bugs):
    module = tf.Module()
    for name, (function, *_) in bugs.items():
        setattr(module, name, tf.function(lambda *args, f=function: f(*args), autograph=False))
    return module


@tf_test_utils.compile_modules(bugs=lambda: module_of(BUGS))
class BackendBugsTest(tf_test_utils.SavedModelTestCase):
    pass


@tf_test_utils.compile_modules(bugs=lambda: module_of(FUZZED_BUGS))
class FuzzedBugsTest(tf_test_utils.SavedModelTestCase):
    pass


def add_test(test_class, name, arguments, failures):
    def test(self):
        self.modules.bugs.all[name](*arguments).print().assert_all_close()

    for stage, backends in failures.items():
        on_arm = [f"{own}_arm64" for own in (CPU, LITE) if own in backends]
        on_arm = [own for own in on_arm if (name, own) not in RIGHT_ON_ARM]
        tf_test_utils.expect_failure([*backends, *on_arm], stage, "See docs/evidence/bugs.md.")(
            test
        )
    if name in ON_SOME_HARDWARE:
        backend, stage = ON_SOME_HARDWARE[name]
        tf_test_utils.expect_failure(
            [backend], stage, "See docs/evidence/bugs.md.", depends_on_hardware=True
        )(test)
    setattr(test_class, f"test_{name}", test)


for name, (_, arguments, failures) in BUGS.items():
    add_test(BackendBugsTest, name, arguments, failures)
for name, (_, arguments, failures) in FUZZED_BUGS.items():
    add_test(FuzzedBugsTest, name, arguments, failures)

if __name__ == "__main__":
    tf.test.main()
