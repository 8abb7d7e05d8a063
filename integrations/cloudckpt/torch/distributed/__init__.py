"""Storage for PyTorch Distributed Checkpoint. DCP does the planning and the collectives."""

from cloudckpt.torch.distributed import internals as _internals
from cloudckpt.torch.distributed.reader import CloudStorageReader as CloudStorageReader
from cloudckpt.torch.distributed.writer import CloudStorageWriter as CloudStorageWriter

_internals.patch()
