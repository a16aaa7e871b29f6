import re

import numpy as np
import tensorflow as tf

import lockstep
from lockstep.backends.cache import Cache


class Net(tf.Module):
    def __init__(self):
        self.scale = tf.Variable([1.0, 2.0, 3.0])
        self.calls = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def f(self, x):
        return {"y": tf.tanh(x) * self.scale, "calls": self.calls.assign_add(1.0)}

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def rescale(self, scale):
        self.scale.assign(scale)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def unique(self, x):
        return tf.unique(x).y


def three_sizes(m, test):
    for call, batch in enumerate((1, 4, 9), 1):
        results = m.all.f(np.random.rand(batch, 3)).assert_all_close()
        test.assertEqual(results.iree_llvmcpu["calls"], call)
    test.assertEqual(results.routes, {"iree_llvmcpu": "dynamic"})


def test_one_compile_serves_three_batch_sizes(run_body, tmp_path):
    given = {"iree_shapes": "dynamic", "cache_dir": str(tmp_path / "cache")}
    for counts in ("(1 compiled, 0 from the cache)", "(0 compiled, 1 from the cache)"):
        summary = run_body(Net, three_sizes, "iree_llvmcpu", **given).assert_green().summary
        assert counts in summary and "dynamic shapes" in summary
    assert Cache(tmp_path / "cache", 1).usage()[0] == 1


def test_another_function_may_change_the_variables(run_body):
    def body(m, test):
        m.all.f(np.ones([2, 3]))
        m.all.rescale([0, 0, 0])
        test.assertAllEqual(m.all.f(np.ones([1, 3])).iree_llvmcpu["y"], [[0, 0, 0]])

    run_body(Net, body, "iree_llvmcpu", declare={"iree_shapes": "dynamic"}).assert_green()


def test_it_never_falls_back(run_body):
    report = run_body(Net, lambda m, _: m.all.unique([1, 1]), iree_shapes="dynamic")
    assert "import: " in report.text and "(with dynamic shapes)" in report.text


def test_an_op_that_it_refuses_gets_its_line():
    def last(x):
        return x[:, 0, None] * x[:, :1, 0] + 1

    module = tf.Module()
    module.f = tf.function(last, [tf.TensorSpec([None, None, 3])], autograph=False)
    result = lockstep.Session(module, iree_shapes="dynamic").call("f", np.ones([2, 2, 3], "f4"))
    line = last.__code__.co_firstlineno + 1
    assert re.search(rf'Op:  StridedSlice "strided_slice\w*" at .*_test.py:{line}', str(result))
