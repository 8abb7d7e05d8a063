"""`auto_resume` in one process, with an unbroken stock Trainer as the oracle."""

import json
import os
import random
import threading
from pathlib import Path

import pytest
import torch

import cloudckpt
from cloudckpt import CheckpointError, CorruptCheckpointError, Options
from cloudckpt.transfer import pending
from tests.servers.proxy import Status, always
from tests.support import PATIENCE, Gate
from tests.support import trainer_kit as kit
from tests.support.trainer_kit import crashed, digest, make, preempted, tops, trained, transformers

SCORES = dict(enumerate([0, 1, 2, 3, 9, 5, 6, 7, 8, 8, 7, 6, 5]))
BEST = {"scores": SCORES, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


def steps(*numbers):
    return [f"checkpoint-{number}" for number in numbers]


def stock(tmp_path, *callbacks, **settings):
    return digest(trained(None, tmp_path, *callbacks, **settings))


def test_its_steps_are_trainers_own(folder, tmp_path):
    ours, theirs = trained(folder.root, tmp_path), trained(None, tmp_path)

    assert digest(ours) == digest(theirs) and ours.watching.saves == theirs.watching.saves
    expected = sorted(
        f"{step}/{name}"
        for step in os.listdir(theirs.args.output_dir)
        for name in os.listdir(f"{theirs.args.output_dir}/{step}")
    )
    assert folder.names() == expected and tops(folder) == steps(3, 6, 9, 10)
    assert cloudckpt.latest(folder.root).step == 10
    cloudckpt.copy(folder.url("checkpoint-6"), local := tmp_path / "checkpoint-6")
    transformers.AutoModelForCausalLM.from_pretrained(local)


def test_stock_trainer_resumes_a_downloaded_step(gcs, tmp_path):
    settings = {"data": kit.Rows(noise=0)}
    trained(gcs.root, tmp_path, **settings)
    cloudckpt.copy(gcs.url("checkpoint-6"), local := tmp_path / "checkpoint-6")

    (resumed := make(None, tmp_path, **settings)).train(str(local))

    assert digest(resumed) == stock(tmp_path, **settings)


def lora(target="c_attn"):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[target], fan_in_fan_out=True, lora_dropout=0.1)
    return peft.get_peft_model(kit.gpt2(), config)


def in_shards():
    save = (model := kit.gpt2()).save_pretrained
    model.save_pretrained = lambda folder, **named: save(folder, max_shard_size=1500, **named)
    return model


def neox():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 24}
    config = transformers.GPTNeoXConfig(**sizes, num_hidden_layers=1)
    return transformers.GPTNeoXForCausalLM(config)


KINDS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 3, "data": kit.Rows(20)},
    "workers": {"dataloader_num_workers": 1},
    "by-length": {"train_sampling_strategy": "group_by_length"},
    "epochs": {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_on_start": True},
    "no-saves": {"save_strategy": "no", "eval_strategy": "epoch"},
    "plateau": {
        **BEST,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0},
    },
    "jit": {"enable_jit_checkpoint": True},
    "peft": {"model": lora},
    "shards": {"model": in_shards},
    "renamed-keys": {"model": neox},
    "more-evaluations-than-saves": {
        **BEST,
        "scores": SCORES | {6: 10},
        "save_steps": 4,
        "load_best_model_at_end": True,
    },
    "seq2seq": {"kind": transformers.Seq2SeqTrainer},
}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.slow
@pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)
def test_a_preempted_job_ends_as_an_unbroken_one(gcs, tmp_path, settings):
    """Four steps make an epoch."""
    for step in (1, 3, 4, 6):
        assert preempted(gcs.root, tmp_path, step, **settings).watching.saves[-1] == step
        assert cloudckpt.latest(gcs.root).step == step

    last = trained(gcs.root, tmp_path, **settings)

    assert last.watching.steps == [7, 8, 9, 10] and digest(last) == stock(tmp_path, **settings)
    assert not any("incomplete" in name.lower() or name.startswith(".") for name in gcs.names())


def test_a_save_at_an_epochs_last_step_has_that_epochs_evaluation(storage, tmp_path):
    settings = {"save_steps": 4, "eval_strategy": "epoch"}
    crashed(storage.root, tmp_path, 6, **settings)

    last = trained(storage.root, tmp_path, **settings)

    assert last.watching.steps[0] == 5 and digest(last) == stock(tmp_path, **settings)


