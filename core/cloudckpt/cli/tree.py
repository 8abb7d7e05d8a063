"""Tensors as a tree of their names' levels, with a total at each branch."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cloudckpt.cli import output, units
from cloudckpt.cli.output import Line, Styled
from cloudckpt.formats.base import TensorInfo

_MAX_LEVELS = 32
_HEADER = ("TENSOR", "SHAPE", "DTYPE", "SIZE")
_UNNAMED = "(unnamed)"


@dataclass
class _Node:
    """A branch's label ends in its separator, so `a`, `a.b` and `a/b` stay apart."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    tensor: TensorInfo | None = None
    count: int = 0
    bytes: int = 0


def draw(tensors: Mapping[str, TensorInfo], depth: int | None) -> list[Line]:
    root = _Node()
    for name, tensor in tensors.items():
        node = root
        for label in re.split(r"(?<=[/.])", name, maxsplit=_MAX_LEVELS):
            node = node.children.setdefault(label, _Node())
            node.count += 1
            node.bytes += tensor.bytes
        node.tensor = tensor
    return output.table(_rows(root, None, depth or sys.maxsize), _HEADER, right={3})


def flat(tensors: Mapping[str, TensorInfo]) -> list[Line]:
    rows = (_leaf(name or _UNNAMED, tensor) for name, tensor in tensors.items())
    return output.table(rows, _HEADER, right={3})


def totals(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    return {
        "tensors": len(tensors),
        "elements": sum(math.prod(tensor.shape) for tensor in tensors.values()),
        "bytes": sum(tensor.bytes for tensor in tensors.values()),
    }


def _rows(parent: _Node, indent: str | None, depth: int) -> Iterator[Line]:
    fork, corner, trunk = _guides()
    for number, (label, node) in enumerate(parent.children.items(), 1):
        while len(node.children) == 1:
            ((rest, node),) = node.children.items()
            label += rest
        last = number == len(parent.children)
        name = ("" if indent is None else indent + (corner if last else fork)) + (label or _UNNAMED)
        if node.tensor is not None:
            yield _leaf(name, node.tensor)
            continue
        count = units.counted(node.count, "tensor")
        yield [name, Styled(count, "dim"), "", Styled(units.size(node.bytes), "dim")]
        if depth > 1:
            below = "" if indent is None else indent + ("   " if last else trunk)
            yield from _rows(node, below, depth - 1)


def _leaf(name: str, tensor: TensorInfo) -> Line:
    return [name, str(list(tensor.shape)), Styled(tensor.dtype, "cyan"), units.size(tensor.bytes)]


def _guides() -> tuple[str, str, str]:
    unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    return ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
