"""How a command ends: one line on stderr, and a code that a script can tell apart."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import typer

from cloudckpt.cli import output
from cloudckpt.cli.flags import naming_flags
from cloudckpt.errors import CheckpointError, CorruptCheckpointError, UnknownFormatError
from cloudckpt.location import redact

# Click's own class, or that of the private copy of Click in newer releases of Typer.
_UsageError: Any = typer.BadParameter.__base__


class Code(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    DENIED = 4
    DAMAGED = 5
    PINNED = 6
    NO_CHECKPOINT = 7
    NOT_CONFIRMED = 8
    INTERRUPTED = 128 + signal.SIGINT
    CLOSED_PIPE = 128 + signal.SIGPIPE
    TERMINATED = 128 + signal.SIGTERM


class Failure(Exception):
    """An outcome that is an error only to the command line."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so that uploads are aborted and probes removed."""


_CODES: dict[type[Exception], Code] = {
    CorruptCheckpointError: Code.DAMAGED,
    UnknownFormatError: Code.NO_CHECKPOINT,
    FileNotFoundError: Code.NOT_FOUND,
    PermissionError: Code.DENIED,
    IsADirectoryError: Code.USAGE,
    ValueError: Code.USAGE,
    _UsageError: Code.USAGE,
    CheckpointError: Code.FAILED,
    OSError: Code.FAILED,
    ImportError: Code.FAILED,
}


def code_of(run: Callable[[], None]) -> int:
    try:
        code = _outcome(run)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return int(Code.CLOSED_PIPE)
    return int(code)


def code_for(error: Exception) -> Code:
    if isinstance(error, Failure):
        return error.code
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Code.FAILED)


def message_for(error: Exception) -> str:
    if isinstance(error, _UsageError):
        command = getattr(getattr(error, "ctx", None), "command_path", "cloudckpt")
        cause = redact(error.format_message())
        return f"{cause if cause.endswith(('.', '?')) else cause + '.'} See `{command} --help`."
    if isinstance(error, OSError) and error.strerror and error.filename is None:
        return naming_flags(error.strerror)
    if isinstance(error, (Failure, *_CODES)):
        return naming_flags(str(error))
    return f"Unexpected {type(error).__name__}: {redact(str(error))}"


def _outcome(run: Callable[[], None]) -> int:
    try:
        with _one_line_warnings(), _unwinding_on_sigterm():
            run()
    except typer.Exit as done:
        return done.exit_code
    except BrokenPipeError:
        raise
    except KeyboardInterrupt as stop:
        output.error("Interrupted.")
        return Code.TERMINATED if isinstance(stop, _Terminated) else Code.INTERRUPTED
    except Exception as error:
        output.error(message_for(error))
        return code_for(error)
    return Code.OK


def _discard_output() -> None:
    """Python flushes once more as it exits, and would complain about the pipe then."""
    with open(os.devnull, "w") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] == "cloudckpt":
            output.warning(naming_flags(record.getMessage()))


@contextlib.contextmanager
def _one_line_warnings() -> Iterator[None]:
    """On the root logger, or Python would print the SDKs' records, tracebacks included."""
    handler = _WarningLines(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.warning(str(message))
            yield
    finally:
        logging.root.removeHandler(handler)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def unwind(*_: object) -> None:
        raise _Terminated

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, unwind))
        yield