@pytest.mark.parametrize("strategy", ["steps", "epoch", "no"])
def test_a_finished_job_trains_no_step_and_goes_on_with_a_higher_limit(gcs, tmp_path, strategy):
    first, names = trained(gcs.root, tmp_path, save_strategy=strategy), gcs.names()

    again = trained(gcs.root, tmp_path, save_strategy=strategy, save_total_limit=1)

    assert (again.watching.steps, digest(again), gcs.names()) == ([], digest(first), names)
    assert trained(gcs.root, tmp_path, max_steps=12).watching.steps == [11, 12]


def test_early_stopping_keeps_its_count_and_its_end(gcs, tmp_path):
    def stopping():
        return transformers.EarlyStoppingCallback(2)

    settings = {**BEST, "load_best_model_at_end": True, "max_steps": 12}
    crashed(gcs.root, tmp_path, 7, stopping(), **settings)

    last, again = (trained(gcs.root, tmp_path, stopping(), **settings) for _ in range(2))

    assert (last.watching.steps, again.watching.steps) == ([7, 8], [])
    assert digest(last) == digest(again) == stock(tmp_path, stopping(), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "kept"), [(1, (4, 10)), (2, (4, 10)), (3, (4, 8, 10))])
def test_rotation_spares_the_best_and_pins(storage, tmp_path, limit, kept):
    settings = {**BEST, "load_best_model_at_end": True, "save_total_limit": limit}
    crashed(storage.root, tmp_path, 3, **settings)
    cloudckpt.pin(storage.url("checkpoint-2"))
    crashed(storage.root, tmp_path, 7, **settings)

    last = trained(storage.root, tmp_path, **settings)

    assert tops(storage) == steps(2, *kept) and digest(last) == stock(tmp_path, **settings)
    assert last.state.best_model_checkpoint == f"{last.args.output_dir}/checkpoint-4"
    assert len(os.listdir(last.args.output_dir)) <= max(limit, 2)
    assert cloudckpt.best(storage.root, "eval_score", mode="max").step == 4


def test_a_best_step_whose_save_has_failed_goes_with_the_next(gcs, intercept, tmp_path):
    proxy, settings = intercept(gcs), {**BEST, "load_best_model_at_end": True}
    proxy.rule = always(lambda request: "checkpoint-4" in request.target, Status(503))

    def mend():
        pending.wait_here()
        proxy.rule = None

    with pytest.raises(kit.Crash):
        at = {6: mend, 7: kit.crash}
        trained(gcs.root, tmp_path, at=at, options=Options(retry_deadline=0), **settings)

    assert digest(trained(gcs.root, tmp_path, **settings)) == stock(tmp_path, **settings)


def test_training_goes_on_beside_an_upload_whose_folder_is_rotated_away(gcs, intercept, tmp_path):
    intercept(gcs).rule = gate = Gate(lambda r: r.method == "POST" and "checkpoint-3" in r.target)

    def look():
        assert gate.reached.wait(PATIENCE) and not gcs.names()[1:]
        for name in os.listdir(step := f"{trainer.args.output_dir}/checkpoint-3"):
            os.unlink(f"{step}/{name}")
        gate.open()

    trainer = make(gcs.root, tmp_path, at={5: look, 6: kit.crash})
    with pytest.raises(kit.Crash):
        trainer.train()

    assert digest(trained(gcs.root, tmp_path)) == stock(tmp_path)


