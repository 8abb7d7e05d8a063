"""Memory of a blocking save of a large state, more than half of which is a single tensor."""

from functools import partial

from benchmarks.contenders import CLOUDCKPT_BLOCKING
from benchmarks.harness import MEMORY_ALLOWANCE, Bench
from benchmarks.report import Column, Report

_SHARE_OF_ONE_TENSOR = 0.55  # Above 2 GiB at the default size, past any signed 32-bit length.

_COLUMNS = (
    Column("durable", "Until durable"),
    Column("cpu", "CPU"),
    Column("memory", "Extra memory", "MB"),
    Column("load", "Load"),
    Column("load_memory", "Load memory", "MB"),
)


def run(bench: Bench) -> Report:
    size, frozen = bench.large_size, int(bench.large_size * _SHARE_OF_ONE_TENSOR)
    report = Report(f"{size / 1e9:g} GB with one tensor of {frozen / 2**30:.2f} GiB", _COLUMNS)
    report.notes.append("Figures are of a first save.")
    for store in bench.served_stores():
        for contender in bench.entrants([CLOUDCKPT_BLOCKING], store):
            record = partial(report.record, store, contender.name, contender.label)
            with bench.bucket(store) as bucket:
                job = partial(bench.run, bucket=bucket, contender=contender.name, store=store)
                url = f"{bucket.url}/large.ckpt"
                if saved := job("benchmarks.jobs:save", urls=[url], size=size, frozen=frozen):
                    digest = saved.pop("digest")
                    record(saved)
                    record(job("benchmarks.jobs:load", url=url, digest=digest))
            text = f"Extra memory, background=False, {size / 1e9:g} GB"
            report.require(store, contender.name, "memory", 1, text, MEMORY_ALLOWANCE)
    return report
