"""The program of every rank but the first. It runs as a script, and reads its `Assignment` on standard input.

It writes to a pipe, its lifeline: a zero byte every second, and any error that it ends with.
"""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time

BEAT = b"\0"
BEAT_SECONDS = 1
_PR_SET_PDEATHSIG = 1


def _beat(lifeline: int) -> None:
    while True:
        os.write(lifeline, BEAT)
        time.sleep(BEAT_SECONDS)


def _main(leader: int, lifeline: int, search_path: list[str]) -> None:
    # Only the kernel can end a process that is stopped, or that waits inside a driver.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != leader:
        return
    # systemd sends this to a whole service, whose leader then needs its ranks to finish the open requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_beat, args=[lifeline], daemon=True).start()
    sys.path[:] = search_path
    try:
        pickle.load(sys.stdin.buffer).run()
    except Exception as error:
        os.write(lifeline, str(error).encode(errors="backslashreplace"))
        # Leaving this block would free the group, which the rank still uses, and whose socket tells the
        # leader that this process has gone.
        os._exit(1)


if __name__ == "__main__":
    try:
        _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    finally:
        os._exit(1)  # Its device may be waiting for another rank's, and so is not closed.