def test_what_a_callback_adds_to_a_step_travels_with_it(gcs, tmp_path):
    class Adding(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            os.mkdir(folder := f"{args.output_dir}/checkpoint-{state.global_step}/notes")
            torch.save(state.global_step, f"{folder}/step.pt")
            Path(folder, "samples.json").write_text(f"{random.random()}\n{{}}\n")

        def on_step_end(self, args, state, control, **_):
            (folder := Path(args.output_dir, f"checkpoint-{state.global_step}")).mkdir()
            (folder / "early.txt").touch()

    preempted(gcs.root, tmp_path, 2, Adding())

    assert cloudckpt.torch.load(gcs.url("checkpoint-2/notes/step.pt")) == 2
    assert "checkpoint-2/early.txt" in gcs.names()
    assert trained(gcs.root, tmp_path).watching.steps[0] == 3


def flip(data):
    return data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *((name, None) for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth")),
        ("model.safetensors", flip),
        ("optimizer.pt", flip),
        ("config.json", lambda data: data[:20]),
        ("trainer_state.json", lambda data: data[:20]),
        ("trainer_state.json", lambda data: data.replace(b'"global_step": 6', b'"global_step": 7')),
        ("trainer_state.json", None),
    ],
)
def test_a_damaged_step_is_set_aside(storage, tmp_path, capsys, name, harm):
    crashed(storage.root, tmp_path, 8)
    path = f"checkpoint-6/{name}"
    if harm:
        storage.put(path, harm(storage.get(path)))
    else:
        (storage.server.delete if storage.server else os.unlink)(storage.url(path))

    last = trained(storage.root, tmp_path)

    assert last.watching.steps[0] == 4 and digest(last) == stock(tmp_path)
    assert "checkpoint-6, which is damaged" in capsys.readouterr().err
    assert tops(storage)[:4] == steps(3, 6, 9, 10) and tops(storage)[4].startswith("damaged-")


@pytest.mark.parametrize("harm", [None, "no optimizer", "a bit"])
def test_a_stock_run_that_was_copied_there_is_checked_too(gcs, tmp_path, caplog, harm):
    theirs = trained(None, tmp_path, max_steps=6)
    cloudckpt.copy(theirs.args.output_dir, gcs.root)
    if harm == "no optimizer":
        gcs.server.delete(gcs.url("checkpoint-6/optimizer.pt"))
    elif harm:
        data = gcs.get("checkpoint-6/optimizer.pt")
        gcs.put("checkpoint-6/optimizer.pt", data.replace(b"exp_avg_sq", b"exp_avg_SQ"))

    assert trained(gcs.root, tmp_path).watching.steps[0] == (4 if harm else 7)
    assert "auto_resume has not saved it" in caplog.text


def test_if_all_are_damaged_it_is_no_first_start(gcs, tmp_path):
    crashed(gcs.root, tmp_path, 5)
    gcs.put("checkpoint-3/model.safetensors", b"")

    with pytest.raises(CorruptCheckpointError, match="every checkpoint of this job is damaged"):
        trained(gcs.root, tmp_path)


@pytest.mark.parametrize(
    "other",
    [
        {"model": lambda: kit.gpt2(width=12)},
        {"model": lambda: kit.gpt2(layers=2)},
        {"model": lora},
    ],
    ids=["wider", "deeper", "peft"],
)
@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
def test_another_models_run_is_refused_and_left_alone(gcs, tmp_path, other, is_first):
    trained(gcs.root, tmp_path, max_steps=3, **(other if is_first else {}))
    names = gcs.names()

    with pytest.raises(CheckpointError, match="another model's run"):
        trained(gcs.root, tmp_path, **({} if is_first else other))

    assert gcs.names() == names


def test_another_frameworks_run_is_refused(gcs, tmp_path):
    cloudckpt.torch.save({"w": torch.ones(1)}, gcs.url("resume-step=5.pt"))

    with pytest.raises(CheckpointError, match="no step of Trainer's"):
        trained(gcs.root, tmp_path)


def test_a_denied_store_is_no_first_start(gcs, intercept, tmp_path):
    intercept(gcs).rule = always(lambda _: True, Status(403))

    with pytest.raises(PermissionError):
        trained(gcs.root, tmp_path)


def test_a_later_start_takes_the_folder_over(gcs, tmp_path):
    def start_again():
        pending.wait_here()
        trained(gcs.root, tmp_path, max_steps=4)

    with pytest.raises(CheckpointError, match="Another start of this job"):
        trained(gcs.root, tmp_path, at={5: start_again})

    assert tops(gcs) == steps(3, 4)


def test_only_the_model_is_saved_if_asked_and_a_resume_says_so(gcs, tmp_path, caplog):
    crashed(gcs.root, tmp_path, 5, save_only_model=True)
    assert not any(name.endswith((".pt", ".pth")) for name in gcs.names())

    assert trained(gcs.root, tmp_path, save_only_model=True).watching.steps[0] == 4
    assert caplog.text.count("save_only_model has left its optimizer") == 1


