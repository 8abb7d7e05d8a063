"""A folder's files by their relative names, listed as little as possible."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from cloudckpt.formats.base import Malformed, OverLimit
from cloudckpt.stores.base import ObjectInfo
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import Source, open_source
from cloudckpt.transfer.tasks import parallel

T = TypeVar("T")
R = TypeVar("R")

_PAGES_TO_RECOGNISE = 5


class Folder:
    """Names that come from a file are only ever looked up here, so none can lead outside."""

    def __init__(self, place: Place, *, whole_top: bool = False) -> None:
        self.place = place
        self._page_limit = None if whole_top else _PAGES_TO_RECOGNISE
        self.name = place.location.name
        self._prefix = place.location.prefix
        self._sources: dict[str, Source] = {}

    @property
    def top_files(self) -> dict[str, ObjectInfo]:
        """Without `whole_top`, only a huge folder's first few thousand entries are looked at."""
        return self._top[0]

    @property
    def top_folders(self) -> list[str]:
        return self._top[1]

    @functools.cached_property
    def files(self) -> dict[str, ObjectInfo]:
        return (
            self._all_at_once if self._all_at_once is not None else self._named(self.place.walk())
        )

    def child(self, name: str) -> "Folder":
        child = Folder(self.place.at(self._prefix + name))
        known = vars(self).get("files", self._all_at_once)
        if known is not None:
            inside = (info for key, info in known.items() if key.startswith(f"{name}/"))
            child._all_at_once = child._named(inside)
        return child

    def open(self, name: str) -> Source:
        if name not in self._sources:
            info = self.top_files.get(name) or self.files.get(name)
            if info is None:
                raise Malformed(f"{name!r} is missing")
            self._sources[name] = open_source(self.place.at(info.key).tuned(progress=None), info)
        return self._sources[name]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return parallel(
            function, items, 1 if self.place.location.is_local else self.place.options.concurrency
        )

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OverLimit:
            raise
        except Malformed as error:
            raise Malformed(f"in {name!r}, {error}") from None

    @functools.cached_property
    def _all_at_once(self) -> dict[str, ObjectInfo] | None:
        """Most checkpoints fit on one page, which then answers everything."""
        if self.place.location.is_local:
            return None
        page = next(self.place.pages(recursive=True))
        return None if page.next else self._named(page.objects)

    @functools.cached_property
    def _top(self) -> tuple[dict[str, ObjectInfo], list[str]]:
        if (known := self._all_at_once) is not None:
            folders = {name.partition("/")[0] for name in known if "/" in name}
            return {name: info for name, info in known.items() if "/" not in name}, sorted(folders)
        pages = list(itertools.islice(self.place.pages(), self._page_limit))
        keys = {key for page in pages for key in page.folders}
        names = sorted(key.removeprefix(self._prefix).removesuffix("/") for key in keys)
        return self._named(info for page in pages for info in page.objects), names

    def _named(self, infos: Iterable[ObjectInfo]) -> dict[str, ObjectInfo]:
        return {i.key.removeprefix(self._prefix): i for i in infos if not i.key.endswith("/")}
