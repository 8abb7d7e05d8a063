"""A model at one instant, as a payload for the core's saver."""

import contextlib
import logging
import os
import posixpath
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from cloudckpt.background.saver import Payload
from cloudckpt.background.snapshot import Block, on_host
from cloudckpt.formats import hdf5_writing
from cloudckpt.formats.hdf5_writing import Dataset, Tree
from cloudckpt.keras import backends, internals
from cloudckpt.loaders import layout
from cloudckpt.retention.overwrite import sparing_pins
from cloudckpt.transfer import buffers
from cloudckpt.transfer.copying import copy_object, send_file
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.upload import Upload

log = logging.getLogger("cloudckpt")

Note = Mapping[str, Any] | None

_SMALL = 16 << 10
"""A copy of up to this size is kept as it is, and takes no room in the snapshot."""
_INDEX_BYTES = 3000
"""About what a group or a dataset adds to the file."""


class Recorder(internals.WeightsStore):  # type: ignore[misc]
    """A store that notes where each value is. Nothing is copied that is certain to hold still."""

    def __init__(self, careful_with: set[str]) -> None:
        self.tree = Tree()
        self.blocks: list[Block] = []
        self._careful_with = careful_with
        self._seen: dict[int, tuple[Any, Dataset]] = {}
        self._group, self._careful = "", False
        self._entry: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: dict[str, Any] | None = None) -> "Recorder":
        self._group, self._entry = posixpath.join(path, "vars"), {}
        self._careful = not metadata or metadata.get("name") in self._careful_with
        if metadata:
            self.tree.groups[self._group] = dict(metadata)
        return self

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._entry:
            raise OSError(f"Unable to create {self._group}/{key}: the name already exists.")
        self._entry[key] = value
        self.tree.datasets[f"{self._group}/{key}"] = self._dataset(value)

    def __getitem__(self, key: str) -> Any:
        return keras.ops.convert_to_numpy(self._entry[key])

    def __delitem__(self, key: str) -> None:
        del self._entry[key], self.tree.datasets[f"{self._group}/{key}"]

    def __contains__(self, key: str) -> bool:
        return key in self._entry

    def __len__(self) -> int:
        return len(self._entry)

    def keys(self) -> Iterable[str]:
        return self._entry.keys()

    def payload(self, write: Callable[[Upload, hdf5_writing.Read], None], more: int = 0) -> Payload:
        datasets = [each for each in self.tree.datasets.values() if isinstance(each, Dataset)]
        size = sum(len(self.blocks[dataset.block]) for dataset in datasets)
        index = _INDEX_BYTES * (len(self.tree.groups) + len(self.tree.datasets))
        return Payload(
            self.blocks,
            more,
            lambda upload, blocks: write(upload, lambda number: on_host(blocks[number])),
            index + size - sum(map(len, self.blocks)),
        )

    def _dataset(self, value: Any) -> Any:
        # A layer's own code may change a value again once it has stored it.
        if not self._careful and (isinstance(value, keras.Variable) or keras.ops.is_tensor(value)):
            if id(value) in self._seen:  # A loss scale's optimizer saves the inner one's state too.
                return self._seen[id(value)][1]
            dtype, shape = keras.backend.standardize_dtype(value.dtype), tuple(value.shape)
            tensor = value.value if isinstance(value, keras.Variable) else value
            usual = layout.is_numeric(dtype) and all(shape)
            if usual and (block := backends.block_of(tensor)) is not None:
                self._seen[id(value)] = value, self._add(block, shape, layout.numpy_dtype(dtype))
                return self._seen[id(value)][1]
        array = np.array(value) if isinstance(value, np.ndarray) else _converted(value)
        if array.nbytes <= _SMALL or not layout.is_numeric(array.dtype.name):
            return array
        return self._add(buffers.of_array(array), array.shape, array.dtype)

    def _add(self, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Dataset:
        self.blocks.append(block)
        return Dataset(shape, dtype, len(self.blocks) - 1)


def _converted(value: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(value))


def record(model: Any, assets: str | None = None, skip: Iterable[object] = ()) -> Recorder | None:
    """None where this road does not fit the model."""
    if not internals.can_stream():
        return None
    recorder = Recorder(internals.with_own_saving(model))
    try:
        internals.save_state(model, recorder, assets, skip)
    except AttributeError as error:
        if error.obj is not recorder:
            raise
        log.info("A layer of %s needs a real HDF5 file, which is slower: %s", model.name, error)
        return None
    return recorder


def model_file(model: Any, note: Note = None) -> Payload | None:
    """A `.keras` file."""
    if not model.built:
        warnings.warn("This model is not built, so its file may hold no weights.", stacklevel=2)
    with tempfile.TemporaryDirectory(prefix="cloudckpt-") as folder:
        if (recorder := record(model, os.path.realpath(folder))) is None:
            return None
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        assets = {f"assets/{path.relative_to(folder)}": path.read_bytes() for path in files}
    tree, texts = recorder.tree, internals.describe(model)
    tree.note = note

    def write(upload: Upload, read: hdf5_writing.Read) -> None:
        hdf5_writing.write_archive(upload, texts, hdf5_writing.pieces(tree, read), assets)

    return recorder.payload(write, sum(map(len, [*texts.values(), *assets.values()])))


def weights_file(recorder: Recorder, note: Note = None) -> Payload:
    tree = recorder.tree
    tree.note = note
    return recorder.payload(lambda upload, read: hdf5_writing.write_file(upload, tree, read))


def require_built(model: Any) -> None:
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} has not yet been built, so it has no weights. Call it on "
            "some data, or use `build()`."
        )


def by_stock(place: Place, save: Callable[[str], object], note: Note = None) -> Payload:
    """The plain road: stock Keras writes to a temporary folder, which serves as the snapshot."""
    folder = tempfile.TemporaryDirectory(prefix="cloudckpt-")
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(folder)
        path = os.path.join(folder.name, place.location.name)
        save(path)
        if note is not None and path.endswith(".h5"):
            with h5py.File(path, "r+") as file:
                hdf5_writing.put_note(file, note)
        size = os.path.getsize(path)
        on_failure.pop_all()

    def write(upload: Upload, _: Sequence[Block]) -> None:
        with folder:
            written = Place.of(folder.name, None)
            for info in written.walk():
                name = info.key.removeprefix(written.location.prefix)
                if name != place.location.name:  # Shards, or what a model's own `save` adds.
                    beside = place.at(place.location.parent.key + name)
                    copy_object(written.at(info.key), info, beside, sparing_pins)
            send_file(path, upload)

    return Payload((), 0, write, size)
