"""The README's first example. Run it with: python examples/plain_api.py"""

import numpy as np
import tensorflow as tf

import lockstep

x = np.random.rand(8, 16).astype(np.float32)
result = lockstep.compare_backends(tf.nn.softmax, x, backends=["iree_llvmcpu", "tflite"])
print(result)
result.assert_all_close()
