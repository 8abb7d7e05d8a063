"""Copying files and folders between any two stores."""

import secrets
import time

from cloudckpt.location import Url, parse
from cloudckpt.options import Options
from cloudckpt.stores.base import ObjectInfo, ServerCopy
from cloudckpt.transfer import pending, sizing
from cloudckpt.transfer.place import Place, Progress
from cloudckpt.transfer.readahead import ReadAhead
from cloudckpt.transfer.source import open_source
from cloudckpt.transfer.tasks import parallel
from cloudckpt.transfer.upload import Upload

# A folder counts as a whole checkpoint once these are there, so they are copied last.
_COMMIT_FILES = (".metadata", "_CHECKPOINT_METADATA", "commit_success.txt", "checkpoint")
_COPY_PATIENCE = 8


def copy(
    source: Url,
    target: Url,
    target_options: Options | None = None,
    *,
    options: Options | None = None,
) -> None:
    """Copy a file or a folder. Each file appears whole or not at all.

    A folder's contents go inside `target`. A file becomes `target`, or goes inside it if that
    ends in a slash or is a folder on disk. Within one service the bytes stay on the server.
    `options` serve both sides unless `target_options` are given; what names an account or a
    server is not carried from one service to another.

    Example::

        cloudckpt.copy("gs://bucket/run/last.ckpt", "s3://archive/run/last.ckpt")
    """
    origin = Place.of(source, options)
    goal = Place.of(target, target_options or _carried_over(origin, target))
    pending.wait(origin.location)
    pending.wait(goal.location)
    if info := origin.find():
        if goal.location.is_folder_name:
            goal = _inside(goal, origin.at(origin.location.parent.key), origin.key)
        copy_object(origin, info, goal)
    else:
        _copy_folder(origin, goal)


def copy_object(origin: Place, info: ObjectInfo, goal: Place) -> None:
    goal.require_object_name()
    if _same_service(origin, goal):
        if origin.location == goal.location:
            raise ValueError(f"Cannot copy {origin} onto itself. Choose another target.")
        token, bucket = secrets.token_hex(16), origin.location.bucket
        verb = f"copy {origin} to"
        plan = goal.call(verb, lambda store: store.begin_copy(bucket, info, goal.key, token))
        if plan is not None:
            _copy_on_server(plan, goal, verb, token)
            Progress(goal, info.size).advance(info.size)
            return
    _stream(origin, info, goal)


def _carried_over(origin: Place, target: Url) -> Options:
    options = origin.options
    if origin.location.is_local or parse(target).scheme == origin.location.scheme:
        return options
    general = ("concurrency", "part_size", "retry_deadline", "progress")
    return Options(**{name: getattr(options, name) for name in general})


def _same_service(origin: Place, goal: Place) -> bool:
    ours, theirs = origin.options, goal.options
    return origin.location.scheme == goal.location.scheme and (
        origin.location.is_local
        or (ours.endpoint == theirs.endpoint and ours.client is theirs.client)
    )


def _copy_on_server(plan: ServerCopy, goal: Place, verb: str, token: str) -> None:
    try:
        parallel(
            lambda step: goal.call(verb, lambda _: step(), patience=_COPY_PATIENCE),
            plan.steps,
            goal.options.concurrency,
        )
        while goal.commit(verb, token, lambda _: plan.finish()) is False:
            time.sleep(0.05)
    except BaseException:
        if plan.abort is not None:
            goal.clean_up(plan.abort)
        raise


def _stream(origin: Place, info: ObjectInfo, goal: Place) -> None:
    # The two sides share one transfer's memory, and only the writing side reports progress.
    if not origin.location.is_local and not goal.location.is_local:
        origin, goal = (p.tuned(concurrency=-(-p.options.concurrency // 2)) for p in (origin, goal))
    source = open_source(origin.tuned(progress=None), info)
    ahead = ReadAhead(source)
    try:
        with Upload(goal, source.size) as upload:
            for view in ahead.views(0, source.size):
                upload.write(view)
    finally:
        ahead.close()


def _copy_folder(origin: Place, goal: Place) -> None:
    files = origin.walk()
    if not files:
        raise FileNotFoundError(f"Cannot copy {origin}: no file is there. Check the name.")
    targets = {info.key: _inside(goal, origin, info.key) for info in files}
    inner = (target.location for target in targets.values())
    folder = origin.location.at(origin.location.prefix)
    if _same_service(origin, goal) and any(map(folder.holds, inner)):
        raise ValueError(f"Cannot copy {origin} into itself. Choose a target outside it.")

    def one(info: ObjectInfo) -> None:
        place = origin.at(info.key)
        copy_object(place, place.stat(), targets[info.key])  # A listing lacks the checksum.

    markers = [info for info in files if info.key.rpartition("/")[2] in _COMMIT_FILES]
    data = [info for info in files if info.key.rpartition("/")[2] not in _COMMIT_FILES]
    limit = sizing.usual_part(goal.options)
    parallel(one, (info for info in data if info.size <= limit), -(-goal.options.concurrency // 2))
    for info in data:
        if info.size > limit:
            one(info)
    for info in sorted(markers, key=lambda info: -info.key.count("/")):
        one(info)


def _inside(goal: Place, origin: Place, key: str) -> Place:
    relative = key.removeprefix(origin.location.prefix)
    if goal.location.is_local and ({"", ".", ".."} & set(relative.split("/")) or "\0" in relative):
        raise ValueError(
            f"Cannot copy {origin.at(key)} into {goal}: a disk has no such name inside that "
            "folder. Nothing was copied. Copy or rename that object by itself."
        )
    target = goal.at(goal.location.prefix + relative)
    if not target.location.is_local:
        parse(str(target))  # A name on a disk need not be Unicode.
    return target
