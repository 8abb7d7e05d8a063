"""One module a suite. Each has `run(bench: Bench) -> Report`, and is found by its file name."""

import importlib
import pkgutil

from benchmarks.harness import Bench
from benchmarks.report import Report


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def run(name: str, bench: Bench) -> Report:
    report: Report = importlib.import_module(f"{__name__}.{name}").run(bench)
    return report
