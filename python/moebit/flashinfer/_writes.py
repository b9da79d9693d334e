"""Whether anything has written to a host tensor, from the page tables of Linux 6.7 and later.

Reading a few experts to digest them takes as long as to compute with them. Here the kernel marks
each page that is written to, at the cost of one minor fault, and no handler runs.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
import weakref
from io import FileIO

from torch import Tensor

LEAST_BYTES = 1 << 18  # less is compared with a copy as quickly

# From <linux/userfaultfd.h> and <linux/fs.h>.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_USER_MODE_ONLY, _API, _FEATURE_WP_ASYNC, _MODE_WP = 1, 0xAA, 1 << 15 | 1 << 13, 2
_SCAN_WP_MATCHING, _SCAN_CHECK_WPASYNC = 1, 2
_PAGE_IS_WRITTEN, _PAGE_IS_FILE = 2, 4


@functools.cache
def _files(process: int) -> tuple[FileIO, FileIO]:
    """The userfaultfd and the page map. Those that a child inherits are about its parent."""
    number = _USERFAULTFD.get(platform.machine()) if platform.system() == "Linux" else None
    made = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY) if number else -1
    if made < 0:
        raise OSError("there is no userfaultfd")
    faults = FileIO(made)
    fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _API, _FEATURE_WP_ASYNC, 0))
    return faults, FileIO("/proc/self/pagemap")


class WriteWatch:
    """It errs only towards `written`, as wherever the kernel or a sandbox denies it."""

    def __init__(self, tensor: Tensor) -> None:
        self._place = (tensor.data_ptr(), tensor.nbytes)
        self._start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        self._end = sum(self._place) // mmap.PAGESIZE * mmap.PAGESIZE
        self._clean = self._private = tensor.nbytes < LEAST_BYTES
        if self._clean:
            self._start = self._end = tensor.data_ptr()
        self._rim = self._read_rim()
        if self._clean or tensor.is_pinned():  # a GPU's writes pass the page tables by
            return
        for other in list(_watches):
            if other._start < self._end and self._start < other._end:
                other._poll()  # before their marks are cleared
        with contextlib.suppress(OSError):
            pages = struct.pack("4Q", self._start, self._end - self._start, _MODE_WP, 0)
            fcntl.ioctl(_files(os.getpid())[0], _UFFDIO_REGISTER, pages)
            self._scan(_PAGE_IS_WRITTEN, clear=True)
            self._clean = True
            _watches.add(self)

    def _read_rim(self) -> bytes:
        """The bytes outside the watched pages: other data shares the first and the last."""
        first, last = self._place[0], sum(self._place)
        head = ctypes.string_at(first, self._start - first)
        return head + ctypes.string_at(self._end, last - self._end)

    def _scan(self, category: int, clear: bool = False) -> bool:
        """Whether a page is of the category."""
        found = (ctypes.c_uint64 * 3)()
        flags = _SCAN_CHECK_WPASYNC | _SCAN_WP_MATCHING * clear
        output = (0, 0) if clear else (ctypes.addressof(found), 1)
        fields = (96, flags, self._start, self._end, 0, *output, 0, 0, category, 0, category)
        request = bytearray(struct.pack("12Q", *fields))
        return bool(fcntl.ioctl(_files(os.getpid())[1], _PAGEMAP_SCAN, request))

    def _poll(self) -> None:
        try:
            self._clean = self._clean and not self._scan(_PAGE_IS_WRITTEN)
            # Another process can write to a shared or mapped page.
            self._private = self._private or (self._clean and not self._scan(_PAGE_IS_FILE))
        except OSError:  # the memory has been mapped anew, or this is a child process
            self._clean = False
        self._clean &= self._private

    def written(self, tensor: Tensor) -> bool:
        """Every page must have been read since the watch began, which shows its kind."""
        if (tensor.data_ptr(), tensor.nbytes) != self._place:
            return True
        if self._start < self._end:
            self._poll()
        return not self._clean or self._read_rim() != self._rim


_watches: weakref.WeakSet[WriteWatch] = weakref.WeakSet()
