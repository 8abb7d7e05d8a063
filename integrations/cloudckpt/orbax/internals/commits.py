"""How a step is committed: by a rename on a disk, and by a marker in a bucket."""

import asyncio
import json
import time
from typing import Any

from orbax.checkpoint._src.path import atomicity

from cloudckpt.formats import orbax
from cloudckpt.orbax import runs
from cloudckpt.retention import markers, steps
from cloudckpt.stores import local


class _Commit:
    _tmp_path: Any
    _final_path: Any
    _checkpoint_metadata_store: Any
    """Only a step has one. Its items are committed by this class as well."""

    @classmethod
    async def validate_final(cls, final_path: Any) -> None:
        if not steps.is_usable(runs.place_of(final_path)):
            raise atomicity.ValidationError(f"{final_path} is not a finished step.")

    async def finalize(self) -> None:
        self._write_pin(inherited_only=False)
        await super().finalize()  # type: ignore[misc]
        final = runs.place_of(self._final_path)
        runs.pins_to_write.pop(final.location, None)
        if final.location.is_local:
            local.sync_top(final.key)  # Orbax syncs nothing, and an older step may go next.

    def _write_pin(self, *, inherited_only: bool) -> None:
        pin = runs.pins_to_write.get(runs.place_of(self._final_path).location)
        if pin and (pin.inherited or not inherited_only):
            markers.write(steps.pin_of(runs.place_of(self._tmp_path)), pin.note)


class Renamed(_Commit, atomicity.AtomicRenameTemporaryPath):  # type: ignore[misc]
    async def create(self) -> Any:
        path = await super().create()
        self._write_pin(inherited_only=True)
        return path


class InPlace(_Commit, atomicity.CommitFileTemporaryPath):  # type: ignore[misc]
    async def create(self) -> Any:
        """The step's metadata comes before any data, so what a crash leaves says what it is."""
        place, store = runs.place_of(self._tmp_path), self._checkpoint_metadata_store
        if place.location.is_local:
            await super().create()
            if store:
                await asyncio.to_thread(store.wait_until_finished)
        elif store:
            metadata = {"init_timestamp_nsecs": time.time_ns(), orbax.COMMIT_TIME: None}
            file = place.at(place.location.prefix + orbax.STEP_METADATA)
            markers.write(file, json.dumps(metadata).encode())
        self._write_pin(inherited_only=True)
        return self._tmp_path
