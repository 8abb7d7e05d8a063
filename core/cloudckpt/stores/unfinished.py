"""Uploads that were started, and neither completed nor aborted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unfinished:
    key: str
    """The name that it would get. On a disk, the temporary file's own."""
    id: str
    started: float
    """On a disk, the time of the last write."""


@dataclass(frozen=True)
class UnfinishedPage:
    uploads: list[Unfinished]
    next: str | None
