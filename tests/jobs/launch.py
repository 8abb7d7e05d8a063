import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(*arguments, cwd=None):
    """A Python process on this checkout's code. It ends with the block, children and all."""
    path = os.pathsep.join(str(ROOT / folder) for folder in ("core", "integrations", "."))
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(process):
    out, err = process.communicate(timeout=200)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*arguments, cwd=None):
    with started(*arguments, cwd=cwd) as process:
        return finished(process)


def run_code(code, *arguments):
    return run("-c", textwrap.dedent(code), *arguments)
