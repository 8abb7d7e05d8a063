"""Checkpoints that the real libraries write at test time, with the right answers.

A maker writes one sample at the path that it is given, and returns the arrays that it saved, by
the names that `inspect` should give them. Each group of makers runs in one subprocess, so that
the frameworks' imports and threads stay out of the tests.
"""

import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT.parent / "shared" / "corpus"
NEEDS = {
    "plain": ["tensorstore", "msgpack"],
    "with_torch": ["torch", "lightning", "safetensors"],
    "with_keras": ["keras", "torch"],
    "with_jax": ["flax", "orbax"],
    "with_tensorflow": ["tensorflow", "tf_keras"],
}
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}
MAKERS = {}


@dataclasses.dataclass(frozen=True)
class Sample:
    path: Path
    format: str
    tensors: dict
    sums: dict

    def files(self):
        return files_of(self.path)


def files_of(path):
    """The bytes of a file, or of each in a folder, by a name that starts with the path's own."""
    paths = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    return {str(each.relative_to(path.parent)): each.read_bytes() for each in paths}


def weighted_sum(array):
    """Weighs each element by its place in C order, so that a wrong stride or shard shows."""
    try:
        values = np.asarray(array.detach().double() if hasattr(array, "detach") else array)
        values = values.astype(np.float64).ravel()
    except (TypeError, ValueError, RuntimeError):
        return None
    return float(values @ np.arange(1, values.size + 1))


def maker(format, name=None):
    def register(function):
        group = function.__module__.rpartition(".")[2]
        MAKERS[name or function.__name__] = (group, format, function)
        return function

    return register


@functools.cache
def makers():
    for group in NEEDS:
        importlib.import_module(f"{__name__}.{group}")
    return MAKERS


def lacking(name):
    """The libraries that a sample needs, and that are not installed, unless it is there already."""
    group = makers()[name][0]
    needed = [] if (folder() / f"{group}.json").exists() else NEEDS[group]
    return [module for module in needed if not importlib.util.find_spec(module)]


def get(name):
    group, format, _ = makers()[name]
    tensors = _made(group)[name]
    shapes = {key: (tuple(shape), dtype) for key, (shape, dtype, _) in tensors.items()}
    return Sample(folder() / name, format, shapes, {key: t[2] for key, t in tensors.items()})


def folder():
    """Where the samples lie. CLOUDCKPT_SAMPLES names a folder that keeps them between runs."""
    return Path(os.environ.get("CLOUDCKPT_SAMPLES") or _temporary().name)


@functools.cache
def _temporary():
    return tempfile.TemporaryDirectory(prefix="samples-")


@functools.cache
def _made(group):
    answers = folder() / f"{group}.json"
    if not answers.exists():
        command = [sys.executable, "-m", __name__, folder(), group]
        environment = os.environ | ENVIRONMENT | {"KERAS_HOME": str(folder() / "keras_home")}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return json.loads(answers.read_text())
