"""Every use of the private API of Orbax and of its path library. docs/orbax.md lists them."""

import asyncio
from typing import Any

import orbax.checkpoint as ocp
from orbax.checkpoint._src.futures import future
from orbax.checkpoint._src.metadata import sharding, tree

TreeMetadata = tree.TreeMetadata


def default_policy(options: Any) -> Any:
    return ocp.checkpoint_manager._get_default_preservation_policy(options)


def folders_made() -> Any:
    """A future that ends once Orbax has prepared the folders of the save that is starting."""
    return future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0), name="cloudckpt-ready")


def sharding_text(jax_sharding: Any) -> str | None:
    found = sharding.from_jax_sharding(jax_sharding)
    return None if found is None else str(found.to_serialized_string())


def sharding_metadata(text: str) -> Any:
    return sharding.from_serialized_string(text)


def tree_metadata(leaves: Any, custom_metadata: Any, use_zarr3: bool) -> Any:
    return tree.build_default_tree_metadata(
        leaves, custom_metadata=custom_metadata, use_zarr3=use_zarr3
    )


def process_of(device: Any) -> int:
    return int(ocp._src.multihost.multihost.process_index_from_device(device))
