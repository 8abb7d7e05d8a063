"""Writing an archive's files into a folder, and never outside it."""

import contextlib
import os
import tempfile

from cloudckpt.errors import CorruptCheckpointError
from cloudckpt.location import Url, parse, stays_inside
from cloudckpt.sds.contents import Contents
from cloudckpt.stores.local import TEMPORARY_SUFFIX
from cloudckpt.transfer.prefetch import prefetched, steps


def unpack(contents: Contents, folder: Url) -> None:
    """Files are written aside, and take their names only once the checksum has passed."""
    location = parse(folder)
    if not location.is_local:
        raise ValueError(
            f"Cannot unpack into {location}: it is not on a disk. Name a local folder."
        )
    root = os.path.realpath(location.key)
    _check_target(contents, root, folders := _folders(contents))
    os.makedirs(root, exist_ok=True)
    with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", root) as aside:
        _make_folders(aside, folders)
        _download(contents, aside)
        _make_folders(root, folders)
        for name in contents.index:
            os.replace(f"{aside}/{name}", f"{root}/{name}")


def _make_folders(root: str, folders: set[str]) -> None:
    for name in sorted(folders):
        os.makedirs(f"{root}/{name}", exist_ok=True)


def _folders(contents: Contents) -> set[str]:
    """The folders that the names need. Refuses names that no folder can hold."""
    files: set[str] = set()
    folders: set[str] = set()
    for name in contents.index:
        if name in files or not stays_inside(name):
            raise _unsafe(contents, name)
        files.add(name)
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    if both := files & folders:
        raise _unsafe(contents, min(both))
    return folders


def _unsafe(contents: Contents, name: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"Refusing to unpack {contents.url}: the name {name!r} is there twice, or is no path "
        "inside a folder. Nothing was written. cloudckpt.sds.Archive can still read it."
    )


def _check_target(contents: Contents, root: str, folders: set[str]) -> None:
    paths = [root, *(f"{root}/{name}" for name in folders)]
    blocked = [
        p for p in paths if os.path.islink(p) or (os.path.exists(p) and not os.path.isdir(p))
    ]
    blocked += filter(os.path.isdir, (f"{root}/{name}" for name in contents.index))
    if blocked:
        raise ValueError(
            f"Cannot unpack into {root}: {min(blocked)!r} is in the way. Nothing was written. "
            "Move it, or choose another folder."
        )


def _download(contents: Contents, aside: str) -> None:
    index, source = contents.index, contents.checked()
    spans = steps(len(index.raw), source.size)
    with contextlib.closing(prefetched(source.fill, spans, contents.concurrency)) as views:
        view = memoryview(b"")
        for number, name in enumerate(index):
            left = index.span(number, number + 1)[1]
            with open(f"{aside}/{name}", "xb") as file:
                while left:
                    view = view or next(views)
                    count = file.write(view[:left])
                    view, left = view[count:], left - count
    source.verify()
