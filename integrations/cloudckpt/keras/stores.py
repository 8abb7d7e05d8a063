"""The store from which Keras's layers take their weights, as those arrive."""

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cloudckpt.keras import backends, internals
from cloudckpt.loaders.hdf5_layouts import Contents
from cloudckpt.loaders.stream import Stream
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import Source

_KERAS_2_LAYERS = "_layer_checkpoint_dependencies"


class _Escape(BaseException):
    """Carries a failed read past Keras, which takes any `Exception` for a layer's mismatch."""


class Unfit(Exception):
    """A layer wants more of its store than a mapping."""


class Weights(internals.WeightsStore):  # type: ignore[misc]
    def __init__(self, contents: Contents, stream: Stream, on_host: bool) -> None:
        self._contents, self._stream, self._on_host = contents, stream, on_host
        self._entries: dict[str, dict[str, None]] = defaultdict(dict)
        for name in (*contents.tensors, *contents.others, *contents.groups):
            parent, own = posixpath.split(name)
            self._entries[parent][own] = None
        self._group = ""

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _Escape(Unfit(f"a layer uses `store.{name}`, which needs a real HDF5 file"))

    def get(self, path: str) -> "Weights":
        self._group = posixpath.join(path, "vars")
        if not self.has_path(self._group) and self.has_path(_KERAS_2_LAYERS):
            self._group = self._group.replace("layers", _KERAS_2_LAYERS)
        return self

    def has_path(self, path: str) -> bool:
        return path in self._contents.groups

    def keys(self) -> Iterable[str]:
        return sorted(self._entries[self._group])

    def __len__(self) -> int:
        return len(self._entries[self._group])

    def __contains__(self, key: str) -> bool:
        parent, own = posixpath.split(f"{self._group}/{key}")
        return own in self._entries[parent]

    def __getitem__(self, key: str) -> Any:
        name = f"{self._group}/{key}"
        if name not in self._contents.tensors:
            return self._contents.others[name].copy()
        try:
            return backends.value_of(self._stream.take(name), self._on_host)
        except Exception as error:
            raise _Escape(error) from None


@contextlib.contextmanager
def streaming(
    place: Place, contents: Contents, sources: Sequence[Source], largest_range: int | None
) -> Iterator[Weights]:
    """Leaving the block checks the checksums, so damage also outranks the errors that it causes."""
    failure = None
    with backends.memory(place, largest_range) as memory:
        try:
            with Stream(contents.tensors, memory) as stream:
                yield Weights(contents, stream, memory.on_host)
        except _Escape as escape:
            raise escape.args[0] from None
        except Exception as error:
            failure = error
    if failure is None and not memory.on_host and not place.options.cufile_checksums:
        for source in sources:
            source.verify()
        return
    for source in sources:
        source.read_the_rest()
    if failure is not None:
        raise failure
