"""The `cloudckpt` command."""

from cloudckpt.cli.app import main

__all__ = ["main"]
