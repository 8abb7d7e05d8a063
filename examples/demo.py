"""Train a small model, stop, resume from a bucket, and show what each save cost."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec

import cloudckpt
from tests.servers import start

STOCK_FILESYSTEMS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}

LEGEND = """\
Stall is how long training waited. Durable is how long until the checkpoint was safely stored."""
STOCK_NOTE = """\
Stock Lightning waits until its save is durable, so it has one figure. It saved the same state to
the same place, with nothing else running; cloudckpt's uploads shared the CPU with training."""
LOOPBACK_NOTE = """\
Loopback is no real link: these times measure this machine, not a network. For your own bucket, run
`nox -s demo -- gs://bucket/folder`. `nox -s bench` adds a throttled link and AsyncCheckpointIO."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("url", nargs="?", help="gs://, s3:// or a path (default: a local server)")
    parser.add_argument("--steps", type=int, default=40, help="between saves (default: 40)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.url:
        folder = f"{args.url.rstrip('/')}/cloudckpt-demo-{time.strftime('%Y%m%d-%H%M%S')}"
        run(folder, args.steps)
        print(f"The checkpoints are still in {folder}")
    else:
        with embedded_bucket() as bucket:
            run(f"{bucket}/run", args.steps)
        print(LOOPBACK_NOTE)


@contextlib.contextmanager
def embedded_bucket() -> Iterator[str]:
    with start("gcs") as server:
        os.environ.update(server.env())
        print(f"Started a GCS server at {server.endpoint}.")
        yield server.make_bucket("demo")


def run(folder: str, steps: int) -> None:
    # Only now: fsspec reads its settings from the environment when it is imported.
    from examples import demo_training

    demo_training.hush()
    print("Training a character-level transformer on Python's own documentation.")
    saves = demo_training.train(folder, 2, steps, resume_from=None).stats
    print(f"Stopped. Resuming a new model and trainer from {saves[-1].url}")
    saves += demo_training.train(folder, 4, steps, resume_from=saves[-1].url).stats

    columns = {
        "Checkpoint": [save.url for save in saves],
        "Size": [f"{save.bytes / 1e6:.1f} MB" for save in saves],
        "cloudckpt stall": [milliseconds(save.stall) for save in saves],
        "cloudckpt durable": [milliseconds(save.durable) for save in saves],
    }
    # Without its own file system, stock Lightning would be saving through ours.
    needed = STOCK_FILESYSTEMS.get(folder.partition("://")[0])
    if needed and not find_spec(needed):
        note = f"Stock Lightning is left out: it needs {needed}, which is not installed."
    else:
        stock = demo_training.time_stock_saves(columns["Checkpoint"], folder)
        columns["Stock Lightning"] = [milliseconds(seconds) for seconds in stock]
        note = STOCK_NOTE
    print(f"\n{table(columns)}\n\n{LEGEND}\n{note}")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def table(columns: dict[str, list[str]]) -> str:
    padded = []
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        align = str.rjust if padded else str.ljust
        padded.append([align(cell, width) for cell in [title, "-" * width, *cells]])
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


if __name__ == "__main__":
    try:
        main()
    except (cloudckpt.CheckpointError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
