"""Samples from Flax and Orbax."""

import unittest.mock

import numpy as np

from tests.samples import maker
from tests.samples.plain import ramp


def tree():
    """A tree with every kind of leaf, and its arrays."""
    import jax.numpy as jnp

    kernel, half = jnp.asarray(ramp(4, 3)), jnp.ones(5, jnp.bfloat16)
    value = {
        "params": {"kernel": kernel, "zeros": np.zeros(3, "int8"), "a.b": half},
        "layers": [kernel, (half,)],
        "step": 7,
        "nothing": None,
        "empty": {},
        "no_items": [],
    }
    arrays = {"params/kernel": kernel, "params/zeros": np.zeros(3, "int8"), "params/a.b": half}
    return value, arrays | {"layers/0": kernel, "layers/1/0": half}


@maker("flax-msgpack", "flax.msgpack")
def flax_file(path):
    from flax import serialization

    value, arrays = tree()
    path.write_bytes(serialization.to_bytes(value | {"rate": np.float32(1), "z": 1j, "s": "text"}))
    return arrays | {"rate": np.float32(1)}


@maker("flax-msgpack", "chunked.msgpack")
def flax_chunked(path):
    from flax import serialization

    with unittest.mock.patch.object(serialization, "MAX_CHUNK_SIZE", 40):
        path.write_bytes(serialization.to_bytes({"big": ramp(5, 6)}))
    return {"big": ramp(5, 6)}


def save_pytree(path, **options):
    import jax
    import orbax.checkpoint as ocp

    value, arrays = tree()
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, value | {"name": "text", "key": jax.random.key(0)})
    return arrays | {"step": np.int64(7), "key": np.zeros(2, "uint32")}


@maker("orbax")
def orbax_ocdbt(path):
    return save_pytree(path)


@maker("orbax")
def orbax_zarr3(path):
    return save_pytree(path, use_zarr3=True)


@maker("orbax")
def orbax_files(path):
    return save_pytree(path, use_ocdbt=False)


def save_step(path, **items):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(path.parent) as manager:
        manager.save(int(path.name), args=ocp.args.Composite(**items))


@maker("orbax", "several_items/3")
def several_items(path):
    from orbax.checkpoint import args

    one, other = args.StandardSave({"w": ramp(2)}), args.PyTreeSave([ramp(3)])
    save_step(path, params=one, optimizer=other, config=args.JsonSave({"rate": 1}))
    return {"params/w": ramp(2), "optimizer/0": ramp(3)}


@maker("orbax", "array_item/3")
def array_item(path):
    from orbax.checkpoint import args

    save_step(path, state=args.StandardSave({"w": ramp(2)}), extra=args.ArraySave(ramp(3)))
    return {"state/w": ramp(2), "extra/checkpoint": ramp(3)}


@maker("orbax", "json_only/3")
def json_only(path):
    from orbax.checkpoint import args

    save_step(path, config=args.JsonSave({"rate": 1}))
    return {}
