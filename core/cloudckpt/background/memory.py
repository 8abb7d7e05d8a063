"""How much memory this process can still take before the kernel or its container ends it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# For each cgroup version: its folder, the limits, the usage, and the cache that can be dropped.
_V2 = ("", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available(root: Path = Path("/")) -> int | None:
    """None where the system does not say."""
    return min((*_of_machine(root), *_of_cgroups(root)), default=None)


def _of_machine(root: Path) -> Iterator[int]:
    if match := re.search(r"MemAvailable:\s*(\d+) kB", _text(root / "proc/meminfo")):
        yield int(match[1]) * 1024


def _of_cgroups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limits, usage, caches = _V1 if controllers else _V2
        # Any ancestor's limit counts. In a container, the mount's root is the process's own.
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            here = root / "sys/fs/cgroup" / folder / group
            stats = dict(re.findall(r"(\w+) (\d+)", _text(here / "memory.stat")))
            cache = sum(int(stats.get(name, 0)) for name in caches)
            for limit in limits:
                with contextlib.suppress(ValueError):  # "max", or no such file.
                    yield int(_text(here / limit)) - int(_text(here / usage)) + cache


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
