"""Using samples from pytest."""

from pathlib import Path

import pytest

from tests import samples


def sample(name):
    if lacking := samples.lacking(name):
        pytest.skip(f"needs {', '.join(lacking)}")
    return samples.get(name)


def write(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)


def upload(folder, files):
    for name, data in files.items():
        folder.put(name, data)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def shapes(info):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in info.tensors.items()}
