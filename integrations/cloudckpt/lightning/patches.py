"""Where Lightning goes around a `CheckpointIO`, and every use of its private API.

Each patch is applied once, and acts only for a trainer that has our plugin. docs/lightning.md
lists them.
"""

import copy
import functools
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

import cloudckpt.torch
from cloudckpt import filesystem
from cloudckpt.extras import is_installed
from cloudckpt.filesystem import CloudFileSystem, DiskFileSystem
from cloudckpt.lightning import namespaces, plugin
from cloudckpt.lightning.plugin import CloudCheckpointIO
from cloudckpt.location import Location, is_bucket_url, parse
from cloudckpt.options import Options
from cloudckpt.retention.overwrite import sparing_pins
from cloudckpt.stores.local import replace_with_link
from cloudckpt.transfer.place import Place

_active: ContextVar[CloudCheckpointIO | None] = ContextVar("cloudckpt_plugin", default=None)
_SHARDED = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_PATCHED = "_cloudckpt_patch"


def apply() -> None:
    filesystem.register_where_missing()
    for each in namespaces.INSTALLED:
        trainer = each.in_trainer("trainer.trainer").Trainer
        callback = each.in_trainer("callbacks.model_checkpoint").ModelCheckpoint
        loggers = each.in_trainer("trainer.connectors.logger_connector.logger_connector")
        _patch(each.in_trainer("trainer.call"), "_call_and_handle_interrupt", _run)
        # Spawned processes enter here.
        for stage in ("fit", "validate", "test", "predict"):
            _patch(trainer, f"_{stage}_impl", _run)
        _patch(loggers._LoggerConnector, "on_trainer_init", _on_trainer_init)
        _patch(each.in_fabric("utilities.cloud_io"), "url_to_fs", _url_to_fs)
        _patch(each.in_trainer("trainer.connectors.checkpoint_connector"), "url_to_fs", _url_to_fs)
        _patch(each.in_trainer("core.saving"), "pl_load", _load_from_checkpoint)
        _patch(callback, "_find_last_checkpoints", _find_last_checkpoints)
        _patch(callback, "_should_remove_checkpoint", _should_remove_checkpoint)
        _patch(callback, "_link_checkpoint", _link_checkpoint)


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """The replacement gets the original as its first argument."""
    original = getattr(owner, name, None)
    if original is None:
        warnings.warn(
            f"This release of Lightning has no {owner.__name__}.{name}, so that step keeps its "
            "stock behaviour on buckets. Upgrade cloudckpt.",
            RuntimeWarning,
            stacklevel=1,
        )
    elif not hasattr(original, _PATCHED):

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(patched, _PATCHED, True)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(patched) if is_static else patched)


def _plugin_of(trainer: Any) -> CloudCheckpointIO | None:
    io = getattr(getattr(trainer, "strategy", None), "_checkpoint_io", None)
    return io if isinstance(io, CloudCheckpointIO) else None


def _run(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    io = _plugin_of(trainer)
    token = _active.set(io)
    try:
        if io is None:
            return original(trainer, *args, **kwargs)
        _adopt(trainer, io)
        _refuse_sharding(trainer)
        _patch_optional_modules(trainer)
        with io._running():
            return original(trainer, *args, **kwargs)
    finally:
        _active.reset(token)


def _on_trainer_init(original: Any, connector: Any, *args: Any, **kwargs: Any) -> None:
    original(connector, *args, **kwargs)
    if io := _plugin_of(connector.trainer):
        _adopt(connector.trainer, io)


def _adopt(trainer: Any, io: CloudCheckpointIO) -> None:
    """Callbacks and loggers chose a file system when they were made, before they had a trainer."""
    for owner in (*getattr(trainer, "callbacks", ()), *trainer.loggers, trainer):
        for name in ("dirpath", "_root_dir", "_default_root_dir"):
            folder: Any = getattr(owner, name, None)
            if is_bucket_url(folder):
                io._claim(parse(folder))
                if hasattr(owner, "_fs"):
                    owner._fs = CloudFileSystem(io.options)


def _refuse_sharding(trainer: Any) -> None:
    folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    url = next(filter(is_bucket_url, (f or trainer.default_root_dir for f in folders)), None)
    for kind in type(trainer.strategy).__mro__:
        if url and kind.__name__ in _SHARDED:
            raise ValueError(
                f"Cannot checkpoint to {url} with {kind.__name__}: it goes around the plugin, and "
                "would write to a local folder of that name. Use a path on a shared disk."
            )


def _url_to_fs(original: Any, url: str, **kwargs: Any) -> tuple[Any, str]:
    io = _active.get()
    if not is_bucket_url(url):
        try:
            found, path = original(url, **kwargs)
        except ValueError:
            parse(url)  # Says which schemes there are.
            raise
        return (DiskFileSystem() if io and type(found) is LocalFileSystem else found), path
    if io:
        return CloudFileSystem(io.options), url
    try:
        return original(url, **kwargs)  # type: ignore[no-any-return]
    except (ImportError, ValueError):
        # A callback is being made, and its credentials may be in a plugin that it has yet to meet.
        return CloudFileSystem(), url


def _find_last_checkpoints(original: Any, callback: Any, trainer: Any) -> Any:
    io = _plugin_of(trainer)
    folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer) if io else None
    if io is None or not is_bucket_url(folder):
        return original(callback, trainer)
    callback._fs = CloudFileSystem(io.options)
    # The original passes each URL through normpath, which breaks it.
    return {os.path.join(str(folder), os.path.basename(p)) for p in original(callback, trainer)}


