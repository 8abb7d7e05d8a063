"""Durations, sizes and counts, as people write them."""

import re
from datetime import UTC, datetime, timedelta

import typer

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_PREFIXES = "kmgtp"


def parse_duration(text: str) -> timedelta:
    """A bare number is refused: taking days for seconds would remove nearly everything."""
    piece = f"{_NUMBER}([{''.join(_SECONDS)}])"
    if not re.fullmatch(f"(?:{piece})+", text):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 30m, 12h, 7d or 2w")
    try:
        return timedelta(seconds=sum(float(n) * _SECONDS[u] for n, u in re.findall(piece, text)))
    except OverflowError:
        raise typer.BadParameter(f"{text!r} is too long") from None


def parse_size(text: str) -> int:
    match = re.fullmatch(f"{_NUMBER} ?(?:([{_PREFIXES}])(i?))?b?", text.lower())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 500kB, 64MiB or 1GB")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 999.95:
            return f"{count:.1f} {unit}"
    return f"{count:,.0f} TB"


def age(moment: datetime) -> str:
    seconds = max(int((datetime.now(UTC) - moment).total_seconds()), 0)
    unit = next((unit for unit in "dhm" if seconds >= 2 * _SECONDS[unit]), "s")
    return f"{seconds // _SECONDS[unit]}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
