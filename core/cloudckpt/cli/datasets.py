"""`sds pack`, `sds ls` and `sds unpack`."""

from typing import Annotated

import typer

from cloudckpt.cli import output
from cloudckpt.cli.flags import Json
from cloudckpt.cli.progress import metered
from cloudckpt.cli.summary import Summary
from cloudckpt.options import Options
from cloudckpt.sds import packing, unpacking
from cloudckpt.sds.contents import Contents
from cloudckpt.transfer.place import Place

Archive = Annotated[str, typer.Argument(metavar="URL", help="An SDS archive.")]
Folder = Annotated[str, typer.Argument(metavar="FOLDER", help="A folder on disk.")]


def pack(
    folder: Folder,
    url: Archive,
    only_extensions: Annotated[
        list[str] | None, typer.Option(metavar="EXT,EXT", help="Take only these files.")
    ] = None,
    exclude_extensions: Annotated[
        list[str] | None, typer.Option(metavar="EXT,EXT", help="Leave these files out.")
    ] = None,
    json: Json = False,
    *,
    options: Options,
) -> None:
    """Stream a folder into an archive."""
    summary = Summary(folder, url, json)
    only, exclude = (
        ",".join(given).replace(",", " ").split() if given else None
        for given in (only_extensions, exclude_extensions)
    )
    with metered(options) as meter:
        files, size = packing.write(folder, Place.of(url, meter.options), only, exclude)
    summary.show("Packed", files, "file", size)


def ls(url: Archive, json: Json = False, *, options: Options) -> None:
    """List an archive's files, with their sizes in bytes."""
    index = Contents(Place.of(url, options)).index
    files = ((name, index.span(number, number + 1)[1]) for number, name in enumerate(index))
    if json:
        output.as_json([{"name": name, "size": size} for name, size in files])
    else:
        output.show([f"{size:12}  ", name] for name, size in files)


def unpack(url: Archive, folder: Folder, json: Json = False, *, options: Options) -> None:
    """Write an archive's files into a folder, in place of any that have their names."""
    summary = Summary(url, folder, json)
    with metered(options) as meter:
        contents = Contents(Place.of(url, meter.options))
        unpacking.unpack(contents, folder)
    files = len(contents.index)
    size = contents.index.span(0, files)[1]
    summary.show("Unpacked", files, "file", size)
