"""`cp`."""

import time
from typing import Annotated

import typer

import cloudckpt
from cloudckpt.cli import output, units
from cloudckpt.cli.flags import Json
from cloudckpt.cli.progress import metered
from cloudckpt.location import parse
from cloudckpt.options import Options


def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A file or a folder.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Its new name, in any store.")],
    json: Json = False,
    *,
    options: Options,
) -> None:
    """Copy a file or a folder between any two stores.

    A folder's contents go inside TARGET. So does a file, if TARGET ends in a slash.
    """
    started = time.perf_counter()
    with metered(options) as meter:
        cloudckpt.copy(source, target, options=meter.options)
    seconds = time.perf_counter() - started
    files, size = len(meter.done), sum(meter.done.values())
    source, target = str(parse(source)), str(parse(target))
    if json:
        result = {"source": source, "target": target, "files": files, "bytes": size}
        output.as_json(result | {"seconds": round(seconds, 3)})
    else:
        amount = f"{units.counted(files, 'file')}, {units.size(size)}"
        output.say(f"Copied {amount}, to {target} in {seconds:.1f} s.")
