"""Restoring a pytree: each process fetches the chunks of its own shards, and no others."""

import functools
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from cloudckpt.errors import UnknownFormatError
from cloudckpt.formats import inspection
from cloudckpt.loaders import arrays, layout, zarr_layouts
from cloudckpt.loaders.host import HostLoader
from cloudckpt.loaders.memory import HostMemory, memory_for
from cloudckpt.loaders.stream import Stream
from cloudckpt.loaders.zarr_layouts import Box
from cloudckpt.orbax import internals, trees
from cloudckpt.orbax.saved import Leaf, Saved
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import Source
from cloudckpt.transfer.tasks import parallel

log = logging.getLogger("cloudckpt")

_NAMED_IN_AN_ERROR = 20
_AS_SAVED = object()


def describe(place: Place, directory: Any) -> Any:
    with inspection.reporting(place):
        saved = Saved(place)
    tree = trees.nested((leaf.path, _metadata(leaf, directory)) for leaf in saved.leaves)
    custom, zarr3 = saved.metadata.get("custom_metadata"), bool(saved.metadata.get("use_zarr3"))
    return internals.tree_metadata(tree, custom, zarr3)


def _metadata(leaf: Leaf, directory: Any) -> Any:
    kinds = ocp.metadata
    if leaf.kind in trees.EMPTY:
        return trees.EMPTY[leaf.kind]()
    if leaf.array is None:
        return (kinds.StringMetadata if leaf.kind == trees.STRING else kinds.Metadata)(
            leaf.name, directory
        )
    shape, dtype = leaf.array.info.shape, layout.numpy_dtype(leaf.array.info.dtype)
    if leaf.kind == trees.SCALAR:
        return kinds.ScalarMetadata(leaf.name, directory, dtype=dtype)
    storage = kinds.StorageMetadata(leaf.array.chunk_shape, leaf.write_shape)
    return kinds.ArrayMetadata(leaf.name, directory, shape, leaf.sharding, dtype, storage)


def restore(place: Place, target: Any) -> Any:
    if isinstance(target, internals.TreeMetadata):
        target = target.tree
    with inspection.reporting(place):
        saved = Saved(place)
        if target is None:
            values = _load(saved, [(leaf, _AS_SAVED) for leaf in saved.leaves])
            return trees.nested(zip((leaf.path for leaf in saved.leaves), values, strict=True))
        wanted, structure = trees.flatten(target, with_empty=False)
        return jax.tree_util.tree_unflatten(structure, _load(saved, _matched(saved, wanted)))


def _matched(saved: Saved, wanted: list[tuple[trees.Path, Any]]) -> list[tuple[Leaf, Any]]:
    there = {trees.names(leaf.path): leaf for leaf in saved.leaves if leaf.kind not in trees.EMPTY}
    pairs, problems = [], []
    for path, like in wanted:
        leaf = there.pop(trees.names(path), None)
        if leaf is None:
            problems.append(f"{'/'.join(trees.names(path))}: not in the checkpoint")
        elif (have := _form(leaf, like)) != (want := _wanted_form(like)):
            problems.append(f"{'/'.join(trees.names(path))}: saved as {have}, but wanted as {want}")
        else:
            pairs.append((leaf, like))
    problems += [f"{'/'.join(names)}: only in the checkpoint" for names in there]
    if problems:
        more = len(problems) - _NAMED_IN_AN_ERROR
        lines = [*problems[:_NAMED_IN_AN_ERROR], *([f"and {more} more"] if more > 0 else [])]
        raise ValueError(
            f"Cannot restore {saved.found.place}: the tree does not match it. Make them alike, "
            "or use CloudRestore() to get what was saved.\n  " + "\n  ".join(lines)
        )
    return pairs


def _form(leaf: Leaf, like: Any) -> object:
    if leaf.array is None:
        return leaf.kind
    return leaf.array.info.shape[: -1 if trees.is_key(like) else None]


def _wanted_form(like: Any) -> object:
    if isinstance(like, str | ocp.metadata.StringMetadata):
        return trees.STRING
    if isinstance(like, int | float | complex):
        return ()
    return tuple(like.shape) if hasattr(like, "shape") else type(like).__name__


@dataclass
class _Job:
    """One leaf: the parts of it that are fetched, and the shard that each device is to have."""

    leaf: Leaf
    like: Any
    sharding: Any
    shards: dict[Any, Box]
    boxes: list[Box]


def _job(leaf: Leaf, like: Any, fitting: Any) -> _Job:
    if leaf.array is None:
        return _Job(leaf, like, None, {}, [])
    shape = leaf.array.info.shape
    if like is _AS_SAVED or isinstance(like, ocp.metadata.ArrayMetadata):
        sharding = fitting(leaf) if leaf.kind == trees.JAX else None
    elif isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        sharding = like.sharding or fitting(leaf)
    else:
        sharding = None
    if sharding is None:
        return _Job(leaf, like, None, {}, [tuple(map(range, shape))])
    indexes = sharding.addressable_devices_indices_map(shape).items()
    shards = {
        device: tuple(range(size)[axis] for size, axis in zip(shape, index, strict=True))
        for device, index in indexes
    }
    boxes = list(dict.fromkeys(shards.values()))
    axes = zip(*boxes, strict=True)
    hull = tuple(range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in axes)
    # Neighbours are fetched as one, since they may share chunks.
    return _Job(
        leaf,
        like,
        sharding,
        shards,
        [hull] if boxes and _volume([hull]) == _volume(boxes) else boxes,
    )


