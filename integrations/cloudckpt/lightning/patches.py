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
from cloudckpt.formats import dcp
from cloudckpt.lightning import namespaces, plugin
from cloudckpt.lightning.plugin import CloudCheckpointIO
from cloudckpt.location import Location, is_bucket_url, parse
from cloudckpt.options import Options
from cloudckpt.retention.overwrite import sparing_pins
from cloudckpt.stores.local import replace_with_link
from cloudckpt.transfer import pending
from cloudckpt.transfer.place import Place

_active: ContextVar[CloudCheckpointIO | None] = ContextVar("cloudckpt_plugin", default=None)
_SHARDED = {"fsdp": "FSDPStrategy", "model_parallel": "ModelParallelStrategy"}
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
        _patch_sharded_strategies(each)


def _patch_sharded_strategies(namespace: namespaces.Namespace) -> None:
    for name, class_name in _SHARDED.items():
        if not is_installed(f"{namespace.trainer}.strategies.{name}"):
            continue  # Lightning 2.2 has no model-parallel strategy.
        modules = [
            find(f"strategies.{name}") for find in (namespace.in_trainer, namespace.in_fabric)
        ]
        for module in modules:
            for helper in ("_distributed_checkpoint_save", "_distributed_checkpoint_load"):
                if hasattr(module, helper):
                    _patch(module, helper, _call_dcp)
            _patch(getattr(module, class_name), "load_checkpoint", _load_sharded)
        for_trainer, for_fabric = (getattr(module, class_name) for module in modules)
        _patch(for_trainer, "save_checkpoint", _save_sharded)
        _patch(for_trainer, "teardown", _teardown_sharded)
        _patch(for_fabric, "save_checkpoint", _save_sharded_fabric)
        if refusing := vars(for_fabric).get("checkpoint_io"):
            for_fabric.checkpoint_io = refusing.setter(functools.partial(_accept, refusing.fset))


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
    return _plugin_in(getattr(trainer, "strategy", None))


def _plugin_in(strategy: Any) -> CloudCheckpointIO | None:
    io = getattr(strategy, "_checkpoint_io", None)
    return io if isinstance(io, CloudCheckpointIO) else None


def _run(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    io = _plugin_of(trainer)
    token = _active.set(io)
    try:
        if io is None:
            return original(trainer, *args, **kwargs)
        _adopt(trainer, io)
        _refuse_deepspeed(trainer.strategy)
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


def _refuse_deepspeed(strategy: Any) -> None:
    if any(kind.__name__ == "DeepSpeedStrategy" for kind in type(strategy).__mro__):
        raise ValueError(
            "CloudCheckpointIO cannot serve DeepSpeedStrategy, which writes its own files. Leave "
            "the plugin out, save to a shared disk, and upload with `cloudckpt cp`."
        )


def _sharded() -> Any:
    """Imported on first use, since it brings DCP."""
    return import_module("cloudckpt.lightning.sharded")


def _call_dcp(original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    take = _sharded().redirected.get() if "cloudckpt.lightning.sharded" in sys.modules else None
    return take(state) if take else original(state, *args, **kwargs)


def _save_sharded(
    original: Any, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    io = _plugin_in(strategy)
    is_full = getattr(strategy, "_state_dict_type", "") == "full"
    if io is None or storage_options is not None:
        original(strategy, checkpoint, filepath, storage_options)
    elif is_full or not getattr(strategy, "_save_distributed_checkpoint", True):
        if strategy.is_global_zero:
            io.save_checkpoint(checkpoint, filepath)
    else:
        _sharded().save(io, strategy, filepath, functools.partial(original, strategy, checkpoint))


def _save_sharded_fabric(
    original: Any, strategy: Any, path: Any, *args: Any, **kwargs: Any
) -> None:
    if io := _plugin_in(strategy):
        _sharded().save(io, strategy, path, lambda here: original(strategy, here, *args, **kwargs))
    else:
        original(strategy, path, *args, **kwargs)


def _load_sharded(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if (io := _plugin_in(strategy)) is None:
        return original(strategy, *args, **kwargs)
    url = args[0] if args else kwargs.pop("path" if "path" in kwargs else "checkpoint_path")
    return _sharded().load(
        io, strategy, url, lambda here: original(strategy, here, *args[1:], **kwargs)
    )


def _teardown_sharded(original: Any, strategy: Any) -> None:
    try:
        if io := _plugin_in(strategy):
            io.teardown()
    finally:
        original(strategy)


def _accept(refuse: Any, strategy: Any, io: Any) -> None:
    if isinstance(io, CloudCheckpointIO):
        strategy._checkpoint_io = io
    else:
        refuse(strategy, io)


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
    if io is None:
        return original(callback, trainer)
    if is_bucket_url(folder):
        callback._fs = CloudFileSystem(io.options)
    found = original(callback, trainer)
    if is_bucket_url(folder):  # The original passes each URL through normpath, which breaks it.
        found = {os.path.join(str(folder), os.path.basename(path)) for path in found}
    return {path for path in found if _is_committed(Place.of(path, io.options))}


def _is_committed(place: Place) -> bool:
    """A sharded checkpoint's folder is there from its first shard on."""
    pending.wait(place.location)
    return bool(place.find() or place.at(place.location.prefix + dcp.COMMIT).find())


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
