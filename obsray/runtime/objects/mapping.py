"""A driver's or worker's side of the arena: writing extents, and reading them without a copy."""

import ctypes
import mmap
from collections.abc import Iterable

from obsray.base import system
from obsray.runtime.objects.writing import copy_to, write_at
from obsray.wire.messages.objects import Extent

_MAP_FROM = 4 << 20


class _Lender(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    """Exports one extent's memory, and so lives exactly as long as some view of it does."""


class Mapping:
    """The arena, mapped into this process."""

    def __init__(self, path: str, size: int) -> None:
        self.keep_alive: object = None
        """Whatever must last for as long as any view does."""
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._map = mmap.mmap(self._file.fileno(), size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._faulted = 0

    def write(self, extent: Extent, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
        if extent.path is not None:
            with open(extent.path, "wb", buffering=0) as file:
                for offset, data in pieces:
                    write_at(file.fileno(), offset, data)
                file.truncate(extent.size)
        elif extent.backed and extent.size >= _MAP_FROM:
            self._fault_in(extent.offset, extent.offset + extent.size)
            for offset, data in pieces:
                copy_to(self._address + extent.offset + offset, data)
        else:
            for offset, data in pieces:
                write_at(self._file.fileno(), extent.offset + offset, data)

    def read(self, extent: Extent, token: object) -> memoryview:
        """A read-only view. `token` is held until the last view of the extent has gone."""
        address, source = self._address + extent.offset, self._map
        if extent.path is not None:
            with open(extent.path, "rb") as file:
                source = mmap.mmap(file.fileno(), extent.size, access=mmap.ACCESS_COPY)
            address = ctypes.addressof(ctypes.c_char.from_buffer(source))
        lender = _Lender.from_address(address)
        lender.mapping, lender.token, lender.source = self, token, source
        return memoryview(lender).cast("B")[: extent.size].toreadonly()

    def _fault_in(self, start: int, end: int) -> None:
        """Map the pages in one call, the first time that this process writes there."""
        if end > self._faulted:
            first = max(start, self._faulted) // mmap.PAGESIZE * mmap.PAGESIZE
            try:
                self._map.madvise(system.POPULATE_PAGES, first, end - first)
            except OSError:
                return
            if start <= self._faulted + mmap.PAGESIZE:
                self._faulted = end

    def __del__(self) -> None:
        for resource in (getattr(self, "_file", None), self.keep_alive):
            if close := getattr(resource, "close", None):
                close()
