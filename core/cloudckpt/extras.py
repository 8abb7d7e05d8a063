"""Optional dependencies, and the line that installs each."""

from importlib.util import find_spec


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def require(extra: str, purpose: str, *any_of: str) -> None:
    """Raise unless one of the modules is installed. Nothing is imported."""
    if not any(map(is_installed, any_of)):
        raise ModuleNotFoundError(
            f"{purpose} needs {any_of[0]}, which is not installed. "
            f'Install it with: pip install "cloudckpt[{extra}]"',
            name=any_of[0],
        )
