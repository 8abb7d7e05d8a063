"""Cutting a sequence into the parts for training, validation and testing."""

import numbers
from fractions import Fraction
from typing import Any, Literal, overload

Phase = Literal["train", "valid", "test"]
_PHASES = ("train", "valid", "test")


@overload
def split(items: Any, valid: float, test: float, phase: None = None) -> tuple[Any, Any, Any]: ...
@overload
def split(items: Any, valid: float, test: float, phase: Phase) -> Any: ...
def split(items: Any, valid: float, test: float, phase: Phase | None = None) -> Any:
    """Slice `items` into train, validation and test parts, in that order and without shuffling.

    An int is a count. A float is a fraction of the whole, rounded down. `phase` picks one part.

    Example::

        train, valid, test = cloudckpt.sds.split(range(1000), valid=0.1, test=50)
    """
    if phase not in (None, *_PHASES):
        raise ValueError(f'{phase!r} is not a phase. Use "train", "valid" or "test".')
    total = len(items)
    held, tested = _size("valid", valid, total), _size("test", test, total)
    if held + tested > total:
        raise ValueError(
            f"Cannot take valid={valid} and test={test} from {total} items. Make them smaller."
        )
    second = total - int(tested)
    first = second - int(held)
    parts = slice(first), slice(first, second), slice(second, total)
    return items[parts[_PHASES.index(phase)]] if phase else tuple(items[part] for part in parts)


def _size(name: str, size: Any, total: int) -> Fraction:
    if isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0:
        return Fraction(int(size))
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) <= 1:
        # The number that was meant: in floats, 0.29 of 100 is less than 29.
        return Fraction(float(size)).limit_denominator(1_000_000) * total
    raise ValueError(f"{name} must be a count from 0, or a fraction from 0 to 1; got {size!r}.")