def _volume(boxes: Iterable[Box]) -> int:
    return sum(math.prod(map(len, box)) for box in boxes)


class _Shardings:
    """The saved sharding where this job has its devices, and otherwise one device."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._known: dict[int, Any] = {}
        self._warned = False

    def __call__(self, leaf: Leaf) -> Any:
        key = id(leaf.sharding)
        if key not in self._known:
            self._known[key] = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
            try:
                if leaf.sharding is not None:
                    self._known[key] = leaf.sharding.to_jax_sharding()
            except (ValueError, KeyError):
                if not self._warned:
                    log.warning(
                        "%s was saved from other devices, so arrays without a sharding go to one "
                        "device. Give CloudRestore a tree with shardings.",
                        self._place,
                    )
                self._warned = True
        return self._known[key]


def _load(saved: Saved, pairs: list[tuple[Leaf, Any]]) -> list[Any]:
    place, fitting = saved.found.place, _Shardings(saved.found.place)
    jobs = [_job(leaf, like, fitting) for leaf, like in pairs]
    parts = {
        f"{job.leaf.name} {n}": (job.leaf, box) for job in jobs for n, box in enumerate(job.boxes)
    }

    def locate(name: str) -> layout.Stored:
        leaf, box = parts[name]
        assert leaf.stored and leaf.array
        return zarr_layouts.of(saved.checkpoint, leaf.stored, leaf.array, box)

    # Only zarr's own sharding takes requests to locate a chunk.
    tables = any(leaf.array and leaf.array.inner for leaf, _ in pairs)
    stored = dict(
        zip(parts, parallel(locate, parts, place.options.concurrency if tables else 1), strict=True)
    )
    self_checked = all(leaf.array.codec == "crc32c" for leaf, _ in pairs if leaf.array)
    sources = arrays.sources_of(saved.found, stored, with_checksums=not self_checked)
    results: dict[int, Any] = {}
    host = HostMemory(HostLoader(connections=place.options.concurrency))
    with memory_for(place, None, host) as memory, Stream(stored, memory) as stream:
        order = {name: n for n, name in enumerate(stream.order)}
        for job in sorted(jobs, key=lambda job: order.get(f"{job.leaf.name} 0", 0)):
            names = (f"{job.leaf.name} {n}" for n in range(len(job.boxes)))
            results[id(job)] = _value(
                job, [arrays.as_numpy(stream.take(name)) for name in names], place
            )
    if not self_checked:
        parallel(Source.read_a_small_rest, sources, place.options.concurrency)
    return [results[id(job)] for job in jobs]


def _value(job: _Job, fetched: list[Any], place: Place) -> Any:
    leaf, like = job.leaf, job.like
    if leaf.kind in trees.EMPTY:
        return trees.EMPTY[leaf.kind]()
    if leaf.kind == trees.STRING:
        return leaf.text
    if leaf.array is None:
        raise UnknownFormatError(
            f"Cannot restore {leaf.name!r} of {place}: a type handler for {leaf.kind!r} wrote it. "
            "Use Orbax's PyTreeRestore with that handler."
        )
    is_described = like is _AS_SAVED or isinstance(like, ocp.metadata.ArrayMetadata)
    is_key = bool(leaf.text) if is_described else trees.is_key(like)
    if not is_key and (dtype := getattr(like, "dtype", None)) is not None:
        fetched = [array.astype(dtype, copy=False) for array in fetched]
    if job.sharding is None:
        if is_described:
            return fetched[0].item() if leaf.kind == trees.SCALAR else fetched[0]
        if isinstance(like, np.generic):
            return fetched[0][()]
        return (
            type(like)(fetched[0].item()) if isinstance(like, int | float | complex) else fetched[0]
        )
    array = _on_devices(job, fetched, getattr(like, "dtype", None) if not is_key else None)
    if not is_key:
        return array
    impl = leaf.text or jax.random.key_impl(jax.numpy.zeros((), like.dtype))
    return jax.random.wrap_key_data(array, impl=impl)


def _on_devices(job: _Job, fetched: list[Any], dtype: Any) -> Any:
    assert job.leaf.array is not None
    info, handed = job.leaf.array.info, set()

    def part(shard: Box) -> Any:
        number = 0 if len(job.boxes) == 1 else job.boxes.index(shard)
        pairs = zip(shard, job.boxes[number], strict=True)
        view = fetched[number][
            (*(slice(a.start - b.start, a.stop - b.start) for a, b in pairs), ...)
        ]
        # The CPU backend adopts the memory, and two replicas that shared it could not be donated.
        is_repeat = shard in handed
        handed.add(shard)
        return view.copy() if is_repeat and jax.default_backend() == "cpu" else view

    kind = job.sharding.memory_kind
    goals = [jax.sharding.SingleDeviceSharding(device, memory_kind=kind) for device in job.shards]
    shards = jax.device_put([part(box) for box in job.shards.values()], goals)
    if not shards:
        make = functools.partial(jax.make_array_from_single_device_arrays, info.shape, job.sharding)
        return make([], dtype=dtype or layout.numpy_dtype(info.dtype))
    # Waiting is what keeps the host's copies from piling up ahead of a slow device.
    shards = jax.block_until_ready(shards)
    return jax.make_array_from_single_device_arrays(info.shape, job.sharding, shards)
