"""Train a Flax net with Optax on scikit-learn's handwritten digits, with checkpoints at a URL.

    python -m examples.train_flax gs://bucket/run

The best epoch so far is pinned. Kill it at any moment and start it again: it goes on.
"""

import hashlib
import sys
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import cloudckpt
from cloudckpt.orbax import CloudSave, manager_options, resume

EPOCHS, BATCH, HELD_OUT = 8, 32, 357


class Net(linen.Module):
    @linen.compact
    def __call__(self, images: jax.Array, training: bool = False) -> jax.Array:
        x = linen.relu(linen.Conv(32, (3, 3))(images)).reshape(len(images), -1)
        return linen.Dense(10)(linen.Dropout(0.2, deterministic=not training)(x))


@jax.jit
def train_epoch(state: TrainState, key: jax.Array, images: Any, labels: Any) -> TrainState:
    def step(state: TrainState, batch: jax.Array) -> tuple[TrainState, None]:
        def loss(params: Any) -> jax.Array:
            rngs = {"dropout": jax.random.fold_in(key, state.step)}
            logits = state.apply_fn(params, images[batch], True, rngs=rngs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch]).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params)), None

    return jax.lax.scan(step, state, jax.random.permutation(key, len(labels)).reshape(-1, BATCH))[0]


def main(url: str) -> None:
    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype("float32"), digits.target
    params = Net().init(jax.random.key(0), images[:1])
    train = TrainState.create(apply_fn=Net().apply, params=params, tx=optax.adamw(3e-3))
    state = {"train": train, "key": jax.random.key(1), "best": 0.0, "best_epoch": 0}

    with ocp.CheckpointManager(url, options=manager_options(url, max_to_keep=2)) as manager:
        done, state = resume(manager, state)
        for epoch in range(done + 1, EPOCHS + 1):
            state["key"], key = jax.random.split(state["key"])
            state["train"] = train_epoch(state["train"], key, images[HELD_OUT:], labels[HELD_OUT:])
            guesses = Net().apply(state["train"].params, images[:HELD_OUT]).argmax(-1)
            accuracy = float((guesses == labels[:HELD_OUT]).mean())
            if accuracy > state["best"]:
                state |= {"best": accuracy, "best_epoch": epoch}
            manager.save(epoch, args=CloudSave(state, pin=state["best_epoch"] == epoch))
            print(f"Epoch {epoch}: accuracy {accuracy:.3f}", flush=True)
        manager.wait_until_finished()
        for earlier in set(manager.all_steps()) - {state["best_epoch"]}:
            cloudckpt.unpin(f"{url}/{earlier}")

    weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(state["train"]))
    print(f"Best epoch {state['best_epoch']}, digest {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main(sys.argv[1])
