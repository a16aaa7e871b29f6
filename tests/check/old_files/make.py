"""Writes small models as the installed TensorFlow saves them, into a folder named for its version.

Run it in a throw-away environment. The old releases here ran on Python 3.7.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
os.chdir(str(Path(__file__).absolute().parent))  # A SavedModel keeps the path of each asset.
OUT = Path("{}.{}".format(*RELEASE))
keras = __import__("tf_keras") if RELEASE >= (2, 16) else tf.keras
layers = keras.layers


def weights(*shape):
    return v1.Variable(np.random.standard_normal(shape).astype("f4"), use_resource=False)


def save_session(name, build):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = build()
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        signature = v1.saved_model.predict_signature_def(inputs, outputs)
        builder = v1.saved_model.Builder(str(OUT / name))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()


def trained():
    x = v1.placeholder(tf.float32, [None, 4])
    y = tf.nn.softmax(v1.layers.dense(v1.layers.batch_normalization(x), 3, tf.tanh))
    v1.train.AdamOptimizer().minimize(tf.reduce_sum(y * y))
    return {"x": x}, {"y": y}


def counter():
    x, total = v1.placeholder(tf.float32, [3]), weights(3)
    with tf.control_dependencies([v1.assign_add(total, x)]):
        return {"x": x}, {"total": total * 2}


def table():
    (OUT / "ids.txt").write_text("".join(str(7 * n) + "\n" for n in range(200)))
    ids = v1.placeholder(tf.int64, [None])
    source = (
        v1.lookup.TextFileInitializer
        if RELEASE > (1, 13)
        else tf.contrib.lookup.TextFileInitializer
    )
    kind = v1.lookup.StaticHashTable if RELEASE > (1, 13) else tf.contrib.lookup.HashTable
    rows = kind(source(str(OUT / "ids.txt"), tf.int64, -2, tf.int64, -1), 200).lookup(ids)
    return {"ids": ids}, {"y": tf.gather(weights(201, 2), rows)}


def recurrent():
    x = v1.placeholder(tf.float32, [1, 5, 3])
    return {"x": x}, {"y": v1.nn.dynamic_rnn(v1.nn.rnn_cell.GRUCell(4), x, dtype=tf.float32)[1]}


def freeze():
    with tf.Graph().as_default(), v1.Session() as session:
        image = v1.placeholder(tf.float32, [None, 8, 8, 3], "image")
        x = tf.nn.relu(tf.nn.conv2d(image, weights(3, 3, 3, 4), [1] * 4, "SAME"), "features")
        tf.nn.softmax(tf.matmul(tf.reduce_mean(x, [1, 2]), weights(4, 5)), name="scores")
        session.run(v1.global_variables_initializer())
        frozen = v1.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["scores"]
        )
    (OUT / "frozen.pb").write_bytes(frozen.SerializeToString())


def fitted(shape, *parts):
    """One step of training gives the optimizer its slots."""
    model = keras.Sequential([layers.InputLayer(shape), *parts, layers.Dense(2)])
    if RELEASE < (2, 0):  # It saves such a model without its input's shape, and cannot load that.
        model = keras.Model(model.input, model.output)
    model.compile("adam", "mse")
    model.fit(np.random.rand(4, *shape), np.random.rand(4, 2), verbose=0)
    return model


shutil.rmtree(str(OUT), ignore_errors=True)
OUT.mkdir()
np.random.seed(0)
if RELEASE < (2, 0):
    for build in (trained, counter, table, recurrent):
        save_session(build.__name__, build)
    (OUT / "ids.txt").unlink()
    freeze()
else:
    fitted([4], layers.Dense(6, "tanh"), layers.Dropout(0.5)).save(str(OUT / "keras_saved_model"))
suffix = ".keras" if RELEASE >= (2, 11) else ".h5"
fitted([5, 3], layers.LSTM(4)).save(str(OUT / ("lstm" + suffix)))
fitted([6, 6, 2], layers.DepthwiseConv2D(3), layers.Flatten()).save(str(OUT / "depthwise.hdf5"))
