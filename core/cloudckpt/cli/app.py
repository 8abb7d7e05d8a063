"""The commands, put together."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from cloudckpt.cli import (
    checkup,
    copying,
    datasets,
    exits,
    exporting,
    inspecting,
    listing,
    pinning,
    removing,
)
from cloudckpt.cli.flags import with_store_flags
from cloudckpt.version import __version__

_COMMANDS: dict[str, Callable[..., None]] = {
    "ls": listing.ls,
    "latest": listing.latest,
    "inspect": inspecting.inspect,
    "verify": inspecting.verify,
    "pin": pinning.pin,
    "unpin": pinning.unpin,
    "rm": removing.rm,
    "prune": removing.prune,
    "cp": copying.cp,
    "export": exporting.export,
}
_SDS_COMMANDS: dict[str, Callable[..., None]] = {
    "pack": datasets.pack,
    "ls": datasets.ls,
    "unpack": datasets.unpack,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]

    def run() -> None:
        command = typer.main.get_command(_app())
        # Not `command.main`, which has its own messages and codes for errors and signals.
        with command.make_context("cloudckpt", words) as context:
            command.invoke(context)

    return exits.code_of(run)


def _app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        callback=_root,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, function in _COMMANDS.items():
        app.command(name)(with_store_flags(function))
    app.command("doctor")(with_store_flags(checkup.doctor, retry_deadline=checkup.RETRY_DEADLINE))
    sds = typer.Typer(help="Pack, list and unpack datasets.")
    for name, function in _SDS_COMMANDS.items():
        sds.command(name)(with_store_flags(function))
    app.add_typer(sds, name="sds")
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cloudckpt {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Look at, keep and move checkpoints on gs://, s3://, az:// or a disk."""
