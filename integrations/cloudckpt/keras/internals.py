"""Every use of Keras's private API. On a release that lacks a part, files take the plain road."""

import contextlib
import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import keras

from cloudckpt.keras import backends

_NEEDED = (
    *("_serialize_model_as_json", "_save_state", "H5IOStore", "DiskIOStore"),
    *("_model_from_config", "_load_state", "_raise_loading_failure"),
)

try:
    _lib: Any = import_module("keras.src.saving.saving_lib")
except ImportError:
    _lib = None

WeightsStore: Any = getattr(_lib, "H5IOStore", object)
"""Keras takes only stores of this class, though it uses nothing of theirs but the methods."""

_deferred: ContextVar[list[Any] | None] = ContextVar("cloudckpt_deferred", default=None)


def can_stream() -> bool:
    if all(hasattr(_lib, name) for name in _NEEDED):
        return True
    _warn("files go through a temporary folder, which is slower")
    return False


def describe(model: Any) -> dict[str, bytes]:
    """The members of a `.keras` file that come before its weights."""
    config, metadata = _lib._serialize_model_as_json(model)
    return {"metadata.json": metadata.encode(), "config.json": config.encode()}


def build(config: bytes, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    return _lib._model_from_config(config, custom_objects, compile, safe_mode)


def save_state(model: Any, store: Any, assets: str | None, skip: Iterable[object] = ()) -> None:
    folder = None if assets is None else _assets_store(assets, "w")
    with _uncopied(getattr(model, "optimizer", None)), _skipsets_cached():
        _lib._save_state(model, store, folder, "", visited_saveables=set(map(id, skip)))


def load_state(
    model: Any, store: Any, assets: str | None, skip_mismatch: bool, skip: Iterable[object] = ()
) -> None:
    failed: set[int] = set()
    errors: dict[int, object] = {}
    _lib._load_state(
        model,
        store,
        None if assets is None else _assets_store(assets, "r"),
        "",
        skip_mismatch=skip_mismatch,
        visited_saveables=set(map(id, skip)),
        failed_saveables=failed,
        error_msgs=errors,
    )
    if failed:
        _lib._raise_loading_failure(errors, warn_only=skip_mismatch)


def _assets_store(folder: str, mode: str) -> Any:
    store = _lib.DiskIOStore(folder, mode="r")  # For writing, it would make a folder of its own.
    store.mode = mode
    return store


def with_own_saving(model: Any) -> set[str]:
    """The names of the layers that decide for themselves what they save."""
    return {layer.name for layer in model._flatten_layers() if not _saves_as_stock(layer)}


def _saves_as_stock(saveable: Any) -> bool:
    return str(getattr(saveable.save_own_variables, "__module__", "")).startswith("keras.src.")


@contextlib.contextmanager
def _uncopied(optimizer: Any) -> Iterator[None]:
    """An optimizer hands its store `variable.numpy()`, a fresh copy. Let that be the variable."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    known = isinstance(optimizer, keras.Optimizer) and all(map(_saves_as_stock, (optimizer, inner)))
    variables = optimizer.variables if known else []
    for variable in variables:
        vars(variable)["numpy"] = lambda own=variable: own
    try:
        yield
    finally:
        for variable in variables:
            vars(variable).pop("numpy", None)


@contextlib.contextmanager
def _skipsets_cached() -> Iterator[None]:
    """Keras looks its cache up under a misspelt key, and so builds a dummy layer for each layer."""
    state = import_module("keras.src.backend.common.global_state")
    key = "saving_attr_skiplist_Layer"
    known = hasattr(_lib, "get_attr_skipset") and state.get_global_attribute(key) is None
    if known:
        state.set_global_attribute(key, _lib.get_attr_skipset("Layer"))
    try:
        yield
    finally:
        if known:
            state.set_global_attribute(key, None)


@contextlib.contextmanager
def initialising_last() -> Iterator[None]:
    """Variables that are made in the block get their initial values only if none is assigned.

    On JAX those cost a compilation for each shape, and more time than the download. Until then
    a variable is in the state that Keras gives it during a symbolic build.
    """
    if not _can_defer() or keras.distribution.distribution() is not None:
        yield
        return
    variables: list[Any] = []
    token = _deferred.set(variables)
    try:
        yield
    finally:
        _deferred.reset(token)
    for variable in variables:
        if variable._value is None:
            variable._deferred_initialize()
        variable._initializer = None


@functools.cache
def _can_defer() -> bool:
    """Patches JAX's variable, without effect outside `initialising_last`."""
    kind = import_module("keras.src.backend").Variable
    hooks = ("_initialize_with_initializer", "_deferred_initialize")
    uses_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
    if backends.NAME != "jax" or uses_nnx or not all(hasattr(kind, hook) for hook in hooks):
        return False
    at_once, later = (getattr(kind, hook) for hook in hooks)

    def defers(variable: Any, initializer: Any) -> bool:
        variables = _deferred.get()
        # Keras's own initializers give the same values whenever they are called.
        is_pure = type(initializer).__module__.startswith("keras.src.initializers.")
        if variables is None or not is_pure or getattr(variable, "_layout", None) is not None:
            return False
        variable._value, variable._initializer = None, initializer
        variables.append(variable)
        return True

    def initialize_with(variable: Any, initializer: Any) -> None:
        if not defers(variable, initializer):
            at_once(variable, initializer)

    def deferred_initialize(variable: Any) -> None:
        if variable._value is not None or not defers(variable, variable._initializer):
            later(variable)

    kind._initialize_with_initializer, kind._deferred_initialize = (
        initialize_with,
        deferred_initialize,
    )
    return True


def ask_to_overwrite(url: str) -> bool:
    return bool(import_module("keras.src.utils.io_utils").ask_to_proceed_with_overwrite(url))


def say(text: str) -> None:
    import_module("keras.src.utils.io_utils").print_msg(text)


def start_at(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


def lower_is_better(callback: Any) -> bool:
    if callback.monitor_op is None:
        callback._set_monitor_op()
    return bool(callback.monitor_op(0.0, 1.0))


class Batches:
    """The input of the `fit` that is calling. Keras shows callbacks nothing of it."""

    def __init__(self) -> None:
        frame: Any = sys._getframe()
        while frame and not hasattr(frame.f_locals.get("epoch_iterator"), "_enumerate_iterator"):
            frame = frame.f_back
        self._iterator: Any = frame.f_locals["epoch_iterator"] if frame else None

    @property
    def shuffling(self) -> int | None:
        """The count from which Keras derives the order of arrays, in the releases that do."""
        count = getattr(getattr(self._iterator, "data_adapter", None), "_epoch", None)
        return count if isinstance(count, int) else None

    def shuffle_from(self, count: int | None) -> None:
        if count is not None and self.shuffling is not None:
            self._iterator.data_adapter._epoch = count

    def skip(self, model: Any, count: int, then: Callable[[], None]) -> bool:
        """Have the next epoch pass over its first batches. False if that is not possible."""
        iterator = self._iterator
        if iterator is None:
            _warn("the interrupted epoch starts again from its first batch")
            return False
        stock = iterator._enumerate_iterator

        def skipping() -> Iterator[Any]:
            del iterator._enumerate_iterator
            for step, *rest in stock():
                if step < count:
                    for _ in itertools.islice(rest[-1], self._items_a_step()):
                        pass
                    then()
                else:
                    yield (step, *rest)

        if backends.NAME == "jax":
            _let_one_step_find_no_data(model)
        iterator._enumerate_iterator = skipping
        return True

    def _items_a_step(self) -> int:
        takes = inspect.signature(self._iterator.data_adapter.get_jax_iterator).parameters
        stacked = backends.NAME == "jax" and "super_batch" in takes
        return 1 if stacked else int(self._iterator.steps_per_execution)


def _let_one_step_find_no_data(model: Any) -> None:
    """JAX's `fit` breaks on an epoch without a step, as one is whose batches were all done."""
    stock = model.train_function

    def step(state: Any, data: Any) -> Any:
        model.train_function = stock
        try:
            return stock(state, data)
        except StopIteration:
            return {}, state

    model.train_function = step


def _warn(consequence: str) -> None:
    warnings.warn(
        f"With Keras {keras.__version__}, {consequence}. Upgrade cloudckpt.",
        RuntimeWarning,
        stacklevel=1,
    )
