"""Child processes that never outlive their parent."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

# A launcher rather than preexec_fn, which can deadlock in a process that has threads.
# The death signal survives exec. The parent may have died before it was asked for.
_LAUNCHER = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@contextlib.contextmanager
def child(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command, in the folder of its log file, until the block ends."""
    if sys.platform == "linux":
        command = [sys.executable, "-I", "-S", "-c", _LAUNCHER, str(os.getpid()), *command]
    started: Future[subprocess.Popen[bytes]] = Future()
    ended = threading.Event()

    # Linux sends the death signal when the spawning *thread* ends, so one is kept for that.
    def keep() -> None:
        try:
            started.set_result(_spawn(command, env, log))
        except OSError as error:
            started.set_exception(error)
        else:
            ended.wait()

    keeper = threading.Thread(target=keep, name="server-keeper", daemon=True)
    keeper.start()
    try:
        with started.result() as process:
            try:
                yield process
            finally:
                process.kill()
    finally:
        ended.set()
        keeper.join()


def _spawn(command: list[str], env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            env=env,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Out of reach of Ctrl-C, so that an interrupted client can still clean up.
            start_new_session=True,
        )
