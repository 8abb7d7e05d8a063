"""Samples from TensorFlow and Keras 2."""

from tests.samples import maker
from tests.samples.plain import ramp

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def module():
    import tensorflow as tf

    root = tf.Module()
    root.kernel = tf.Variable(ramp(4, 3))
    root.half = tf.Variable(tf.ones(2, tf.bfloat16))
    root.words = tf.Variable(["vocabulary", "", "x" * 300])
    return root, {f"kernel{VALUE}": ramp(4, 3), f"half{VALUE}": root.half.numpy()}


@maker("tf-checkpoint")
def tf_objects(path):
    import tensorflow as tf

    root, arrays = module()
    tf.train.Checkpoint(root).write(str(path / "ckpt-1"))
    return arrays


@maker("tf-checkpoint")
def tf_sliced(path):
    import tensorflow.compat.v1 as tf

    path.mkdir()
    with tf.Graph().as_default(), tf.Session() as session:
        tf.get_variable("table", [10, 4], partitioner=tf.fixed_size_partitioner(3))
        session.run(tf.global_variables_initializer())
        tf.train.Saver(sharded=True).save(session, str(path / "model.ckpt"), global_step=5)
    return {"table": ramp(10, 4)}


@maker("tf-savedmodel")
def tf_saved_model(path):
    import tensorflow as tf

    root, arrays = module()
    tf.saved_model.save(root, str(path))
    return arrays


def keras2(layers, prefix=""):
    import tf_keras

    dense = [tf_keras.layers.Dense(64, name=f"d{n}") for n in range(layers)]
    model = tf_keras.Sequential([tf_keras.Input([64]), *dense])
    return model, {f"{prefix}{d.name}/{w.name}": w.numpy() for d in dense for w in d.weights}


@maker("keras-h5", "keras2.h5")
def keras2_model(path):
    model, arrays = keras2(100, "model_weights/")
    model.save(path)
    return arrays


@maker("keras-weights", "keras2_weights.h5")
def keras2_weights(path):
    model, arrays = keras2(100)
    model.save_weights(path)
    return arrays


@maker("keras", "keras2.keras")
def keras2_archive(path):
    model, _ = keras2(1)
    model.save(path)
    return {"layers/dense/vars/0": ramp(64, 64), "layers/dense/vars/1": ramp(64)}
