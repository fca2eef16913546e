"""For commands that write large files."""

import signal
import sys


def unwind_on_signals() -> None:
    """By default these end the process at once, and would leave the unfinished files on the disk."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
