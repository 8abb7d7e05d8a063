"""A pytree in Orbax's layout: one file of chunks from each process, and an index over them all.

Each process works out the same plan from the shardings alone, so they need not talk.
"""

import base64
import collections
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from cloudckpt import _jax
from cloudckpt.background.saver import Payload
from cloudckpt.background.snapshot import Block, on_host
from cloudckpt.errors import CheckpointError
from cloudckpt.formats import ocdbt, ocdbt_writing, orbax
from cloudckpt.formats.ocdbt import Value
from cloudckpt.formats.zarr_writing import Grid, Shape
from cloudckpt.loaders import layout
from cloudckpt.orbax import internals, trees
from cloudckpt.retention import markers
from cloudckpt.transfer import buffers
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.tasks import Tasks, parallel
from cloudckpt.transfer.upload import Upload

_grid = functools.lru_cache(1024)(Grid)


@dataclass
class _Leaf:
    path: trees.Path
    kind: str
    grid: Grid | None = None
    writers: dict[Shape, int] = field(default_factory=dict)
    """The process that writes each shard, by the shard's origin."""
    sharding: Any = None
    text: str | None = None
    """A string's value, or the implementation of a PRNG key."""

    @property
    def name(self) -> str:
        return ".".join(trees.names(self.path))


class Plan:
    def __init__(self, place: Place, tree: Any, processes: Any) -> None:
        self._place = place
        self._own = int(ocp.multihost.process_index())
        self._primary = self._own if processes.primary_host is None else processes.primary_host
        self.leads, self.cancelled = self._own == self._primary, False
        self._alone = len(processes.active_processes or range(jax.process_count())) == 1
        self._loads: collections.Counter[int] = collections.Counter()
        self._blocks: list[Block] = []
        self._grids: list[Grid] = []
        self._manifest = b""
        leaves, _ = trees.flatten(tree, with_empty=True)
        if not leaves[0][0]:
            raise ValueError(
                f"Cannot save {type(tree).__name__} to {place}: Orbax needs a tree with at least "
                "one leaf. Put it in a dict."
            )
        self._leaves = [self._leaf(path, value) for path, value in leaves]
        name, count = collections.Counter(leaf.name for leaf in self._leaves).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"Cannot save to {place}: Orbax joins keys with dots, and two leaves would be "
                f"named {name!r}. Rename one."
            )
        self.data_file = self._file(_data_name(self._own))

    def payload(self, ready: Callable[[], object]) -> Payload:
        """Nothing is written before `ready` returns."""
        blocks, self._blocks = self._blocks, []

        def write(upload: Upload, copies: Sequence[Block]) -> None:
            ready()
            with Tasks(1) as beside:
                if self.leads:
                    beside.submit(self._write_index)
                for grid, block in zip(self._grids, copies, strict=True):
                    if self.cancelled:
                        raise CheckpointError(f"The save of {self._place} was cancelled.")
                    grid.write(upload, on_host(block))

        return Payload(blocks, 0, write, self._loads[self._own] - sum(map(len, blocks)))

    def commit(self) -> None:
        """The manifest makes the tree whole, so it waits until every process's file is there."""
        sizes = {info.key: info.size for info in self._place.walk()}
        for process, size in self._loads.items():
            file = self._file(_data_name(process))
            if size and sizes.get(file.key) != size:
                raise CheckpointError(
                    f"Cannot commit {self._place}: {file} should have {size:,} bytes, and has "
                    f"{sizes.get(file.key, 0):,}. Every process has to save the same tree."
                )
        markers.write(self._file(ocdbt.MANIFEST), self._manifest)

    def _leaf(self, path: trees.Path, value: Any) -> _Leaf:
        if isinstance(value, jax.Array):
            return self._jax_leaf(path, value)
        if isinstance(value, str):
            return _Leaf(path, trees.STRING, text=value)
        if kind := trees.empty_kind(value):
            return _Leaf(path, kind)
        is_scalar = isinstance(value, int | float | complex | np.generic)
        array = np.asarray(value) if is_scalar or hasattr(value, "__array__") else None
        if array is None or not layout.is_numeric(array.dtype.name):
            what = type(value).__name__ if array is None else f"an array of {array.dtype}"
            raise TypeError(
                f"Cannot save {'/'.join(trees.names(path))!r} to {self._place}: it is {what}. "
                "Leaves can be arrays of numbers, scalars, strings and PRNG keys."
            )
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        grid = _grid(array.shape, array.shape, array.dtype)
        leaf = _Leaf(path, trees.SCALAR if is_scalar else trees.NUMPY, grid)
        if self._assign(leaf, (0,) * array.ndim, [self._primary]):
            self._blocks.append(buffers.of_array(array))
        return leaf

    def _jax_leaf(self, path: trees.Path, array: Any) -> _Leaf:
        if array.is_fully_addressable and not self._alone:
            raise ValueError(
                f"Cannot save {'/'.join(trees.names(path))!r} to {self._place}: each process has "
                "an array of its own there. Put it on a mesh of all processes, or make it NumPy."
            )
        sharding, impl = array.sharding, None
        if trees.is_key(array):
            impl, array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        grid = _grid(array.shape, array.sharding.shard_shape(array.shape), array.dtype)
        leaf = _Leaf(path, trees.JAX, grid, sharding=sharding, text=impl)
        local = {_origin(shard.index): shard for shard in array.addressable_shards}
        for origin, holders in _holders(array.sharding, array.shape).items():
            if self._assign(leaf, origin, holders):
                self._blocks.append(_jax.block_of(local[origin].data))
        return leaf

    def _assign(self, leaf: _Leaf, origin: Shape, holders: Sequence[int]) -> bool:
        """A replica is written by whichever holder has the least to do. True if that is us."""
        assert leaf.grid is not None
        writer = leaf.writers[origin] = min(holders, key=self._loads.__getitem__)
        self._loads[writer] += leaf.grid.shard_bytes
        if writer == self._own:
            self._grids.append(leaf.grid)
        return writer == self._own

    def _write_index(self) -> None:
        values: dict[str, Value] = {}
        ends: collections.Counter[int] = collections.Counter()
        for leaf in self._leaves:
            if (grid := leaf.grid) is None:
                continue
            metadata, name, size = grid.metadata(), leaf.name, grid.chunk_bytes
            values[f"{name}/zarr.json"] = Value(None, 0, len(metadata), metadata)
            for origin, writer in leaf.writers.items():
                for key in grid.keys(origin):
                    values[f"{name}/{key}"] = Value(_data_name(writer), ends[writer], size)
                    ends[writer] += size
        described = _describe(self._leaves)
        texts = {name: json.dumps(content).encode() for name, content in described.items()}
        texts_sum = trees.sum_of_texts((leaf.name, leaf.text) for leaf in self._leaves)
        values[trees.TEXTS_SUM] = Value(None, 0, len(texts_sum), texts_sum)
        nodes, self._manifest = ocdbt_writing.index(values)
        files = {ocdbt_writing.NODES: nodes, **texts}
        parallel(lambda name: markers.write(self._file(name), files[name]), files, len(files))

    def _file(self, name: str) -> Place:
        return self._place.at(self._place.location.prefix + name)


