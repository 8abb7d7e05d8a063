"""Kill a distilgpt2 fine-tune, resume it, and compare it with a run that was never stopped.

The buckets are on local servers. Their files are read with the vendor's SDK and plain `torch.load`.
"""

import argparse
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tests.servers import Server, available, start

MODEL = "distilbert/distilgpt2"
SERVERS = ("gcs", "minio")
PATIENCE = 900  # Seconds until the first checkpoint.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", action="append", choices=SERVERS, help="(default: both)")
    kinds = parser.parse_args().server or SERVERS
    if "minio" in kinds and not available("minio"):
        parser.error("minio is not on PATH. Install it, or pass --server gcs.")
    with tempfile.TemporaryDirectory() as folder:
        print("Never stopped, on a local disk")
        print(f"  trained {finish(folder)}")
        reference = sorted(Path(folder).iterdir())
        first, last = (torch.load(path, mmap=True) for path in (reference[0], reference[-1]))
        require(bool(differences(first, last)), "Training changed nothing.")
        for kind in kinds:
            with start(kind) as server:
                os.environ.update(server.env())
                check(server, reference)


def check(server: Server, reference: list[Path]) -> None:
    bucket = server.make_bucket("finetune")
    print(f"{bucket} on {server.kind}")
    kill_once_durable(server, bucket)
    survivors = server.keys(bucket)
    require(len(survivors) < len(reference), "The run was killed too late to need resuming.")
    print(f"  killed with SIGKILL, leaving {', '.join(survivors)}")
    print(f"  resumed in a new process: {finish(bucket, '--resume', f'{bucket}/{survivors[-1]}')}")

    # A run that began afresh would reach the same weights, but would leave more files.
    names = server.keys(bucket)
    require(names == [path.name for path in reference], f"Unexpected checkpoints: {names}")
    for path in reference:
        compare(server, f"{bucket}/{path.name}", path)
    export(f"{bucket}/{reference[-1].name}", reference[-1])


def export(url: str, reference: Path) -> None:
    """The last step to a model that can be served."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        flags = ["--only", "state_dict/*", "--strip-prefix", "state_dict/model."]
        command = ["cloudckpt", "export", url, f"{folder}/model.safetensors", *flags]
        subprocess.run([sys.executable, "-m", *command], check=True)
        AutoConfig.from_pretrained(MODEL).save_pretrained(folder)
        served = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        trained = torch.load(reference, mmap=True)["state_dict"]
        same = all(same_bits(tensor, trained[f"model.{name}"]) for name, tensor in served.items())
    require(same, "The exported model is not the one that was trained.")
    print(f"  transformers opens the export: {len(served)} tensors, bit for bit")


def kill_once_durable(server: Server, bucket: str) -> None:
    deadline = time.monotonic() + PATIENCE
    with fine_tune(bucket) as (process, log):
        while process.poll() is None and not server.keys(bucket):
            require(time.monotonic() < deadline, f"No checkpoint came:\n{log.read_text()}")
            time.sleep(0.1)
        process.kill()
        require(process.wait() == -signal.SIGKILL, f"The run ended by itself:\n{log.read_text()}")


def finish(*arguments: str) -> str:
    """Run to the end, and say which steps that took."""
    with fine_tune(*arguments) as (process, log):
        require(process.wait() == 0, f"The run failed:\n{log.read_text()}")
        steps = re.findall(r"^step (\d+): loss (\S+)", log.read_text(), re.MULTILINE)
    return f"steps {steps[0][0]} to {steps[-1][0]}, last loss {steps[-1][1]}"


@contextlib.contextmanager
def fine_tune(*arguments: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    command = [sys.executable, str(Path(__file__).with_name("lightning_distilgpt2.py")), *arguments]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield process, Path(log.name)
        finally:
            process.kill()


def compare(server: Server, url: str, path: Path) -> None:
    data = server.get(url)
    found = torch.load(io.BytesIO(data))
    different = differences(found, torch.load(path, mmap=True))
    require(not different, f"{url} differs from the unbroken run in {', '.join(different)}")
    print(f"  {path.name}, {len(data) / 1e6:.0f} MB: {len(tensors(found))} tensors, bit for bit")


def differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    ours, theirs = tensors(one), tensors(other)
    same = {name for name in ours.keys() & theirs.keys() if same_bits(ours[name], theirs[name])}
    return sorted((ours.keys() | theirs.keys()) - same)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = (tensor.cpu().flatten().view(torch.uint8) for tensor in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*bits)


def tensors(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The weights, and AdamW's state for each."""
    found = dict(checkpoint["state_dict"])
    for index, state in checkpoint["optimizer_states"][0]["state"].items():
        found |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
    return found


def require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


if __name__ == "__main__":
    main()
