"""The measurements of torch checkpoints. Each function runs in a worker and returns figures."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import contenders, state
from benchmarks.probes import MemoryPeak, Stopwatch

Figures = dict[str, float]

_QUIET_SECONDS = 1.5
_ROOM = 2 << 30


def copy(size: int) -> Figures:
    """Time a copy of the state into pages that are already resident, on torch's threads."""
    checkpoint = state.build(size)
    pairs = [(tensor.clone(), tensor) for tensor in state.tensors(checkpoint)]
    times = []
    for _ in range(5):
        state.advance(checkpoint)
        watch = Stopwatch()
        for target, source in pairs:
            target.copy_(source)
        times.append(watch.wall())
    return {"stall": statistics.median(times)}


def save(contender: str, store: str, urls: list[str], size: int, frozen: int = 0) -> Figures:
    """Save to each URL in turn. Times are of the last save, and memory is the peak over all."""
    checkpointer = contenders.BY_NAME[contender].set_up(store)
    checkpoint = state.build(size, frozen)
    memory = MemoryPeak()
    figures: Figures = {}
    for url in urls:
        state.advance(checkpoint)
        memory.level_the_field(_ROOM)
        watch = Stopwatch()
        checkpointer.save(checkpoint, url)
        figures["stall"] = watch.wall()
        checkpointer.wait()
        figures |= {"durable": watch.wall(), "cpu": watch.cpu()}
        figures.setdefault("first_stall", figures["stall"])
    return figures | {"memory": memory.extra(), "digest": state.digest(checkpoint)}


def first_stall(contender: str, store: str, url: str, size: int) -> Figures:
    """Time the stall of a first background save, and abandon its upload."""
    checkpointer = contenders.BY_NAME[contender].set_up(store)
    checkpoint = state.build(size)
    state.advance(checkpoint)
    MemoryPeak().level_the_field(_ROOM)
    watch = Stopwatch()
    checkpointer.save(checkpoint, url)
    return {"first_stall": watch.wall()}


def load(contender: str, store: str, url: str, digest: int) -> Figures:
    """Load with a client that has made no request yet, and check the tensors afterwards."""
    checkpointer = contenders.BY_NAME[contender].set_up(store)
    memory = MemoryPeak()
    memory.level_the_field(_ROOM)
    watch = Stopwatch()
    checkpoint = checkpointer.load(url)
    state.touch(checkpoint)
    figures = {"load": watch.wall(), "load_cpu": watch.cpu(), "load_memory": memory.extra()}
    if state.digest(checkpoint) != digest:
        raise ValueError(f"{contender} loaded other tensors from {url} than were saved there")
    return figures


def train(contender: str, store: str, urls: list[str], size: int) -> Figures:
    """Time training steps before, during and after the upload of a second save."""
    checkpointer = contenders.BY_NAME[contender].set_up(store)
    checkpoint = state.build(size)
    checkpointer.save(checkpoint, urls[0])
    checkpointer.wait()
    state.advance(checkpoint)
    trainer = _Trainer()
    before = trainer.step_time(_for_seconds(_QUIET_SECONDS))

    watch = Stopwatch()
    checkpointer.save(checkpoint, urls[1])
    stall = watch.wall()
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(checkpointer.wait)
        busy = trainer.step_time(upload.done)
        upload.result()
    durable = watch.wall()

    quiet = (before + trainer.step_time(_for_seconds(_QUIET_SECONDS))) / 2
    return {
        "step": quiet,
        "busy_step": busy,
        "slowdown": busy / quiet - 1,
        "stall": stall,
        "durable": durable,
        "lost": stall + (durable - stall) * (1 - quiet / busy),
    }


class _Trainer:
    """A small transformer. Its many short operations make it sensitive to a contested GIL."""

    def __init__(self) -> None:
        torch.set_num_threads(1)  # One busy thread, as when a GPU does the arithmetic.
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, 2)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4)
        self.step_time(_for_seconds(0.5))

    def step_time(self, done: Callable[[], bool]) -> float:
        """Train until `done`, and return the mean time of a step."""
        watch, steps = Stopwatch(), 0
        while not (steps and done()):
            batch = torch.randn(8, 64, 128)
            self._optimizer.zero_grad()
            torch.nn.functional.mse_loss(self._model(batch), batch.roll(1, 1)).backward()
            self._optimizer.step()
            steps += 1
        return watch.wall() / steps


def _for_seconds(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline
