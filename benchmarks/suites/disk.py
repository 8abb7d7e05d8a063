"""A local disk: cloudckpt against `torch.save` plus fsync, and against `torch.load`."""

import os
import tempfile
from functools import partial

from benchmarks.contenders import CLOUDCKPT, CLOUDCKPT_TORCH, TORCH, Contender
from benchmarks.harness import Bench
from benchmarks.report import Column, Report

_COLUMNS = (
    Column("stall", "Stall"),
    Column("durable", "Until durable"),
    Column("cpu", "CPU"),
    Column("memory", "Extra memory", "MB"),
    Column("cold_load", "Cold load"),
    Column("load", "Cached load"),
    Column("load_cpu", "Load CPU"),
    Column("load_memory", "Load memory", "MB"),
)


def run(bench: Bench) -> Report:
    report = Report(f"Local disk, {bench.size / 1e9:g} GB", _COLUMNS)
    report.notes.append("A cold load follows eviction of the file from the page cache.")
    if "disk" not in bench.stores:
        return report
    entrants = bench.entrants([CLOUDCKPT, CLOUDCKPT_TORCH, TORCH], "disk")
    for _ in range(bench.runs):
        for contender in entrants:
            with tempfile.TemporaryDirectory(dir=bench.disk_dir) as folder:
                _measure(bench, report, contender, os.path.abspath(folder))
    if entrants:
        _judge(report)
    return report


def _measure(bench: Bench, report: Report, contender: Contender, folder: str) -> None:
    job = partial(bench.run, contender=contender.name, store="disk")
    record = partial(report.record, "disk", contender.name, contender.label)
    paths = [f"{folder}/step={step}.ckpt" for step in (1, 2)]
    os.sync()  # Otherwise this contender's fsync could pay for the last one's deletions.
    if not (saved := job("benchmarks.jobs:save", urls=paths, size=bench.size)):
        return
    load = partial(job, "benchmarks.jobs:load", url=paths[-1], digest=saved.pop("digest"))
    record(saved)
    if contender is not CLOUDCKPT:  # The plugin loads as `cloudckpt.torch` does.
        evict(paths[-1])
        if cold := load():
            record({"cold_load": cold["load"]})
        _cache(paths[-1])
        record(load())


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cache(path: str) -> None:
    evict(path)  # The cache is then filled the same way, whoever read the file last.
    with open(path, "rb") as file:
        while file.read(1 << 20):
            pass


def _judge(report: Report) -> None:
    for contender, figure, text in (
        (CLOUDCKPT, "durable", "Background save against torch.save and fsync"),
        (CLOUDCKPT_TORCH, "durable", "Blocking save against torch.save and fsync"),
        (CLOUDCKPT_TORCH, "cold_load", "Cold load against torch.load"),
        (CLOUDCKPT_TORCH, "load", "Cached load against torch.load"),
    ):
        reference = report.median("disk", TORCH.name, figure)
        report.require("disk", contender.name, figure, 1, text, reference)
