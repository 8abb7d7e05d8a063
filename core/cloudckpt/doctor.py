"""Trying, with small probe objects, everything that checkpointing will ask of a store."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from cloudckpt.errors import CheckpointError
from cloudckpt.location import Url
from cloudckpt.options import Options
from cloudckpt.stores.base import Multipart, Part, Store
from cloudckpt.stores.unfinished import Unfinished, UnfinishedPage
from cloudckpt.transfer import buffers, sizing
from cloudckpt.transfer.checksums import CRC32C
from cloudckpt.transfer.place import Place
from cloudckpt.transfer.source import Source
from cloudckpt.transfer.tasks import Tasks, parallel
from cloudckpt.transfer.upload import Upload

PROBE_PREFIX = ".cloudckpt-doctor-"
CHECKS = (
    "connection",
    "credentials",
    "list",
    "write",
    "read",
    "multipart",
    "abort",
    "delete",
    "upload",
    "download",
    "unfinished",
)

_CONTENT = b"Written by `cloudckpt doctor`. It is safe to delete.\n"
_FAILURES = (CheckpointError, OSError, ValueError)


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    """A check has a `detail` to tell, or the `error` that ended it."""

    status: Status
    detail: str = ""
    error: Exception | None = None


@dataclass(frozen=True)
class UnfinishedUpload:
    url: str
    started: datetime
    aborted: bool


@dataclass
class Report:
    url: str
    checks: dict[str, Check]
    rates: dict[str, float] = field(default_factory=dict)
    """Bytes a second, for the checks `upload` and `download` where they passed."""
    unfinished: list[UnfinishedUpload] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    """Probes that the store would not let us remove."""

    @property
    def errors(self) -> list[Exception]:
        failed = (check for check in self.checks.values() if check.status is Status.FAILED)
        return [check.error for check in failed if check.error]


def examine(
    url: Url,
    size: int,
    abort_older_than: timedelta | None = None,
    *,
    options: Options | None = None,
) -> Report:
    """Check the folder at `url`, or the one that holds that file. A failed check does not raise.

    The link is measured with `size` bytes each way.
    """
    visit = _Visit(Place.of(url, options))
    if visit.connect():
        with _without_new_folders(visit.folder):
            visit.try_permissions()
            visit.measure_link(size)
        if visit.passed("connection"):
            visit.find_unfinished(abort_older_than)
    return visit.report


class _Visit:
    def __init__(self, place: Place) -> None:
        self.folder = place
        self.report = Report(str(place), dict.fromkeys(CHECKS, Check(Status.SKIPPED)))
        self._checks = self.report.checks

    def passed(self, *names: str) -> bool:
        return all(self._checks[name].status is Status.OK for name in names)

    def connect(self) -> bool:
        """A denial of the first request says little: it may be the only one that is denied."""
        listed = self._run("list", self._list)
        error = self._checks["list"].error
        if not listed and not isinstance(error, PermissionError):
            self._checks["connection"] = self._checks["list"]
            self._checks["list"] = Check(Status.SKIPPED)
            return False
        return True

    def try_permissions(self) -> None:
        with self._probe() as probe:
            if self._run("write", lambda: _write(probe, len(_CONTENT), _CONTENT)):
                self._run("read", lambda: _read(probe))
                self._try_multipart(probe)
                self._run("delete", probe.delete)
            elif self.passed("list"):
                self._run("read", self._read_anything)
        self._judge_credentials()

    def measure_link(self, size: int) -> None:
        if not size or self.report.errors:
            return
        # Random, so that nothing on the way can compress it.
        block = secrets.token_bytes(min(size, sizing.USUAL_PART))
        with self._probe(progress=True) as probe:
            if self._time("upload", size, lambda: _write(probe, size, block)):
                self._time("download", size, lambda: _read(probe))
        if self.folder.location.is_local and self.passed("download"):
            self._checks["download"] = Check(Status.OK, "probably from the page cache")

    def find_unfinished(self, abort_older_than: timedelta | None) -> None:
        self._run("unfinished", lambda: self._sweep(abort_older_than))
        check = self._checks["unfinished"]
        if check.error and abort_older_than is None:  # Saving and loading do without this listing.
            self._checks["unfinished"] = Check(Status.WARNING, error=check.error)

    def _run(self, name: str, action: Callable[[], Check | None]) -> bool:
        try:
            self._checks[name] = action() or Check(Status.OK)
        except _FAILURES as error:
            self._checks[name] = Check(Status.FAILED, error=error)
        return self.passed(name)

    def _time(self, name: str, size: int, action: Callable[[], None]) -> bool:
        started = time.perf_counter()
        if self._run(name, action):
            self.report.rates[name] = size / (time.perf_counter() - started)
        return self.passed(name)

    def _list(self) -> None:
        place = self.folder
        with contextlib.suppress(PermissionError):
            if place.find():
                place = place.at(place.location.parent.key)
        self.folder = place.at(place.location.prefix)
        self.report.url = str(self.folder)
        next(self.folder.pages(limit=1))

    def _judge_credentials(self) -> None:
        """Services answer bad keys and missing rights alike, so only a success tells them apart."""
        refusals = [self._checks[name].error for name in ("list", "write")]
        if self.folder.location.is_local:
            self._checks["connection"] = Check(Status.OK)
            self._checks["credentials"] = Check(Status.SKIPPED, "a disk needs none")
        elif all(isinstance(error, PermissionError) for error in refusals):
            self._checks["credentials"] = self._checks["list"]
            self._checks["list"] = self._checks["write"] = Check(Status.SKIPPED)
        elif self.passed("list") or self.passed("write"):
            self._checks["connection"] = self._checks["credentials"] = Check(Status.OK)

    def _read_anything(self) -> Check | None:
        pages = self.folder.pages(recursive=True)
        info = next((info for page in pages for info in page.objects if info.size), None)
        if info is None:
            return Check(Status.SKIPPED, "there is nothing to read")
        place = self.folder.at(info.key).tuned(progress=None)
        Source(place, place.stat()).read(0, 1)
        return None

    def _try_multipart(self, probe: Place) -> None:
        """Under the name of an existing probe, since on Azure only its deletion clears blocks."""
        upload = _ProbeUpload(probe)
        try:
            self._run("multipart", upload.start)
        finally:
            if upload.multipart and not self._run("abort", upload.abort) and not upload.finish():
                self.report.left_behind.append(f"{probe} (an unfinished upload)")
        if probe.location.scheme == "az":
            self._checks["abort"] = Check(Status.SKIPPED, "Azure has no such request")

    def _sweep(self, older_than: timedelta | None) -> Check:
        uploads = _list_unfinished(self.folder)
        if uploads is None:
            why = "Azure's uncommitted blocks cannot be aborted, and expire after a week"
            return Check(Status.SKIPPED, why)
        now = time.time()
        limit = float("inf") if older_than is None else older_than.total_seconds()
        aborted: set[Unfinished] = set()

        def abort(upload: Unfinished) -> None:
            place = self.folder.at(upload.key)
            place.call("abort the upload to", lambda store: store.abort_unfinished(upload))
            aborted.add(upload)

        old = [upload for upload in uploads if now - upload.started >= limit]
        try:
            parallel(abort, old, self.folder.options.concurrency)
        finally:
            self.report.unfinished = [self._describe(each, each in aborted) for each in uploads]
        left = len(uploads) - len(aborted)
        counts = f"{left} open" + (f", {len(aborted)} aborted" if aborted else "")
        return Check(Status.WARNING if left else Status.OK, counts)

    def _describe(self, upload: Unfinished, aborted: bool) -> UnfinishedUpload:
        started = datetime.fromtimestamp(upload.started, UTC)
        return UnfinishedUpload(str(self.folder.at(upload.key)), started, aborted)

    @contextlib.contextmanager
    def _probe(self, *, progress: bool = False) -> Iterator[Place]:
        probe = self.folder.at(self.folder.key + PROBE_PREFIX + secrets.token_hex(8))
        try:
            yield probe if progress else probe.tuned(progress=None)
        finally:
            try:
                probe.delete()
            except _FAILURES:
                if self.passed("write"):
                    self.report.left_behind.append(str(probe))


class _ProbeUpload:
    """A multipart upload of one small part."""

    def __init__(self, probe: Place) -> None:
        self.multipart: Multipart | None = None
        self._probe = probe
        views = [memoryview(_CONTENT)]
        self._part = Part(1, 0, len(_CONTENT), views, CRC32C.of(views), last=True)

    def start(self) -> Check | None:
        # In a task, so that Ctrl-C cannot come between starting an upload and knowing of it.
        with Tasks(1) as tasks:
            tasks.submit(self._begin)
        multipart = self.multipart
        assert multipart is not None
        self._probe.call("write a part of", lambda _: multipart.put_part(self._part))
        if multipart.max_concurrency == 1:
            return Check(Status.WARNING, "refused, so uploads use one stream, which is slower")
        return None

    def abort(self) -> None:
        multipart = self.multipart
        assert multipart is not None
        self._probe.call("abort the upload to", lambda _: multipart.abort())

    def finish(self) -> bool:
        """What cannot be aborted can still become an object, and be deleted as one."""
        multipart, part = self.multipart, self._part
        assert multipart is not None
        try:
            self._probe.call("write", lambda _: multipart.complete(part.size, part.crc32c))
        except _FAILURES:
            return False
        return True

    def _begin(self) -> None:
        key, token = self._probe.key, secrets.token_hex(16)
        self.multipart = self._probe.call("start an upload to", lambda s: s.begin(key, token))


def _write(probe: Place, size: int, block: bytes) -> None:
    with Upload(probe, size) as upload:
        for start in range(0, size, len(block)):
            upload.write(memoryview(block)[: size - start], stable=True)


def _read(probe: Place) -> None:
    source = Source(probe, probe.stat())
    step = sizing.range_size(source.size, probe.options)
    parallel(
        lambda start: source.fill(start, [buffers.allocate(min(step, source.size - start))]),
        range(0, source.size, step),
        source.concurrency,
    )
    source.verify()


def _list_unfinished(folder: Place) -> list[Unfinished] | None:
    found: list[Unfinished] = []
    following = None

    def fetch(store: Store) -> UnfinishedPage | None:
        return store.list_unfinished(folder.key, following)

    while page := folder.call("list the unfinished uploads in", fetch):
        found += page.uploads
        if not page.next:
            return sorted(found, key=lambda upload: (upload.started, upload.key))
        following = page.next
    return None


@contextlib.contextmanager
def _without_new_folders(folder: Place) -> Iterator[None]:
    """A disk's store creates the folders that a probe needs."""
    missing, path = [], folder.key.rstrip("/")
    while folder.location.is_local and path and not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    try:
        yield
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                os.rmdir(path)
