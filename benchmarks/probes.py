"""Time, CPU and memory of the calling process."""

import gc
import mmap
import os
import time
from pathlib import Path


class Stopwatch:
    """Seconds since it was made, on the wall and on the CPU."""

    def __init__(self) -> None:
        self._cpu, self._wall = _cpu_time(), time.perf_counter()

    def wall(self) -> float:
        return time.perf_counter() - self._wall

    def cpu(self) -> float:
        """Count all threads, in user and kernel mode, and children that have exited."""
        return _cpu_time() - self._cpu


class MemoryPeak:
    """How far resident memory, shared and mapped pages included, has risen since it was made."""

    def __init__(self) -> None:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to VmRSS.
        self._baseline = self._peak = _status_bytes("VmRSS")

    def extra(self) -> int:
        return max(self._peak, _status_bytes("VmHWM")) - self._baseline

    def level_the_field(self, size: int) -> None:
        """Touch and free memory, uncounted, so that the next pages handed out are really there.

        A virtual machine gives idle free pages back to its host, and touching one of those costs
        several times more. Without this, whatever ran just before would decide a figure.
        """
        self._peak = max(self._peak, _status_bytes("VmHWM"))
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
            pages.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(0, size, mmap.PAGESIZE):
                pages[offset] = 1
        Path("/proc/self/clear_refs").write_text("5")


def _cpu_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _status_bytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024
