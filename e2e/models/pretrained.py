"""Public models from huggingface.co, each as a `tf.Module`, and real inputs for them.

Each builder takes a Keras precision policy, such as "float32" or "mixed_bfloat16".

cat.jpg is by Stefan van der Walt and coffee.jpg by Rachel Michetti, both CC0, from scikit-image.
speech.wav is a public-domain LibriVox reading of Sense and Sensibility, from CMU PocketSphinx.
"""

import contextlib
import functools
import unittest
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import requests
import safetensors.numpy
import soundfile
import tensorflow as tf
import tf_keras as keras
import transformers
from PIL import Image, ImageOps
from transformers import modeling_tf_pytorch_utils as conversion

HERE = Path(__file__).parent

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"


def download(name):
    """Skips the tests if the hub cannot be reached. Any answer of the hub's but the file fails."""
    try:
        return huggingface_hub.hf_hub_download(name, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, requests.ConnectionError | requests.Timeout):
            raise
    raise unittest.SkipTest(f"huggingface.co cannot be reached, so {name} was not downloaded.")


@contextlib.contextmanager
def precision(policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def from_hub(cls, name, policy="float32"):
    """transformers 4.57 hands its own converter an open file, where that needs a dict."""
    convert = conversion.load_pytorch_state_dict_in_tf2_model

    def from_dict(model, file, *args, **kwargs):
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return convert(model, tensors, *args, **kwargs)

    with precision(policy), mock.patch.object(conversion, convert.__name__, from_dict):
        return cls.from_pretrained(name, use_safetensors=True)


def module_of(model, **functions):
    module = tf.Module()
    module.weights = list(model.weights)
    for name, function in functions.items():
        setattr(module, name, tf.function(function))
    return module


@functools.cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def tokens(name, *texts):
    """The ids and the attention mask."""
    batch = tokenizer(name)(list(texts), padding=len(texts) > 1, return_tensors="np")
    return batch["input_ids"].astype(np.int32), batch["attention_mask"].astype(np.int32)


def minilm(policy):
    model = from_hub(transformers.TFAutoModel, MINILM, policy)

    def embed(ids, mask):
        states = tf.cast(model(ids, attention_mask=mask).last_hidden_state, tf.float32)
        weights = tf.cast(mask, tf.float32)[..., None]
        return tf.math.l2_normalize(tf.reduce_sum(states * weights, 1), -1)

    return module_of(model, embed=embed)


def resnet_layers(policy="float32"):
    stored = safetensors.numpy.load_file(download(RESNET))
    layers = keras.layers

    def filled(layer, x, *values):
        y = layer(x)
        layer.set_weights(values)
        return y

    def convolve(x, name, norm, stride=1):
        kernel = stored[f"{name}.weight"].transpose(2, 3, 1, 0)
        size, filters = kernel.shape[0], kernel.shape[-1]
        x = layers.ZeroPadding2D(size // 2)(x) if size > 1 else x
        x = filled(layers.Conv2D(filters, size, stride, use_bias=False), x, kernel)
        parts = (stored[f"{norm}.{p}"] for p in ("weight", "bias", "running_mean", "running_var"))
        return filled(layers.BatchNormalization(epsilon=1e-5), x, *parts)

    with precision(policy):
        image = keras.Input([224, 224, 3], name="image")
        x = layers.ReLU()(convolve(image, "conv1", "bn1", 2))
        x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            shrinks = f"{block}.downsample.0.weight" in stored
            y = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
            y = convolve(y, f"{block}.conv2", f"{block}.bn2")
            if shrinks:
                x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = layers.ReLU()(layers.Add()([x, y]))
        x = layers.GlobalAveragePooling2D()(x)
        logits = filled(layers.Dense(1000), x, stored["fc.weight"].T, stored["fc.bias"])
    return keras.Model(image, logits)


def resnet(policy):
    model = resnet_layers(policy)
    return module_of(model, classify=lambda image: tf.cast(model(image), tf.float32))


def photos():
    """A cat, and a cup of espresso."""
    images = [
        ImageOps.fit(Image.open(HERE / name), (224, 224)) for name in ("cat.jpg", "coffee.jpg")
    ]
    return np.float32((np.stack(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def gpt2(policy):
    model = from_hub(transformers.TFGPT2LMHeadModel, GPT2, policy)

    def finish(result):
        cache = tf.cast(tf.stack(result.past_key_values), tf.float32)
        return {"logits": tf.cast(result.logits[:, -1], tf.float32), "cache": cache}

    def start(ids):
        return finish(model(ids, use_cache=True))

    def step(ids, cache):
        past = tf.unstack(tf.cast(cache, model.compute_dtype))
        return finish(model(ids, past_key_values=past, use_cache=True))

    def generate(ids):
        """Four more tokens, each the likeliest."""
        result, chosen = start(ids), []
        while True:
            chosen.append(tf.argmax(result["logits"], -1, tf.int32)[:, None])
            if len(chosen) == 4:
                return tf.concat(chosen, 1)
            result = step(chosen[-1], result["cache"])

    generate = tf.autograph.experimental.do_not_convert(generate)
    return module_of(model, start=start, step=step, generate=generate)


def t5(policy):
    model = from_hub(transformers.TFT5ForConditionalGeneration, T5, policy)

    def logits(ids, mask, so_far):
        return tf.cast(model(ids, mask, decoder_input_ids=so_far).logits, tf.float32)

    return module_of(model, logits=logits)


def whisper(policy):
    model = from_hub(transformers.TFWhisperForConditionalGeneration, WHISPER, policy)

    def encode(features):
        return tf.cast(model.get_encoder()(features).last_hidden_state, tf.float32)

    def decode(states, so_far):
        heard = [tf.cast(states, model.compute_dtype)]
        result = model(None, encoder_outputs=heard, decoder_input_ids=so_far)
        return tf.cast(result.logits, tf.float32)

    return module_of(model, encode=encode, decode=decode)


def speech():
    """The features of a recording of "he was not an ill-disposed young man"."""
    sound, rate = soundfile.read(HERE / "speech.wav")
    extract = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    return extract(sound, sampling_rate=rate, return_tensors="np").input_features
