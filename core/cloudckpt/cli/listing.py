"""`ls` and `latest`."""

import cloudckpt
from cloudckpt.cli import checkpoints, output, units
from cloudckpt.cli.flags import Folder, Json
from cloudckpt.cli.output import Line, Styled
from cloudckpt.formats.inspection import CheckpointInfo
from cloudckpt.location import parse
from cloudckpt.options import Options

_HEADER = ("STEP", "FORMAT", "SIZE", "AGE", "PINNED", "COMPLETE", "NAME")


def ls(url: Folder, json: Json = False, *, options: Options) -> None:
    """List the checkpoints in a folder, oldest first."""
    found = cloudckpt.list_checkpoints(url, options=options)
    if json:
        output.as_json([checkpoints.record(info) for info in found])
    elif found:
        output.show(output.table((_row(url, info) for info in found), _HEADER, right={0, 2, 3}))
    else:
        output.remark(f"There are no checkpoints in {parse(url)}.")


def latest(url: Folder, json: Json = False, *, options: Options) -> None:
    """Print the URL of the newest complete checkpoint."""
    info = cloudckpt.latest(url, options=options)
    if info is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {parse(url)}.")
    if json:
        output.as_json(checkpoints.record(info))
    else:
        output.say(info.url)


def _row(folder: str, info: CheckpointInfo) -> Line:
    return [
        checkpoints.step(info),
        info.format,
        units.size(info.size),
        units.age(info.modified),
        Styled("yes", "cyan") if info.pinned else "no",
        checkpoints.completeness(info),
        checkpoints.name_in(folder, info.url),
    ]
