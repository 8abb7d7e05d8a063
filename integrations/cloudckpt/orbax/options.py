"""Options for the stock `CheckpointManager`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import orbax.checkpoint as ocp

from cloudckpt.location import Url
from cloudckpt.options import Options
from cloudckpt.orbax import internals, runs
from cloudckpt.orbax.internals import commits, paths
from cloudckpt.orbax.pins import PinnedSteps

_RETENTION = ("max_to_keep", "keep_period", "keep_time_interval")


def manager_options(
    directory: Url,
    *,
    pin_when: Callable[[int, Any], object] | None = None,
    options: Options | None = None,
    **stock_options: Any,
) -> Any:
    """`ocp.CheckpointManagerOptions` for a manager of `directory`, on any store and with pins.

    The manager keeps what `stock_options` would have it keep, and every pinned step.

    Example::

        manager = ocp.CheckpointManager(url, options=manager_options(url, max_to_keep=3))

    Args:
        pin_when: Called as `pin_when(step, metrics)` for each save. If true, the step is pinned.
        options: How to reach the store, for everything below `directory`.
    """
    if pin_when is not None and not callable(pin_when):
        raise TypeError(f"pin_when must be a function of (step, metrics); got {pin_when!r}.")
    pins = PinnedSteps(directory, options=options)
    stock, root = ocp.CheckpointManagerOptions(**stock_options), pins._root
    if stock.preservation_policy and (given := [n for n in _RETENTION if getattr(stock, n)]):
        raise ValueError(
            f"`preservation_policy` and `{given[0]}` are mutually exclusive. Give one."
        )
    mode = getattr(stock.atomicity_options, "mode", "auto")
    refused = ["temporary_path_class"] if stock.temporary_path_class else []
    if not root.location.is_local:
        refused += [
            name for name in ("todelete_subdir", "todelete_full_path") if getattr(stock, name)
        ]
        refused += ["atomicity_options"] if mode == "atomic_rename" else []
        # Orbax then looks at the step's folder in the background. We have just done so.
        stock.file_options = dataclasses.replace(
            stock.file_options, skip_sync_file_validations=True
        )
    if refused:
        raise ValueError(
            f"Cannot use `{refused[0]}` with {root}: steps are committed and removed in the way "
            "that is safe there. Leave it out."
        )
    pins._run, pins._pin_when = runs.Run(root, stock.multiprocessing_options), pin_when
    runs.register(pins._run)
    paths.patch()
    policy = stock.preservation_policy or internals.default_policy(stock)
    renames = root.location.is_local and mode != "commit_file"
    return dataclasses.replace(
        stock,
        **dict.fromkeys(_RETENTION),
        preservation_policy=ocp.checkpoint_managers.AnyPreservationPolicy([pins, policy]),
        temporary_path_class=commits.Renamed if renames else commits.InPlace,
    )
