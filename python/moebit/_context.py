"""Contexts, and which one a call gets if it names none."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from moebit._arrays import HOST
from moebit._fields import fill
from moebit._library import allow_interrupts, c, checked, choices, raise_for, text

_DEFAULT_STREAM = 0  # which is never captured or destroyed, and so needs no query and no event


class Context:
    """A backend ("cpu", "ref" or "cuda") with its workspace.

    Calls on one context take turns; those on separate contexts run at the same time. On CUDA each
    call goes to PyTorch's current stream, after the context's earlier work.
    """

    def __init__(
        self,
        backend: str = "cpu",
        *,
        threads: int | None = None,
        isa: str | None = None,
        device: int | None = None,
    ) -> None:
        config = fill("context_config", backend=backend, threads=threads, isa=isa, device=device)
        allow_interrupts()  # the import may have been on another thread
        self._handle = ctypes.c_void_p()
        checked(c.context_create, config, self._handle)
        self._lock = threading.Lock()
        self._stream: Any = None
        self._stream_handle: int | None = None
        self._last_call: Any = None  # an event
        self._captured = False
        self._garbage: list[Callable[[Any], None]] = []
        weakref.finalize(self, _destroy, self._handle, self._garbage).atexit = False

        settings = c.context_settings(self._handle).contents
        self.backend = choices("backend")[settings.backend]
        self.isa = choices("isa")[settings.isa]
        self.threads: int = settings.threads
        self.device: int | None = settings.device if self.backend == "cuda" else None
        self.native_preset = choices("preset")[c.context_native_preset(self._handle)]
        self.description = text(c.context_describe(self._handle))

    def __repr__(self) -> str:
        return f"<moebit.Context {self.backend}: {self.description}>"

    def __reduce__(self) -> Any:
        raise TypeError("a moebit.Context cannot be copied or pickled")

    @property
    def workspace_bytes(self) -> int:
        with self._lock:
            return int(c.context_workspace_bytes(self._handle))

    def synchronize(self) -> None:
        """Waits for the context's work and raises its errors."""
        call(self, c.synchronize)


def _destroy(handle: Any, garbage: list[Callable[[Any], None]]) -> None:
    _collect(handle, garbage)
    c.context_destroy(handle)


def _collect(handle: Any, garbage: list[Callable[[Any], None]]) -> None:
    while garbage:
        garbage.pop()(handle)


def memory_of(context: Context) -> int:
    return HOST if context.device is None else context.device


def _torch_cuda(context: Context) -> Any:
    torch = sys.modules.get("torch")
    in_use = context.device is not None and torch is not None and torch.cuda.is_initialized()
    return torch.cuda if torch and in_use else None


def _capturing(context: Context) -> bool:
    return bool((cuda := _torch_cuda(context)) and cuda.is_current_stream_capturing())


def _follow_stream(context: Context, cuda: Any, capturing: bool) -> None:
    """Orders the current stream behind the context's last call, since they share a workspace."""
    last, stream = context._stream, cuda.current_stream(context.device)
    # A capture cannot wait for work outside it, and need not: PyTorch waits for the device before
    # it starts one. Outside a capture the last stream may be destroyed, so its event is used.
    if not capturing and context._stream_handle == _DEFAULT_STREAM:
        stream.wait_stream(last)
    elif not capturing and context._last_call is not None:
        stream.wait_event(context._last_call)
    elif capturing and context._captured:
        with cuda.stream(last):
            forked = cuda.is_current_stream_capturing()
        if forked:
            stream.wait_stream(last)
    c.context_set_stream(context._handle, stream.cuda_stream)
    context._stream, context._stream_handle = stream, stream.cuda_stream


def _begin(context: Context) -> bool:
    """Puts the context on the current stream. Returns whether `_end` must follow."""
    handle, capturing = _DEFAULT_STREAM, False
    if cuda := _torch_cuda(context):
        # Asking for the handle alone takes a twentieth of the time that a Stream takes to make.
        handle = sys.modules["torch"]._C._cuda_getCurrentRawStream(context.device)
        capturing = handle != _DEFAULT_STREAM and cuda.is_current_stream_capturing()
        if handle != context._stream_handle:
            _follow_stream(context, cuda, capturing)
    context._captured = capturing
    if context._garbage and not capturing:
        _collect(context._handle, context._garbage)
    return handle != _DEFAULT_STREAM and not capturing


def _end(context: Context) -> None:
    context._last_call = context._last_call or sys.modules["torch"].cuda.Event()
    context._last_call.record(context._stream)


@contextlib.contextmanager
def held(context: Context) -> Iterator[Any]:
    """The C context, on the current stream, for this thread alone."""
    with context._lock:
        ends = _begin(context)
        try:
            yield context._handle
        finally:
            if ends:
                _end(context)


def _empty_torch_cache(context: Context) -> bool:
    """Gives PyTorch's free blocks back to the driver, which a capture does not allow."""
    cuda = None if _capturing(context) else _torch_cuda(context)
    if cuda:
        cuda.empty_cache()
    return bool(cuda)


def call(context: Context, function: Any, *arguments: Any) -> None:
    with context._lock:  # `held` would add a tenth to a small layer's time on the host
        handle, ends = context._handle, _begin(context)
        try:
            status = function(handle, *arguments)
            if (
                status
                and choices("status")[status] == "out_of_memory"
                and _empty_torch_cache(context)
            ):
                status = function(handle, *arguments)
            if status:
                raise_for(status, text(c.last_error(handle)))
        finally:
            if ends:
                _end(context)


def release(context: Context, destroy: Callable[[Any], None]) -> None:
    """Runs `destroy` on the C context now, or else at the context's next call.

    The garbage collector strikes anywhere: inside a call, or inside a capture that freeing would
    break.
    """
    context._garbage.append(destroy)
    if not _capturing(context) and context._lock.acquire(blocking=False):
        try:
            _collect(context._handle, context._garbage)
        finally:
            context._lock.release()


_chosen: contextvars.ContextVar[Context | None] = contextvars.ContextVar("moebit", default=None)
_of_thread = threading.local()
_of_gpu: dict[int, Context] = {}  # for the whole process, since graphs point into their workspaces


@contextlib.contextmanager
def use(context: Context) -> Iterator[Context]:
    """Makes `context` that of the calls in the block that name none, for arrays on its device."""
    token = _chosen.set(_expect_context(context))
    try:
        yield context
    finally:
        _chosen.reset(token)


def _expect_context(context: object) -> Context:
    if not isinstance(context, Context):
        raise TypeError(f"context must be a moebit.Context, not {type(context).__name__}")
    return context


def chosen_context(context: Context | None, device: int | None) -> Context | None:
    """The context that the caller asked for. A device of None suits any."""
    if context is not None:
        return _expect_context(context)
    chosen = _chosen.get()
    return chosen if chosen and device in (None, memory_of(chosen)) else None


def _shared_context(device: int) -> Context:
    if device == HOST:
        if not hasattr(_of_thread, "context"):
            _of_thread.context = Context()
        return _expect_context(_of_thread.context)
    if device not in _of_gpu:
        _of_gpu.setdefault(device, Context("cuda", device=device))
    return _of_gpu[device]


def context_for(context: Context | None, device: int | None) -> Context:
    return chosen_context(context, device) or _shared_context(HOST if device is None else device)