def _should_remove_checkpoint(
    original: Any, callback: Any, trainer: Any, previous: str, current: str
) -> Any:
    """As on a disk: keep the checkpoint resumed from, and any outside the callback's folder."""
    if _plugin_of(trainer) and is_bucket_url(previous):
        old = parse(previous)
        resumed = is_bucket_url(trainer.ckpt_path) and parse(trainer.ckpt_path) == old
        if resumed or old == parse(current) or not parse(callback.dirpath).holds(old):
            return False
    return original(callback, trainer, previous, current)


def _link_checkpoint(original: Any, trainer: Any, filepath: str, linkpath: str) -> None:
    """A link to a file that is still being written would lead nowhere after a crash."""
    io = _plugin_of(trainer)
    if io is None:
        original(trainer, filepath, linkpath)
        return
    target, link = parse(filepath), parse(linkpath)

    def move_link() -> None:
        with sparing_pins(Place(link, io.options)):
            replace_with_link(link.key, target.key)

    if trainer.is_global_zero and target != link:
        io._after_save(link, move_link, creates=True)
    trainer.strategy.barrier()


def _load_from_checkpoint(original: Any, source: Any, map_location: Any = None, **rest: Any) -> Any:
    options = _options_for(source)
    if options is None:
        return original(source, map_location=map_location, **rest)
    weights_only = rest.get("weights_only", plugin.STOCK_WEIGHTS_ONLY)
    return cloudckpt.torch.load(source, map_location, weights_only, options=options)


def _options_for(source: Any) -> Options | None:
    """The options of the plugin that a class method, which has no trainer, is acting for."""
    is_path = isinstance(source, str | os.PathLike) and "://" not in str(source)
    if not is_path and not is_bucket_url(source):
        return None
    location = parse(source)
    if io := _active.get():
        return io.options
    used = list(plugin.used_folders.items())[::-1]
    holding = [entry for entry in used if entry[0].holds(location)]
    if holding:
        return max(holding, key=lambda entry: len(entry[0].key))[1]
    return None if location.is_local else _options_for_bucket(location, used)


def _options_for_bucket(location: Location, used: list[tuple[Location, Options]]) -> Options | None:
    for folder, options in used:
        if folder.at("").holds(location):
            return options
    if fsspec.registry.get(location.scheme) is not CloudFileSystem:
        return None
    claimed = {id(options) for _, options in used}
    idle = [io.options for io in list(plugin.alive.values()) if id(io.options) not in claimed]
    return idle[-1] if idle else Options()


def _patch_optional_modules(trainer: Any) -> None:
    """These write beside the checkpoints through a file system of their own choice."""
    for each in namespaces.INSTALLED:
        if cli := sys.modules.get(f"{each.trainer}.cli"):
            _patch(cli.SaveConfigCallback, "setup", _save_config)
    if is_installed("tensorboard") and any("TensorBoard" in str(type(x)) for x in trainer.loggers):
        gfile = import_module("tensorboard.compat.tensorflow_stub.io.gfile")
        _patch(gfile, "get_filesystem", functools.partial(_tensorboard_filesystem, gfile))


def _save_config(original: Any, callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    io, parser = _plugin_of(trainer), callback.parser

    def save(config: Any, path: str, **settings: Any) -> None:
        if io is None or not is_bucket_url(path):
            parser.save(config, path, **settings)
            return
        skips = {name: value for name, value in settings.items() if name.startswith("skip_")}
        with CloudFileSystem(io.options).open(path, "w", encoding="utf-8") as file:
            file.write(parser.dump(config, **skips))

    if io is not None:
        callback.parser = copy.copy(parser)
        callback.parser.save = save
    try:
        original(callback, trainer, *args, **kwargs)
    finally:
        callback.parser = parser


def _tensorboard_filesystem(gfile: Any, original: Any, filename: str | bytes) -> Any:
    io = _active.get()
    if io is None or not is_bucket_url(os.fsdecode(filename)):
        return original(filename)
    bound, ours = gfile.FSSpecFileSystem(), CloudFileSystem(io.options)
    bound._fs_path = lambda name: (ours, os.fsdecode(name))
    return bound
