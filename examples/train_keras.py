"""Train a small convolutional net on scikit-learn's handwritten digits, with checkpoints at a URL.

    python -m examples.train_keras gs://bucket/run

Kill it at any moment and start it again: it goes on where it stopped.
"""

import hashlib
import sys

import keras
import numpy as np
from sklearn.datasets import load_digits

from cloudckpt.keras import AutoResume, CloudModelCheckpoint, patch_load_model

EPOCHS = 6


def main(url: str) -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        AutoResume(url, every=20),
        CloudModelCheckpoint(url + "/{epoch:02d}.keras", "val_accuracy", keep_last=2, keep_best=1),
        keras.callbacks.LambdaCallback(on_epoch_end=report),
    ]
    model.fit(images, labels, epochs=EPOCHS, callbacks=callbacks, validation_split=0.2, verbose=0)

    patch_load_model()
    saved = keras.models.load_model(f"{url}/{EPOCHS:02d}.keras")
    print("Digest", hashlib.sha256(b"".join(w.tobytes() for w in saved.get_weights())).hexdigest())


def report(epoch: int, logs: dict[str, float]) -> None:
    print(f"Epoch {epoch + 1}: accuracy {logs['val_accuracy']:.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
