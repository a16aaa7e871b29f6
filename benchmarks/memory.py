"""Measures the resident memory of a long test and of a huge output, in each process. Linux only.

Usage: python benchmarks/memory.py [--target_backends=...]
"""

from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

from lockstep import tf_test_utils

OUTPUT_MB = 400


def megabytes(field):
    """VmRSS (now) or VmHWM (the peak) of this process, then of each worker."""
    me = psutil.Process()
    workers = [child for child in me.children() if "worker_main" in " ".join(child.cmdline())]
    texts = [Path(f"/proc/{process.pid}/status").read_text() for process in (me, *workers)]
    return np.array([int(text.partition(f"{field}:")[2].split()[0]) for text in texts]) / 1000


class Module(tf.Module):
    def __init__(self):
        self.total = tf.Variable(tf.zeros([1024]))

    @tf.function(input_signature=[tf.TensorSpec([1024])])
    def step(self, x):
        return self.total.assign_add(x)

    @tf.function
    def outer(self, a, b):
        return a[:, None] * b


@tf_test_utils.compile_modules(m=Module)
class MemoryBenchmark(tf_test_utils.SavedModelTestCase):
    def test_1_many_calls(self):
        for count in range(1, 10_001):
            results = self.modules.m.all.step(np.random.rand(1024))
            if count % 2:
                results.assert_all_close()
            if count in (1000, 5000, 10_000):
                print(f"after {count} calls, MB per process: {megabytes('VmRSS').round(1)}")

    def test_2_huge_output(self):
        side = np.random.rand(int((OUTPUT_MB * 1e6 / 4) ** 0.5)).astype(np.float32)
        before = megabytes("VmRSS")
        self.modules.m.all.outer(side, side).assert_all_close()
        extra = (megabytes("VmHWM") - before) / OUTPUT_MB
        print(f"peak extra memory per process, in outputs of {OUTPUT_MB} MB: {extra.round(2)}")


if __name__ == "__main__":
    tf.test.main()
