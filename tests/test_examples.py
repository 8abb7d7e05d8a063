"""The demo and the examples, run as their users run them."""

import io
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
STEPS = [2, 4, 6, 8]


def run_demo(*arguments):
    command = [sys.executable, "-m", "examples.demo", "--steps", "2", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rows(output):
    """Each row of the table, as its URL and its figures."""
    found = re.findall(r"^(\S+\.ckpt) +(.*)$", output, re.MULTILINE)
    return {url: re.findall(r"([\d.,]+) (?:MB|ms)", figures) for url, figures in found}


def test_demo_resumes_from_its_own_server():
    output = run_demo()

    assert re.findall(r"steps (\d+) to (\d+)", output) == [("1", "4"), ("5", "8")]
    assert list(rows(output)) == [f"gs://demo/run/step={step}.ckpt" for step in STEPS]
    assert ("Stock Lightning is left out" in output) == (find_spec("gcsfs") is None)


def test_demo_reports_what_it_left_at_the_url_given(tmp_path):
    table = rows(run_demo(str(tmp_path)))

    assert sorted(map(str, tmp_path.resolve().glob("*/*"))) == list(table)
    for step, (url, (size, _stall, _durable, _stock)) in zip(STEPS, table.items(), strict=True):
        data = Path(url).read_bytes()
        assert size == f"{len(data) / 1e6:.1f}"
        assert torch.load(io.BytesIO(data))["global_step"] == step


def test_the_sharded_example_is_killed_on_two_ranks_and_resumes_on_three(gcs):
    command = [sys.executable, "-m", "examples.kill_and_reshard", gcs.root]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "as if it had never stopped" in done.stdout
