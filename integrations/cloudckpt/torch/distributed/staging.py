"""A state dict, split into its tensors' bytes and everything else, and put together again."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cloudckpt.background.snapshot import Block, on_host
from cloudckpt.loaders.device import Span
from cloudckpt.torch import devices
from cloudckpt.torch.distributed import internals

_Rebuild = Callable[[Sequence[Block]], Any]


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def typed(block: Block, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor on just these bytes."""
    if not len(block):
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    flat = block.buffer if isinstance(block, Span) else devices.flat(on_host(block))
    result: torch.Tensor = flat.view(dtype).reshape(tuple(shape))
    return result


def split(state: Any) -> tuple[list[Block], _Rebuild]:
    """Only the blocks still refer to memory that training changes."""
    splitter = _Splitter()
    rebuild = splitter.visit(state)
    return splitter.blocks, rebuild


class _Splitter:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._known: dict[object, int] = {}

    def visit(self, value: Any) -> _Rebuild:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, Mapping):
            entries = {key: self.visit(each) for key, each in value.items()}
            if not isinstance(value, dict):
                return lambda blocks: {key: each(blocks) for key, each in entries.items()}
            (shell := copy.copy(value)).clear()  # Its type and attributes may be saved with it.
            return lambda blocks: _filled(shell, entries, blocks)
        if (kind := type(value)) in (list, tuple):
            items = [self.visit(each) for each in value]
            return lambda blocks: kind(each(blocks) for each in items)
        return _copied(copy.deepcopy(value))

    def _tensor(self, tensor: Any) -> _Rebuild:
        if is_plain(tensor):
            shape, dtype, block = tensor.shape, tensor.dtype, devices.block_of(tensor)
            # Tied weights are copied once.
            start = (
                block.buffer.data_ptr()
                if isinstance(block, Span)
                else devices.flat(block).data_ptr()
            )
            number = self._known.setdefault((tensor.device, start, len(block)), len(self.blocks))
            if number == len(self.blocks):
                self.blocks.append(block)
            return lambda blocks: typed(blocks[number], shape, dtype)
        if sharded := internals.with_shards(tensor, self.visit):
            return lambda blocks: sharded(lambda each: each(blocks))
        if hasattr(tensor, "__tensor_flatten__"):  # DTensor, and other wrappers.
            names, context = tensor.__tensor_flatten__()
            values = {name: getattr(tensor, name) for name in names}
            inner = {
                n: self.visit(v) if isinstance(v, torch.Tensor) else _copied(v)
                for n, v in values.items()
            }
            kind, size, stride = type(tensor), tensor.size(), tensor.stride()
            return lambda blocks: kind.__tensor_unflatten__(
                _filled({}, inner, blocks), context, size, stride
            )
        return _copied(tensor.detach().clone())


def _copied(value: Any) -> _Rebuild:
    return lambda _: value


def _filled(shell: Any, entries: Mapping[Any, _Rebuild], blocks: Sequence[Block]) -> Any:
    for key, each in entries.items():
        shell[key] = each(blocks)
    return shell
