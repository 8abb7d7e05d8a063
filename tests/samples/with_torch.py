"""Samples from torch, Lightning and safetensors."""

import argparse
import collections
import io
import json
import pickle
import types
import unittest.mock
import zipfile

from tests.samples import maker

Pair = collections.namedtuple("Pair", ["first", "second"])
VERSION_KEY = "pytorch-lightning_version"


def model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))


def under(prefix, tensors):
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def save(value, path, **options):
    import torch

    torch.save(value, path, **options)


def rezip(value, path, first=(), compression=zipfile.ZIP_STORED):
    """What `torch.save` wrote, packed again with some members moved to the front."""
    save(value, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in sorted(old.namelist(), key=lambda name: name.partition("/")[2] not in first):
            new.writestr(name, old.read(name))


def variety():
    import torch

    base = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "transposed": base.T,
        "row": base[1],
        "expanded": torch.ones(1).expand(5, 5),
        "empty": torch.zeros(0, 3),
        "bfloat16": base.bfloat16(),
        "bool": base > 3,
        "complex": base.cfloat(),
        "parameter": torch.nn.Parameter(base),
    }
    nested = {"list": [base, (base,)], 7: base, "arguments": argparse.Namespace(rate=0.1)}
    return tensors | nested, tensors | dict.fromkeys(["list/0", "list/1/0", "7"], base)


@maker("torch", "state.pt")
def state(path):
    save(model().state_dict(), path)
    return model().state_dict()


@maker("torch", "variety.pt")
def zipped_variety(path):
    value, tensors = variety()
    save(value, path, pickle_protocol=5)
    return tensors


@maker("torch", "wrapped.pt")
def wrapped(path):
    import torch

    global Tagged
    Tagged = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    base, noted = torch.ones(2, 2), torch.nn.Parameter(torch.ones(3))
    noted.note = "has attributes"
    tensors = {
        "subclass": base.as_subclass(Tagged),
        "noted": noted,
        "float8": base.to(torch.float8_e4m3fn),
        "uint16": base.to(torch.uint16),
        "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
    }
    others = {"pair": Pair(base, 1), "default": collections.defaultdict(list, a=base)}
    loop = [base]
    loop.append(loop)
    save(tensors | others | {"loop": loop}, path)
    return tensors | dict.fromkeys(["pair/0", "default/a", "loop/0"], base)


@maker("torch", "module.pt")
def module(path):
    save(model(), path)
    return model().state_dict()


@maker("torch", "deflated.pt")
def deflated(path):
    rezip(model().state_dict(), path, compression=zipfile.ZIP_DEFLATED)
    return model().state_dict()


@maker("torch", "zip64.pt")
def zip64(path):
    with unittest.mock.patch.object(zipfile, "ZIP64_LIMIT", 10):
        rezip(model().state_dict(), path)
    return model().state_dict()


@maker("torch", "decoys.pt")
def decoys(path):
    padding = [str(number) for number in range(20_000)]
    value = {"note": VERSION_KEY, "inner": {VERSION_KEY: "2", "padding": padding}, "last": {}}
    save(value | {"one": {VERSION_KEY: padding}}, path)
    return {}


@maker("torch-legacy", "legacy.pt")
def legacy(path):
    value, tensors = variety()
    save(value, path, _use_new_zipfile_serialization=False)
    return tensors


@maker("torch-legacy", "legacy_module.pt")
def legacy_module(path):
    save(model(), path, _use_new_zipfile_serialization=False, pickle_protocol=4)
    return model().state_dict()


@maker("torch-legacy", "legacy_protocol1.pt")
def legacy_protocol1(path):
    save(model().state_dict(), path, _use_new_zipfile_serialization=False, pickle_protocol=1)
    return model().state_dict()


@maker("torch-legacy", "legacy_python2.pt")
def legacy_python2(path):
    """Python 2 wrote byte strings, and an OrderedDict as a call with a list of pairs."""
    import torch

    class Pickler(pickle._Pickler):
        def save_text(self, text):
            self.write(b"U" + bytes([len(text)]) + text.encode())

        dispatch = pickle._Pickler.dispatch | {str: save_text}

        def reducer_override(self, value):
            if isinstance(value, collections.OrderedDict):
                return collections.OrderedDict, ([list(pair) for pair in value.items()],)
            if isinstance(value, torch.nn.Parameter):  # As torch 0.4.0 did.
                return torch.nn.Parameter, (value.data, True)
            return NotImplemented

    old = types.SimpleNamespace(__name__="old", Pickler=Pickler, dump=pickle.dump)
    tensors = model().state_dict(keep_vars=True)
    save(tensors, path, _use_new_zipfile_serialization=False, pickle_module=old)
    return tensors


@maker("torchscript", "scripted.pt")
def scripted(path):
    import torch

    torch.jit.save(torch.jit.script(model()), path)
    return model().state_dict()


@maker("torchscript", "traced_without_parameters.pt")
def traced(path):
    import torch

    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(2)), path)
    return {}


@maker("lightning", "trained.ckpt")
def trained(path):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model()

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(2, 4), batch_size=2))
    trainer.save_checkpoint(path)
    return under("state_dict", module.state_dict())


@maker("lightning", "key_last.ckpt")
def key_last(path):
    padding = [str(number) for number in range(20_000)]
    save({"state_dict": model().state_dict(), "log": padding, "x": {}, VERSION_KEY: "2"}, path)
    return under("state_dict", model().state_dict())


@maker("lightning", "large_pickle.ckpt")
def large_pickle(path):
    padding = [f"{number:0200}" for number in range(6000)]
    save({"callbacks": {}, VERSION_KEY: "2", "state_dict": model().state_dict(), 0: padding}, path)
    return under("state_dict", model().state_dict())


@maker("lightning", "version_first.ckpt")
def version_first(path):
    rezip({VERSION_KEY: "1.0", "state_dict": model().state_dict()}, path, first=["version"])
    return under("state_dict", model().state_dict())


@maker("torch-dcp")
def dcp(path):
    import torch.distributed.checkpoint as dcp

    weight = model()[0].weight.data
    dcp.save({"model": {"weight": weight}, "half": weight.bfloat16(), "n": 3}, checkpoint_id=path)
    return {"model.weight": weight, "half": weight.bfloat16()}


@maker("torch-dcp")
def dcp_of_safetensors(path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(model().state_dict(), storage_writer=writer)
    return model().state_dict()


@maker("safetensors", "model.safetensors")
def safetensors_file(path):
    from safetensors.torch import save_file

    save_file(model().state_dict(), path, metadata={"format": "pt"})
    return model().state_dict()


@maker("safetensors")
def safetensors_shards(path):
    from safetensors.torch import save_file

    tensors = dict(model()[0].state_dict())
    where = {name: f"model-{n:05}-of-00002.safetensors" for n, name in enumerate(tensors, 1)}
    path.mkdir()
    for name, file in where.items():
        save_file({name: tensors[name]}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return tensors
