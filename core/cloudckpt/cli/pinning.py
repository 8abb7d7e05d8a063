"""`pin` and `unpin`."""

from typing import Annotated

import typer

import cloudckpt
from cloudckpt.cli import checkpoints, output
from cloudckpt.cli.flags import Checkpoint, Json
from cloudckpt.location import parse
from cloudckpt.options import Options


def pin(
    url: Checkpoint,
    note: Annotated[str, typer.Option("--note", metavar="TEXT", help="Why it is kept.")] = "1",
    json: Json = False,
    *,
    options: Options,
) -> None:
    """Protect a checkpoint from removal, even by a run in progress."""
    cloudckpt.pin(url, note, options=options)
    if json:
        output.as_json({"url": str(parse(url)), "pinned": True, "note": note})
    else:
        output.say(f"Pinned {parse(url)}")


def unpin(url: Checkpoint, json: Json = False, *, options: Options) -> None:
    """Let a checkpoint be removed again."""
    was_pinned = cloudckpt.is_pinned(url, options=options)
    if was_pinned:
        cloudckpt.unpin(url, options=options)
    else:
        checkpoints.require_existing("unpin", url, options)
    if json:
        output.as_json({"url": str(parse(url)), "pinned": False, "was_pinned": was_pinned})
    else:
        output.say(f"Unpinned {parse(url)}" if was_pinned else f"{parse(url)} was not pinned.")
