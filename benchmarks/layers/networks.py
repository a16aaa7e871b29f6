"""Small Keras models with random weights, and inputs for them."""

import keras
import numpy as np
import tf_keras


def cnn():
    k = keras.layers
    image = keras.Input([24, 24, 3], 1, name="image")
    x = k.Conv2D(16, 3, 2, "same", use_bias=False, name="stem")(image)
    x = k.ReLU(name="stem_relu")(k.BatchNormalization(name="stem_norm")(x))
    y = k.Conv2D(48, 1, activation="relu", name="expand")(x)
    y = k.DepthwiseConv2D(3, padding="same", activation="relu", name="spatial")(y)
    x = k.Add(name="skip")([x, k.Conv2D(16, 1, name="project")(y)])
    x = k.MaxPooling2D(name="pool")(k.Conv2D(32, 3, activation="relu", name="deep")(x))
    x = k.Dense(48, "relu", name="hidden")(k.Flatten(name="flat")(x))
    return keras.Model(image, k.Dense(20, name="head")(x))


def transformer():
    k = keras.layers
    ids = keras.Input([12], 1, "int32", name="ids")
    x = k.Embedding(200, 32, name="table")(ids)
    for block in ("first", "second"):
        attended = k.MultiHeadAttention(4, 8, name=f"{block}_attention")(x, x)
        x = k.LayerNormalization(name=f"{block}_norm")(k.Add(name=f"{block}_skip")([x, attended]))
        y = k.Dense(32, name=f"{block}_down")(k.Dense(64, "relu", name=f"{block}_up")(x))
        x = k.LayerNormalization(name=f"{block}_final")(k.Add(name=f"{block}_sum")([x, y]))
    return keras.Model(ids, k.Dense(20, name="head")(x))


def rnn():
    """Keras 2, whose LSTM the converter fuses."""
    k = tf_keras.layers
    steps = tf_keras.Input([10, 8], 1, name="steps")
    x = k.Dense(24, "tanh", name="front")(steps)
    x = k.LSTM(32, return_sequences=True, name="lower")(x)
    x = k.LSTM(32, return_sequences=True, name="upper")(x)
    x = k.Dense(32, "relu", name="hidden")(x)
    return tf_keras.Model(steps, k.Dense(12, name="head")(x))


def inception():
    k = tf_keras.layers
    image = tf_keras.Input([20, 20, 3], 1, name="image")
    x = k.Conv2D(16, 5, padding="same", activation="tanh", name="stem")(image)
    wide = k.SeparableConv2D(16, 3, padding="same", activation="relu", name="wide")(x)
    narrow = k.BatchNormalization(name="narrow_norm")(k.Conv2D(16, 1, name="narrow")(x))
    x = k.AveragePooling2D(name="pool")(k.Concatenate(name="join")([wide, narrow]))
    x = k.Conv2DTranspose(12, 3, 2, activation="relu", name="grow")(x)
    return tf_keras.Model(image, k.Conv2D(4, 3, name="head")(x))


def decoder():
    k = tf_keras.layers
    states = tf_keras.Input([10, 16], 1, name="states")
    x = k.Dense(48, name="front")(states)
    y = k.LayerNormalization(name="before")(x)
    y = k.MultiHeadAttention(3, 16, name="attention")(y, y)
    x = k.Add(name="skip")([x, y])
    y = k.Dense(96, "swish", name="up")(k.LayerNormalization(name="between")(x))
    x = k.Add(name="sum")([x, k.Dense(48, name="down")(y)])
    return tf_keras.Model(states, k.Dense(30, name="head")(x))


def unrolled_gru():
    k = keras.layers
    steps = keras.Input([6, 8], 1, name="steps")
    x = k.Conv1D(16, 3, padding="same", activation="relu", name="front")(steps)
    x = k.GRU(24, return_sequences=True, unroll=True, name="gated")(x)
    x = k.SimpleRNN(24, unroll=True, name="simple")(x)
    return keras.Model(steps, k.Dense(16, name="head")(k.Dense(24, "relu", name="hidden")(x)))


TUNING = {"CNN": cnn, "transformer": transformer, "RNN": rnn}
HELD_OUT = {"CNN": inception, "transformer": decoder, "RNN": unrolled_gru}
"""Nothing was changed for these, except where docs/evidence/measurements.md says so."""

FUSED = {"stem", "stem_norm", "stem_relu"}, {"narrow", "narrow_norm"}
"""The converters make one op of each group, so naming any of its layers is right."""


def build(constructor, seed):
    """Biases and norms start as zeros and ones, which would hide faults in them."""
    keras.utils.set_random_seed(seed)
    tf_keras.utils.set_random_seed(seed)
    model, random = constructor(), np.random.default_rng(seed)
    for layer in model.layers:
        values = layer.get_weights()
        for number, value in enumerate(values):
            if "Embedding" in type(layer).__name__:
                values[number] = random.normal(0, 1, value.shape)
            elif np.isin(value, (0, 1)).all():
                values[number] = value + random.uniform(-0.3, 0.3, value.shape)
        layer.set_weights(values)
    return model


def samples(model, count, seed):
    (tensor,), random = model.inputs, np.random.default_rng(seed)
    if "int" in str(tensor.dtype):
        return [random.integers(0, 200, tensor.shape, np.int32) for _ in range(count)]
    return [random.standard_normal(tensor.shape, np.float32) for _ in range(count)]
