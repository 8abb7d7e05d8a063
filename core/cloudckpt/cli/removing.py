"""`rm` and `prune`."""

import sys
from datetime import timedelta
from typing import Annotated

import typer

import cloudckpt
from cloudckpt.cli import checkpoints, output, units
from cloudckpt.cli.exits import Code, Failure
from cloudckpt.cli.flags import Checkpoint, Folder, Json
from cloudckpt.cli.output import Line, Piece, Styled
from cloudckpt.formats.inspection import CheckpointInfo
from cloudckpt.location import parse
from cloudckpt.options import Options
from cloudckpt.retention import pruning

_HEADER = ("PLAN", "STEP", "SIZE", "AGE", "NAME", "WHY")


def rm(url: Checkpoint, json: Json = False, *, options: Options) -> None:
    """Remove one checkpoint, unless it is pinned."""
    checkpoints.require_existing("remove", url, options)
    name = str(parse(url))
    if not cloudckpt.remove(url, options=options):
        raise Failure(Code.PINNED, f"Cannot remove {name}: it is pinned. Unpin it first.")
    if json:
        output.as_json({"url": name, "removed": True})
    else:
        output.say(f"Removed {name}")


def prune(
    url: Folder,
    keep_last: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep the newest N.")
    ] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep steps that are multiples of N.")
    ] = None,
    older_than: Annotated[
        timedelta | None,
        typer.Option(
            parser=units.parse_duration, metavar="AGE", help="Keep what is younger, such as 7d."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    json: Json = False,
    *,
    options: Options,
) -> None:
    """Remove the checkpoints that no rule keeps. Shows its plan, and asks.

    Pinned ones, the newest complete one and those still being written always stay.
    """
    if keep_last is None and keep_every is None and older_than is None:
        raise Failure(Code.USAGE, "Give a rule: --keep-last, --keep-every or --older-than.")
    plan = pruning.plan(url, keep_last, keep_every, older_than, options)
    acts = not dry_run and bool(plan.remove or plan.leftovers)
    if not json or (acts and not yes):
        output.show(_plan_lines(url, plan), sys.stderr if json else sys.stdout)
    if acts and not yes and not output.confirm(f"Remove {_extent(plan)}?"):
        raise Failure(Code.NOT_CONFIRMED, "Nothing was removed. Answer y, or pass --yes.")
    removed = plan.execute() if acts else []
    if acts:
        _warn_of_survivors(plan, removed)
    if json:
        output.as_json(_record(url, plan, removed, dry_run))
    elif acts:
        output.say(f"Removed {checkpoints.summary(removed)}.")
    else:
        output.say(f"Would remove {_extent(plan)}." if _extent(plan) else "Nothing to remove.")


def _extent(plan: pruning.Plan) -> str:
    parts = [checkpoints.summary(plan.remove)] if plan.remove else []
    if plan.leftovers:
        parts.append(f"what is left of {units.counted(len(plan.leftovers), 'earlier removal')}")
    return " and ".join(parts)


def _plan_lines(folder: str, plan: pruning.Plan) -> list[Line]:
    remove = Styled("remove", "red")
    entries: list[tuple[CheckpointInfo, Piece, str]] = []
    entries += [(info, remove, "") for info in plan.remove]
    entries += [(info, Styled("keep", "green"), reason) for info, reason in plan.keep]
    entries.sort(key=lambda entry: (entry[0].step is None, entry[0].step, entry[0].modified))
    rows: list[Line] = [
        [remove, "-", "-", "-", checkpoints.name_in(folder, url), "its removal was interrupted"]
        for url in plan.leftovers
    ]
    for info, action, reason in entries:
        facts = [checkpoints.step(info), units.size(info.size), units.age(info.modified)]
        rows.append([action, *facts, checkpoints.name_in(folder, info.url), reason])
    return output.table(rows, _HEADER, right={1, 2, 3}) if rows else []


def _warn_of_survivors(plan: pruning.Plan, removed: list[CheckpointInfo]) -> None:
    gone = {info.url for info in removed}
    for info in plan.remove:
        if info.url not in gone:
            output.warning(f"Kept {info.url}: it was pinned or changed after the plan was made.")


def _record(
    url: str, plan: pruning.Plan, removed: list[CheckpointInfo], dry_run: bool
) -> dict[str, object]:
    return {
        "url": str(parse(url)),
        "dry_run": dry_run,
        "remove": [checkpoints.record(info) for info in plan.remove],
        "keep": [checkpoints.record(info) | {"reason": reason} for info, reason in plan.keep],
        "leftovers": plan.leftovers,
        "removed": [info.url for info in removed],
    }
