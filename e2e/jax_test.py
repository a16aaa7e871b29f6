"""JAX functions, with pytrees for their parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils

VMVX, CPU, VULKAN = "iree_interpreter", "iree_llvmcpu", "iree_vulkan"


def normal(*shape, dtype=np.float32):
    return (np.random.standard_normal(shape) / shape[0] ** 0.5).astype(dtype)


def predict(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


@functools.partial(jax.jit, static_argnames="rate")
def train_step(params, x, labels, rate):
    def loss_of(params):
        scores = jax.nn.log_softmax(predict(params, x))
        return -jnp.mean(jnp.sum(jax.nn.one_hot(labels, 3) * scores, axis=-1))

    loss, gradients = jax.value_and_grad(loss_of)(params)
    return jax.tree.map(lambda value, slope: value - rate * slope, params, gradients), loss


@tf_test_utils.compile_modules(mlp=train_step)
class TrainingTest(tf_test_utils.SavedModelTestCase):
    def test_training_lowers_the_loss(self):
        params = [{"w": normal(*shape), "b": normal(shape[1])} for shape in [(8, 32), (32, 3)]]
        x = 4 * normal(16, 8)
        labels, losses = x[:, :3].argmax(1), []
        for _ in range(10):
            result = self.modules.mlp.all.train_step(params, x, labels, rate=0.3)
            params, loss = result.assert_all_close().numpy
            losses.append(loss)
        self.assertLess(losses[-1], losses[0] / 2)


def attend(params, x, dtype):
    """Causal attention on bfloat16 weights and activations. Its arithmetic is in `dtype`."""
    params, x = jax.tree.map(lambda value: value.astype(dtype), (params, x))
    q, k, v = (jnp.einsum("td,dhf->htf", x, params[name]) for name in "qkv")
    scores = jnp.einsum("htf,hsf->hts", q, k) / q.shape[-1] ** 0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -1e4))
    return jnp.einsum("htf,dhf->td", shares @ v, params["out"]).astype(jnp.bfloat16)


class Attention:
    def __init__(self):
        self.mixed = jax.jit(functools.partial(attend, dtype=jnp.float32))
        self.all_in_bfloat16 = jax.jit(functools.partial(attend, dtype=jnp.bfloat16))


@tf_test_utils.compile_modules(attention=Attention)
class AttentionTest(tf_test_utils.SavedModelTestCase):
    def inputs(self, tokens, width):
        shape, names = (width, 2, width // 2), ("q", "k", "v", "out")
        params = {name: normal(*shape, dtype=jnp.bfloat16) for name in names}
        return params, np.random.standard_normal([tokens, width]).astype(jnp.bfloat16)

    def test_bfloat16_with_float32_arithmetic(self):
        self.modules.attention.all.mixed(*self.inputs(9, 30)).assert_all_close()

    @tf_test_utils.expect_failure([VULKAN], "compile", "it cannot load four bfloat16s at once")
    def test_sizes_that_are_multiples_of_four(self):
        self.modules.attention.all.mixed(*self.inputs(16, 64)).assert_all_close()

    @tf_test_utils.expect_failure([VMVX], "compile", "VMVX has no bfloat16 arithmetic")
    def test_all_in_bfloat16(self):
        self.modules.attention.all.all_in_bfloat16(*self.inputs(9, 30)).assert_all_close()


@jax.jit
def recurrent(params, inputs):
    def turn(state, x):
        gate = jax.nn.sigmoid(x @ params["gate"])
        state = gate * state + (1 - gate) * jnp.tanh(x @ params["w"] + state @ params["u"])
        return state, state.sum()

    last, totals = jax.lax.scan(turn, jnp.zeros(16), inputs)
    return {"last": last, "totals": totals}


@tf_test_utils.compile_modules(rnn=recurrent)
class ScanTest(tf_test_utils.SavedModelTestCase):
    def test_sequences_of_two_lengths(self):
        params = {"gate": normal(8, 16), "w": normal(8, 16), "u": normal(16, 16)}
        for length in (5, 40):
            inputs = np.random.standard_normal([length, 8])
            self.modules.rnn.all.recurrent(params, inputs).assert_all_close()


def rounded(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32)


BUGS = {
    "power": jax.jit(jnp.power),
    "variance": jax.jit(lambda x: x.var(-1, keepdims=True)),
    "transpose": jax.jit(lambda x, y: jnp.einsum("hab,hcb->hac", rounded(x.mT), y)),
    "donation": jax.jit(lambda x: jnp.tanh(x) @ x.T, donate_argnums=0),
}


@tf_test_utils.compile_modules(bugs=lambda: BUGS)
class BackendBugsTest(tf_test_utils.SavedModelTestCase):
    """See docs/evidence/bugs.md."""

    @tf_test_utils.expect_failure([CPU, VULKAN], "mismatch", "NaN for a negative base")
    def test_power(self):
        self.modules.bugs.all.power(np.float32([-3, 2]), np.float32([2, 2])).assert_all_close()

    @tf_test_utils.expect_failure([VULKAN], "crash", "a select on a scalar after a sum")
    def test_variance(self):
        self.modules.bugs.all.variance(normal(16, 32)).assert_all_close()

    @tf_test_utils.expect_failure([VULKAN], "mismatch", "a transpose to bfloat16 loses values")
    def test_transpose(self):
        self.modules.bugs.all.transpose(normal(2, 2, 3), normal(2, 3, 2)).assert_all_close()

    @tf_test_utils.expect_failure([VMVX, VULKAN], "mismatch", "a donated argument is lost")
    def test_donation(self):
        self.modules.bugs.all.donation(normal(3, 3)).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
