"""Streaming small files from one SDS archive, beside s3torchconnector on one object per file."""

import contextlib
import importlib
import os
import random
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import CLOUDCKPT, CONNECTOR
from benchmarks.harness import Bench, Bucket
from benchmarks.probes import MemoryPeak, Stopwatch
from benchmarks.report import Column, Report

_FILE_SIZE = 50_000
_COLUMNS = (
    Column("seconds", "Time"),
    Column("cpu", "CPU"),
    Column("memory", "Extra memory", "MB"),
    Column("requests", "Requests", ""),
)
_EPOCHS = {
    "SdsIterableDataset": {"shuffle": False, "busy": False},
    "shuffled": {"shuffle": True, "busy": False},
    "shuffled, beside a busy thread": {"shuffle": True, "busy": True},
}
_PEER_WORKERS = 16
_PEER = f"s3torchconnector, {_PEER_WORKERS} workers"


def run(bench: Bench) -> Report:
    count = bench.size // _FILE_SIZE
    report = Report(f"Datasets of {count:,} files of 50 kB", _COLUMNS)
    report.notes.append("Our epochs run in one process, and include opening the archive.")
    if "s3" not in bench.served_stores() or not bench.entrants([CLOUDCKPT], "s3"):
        return report
    with tempfile.TemporaryDirectory(dir=bench.disk_dir) as folder, bench.bucket("s3") as bucket:

        def measure(label: str, job: str, **settings: Any) -> None:
            figures = bench.run(f"{__name__}:{job}", bucket, url=bucket.url, **settings)
            if requests := figures.get(f"{job}_requests"):
                figures["requests"] = requests
            report.record("s3", label, label, figures)

        for number in range(count):
            Path(folder, f"{number:08}.bin").write_bytes(random.randbytes(_FILE_SIZE))
        for _ in range(bench.runs):
            measure("pack", "pack", folder=folder)
            measure("opening", "open_archive")
            for label, settings in _EPOCHS.items():
                measure(label, "stream", count=count, **settings)
        if bench.entrants([CONNECTOR], "s3"):
            direct = Bucket("s3", bucket.url, bucket.server.env(), bucket.server, None)
            bench.run(f"{__name__}:upload_each", direct, folder=folder, url=bucket.url)
            measure(_PEER, "stream_objects", count=count)

    link = bench.link_time(count * _FILE_SIZE)
    report.require("s3", "pack", "seconds", 1.2, "SDS, pack against link time", link)
    report.require("s3", "opening", "requests", 1, "SDS, requests to open", 3)
    for label in _EPOCHS:
        text = f"SDS, {label} against link time (85% of the link)"
        report.require("s3", label, "seconds", 1.176, text, link)
    peer = report.median("s3", _PEER, "seconds")
    report.require("s3", "shuffled", "seconds", 1, "SDS, shuffled against s3torchconnector", peer)
    return report


def pack(url: str, folder: str) -> dict[str, float]:
    sds = importlib.import_module("cloudckpt.sds")
    with _measured() as figures:
        sds.pack(folder, f"{url}/data.sds")
    return figures


def open_archive(url: str) -> dict[str, float]:
    sds = importlib.import_module("cloudckpt.sds")
    with _measured() as figures:
        sds.Archive(f"{url}/data.sds")
    return figures


def stream(url: str, count: int, shuffle: bool, busy: bool) -> dict[str, float]:
    from cloudckpt.torch import SdsIterableDataset

    with _measured() as figures:
        dataset = SdsIterableDataset(f"{url}/data.sds", shuffle)
        if busy:
            threading.Thread(target=_spin, daemon=True).start()
        _consume((len(data) for _, data in dataset), count)
    return figures


def upload_each(url: str, folder: str) -> dict[str, float]:
    importlib.import_module("cloudckpt").copy(folder, f"{url}/files")
    return {}


def stream_objects(url: str, count: int) -> dict[str, float]:
    """Its dataset waits for one object after the other, so its advice is to add workers."""
    from s3torchconnector import S3ClientConfig, S3IterableDataset
    from torch.utils.data import DataLoader

    with _measured() as figures:
        dataset = S3IterableDataset.from_prefix(
            f"{url}/files/",
            region="us-east-1",
            endpoint=os.environ["AWS_ENDPOINT_URL"],
            transform=lambda reader: len(reader.read()),
            s3client_config=S3ClientConfig(force_path_style=True),
            enable_sharding=True,
        )
        batches = DataLoader(dataset, 64, num_workers=_PEER_WORKERS, collate_fn=list)
        _consume((size for batch in batches for size in batch), count)
    del figures["memory"]  # It is in the workers.
    return figures


@contextlib.contextmanager
def _measured() -> Iterator[dict[str, float]]:
    importlib.import_module("boto3")
    memory, figures = MemoryPeak(), dict[str, float]()
    memory.level_the_field(2 << 30)
    watch = Stopwatch()
    yield figures
    figures |= {"seconds": watch.wall(), "cpu": watch.cpu(), "memory": memory.extra()}


def _consume(sizes: Iterable[int], count: int) -> None:
    if (total := sum(sizes)) != count * _FILE_SIZE:
        raise ValueError(f"The epoch gave {total} bytes, not {count * _FILE_SIZE}")


def _spin() -> None:
    while True:
        sum(range(100))
