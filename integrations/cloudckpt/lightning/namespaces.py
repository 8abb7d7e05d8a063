"""Lightning ships twice, under two sets of names. We serve whichever are installed."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from cloudckpt.extras import is_installed


@dataclass(frozen=True)
class Namespace:
    trainer: str
    fabric: str

    def in_trainer(self, module: str) -> Any:
        return import_module(f"{self.trainer}.{module}")

    def in_fabric(self, module: str) -> Any:
        return import_module(f"{self.fabric}.{module}")

    @property
    def release(self) -> tuple[int, ...]:
        version = import_module(self.trainer.partition(".")[0]).__version__
        return tuple(int(number) for number in version.split(".")[:2])


def _installed() -> list[Namespace]:
    found, errors = [], []
    shared: Any = import_module("lightning_utilities.core.rank_zero")
    for namespace in (
        Namespace("lightning.pytorch", "lightning.fabric"),
        Namespace("pytorch_lightning", "lightning_fabric"),
    ):
        if is_installed(namespace.trainer.partition(".")[0]):
            try:
                # Each package points the logger that they share at itself. The first keeps it.
                logger = shared.log
                import_module(namespace.trainer)
                if logger is not None and logger.name != shared.__name__:
                    shared.log = logger
                found.append(namespace)
            except ImportError as error:  # A stale copy of one must not stand in the other's way.
                errors.append(error)
    if not found:
        raise errors[0]
    return found


INSTALLED = _installed()
