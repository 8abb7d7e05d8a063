"""`torch.save` and `torch.load` for buckets and disks."""

from cloudckpt.extras import require as _require

_require("torch", "cloudckpt.torch", "torch")

from cloudckpt.torch.loading import load  # noqa: E402
from cloudckpt.torch.saving import async_save, save  # noqa: E402
from cloudckpt.torch.tensors import load_tensors  # noqa: E402

__all__ = ["async_save", "load", "load_tensors", "save"]
