"""NVIDIA's libcufile (GPUDirect Storage), through ctypes.

The other bindings hide short reads or errors, or hold the GIL.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from ctypes import POINTER, c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from pathlib import Path

from cloudckpt.process import PerProcess

NAME = "libcufile.so.0"

_OPAQUE_FD = 1


class Unavailable(Exception):
    """cuFile cannot serve this. The text says why."""


class Status(ctypes.Structure):
    """`CUfileError_t`."""

    _fields_ = (("error", c_int), ("cuda_error", c_int))


class _Handle(ctypes.Union):
    _fields_ = (("fd", c_int), ("handle", c_void_p))


class Descriptor(ctypes.Structure):
    """`CUfileDescr_t`."""

    _fields_ = (("type", c_int), ("handle", _Handle), ("fs_ops", c_void_p))


class Library:
    def __init__(self, path: str) -> None:
        self._c = c = ctypes.CDLL(path, use_errno=True)
        c.cuFileDriverOpen.argtypes, c.cuFileDriverOpen.restype = (), Status
        c.cuFileHandleRegister.argtypes = (POINTER(c_void_p), POINTER(Descriptor))
        c.cuFileHandleRegister.restype = Status
        c.cuFileHandleDeregister.argtypes, c.cuFileHandleDeregister.restype = (c_void_p,), None
        c.cuFileRead.argtypes = (c_void_p, c_void_p, c_size_t, c_int64, c_int64)
        c.cuFileRead.restype = c_ssize_t  # Signed: errors are negative.
        self.pid = os.getpid()

    def open_driver(self) -> None:
        """Only with a CUDA device at hand: without one, some releases hang."""
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # Or it litters the cwd.
        with _keeping_stdin():
            _check(self._c.cuFileDriverOpen(), "opening the driver")

    @contextlib.contextmanager
    def registered(self, descriptor: int) -> Iterator[c_void_p]:
        handle, described = c_void_p(), Descriptor(_OPAQUE_FD, _Handle(fd=descriptor), None)
        status = self._c.cuFileHandleRegister(ctypes.byref(handle), ctypes.byref(described))
        _check(status, "registering the file")
        try:
            yield handle
        finally:
            self._c.cuFileHandleDeregister(handle)

    def read(self, handle: c_void_p, base: int, offset: int, start: int, size: int) -> bool:
        """Read from `start` of the file to `base + offset`. False if the file ended first."""
        while size:
            count = self._c.cuFileRead(handle, base, size, start, offset)
            if count == -1:
                raise Unavailable(f"a read failed ({os.strerror(ctypes.get_errno())})")
            if count < 0:
                raise Unavailable(f"a read failed with cuFile error {-count}")
            if not count:
                return False
            offset, start, size = offset + count, start + count, size - count
        return True


_lock = PerProcess(threading.Lock)
_opened: list[Library | str] = []


def library() -> Library:
    """The library with its driver open. That is tried once, whatever comes of it."""
    with _lock.get():
        if not _opened:
            try:
                _opened.append(_open())
            except Unavailable as error:
                _opened.append(str(error))
    if isinstance(found := _opened[0], str):
        raise Unavailable(found)
    if found.pid != os.getpid():
        raise Unavailable("its driver was opened before a fork; spawn this process instead")
    return found


def _open() -> Library:
    # NVIDIA's wheels are not on the linker's path.
    in_wheels = (p for folder in sys.path for p in Path(folder).glob(f"nvidia/*/lib/{NAME}"))
    for path in (NAME, *map(str, in_wheels)):
        try:
            found = Library(path)
        except (OSError, AttributeError):
            continue
        found.open_driver()
        return found
    raise Unavailable(f"{NAME} is not installed; it comes with CUDA, or from pip as nvidia-cufile")


def _check(status: Status, doing: str) -> None:
    if status.error:
        cuda = f" and CUDA error {status.cuda_error}" if status.cuda_error else ""
        raise Unavailable(f"{doing} failed with cuFile error {status.error}{cuda}")


@contextlib.contextmanager
def _keeping_stdin() -> Iterator[None]:
    """The driver closes descriptor 0 when nvidia-fs is loaded without its device nodes."""
    try:
        saved = os.dup(0)
    except OSError:
        yield
        return
    try:
        yield
    finally:
        try:
            os.fstat(0)
        except OSError:
            os.dup2(saved, 0)
        os.close(saved)
