"""The `moebit` command, which is the C program in this package."""

import os
import signal
import sys

from moebit._paths import locate


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    command = locate().command
    try:
        os.execv(command, [str(command), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"moebit: cannot start {command}: {error.strerror}")


if __name__ == "__main__":
    main()
