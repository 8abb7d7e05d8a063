"""`auto_resume` on two ranks, which share a disk or have one each."""

import os
import signal
import socket
import tempfile

import pytest

import cloudckpt
from cloudckpt.runs.staged import run
from tests.support import dcp_kit
from tests.support import trainer_kit as kit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

SETTINGS = {
    "scores": dict(enumerate([0, 1, 9, 3, 4, 5, 6, 7, 8, 8, 7])),
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "data": kit.Rows(16),
    "ddp_backend": "gloo",
    "ddp_find_unused_parameters": False,
}


def on_ranks(url, tmp_path, *, shared, stop=None, may_fail=(), **settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    settings |= SETTINGS | ({"output_dir": tempfile.mkdtemp(dir=tmp_path)} if shared else {})

    def train(rank):
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.update(address, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ["OMP_NUM_THREADS"] = "1"  # Or Accelerate asks for more, which hang in a fork.
        trainer = kit.make(url, tmp_path, at={stop: kit.preempt} if rank else {}, **settings)
        last = []
        trainer.watching.on_epoch_end = lambda *_, **__: last.append(kit.digest(trainer))
        try:
            trainer.train()
        except SystemExit as end:
            return end.code, trainer.state.global_step
        except may_fail:
            return "failed"
        return last[-1:], kit.digest(trainer)

    return dcp_kit.on_ranks(2, train)


@pytest.mark.parametrize(
    ("shared", "settings"),
    [(True, {}), (False, {}), (False, {"save_on_each_node": True})],
    ids=["one-disk", "two-disks", "on-each-node"],
)
def test_a_signal_to_one_rank_stops_both_and_they_end_as_if_unbroken(
    gcs, tmp_path, shared, settings
):
    first, second = on_ranks(gcs.root, tmp_path, shared=shared, stop=3, **settings)
    assert first == second and first[0] == 143
    assert {f"checkpoint-{first[1]}/rng_state_{rank}.pth" for rank in "01"} <= set(gcs.names())

    ended = on_ranks(gcs.root, tmp_path, shared=shared, **settings)

    assert ended == on_ranks(None, tmp_path, shared=True)
    assert kit.tops(gcs) == ["checkpoint-2", "checkpoint-10"]


def test_a_rank_that_dies_in_its_upload_neither_commits_the_step_nor_holds_the_other(
    gcs, tmp_path, monkeypatch
):
    def die(url, *_):
        if url.endswith("checkpoint-4/rng_state_1.pth"):
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(run, "_GRACE", 0.5)
    options = cloudckpt.Options(progress=die)

    ends = on_ranks(gcs.root, tmp_path, shared=False, may_fail=Exception, options=options)

    assert ends == ["failed", dcp_kit.DIED] and cloudckpt.latest(gcs.root).step == 2
    assert on_ranks(gcs.root, tmp_path, shared=False) == on_ranks(None, tmp_path, shared=True)