def _data_name(process: int) -> str:
    return f"ocdbt.process_{process}/d/chunks"


def _origin(index: tuple[slice, ...]) -> Shape:
    return tuple(axis.start or 0 for axis in index)


@functools.lru_cache(1024)
def _holders(sharding: Any, shape: Shape) -> dict[Shape, list[int]]:
    found = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        found[_origin(index)].add(internals.process_of(device))
    return {origin: sorted(found[origin]) for origin in sorted(found)}


def _describe(leaves: list[_Leaf]) -> dict[str, Any]:
    """Orbax's JSON files, by name."""
    entries, shardings, arrays = {}, {}, []
    sharding_text = functools.cache(internals.sharding_text)
    for leaf in leaves:
        value: dict[str, Any] = {
            "value_type": leaf.kind,
            "skip_deserialize": leaf.kind in trees.EMPTY,
        }
        entries[str(trees.names(leaf.path))] = {
            "key_metadata": [{"key": name, "key_type": kind} for name, kind in leaf.path],
            "value_metadata": value,
        }
        if leaf.kind == trees.JAX and leaf.grid:
            value["write_shape"] = leaf.grid.shard
            if text := sharding_text(leaf.sharding):
                shardings[base64.urlsafe_b64encode(leaf.name.encode()).decode()] = text
            own = {
                "param_name": leaf.name,
                "write_shape": leaf.grid.shard,
                "chunk_shape": leaf.grid.chunk,
            }
            extra = {trees.KEY_IMPL: leaf.text} if leaf.text else None
            arrays.append({"array_metadata": {**own, "ext_metadata": extra}})
    optional = {
        trees.SHARDINGS: shardings,
        trees.STRINGS: {leaf.name: leaf.text for leaf in leaves if leaf.kind == trees.STRING},
        f"{trees.ARRAYS}process_0": arrays and {"array_metadatas": arrays},
    }
    tree = {
        "tree_metadata": entries,
        "use_ocdbt": True,
        "use_zarr3": True,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    return {orbax.TREE_METADATA: tree, **{name: each for name, each in optional.items() if each}}
