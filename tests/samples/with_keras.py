"""Samples from Keras 3."""

import numpy as np

from tests.samples import maker


def model(layers=1, width=3, dtype="float32"):
    import keras

    keras.backend.clear_session()
    dense = [keras.layers.Dense(width, dtype=dtype, name=f"d{n}") for n in range(layers)]
    return keras.Sequential([keras.Input([width]), *dense], name="net")


def weights(layers=1, width=3, dtype="float32"):
    kernel, bias = np.zeros((width, width), dtype), np.zeros(width, dtype)
    groups = ["layers/dense" + (f"_{n}" if n else "") for n in range(layers)]
    return {f"{g}/vars/{n}": array for g in groups for n, array in enumerate([kernel, bias])}


@maker("keras", "model.keras")
def archive(path):
    model().save(path)
    return weights()


@maker("keras-weights", "model.weights.h5")
def weights_file(path):
    model().save_weights(path)
    return weights()


@maker("keras-weights", "bfloat16.weights.h5")
def bfloat16(path):
    model(dtype="bfloat16").save_weights(path)
    return weights(dtype="bfloat16")


@maker("keras-weights", "deep.weights.h5")
def deep(path):
    model(100, 128).save_weights(path)
    return weights(100, 128)


@maker("keras-weights", "shards/model_00001.weights.h5")
def second_shard(path):
    model(2, 16).save_weights(path.with_name("model.weights.json"), max_shard_size=1100 / 2**30)
    return {name: array for name, array in weights(2, 16).items() if "dense_1" in name}


def legacy_weights(layers, width):
    kernel, bias = weights(1, width).values()
    named = {"kernel": kernel, "bias": bias}
    return {f"model_weights/d{n}/net/d{n}/{k}": v for n in range(layers) for k, v in named.items()}


@maker("keras-h5", "legacy.h5")
def legacy(path):
    model().save(path)
    return legacy_weights(1, 3)


@maker("keras-h5", "deep_legacy.h5")
def deep_legacy(path):
    model(100, 128).save(path)
    return legacy_weights(100, 128)
