"""How much a background upload slows the training that goes on beside it."""

from benchmarks.contenders import CLOUDCKPT, CONNECTOR_ASYNC, STOCK_ASYNC
from benchmarks.harness import Bench
from benchmarks.report import Column, Report

_COLUMNS = (
    Column("step", "Step", "ms"),
    Column("busy_step", "Step during upload", "ms"),
    Column("slowdown", "Slower by", "%"),
    Column("stall", "Stall"),
    Column("durable", "Until durable"),
    Column("lost", "Training lost per save"),
)


def run(bench: Bench) -> Report:
    report = Report(f"Training beside an upload of {bench.size / 1e9:g} GB", _COLUMNS)
    report.notes.append(
        "A small transformer trains on one thread. The server and the link share its machine. "
        "Training lost is the stall plus the time that the slower steps gave up."
    )
    for store in bench.served_stores()[:1]:  # By default S3, which has the most peers.
        if entrants := bench.entrants([CLOUDCKPT, CONNECTOR_ASYNC, STOCK_ASYNC], store):
            with bench.bucket(store) as bucket:
                urls = [f"{bucket.url}/run/step={step}.ckpt" for step in (1, 2)]
                arguments = {"store": store, "urls": urls, "size": bench.size}
                for each in entrants * bench.runs:
                    figures = bench.run(
                        "benchmarks.jobs:train", bucket, contender=each.name, **arguments
                    )
                    report.record(store, each.name, each.label, figures)
                    bucket.clear()
    return report
