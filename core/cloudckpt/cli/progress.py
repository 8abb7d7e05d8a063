"""Counting a command's bytes, and drawing them as bars on a terminal."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

from rich import progress as bars
from rich.table import Column

from cloudckpt.cli import output, units
from cloudckpt.options import Options

_LABEL_WIDTH = 26


class Meter:
    """Its `options` report to it. Each file reports from one thread at a time."""

    def __init__(self, options: Options, display: bars.Progress | None) -> None:
        self.options = replace(options, progress=self._report)
        self.done: dict[str, int] = {}
        self._display = display
        self._bars: dict[str, bars.TaskID] = {}
        self._all = display.add_task("", total=None, visible=False) if display else None

    def _report(self, url: str, done: int, total: int | None) -> None:
        gained = max(done - self.done.get(url, 0), 0)
        self.done[url] = done
        if self._display is None or self._all is None:
            return
        count = len(self.done)
        label = units.counted(count, "file")
        self._display.update(self._all, advance=gained, description=label, visible=count > 1)
        if done == total:
            if url in self._bars:
                self._display.remove_task(self._bars.pop(url))
            return
        if url not in self._bars:
            name = output.plain(url.rpartition("/")[2])
            self._bars[url] = self._display.add_task(name, total=total)
        self._display.update(self._bars[url], completed=done, total=total)


@contextlib.contextmanager
def metered(options: Options) -> Iterator[Meter]:
    with _display() if sys.stderr.isatty() else contextlib.nullcontext() as display:
        yield Meter(options, display)


def _display() -> bars.Progress:
    label = Column(max_width=_LABEL_WIDTH, no_wrap=True)
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=label),
        bars.BarColumn(bar_width=None),
        bars.DownloadColumn(table_column=Column(no_wrap=True)),
        bars.TransferSpeedColumn(table_column=Column(no_wrap=True)),
        bars.TimeRemainingColumn(compact=True),
        console=output.terminal(sys.stderr),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
