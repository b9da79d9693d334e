"""An exception for each status of the C library. Each carries the library's message."""


class Error(Exception):
    """The base of moebit's exceptions."""


class InvalidError(Error, ValueError):
    """The input breaks a rule. No output has been written."""


class UnsupportedError(Error, NotImplementedError):
    """The input is valid, but this build, backend or machine cannot give those bits."""


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out."""


class DeviceError(Error, RuntimeError):
    """The GPU or its driver failed, and the outputs are undefined."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class CommError(Error, OSError):
    """A rank gave up, or did not answer in time."""


_BY_STATUS: dict[str, type[Error]] = {
    "invalid": InvalidError,
    "unsupported": UnsupportedError,
    "out_of_memory": OutOfMemoryError,
    "device_error": DeviceError,
    "io_error": FileError,
}


def error_for(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
