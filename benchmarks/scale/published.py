"""Saves published models as the files that their users would check. It needs the `models` extra."""

import multiprocessing
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).absolute().parents[2]
sys.path += [str(ROOT / "e2e" / "models"), str(ROOT / "benchmarks" / "pytorch")]

NAMES = "resnet", "minilm", "whisper", "gpt2"
SUFFIXES = {"tensorflow": "", "onnx": ".onnx", "torch": ".pt2"}


def whisper_encoder():
    import huggingface_hub
    import safetensors.numpy
    import tensorflow as tf

    file = huggingface_hub.hf_hub_download("openai/whisper-tiny", "model.safetensors")
    module, prefix = tf.Module(), "model.encoder."
    module.weights = w = {
        name.removeprefix(prefix): tf.Variable(value if "embed" in name else value.T)
        for name, value in safetensors.numpy.load_file(file).items()
        if name.startswith(prefix)
    }

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0.0)

    def norm(x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def attend(x, name):
        q, k, v = (
            tf.transpose(tf.reshape(dense(x, f"{name}.{part}_proj"), [1500, 6, 64]), [1, 0, 2])
            for part in "qkv"
        )
        mixed = tf.nn.softmax(tf.matmul(q / 8, k, transpose_b=True)) @ v
        return dense(tf.reshape(tf.transpose(mixed, [1, 0, 2]), [1500, 384]), f"{name}.out_proj")

    def encode(x):
        for name, stride in (("conv1", 1), ("conv2", 2)):
            x = tf.nn.conv1d(
                tf.pad(x, [[0, 0], [1, 1], [0, 0]]), w[f"{name}.weight"], stride, "VALID"
            )
            x = tf.nn.gelu(x + w[f"{name}.bias"])
        x = x[0] + w["embed_positions.weight"]
        for layer in (f"layers.{number}" for number in range(4)):
            x += attend(norm(x, f"{layer}.self_attn_layer_norm"), f"{layer}.self_attn")
            wide = dense(norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
            x += dense(tf.nn.gelu(wide), f"{layer}.fc2")
        return norm(x, "layer_norm")

    module.encode = tf.function(encode, [tf.TensorSpec([1, 3000, 80])], autograph=False)
    return module


def save_tensorflow(name, dtype, path):
    """Returns the inputs, as the other two do."""
    import pretrained
    import tensorflow as tf

    module, random = tf.Module(), np.random.default_rng(0)
    if name == "whisper":
        tf.saved_model.save(whisper_encoder(), str(path))
        return {"x": pretrained.speech().transpose(0, 2, 1)}
    if name == "minilm":
        model = pretrained.from_hub(pretrained.transformers.TFAutoModel, pretrained.MINILM)
        inputs = {"x": random.integers(1000, 20000, [2, 16], np.int32)}

        def function(x):
            return model(x).last_hidden_state

    elif name == "resnet":
        model = pretrained.resnet_layers()
        inputs = {"x": random.standard_normal([1, 224, 224, 3], np.float32)}

        def function(x):
            return model.call(x)

    else:
        model = pretrained.gpt2(dtype)
        cache = random.standard_normal([6, 2, 1, 12, 6, 64], np.float32) / 4
        inputs = {"x": np.int32([[355]]), "cache": cache.astype(dtype)}

        def function(x, cache):
            return model.step.python_function(x, cache)

    specs = [tf.TensorSpec(value.shape, value.dtype) for value in inputs.values()]
    module.weights, module.f = list(model.weights), tf.function(function, specs)
    tf.saved_model.save(module, str(path), module.f)
    return inputs


def exported(name, dtype):
    import models
    import torch
    from transformers import masking_utils as masks
    from transformers.integrations import executorch as export

    class First(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
            return self.model(x, **mask)[0]

    # Its other way to make a mask cannot be saved.
    masks.ALL_MASK_ATTENTION_FUNCTIONS.register("sdpa", export.sdpa_mask_without_vmap)
    torch.manual_seed(0)
    model, inputs = getattr(models, name)()
    dtype, x = getattr(torch, dtype), next(iter(inputs.values()))
    if name == "gpt2":
        model.config.use_cache, x = False, torch.tensor([[32, 1332, 318, 691, 355, 922, 355]])
    given = x.to(dtype) if x.is_floating_point() else x
    return torch.export.export(First(model).eval().to(dtype), (given,)), {"x": x.numpy()}


def save_torch(name, dtype, path):
    import torch

    program, inputs = exported(name, dtype)
    torch.export.save(program, path)
    return inputs


def save_onnx(name, dtype, path):
    import torch

    program, inputs = exported(name, dtype)
    torch.onnx.export(program, verbose=False).save(path, external_data=False)
    return inputs


def _save(source, name, dtype, path):
    np.savez(f"{path}.npz", **globals()[f"save_{source}"](name, dtype, path))


def saved(folder, source, name, dtype):
    """The model's path. With `.npz` after it, it is that of the inputs."""
    path = folder.absolute() / f"{source}_{name}_{dtype}{SUFFIXES[source]}"
    if not Path(f"{path}.npz").exists():
        saving = multiprocessing.Process(target=_save, args=(source, name, dtype, path))
        saving.start()
        saving.join()
    return path