@pytest.mark.parametrize("given", ["True", "local", "url"])
def test_resume_from_checkpoint_is_only_the_first_starts(gcs, tmp_path, given):
    base = f"{trained(None, tmp_path).args.output_dir}/checkpoint-3"
    cloudckpt.copy(base, gcs.url("base"))
    start = {"True": True, "local": base, "url": gcs.url("base")}[given]
    first = make(gcs.url("run"), tmp_path, at={8: kit.crash})
    with pytest.raises(kit.Crash):
        first.train(resume_from_checkpoint=start)

    (second := make(gcs.url("run"), tmp_path)).train(start)

    assert (first.watching.steps[0], second.watching.steps[0]) == (1 if start is True else 4, 7)


def test_the_scratch_folder_may_be_kept_and_may_hold_other_things(gcs, tmp_path):
    settings = {"output_dir": str(scratch := tmp_path / "scratch"), "save_total_limit": 1}
    for name in steps(3, 500):
        (scratch / name).mkdir(parents=True)
        (scratch / name / "mine.txt").write_text(name)
    crashed(gcs.root, tmp_path, 8, **settings)

    assert digest(trained(gcs.root, tmp_path, **settings)) == stock(tmp_path)

    assert sorted(path.read_text() for path in scratch.glob("*/mine.txt")) == steps(3, 500)
    assert len(list(scratch.iterdir())) == 3 and "checkpoint-10/mine.txt" not in gcs.names()
    assert not (scratch / "checkpoint-10" / "trainer_state.json").exists()
    assert json.loads(gcs.get("checkpoint-10/trainer_state.json"))["global_step"] == 10


def test_a_url_as_output_dir_is_refused_with_the_right_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(
        ValueError, match=r'output_dir="scratch"\) and auto_resume\(trainer, "s3://b/r'
    ):
        make("s3://b/run", tmp_path, output_dir="s3://b/run")
    with pytest.raises(ValueError, match="the run's own folder"):
        make("run/", tmp_path, output_dir="run")
    with pytest.raises(TypeError, match="a Trainer and then a URL"):
        kit.auto_resume("s3://b/run", None)


def test_a_trainer_may_train_twice_and_be_given_another_folder(gcs, tmp_path):
    trainer = make(gcs.url("a"), tmp_path)
    kit.auto_resume(trainer, gcs.url("b"))

    trainer.train(), trainer.train()

    assert len(trainer.watching.steps) == 10 and tops(gcs) == ["b"]


def test_callbacks_may_draw_random_numbers(gcs, tmp_path):
    class Drawing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            torch.rand(3)

        on_save = on_epoch_begin

    crashed(gcs.root, tmp_path, 5, Drawing(), save_steps=2)
    crashed(gcs.root, tmp_path, 7, Drawing(), save_steps=2)

    last = trained(gcs.root, tmp_path, Drawing(), save_steps=2)

    assert digest(last) == stock(tmp_path, Drawing(), save_steps=2)


def test_a_job_that_has_run_out_of_time_goes_on(gcs, tmp_path):
    trainer = make(
        gcs.root, tmp_path, at={2: lambda: vars(trainer.control).update(should_training_stop=True)}
    )
    trainer.train()

    assert trained(gcs.root, tmp_path).watching.steps[0] == 3


def test_a_step_that_a_short_outage_has_displaced_is_made_up_for(gcs, intercept, tmp_path):
    proxy = intercept(gcs)
    proxy.rule = always(lambda request: "checkpoint-3" in request.target, Status(503))

    def mend():
        proxy.rule = None
        pending.wait_here()

    trained(gcs.root, tmp_path, at={6: lambda: threading.Event().wait(1.2), 7: mend})

    assert tops(gcs) == steps(3, 7, 9, 10)


def test_a_folder_that_only_looks_like_a_step_stays(gcs, tmp_path):
    crashed(gcs.root, tmp_path, 5, save_total_limit=1)
    gcs.put("checkpoint-1/model.safetensors", b"the user's")
    gcs.put("checkpoint-2/.INCOMPLETE", b"")
    gcs.put("checkpoint-3/.INCOMPLETE", b"")

    assert trained(gcs.root, tmp_path).watching.steps[0] == 4

    assert tops(gcs) == steps(1, 3, 6, 9, 10) and not any("/." in name for name in gcs.names())


