"""An fsspec file system over our stores, for frameworks that look around through fsspec."""

import contextlib
import io
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import known_implementations, registry

from cloudckpt import streams
from cloudckpt.errors import CheckpointError
from cloudckpt.extras import is_installed
from cloudckpt.formats.names import is_pin
from cloudckpt.location import SCHEMES, Location, parse
from cloudckpt.options import Options
from cloudckpt.stores.base import ObjectInfo
from cloudckpt.transfer import pending
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.writer import Writer

# Buckets have no empty folders, but callers expect to find the ones that they have just made.
_made_folders: set[Location] = set()


class CloudFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Paths are whole URLs. Nothing is cached, and a denial is never taken for "missing"."""

    protocol: str | tuple[str, ...] = tuple(SCHEMES)
    cachable = False

    def __init__(self, options: Options | None = None, **_: Any) -> None:
        super().__init__()
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return CloudFileSystem, (self._options,)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(item) for item in path]
        return str(parse(path)).rstrip("/")

    @property
    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Each file commits by itself. Lightning ignores a PermissionError raised in here."""
        try:
            yield
        except PermissionError as error:
            raise CheckpointError(str(error)) from None

    def unstrip_protocol(self, name: str) -> str:
        return name

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        place = self._place(path)
        pending.wait(place.location)
        if found := place.find():
            return _file_entry(place, found)
        if self.isdir(path):
            return _folder_entry(place)
        raise place.absence()

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        place = self._place(path)
        pending.wait(place.location)
        entries = []
        for page in place.pages():
            files = (info for info in page.objects if not info.key.endswith("/"))
            entries += [_file_entry(place.at(info.key), info) for info in files]
            entries += [_folder_entry(place.at(key)) for key in page.folders]
        if not entries and (own := self.info(path))["type"] == "file":
            entries = [own]
        return entries if detail else [entry["name"] for entry in entries]

    def exists(self, path: str, **_: Any) -> bool:
        return self.isfile(path) or self.isdir(path)

    def isfile(self, path: str) -> bool:
        """A save that is still under way counts, and does not have to be waited for."""
        place = self._place(path)
        outlook = pending.outlook(place.location)
        return place.find() is not None if outlook is None else outlook

    def isdir(self, path: str) -> bool:
        place = self._place(path)
        folder = place.location.at(place.location.prefix)
        return (
            any(folder.holds(made) for made in list(_made_folders))
            or any(change.creates for change in pending.changes(folder))
            or place.is_folder()
            or not place.key
        )

    def modified(self, path: str) -> datetime:
        """A folder's is that of its newest file."""
        info = self.info(path)
        inside = [info] if "mtime" in info else self.ls(path)
        times = (
            entry["mtime"]
            for entry in inside
            if "mtime" in entry and not is_pin(entry["name"].rpartition("/")[2])
        )
        return datetime.fromtimestamp(info.get("mtime") or max(times, default=time.time()), UTC)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        location = parse(path)
        _made_folders.add(location.at(location.prefix))

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        self.makedirs(path)

    def rm_file(self, path: str) -> None:
        place = self._place(path)
        pending.wait(place.location)
        place.delete()

    def rm(self, path: str | list[str], recursive: bool = False, maxdepth: None = None) -> None:
        """Names are literal, so unlike fsspec's own this never expands a pattern."""
        for url in path if isinstance(path, list) else [path]:
            place = self._place(url)
            pending.wait(place.location)
            inside = place.walk() if recursive else []
            for key in [info.key for info in inside] or [place.key]:
                place.at(key).delete()

    def open(self, path: str, mode: str = "rb", *_: Any, **settings: Any) -> Any:
        if "b" in mode:
            return self._open(path, mode)
        text = {
            name: settings[name] for name in ("encoding", "errors", "newline") if name in settings
        }
        file = self._open(path, mode.replace("t", "") + "b")
        return (Text if isinstance(file, Writer) else io.TextIOWrapper)(file, **text)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if mode != "ab":
            return streams.open(path, mode, options=self._options)  # type: ignore[call-overload]
        # An object cannot grow, so appending writes it anew.
        before = self.cat_file(path) if self.isfile(path) else b""
        writer = streams.open(path, "wb", options=self._options)
        writer.write(before)
        return writer

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        with streams.open(path, options=self._options) as file:
            first, last, _step = slice(start, end).indices(file.seek(0, io.SEEK_END))
            file.seek(first)
            return file.read(max(last - first, 0))

    def _place(self, path: str) -> Place:
        return Place.of(path, self._options)


class DiskFileSystem(LocalFileSystem):  # type: ignore[misc]
    """The stock local file system, except that a save which is under way counts as existing."""

    def exists(self, path: str, **kwargs: Any) -> bool:
        outlook = pending.outlook(parse(path)) if path else None
        return bool(super().exists(path, **kwargs)) if outlook is None else outlook


class Text(io.TextIOWrapper):
    """Like the writer beneath it, it discards on an exception, or if it is never closed."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if kind is not None:
            self._writer.abort()
        self.close()

    def __del__(self) -> None:
        self._writer.drop()

    @property
    def _writer(self) -> Writer:
        assert isinstance(self.buffer, Writer)
        return self.buffer


def register_where_missing() -> None:
    """Serve the schemes that no installed file system serves. gcsfs and the like are left alone."""
    for scheme in SCHEMES:
        module = known_implementations.get(scheme, {}).get("class", "").partition(".")[0]
        if scheme not in registry and not is_installed(module):
            fsspec.register_implementation(scheme, CloudFileSystem, clobber=True)


def _file_entry(place: Place, info: ObjectInfo) -> dict[str, Any]:
    return {"name": str(place), "size": info.size, "type": "file", "mtime": info.modified}


def _folder_entry(place: Place) -> dict[str, Any]:
    return {"name": str(place).rstrip("/"), "size": 0, "type": "directory"}
