"""Checkpoint models straight to a bucket: whole or not at all, at link speed."""

from pkgutil import extend_path

from cloudckpt.errors import CheckpointError, CorruptCheckpointError, UnknownFormatError
from cloudckpt.options import Options
from cloudckpt.streams import GcsCheckpoint, open
from cloudckpt.transfer.copying import copy
from cloudckpt.version import __version__ as __version__

__all__ = [
    "CheckpointError",
    "CorruptCheckpointError",
    "GcsCheckpoint",
    "Options",
    "UnknownFormatError",
    "copy",
    "open",
]
__path__ = extend_path(__path__, __name__)