@pytest.mark.parametrize("given", ["True", "url"])
def test_a_stock_run_is_taken_over_with_its_best_step(gcs, tmp_path, given):
    settings = {**BEST, "load_best_model_at_end": True, "data": kit.Rows(noise=0)}
    with pytest.raises(kit.Crash):
        (theirs := make(None, tmp_path, at={7: kit.crash}, **settings)).train()
    cloudckpt.copy(theirs.args.output_dir, gcs.url("stock"))
    kept = {"output_dir": theirs.args.output_dir} if given == "True" else {}
    first = make(gcs.url("run"), tmp_path, at={9: kit.crash}, **settings, **kept)
    with pytest.raises(kit.Crash):
        first.train(given == "True" or gcs.url("stock/checkpoint-6"))

    last = trained(gcs.url("run"), tmp_path, **settings)

    assert first.watching.steps[0] == 7 and digest(last) == stock(tmp_path, **settings)


def test_a_best_step_that_is_gone_is_not_replaced_by_the_last(gcs, tmp_path):
    settings = {**BEST, "load_best_model_at_end": True}
    crashed(gcs.root, tmp_path, 7, **settings)
    cloudckpt.remove(gcs.url("checkpoint-4"))

    with pytest.raises(FileNotFoundError, match="checkpoint-4"):
        trained(gcs.root, tmp_path, **settings)

    assert cloudckpt.latest(gcs.root).step == 10


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")
def test_another_adapters_run_is_refused(gcs, tmp_path):
    trained(gcs.root, tmp_path, model=lora, max_steps=3)

    with pytest.raises(CheckpointError, match="another model's run"):
        trained(gcs.root, tmp_path, model=lambda: lora("c_fc"))


def test_a_subclass_that_does_not_resume_is_refused(gcs, tmp_path):
    class Forgetful(transformers.Seq2SeqTrainer):
        def train(self, **named):
            return super().train()

    trained(gcs.root, tmp_path, kind=Forgetful, max_steps=3)

    with pytest.raises(CheckpointError, match="starts at step 0"):
        trained(gcs.root, tmp_path, kind=Forgetful)


@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_verify_holds_a_step_against_its_record(gcs, tmp_path, harm):
    trained(gcs.root, tmp_path, max_steps=3)
    assert "step CRC-32" in cloudckpt.verify(gcs.url("checkpoint-3")).checksums
    if harm == "flip":
        gcs.put(name := "checkpoint-3/model.safetensors", flip(gcs.get(name)))
    else:
        gcs.server.delete(gcs.url("checkpoint-3/optimizer.pt"))

    with pytest.raises(CorruptCheckpointError, match="CRC-32|missing"):
        cloudckpt.verify(gcs.url("checkpoint-3"))


def test_an_adapter_that_trainer_cannot_resume_is_refused(gcs, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    (model := kit.gpt2()).add_adapter(config)

    with pytest.raises(ValueError, match="get_peft_model"):
        make(gcs.root, tmp_path, model=lambda: model)


def searching(step):
    """Settings with which the first try of that step runs out of memory."""
    failures = [RuntimeError("CUDA out of memory.")]

    def fail_once():
        if failures:
            raise failures.pop()

    sizes = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    return {"at": {step: fail_once}, "data": kit.Rows(12), **sizes}


def test_the_batch_size_that_was_found_is_kept_at_a_restart(gcs, tmp_path):
    settings = searching(1)
    settings["at"][5] = kit.preempt
    with pytest.raises(SystemExit):
        trained(gcs.root, tmp_path, **settings)

    last = trained(gcs.root, tmp_path, **settings | {"at": {}})

    assert last.state.train_batch_size == 3 and last.watching.steps == [6, 7, 8, 9, 10]
    assert digest(last) == stock(tmp_path, **searching(1))


def test_a_search_for_the_batch_size_does_not_go_behind_a_saved_step(gcs, tmp_path):
    with pytest.raises(CheckpointError, match="auto_find_batch_size"):
        trained(gcs.root, tmp_path, **searching(5))

    assert [info.step for info in cloudckpt.list_checkpoints(gcs.root) if info.complete] == [3]
