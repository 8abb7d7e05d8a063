"""Lightning's checkpoint plugins, saving to a bucket and loading from it."""

from functools import partial

from benchmarks.contenders import (
    CLOUDCKPT,
    CLOUDCKPT_BLOCKING,
    CONNECTOR,
    DATAFLUX,
    STOCK,
    STOCK_ASYNC,
    Contender,
)
from benchmarks.harness import MEMORY_ALLOWANCE, Bench, Bucket
from benchmarks.report import Column, Report

_CONTENDERS = (CLOUDCKPT, CLOUDCKPT_BLOCKING, CONNECTOR, DATAFLUX, STOCK, STOCK_ASYNC)
_SHARES_A_LOADER = (CLOUDCKPT_BLOCKING, STOCK_ASYNC)
# A transfer that takes longer than this is bound by its one connection, and is not repeated.
_PATIENCE_SECONDS = 30

_COLUMNS = (
    Column("stall", "Stall"),
    Column("first_stall", "First stall"),
    Column("durable", "Until durable"),
    Column("cpu", "CPU"),
    Column("memory", "Extra memory", "MB"),
    Column("load", "Load"),
    Column("load_cpu", "Load CPU"),
    Column("load_memory", "Load memory", "MB"),
)


def run(bench: Bench) -> Report:
    report = Report(f"Lightning checkpoints of {bench.size / 1e9:g} GB", _COLUMNS)
    report.notes.append("Figures are of the second save. Variants of a plugin share its load.")
    if link_time := bench.link_time(bench.size):
        report.notes.append(f"Link time is {link_time:.2f} s.")
    for store in bench.served_stores():
        if entrants := bench.entrants(_CONTENDERS, store):
            _race(bench, report, store, entrants)
            _judge(bench, report, store)
    return report


def _race(bench: Bench, report: Report, store: str, entrants: list[Contender]) -> None:
    with bench.bucket(store) as bucket:
        for _ in range(bench.runs):  # Taking turns spreads the machine's drift over everyone.
            copy = bench.run("benchmarks.jobs:copy", size=bench.size)
            report.record(store, "copy", "a warm memory copy", copy)
            for contender in entrants:
                _measure(bench, report, bucket, contender)
                bucket.clear()


def _measure(bench: Bench, report: Report, bucket: Bucket, contender: Contender) -> None:
    job = partial(bench.run, bucket=bucket, contender=contender.name, store=bucket.store)
    record = partial(report.record, bucket.store, contender.name, contender.label)
    urls = [f"{bucket.url}/run/step={step}.ckpt" for step in (1, 2)]

    def too_slow(figure: str) -> bool:
        # The same upload in a thread takes no less time than stock Lightning's.
        measured = STOCK if contender is STOCK_ASYNC else contender
        return (report.median(bucket.store, measured.name, figure) or 0) > _PATIENCE_SECONDS

    if too_slow("durable"):
        if contender is STOCK_ASYNC:
            record(job("benchmarks.jobs:first_stall", url=urls[0], size=bench.size))
        return
    saved = job("benchmarks.jobs:save", urls=urls, size=bench.size)
    digest = saved.pop("digest", None)
    record(saved)
    if saved and contender not in _SHARES_A_LOADER and not too_slow("load"):
        record(job("benchmarks.jobs:load", url=urls[-1], digest=digest))


def _judge(bench: Bench, report: Report, store: str) -> None:
    ours = partial(report.require, store, CLOUDCKPT.name)
    median = partial(report.median, store)
    link_time = bench.link_time(bench.size)

    def against(peer: Contender, figure: str, factor: float, text: str) -> None:
        if store in peer.stores:
            ours(figure, factor, f"{text} against {peer.label}", median(peer.name, figure))

    ours("stall", 1.5, "Stall against a warm memory copy", median("copy", "stall"))
    against(STOCK_ASYNC, "first_stall", 0.7, "First stall")
    ours("durable", 1.08, "Until durable against link time", link_time)
    against(CONNECTOR, "durable", 1.02, "Until durable")
    against(DATAFLUX, "durable", 0.75, "Until durable")
    against(CONNECTOR, "cpu", 1, "CPU per save")
    ours("load", 1.15, "Load against link time", link_time)
    against(CONNECTOR, "load", 0.75, "Load")
    against(DATAFLUX, "load", 0.2, "Load")
    ours("memory", 1, "Extra memory, background save", bench.size + MEMORY_ALLOWANCE)
    ours("load_memory", 1, "Extra memory, load", bench.size + MEMORY_ALLOWANCE)
    text = "Extra memory, background=False"
    report.require(store, CLOUDCKPT_BLOCKING.name, "memory", 1, text, MEMORY_ALLOWANCE)
