"""The `CheckpointIO`."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import cloudckpt.torch
from cloudckpt.background.saver import Capture, Saver, SaveStats
from cloudckpt.lightning import namespaces
from cloudckpt.location import Location, Url, parse
from cloudckpt.options import Options, or_default
from cloudckpt.process import PerProcess
from cloudckpt.retention.removal import remove_at
from cloudckpt.torch import ranks
from cloudckpt.torch.capture import capture
from cloudckpt.transfer.place import Place

log = logging.getLogger("cloudckpt")

_BASES = [each.in_fabric("plugins.io.checkpoint_io").CheckpointIO for each in namespaces.INSTALLED]
if TYPE_CHECKING:
    from lightning.fabric.plugins.io.checkpoint_io import CheckpointIO
else:
    CheckpointIO = _BASES[0]

# Lightning 2.4 and 2.5 always unpickle freely. The others leave it to the caller, or to torch.
STOCK_WEIGHTS_ONLY = False if (2, 4) <= namespaces.INSTALLED[0].release < (2, 6) else None

alive: "weakref.WeakValueDictionary[int, CloudCheckpointIO]" = weakref.WeakValueDictionary()
used_folders: dict[Location, Options] = {}
"""With what options plugins have used which folders, for `load_from_checkpoint`."""


def _on_cpu(storage: Any, location: str) -> Any:
    return storage


def _remove(place: Place) -> None:
    if not remove_at(place):
        log.info("Kept %s, which is pinned.", place)


class CloudCheckpointIO(CheckpointIO):
    """Saves checkpoints to a bucket or a disk while training goes on.

    Example::

        trainer = Trainer(
            plugins=[CloudCheckpointIO()], callbacks=[ModelCheckpoint("gs://bucket/run")]
        )

    Args:
        background: Copy the state and upload the copy. If false, training waits for each upload,
            and no copy is made.
        options: How to reach the store, for everything that this plugin's trainer reads or writes.
    """

    def __init__(self, background: bool = True, options: Options | None = None) -> None:
        super().__init__()
        if not isinstance(background, bool):
            raise TypeError(
                f"background must be True or False, got {type(background).__name__}. "
                "The URL goes to ModelCheckpoint, and Options go to `options=`."
            )
        self.background = background
        self.options = or_default(options)
        self._saver = PerProcess(Saver)
        self._runs = 0
        self._between_runs = False
        alive[id(self)] = self

    def __repr__(self) -> str:
        return f"CloudCheckpointIO(background={self.background}, options={self.options!r})"

    @property
    def stats(self) -> list[SaveStats]:
        """For each save that this process has made durable: `url`, `bytes`, `stall`, `durable`."""
        return list(self._saver.get().stats)

    def wait(self) -> None:
        """Block until every save is durable, and raise what failed."""
        try:
            self._saver.get().wait()
        finally:
            ranks.wait()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Url, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError(
                f"Cannot save {path} with storage_options. Pass "
                "CloudCheckpointIO(options=cloudckpt.Options(...)) instead."
            )
        self._save(Place.of(path, self.options), functools.partial(capture, checkpoint))

    def _save(self, place: Place, state: Capture) -> None:
        self._claim(place.location.parent)
        # SLURM requeues the job, and so ends it, as soon as this save returns.
        if self._defers and not place.location.name.startswith("hpc_ckpt_"):
            self._saver.get().save_later(place, state, lambda: ranks.announced(place.location))
        else:
            self._saver.get().save_now(place, state)

    def load_checkpoint(
        self,
        path: Url,
        map_location: Any = _on_cpu,
        weights_only: bool | None = STOCK_WEIGHTS_ONLY,
    ) -> dict[str, Any]:
        self._saver.get().wait(parse(path))
        checkpoint: dict[str, Any] = cloudckpt.torch.load(
            path, map_location, weights_only, options=self.options
        )
        return checkpoint

    def remove_checkpoint(self, path: Url) -> None:
        """Remove it once the save before is durable, unless that save failed or it is pinned."""
        place = Place.of(path, self.options)
        place.require_object_name()
        self._after_save(place.location, functools.partial(_remove, place), creates=False)

    def teardown(self) -> None:
        self._between_runs = True
        try:
            self.wait()
        finally:
            self._saver.get().release()

    def _after_save(self, location: Location, work: Callable[[], None], *, creates: bool) -> None:
        self._saver.get().after_save(location, work, creates=creates, background=self._defers)

    def _claim(self, folder: Location) -> None:
        folder = folder.at(folder.prefix)
        used_folders.pop(folder, None)
        used_folders[folder] = self.options

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Outside a trainer's run nothing would wait for a save, so there saves block."""
        self._runs += 1
        self._between_runs = False
        try:
            yield
        finally:
            self._runs -= 1
            self._between_runs = not self._runs

    @property
    def _defers(self) -> bool:
        return self.background and not self._between_runs


for _base in _BASES[1:]:
    _base.register(CloudCheckpointIO)
