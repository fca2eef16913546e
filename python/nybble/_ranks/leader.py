"""Starts the other ranks, and ends the group as soon as one of them dies or stops."""

import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nybble import _core, _options
from nybble._ranks import follower
from nybble._ranks.assignment import Assignment

SILENT_SECONDS = 10
_STARTING_SECONDS = 60  # for an interpreter on a busy machine, before its first beat
_ABANDONED = "rank 0 could not start"
# For tests on a machine with one GPU.
_SHARE_GPU = "NYBBLE_RANKS_SHARE_GPU"


def choose_gpus(device: str, ranks: int) -> list[int | None]:
    """One for each rank. Refuses more ranks than there are GPUs."""
    if _core.describe_device(device)["backend"] != "cuda":
        return [None] * ranks
    return [*(_core.choose_gpus(1) * ranks if os.environ.get(_SHARE_GPU) else _core.choose_gpus(ranks))]


@contextmanager
def leading(
    open_model: Callable[..., _core.Model], options: _options.EngineOptions, ranks: int
) -> Iterator[_core.Group]:
    """The followers live on after the block, as long as the engine that takes the group."""
    gpus, library = choose_gpus(options.device, ranks), _nccl_library()
    threads = max(1, _core.describe_device("reference")["processors"] // ranks)
    pairs = [socket.socketpair() for _ in range(1, ranks)]
    group = _core.Group(0, ranks, [ours.detach() for ours, _ in pairs], library)
    assignments = [
        Assignment(rank, ranks, theirs.detach(), gpus[rank], library, open_model, options)
        for rank, (_, theirs) in enumerate(pairs, start=1)
    ]
    abandoned = threading.Event()
    # The kernel kills a follower when the thread that started it ends, so that must be this one.
    watcher = threading.Thread(
        target=_watch, args=[group, assignments, threads, abandoned], name="nybble-ranks", daemon=True
    )
    watcher.start()
    try:
        yield group
    except BaseException:
        group.end(_ABANDONED)
        abandoned.set()  # A follower looks at its socket only once it has loaded.
        watcher.join()
        raise


def _nccl_library() -> str:
    """That of NVIDIA's wheel, which torch would also load, or else the system's."""
    name = "libnccl.so.2"
    in_wheels = (Path(folder, "nvidia", "nccl", "lib", name) for folder in sys.path)
    return str(next(filter(Path.is_file, in_wheels), name))


class _Follower:
    def __init__(self, assignment: Assignment, threads: int) -> None:
        self.rank = assignment.rank
        self._patience = _STARTING_SECONDS
        self._last_words = b""
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        if os.environ.get(_SHARE_GPU):
            environment |= {"NCCL_HOSTID": f"nybble-{self.rank}"}
        self.lifeline, theirs = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, follower.__file__, str(os.getpid()), str(theirs), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                env=environment,
                pass_fds=[theirs, assignment.socket],
                start_new_session=True,  # Ctrl-C is the leader's to handle.
            )
        finally:
            os.close(theirs)
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump(assignment, pipe)

    def listen(self) -> str | None:
        """Gives what became of it, once it has ended."""
        heard = os.read(self.lifeline, 1 << 16)
        self._patience = SILENT_SECONDS
        self._last_words += heard.replace(follower.BEAT, b"")
        if heard:
            return None
        if self._last_words:
            return f"rank {self.rank} failed: {self._last_words.decode(errors='replace')}"
        status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"rank {self.rank} has died ({how})"

    def count_silence(self) -> str | None:
        """Counted, and not timed, so that a machine that was suspended loses no rank."""
        self._patience -= follower.BEAT_SECONDS
        return f"rank {self.rank} has stopped answering" if self._patience <= 0 else None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self.lifeline)


def _watch(
    group: _core.Group, assignments: list[Assignment], threads: int, abandoned: threading.Event
) -> None:
    followers: list[_Follower] = []
    try:
        try:
            followers.extend(_Follower(assignment, threads) for assignment in assignments)
        finally:
            for assignment in assignments:
                os.close(assignment.socket)
        group.end(_first_loss(followers, abandoned))
    except Exception as error:
        group.end(f"the other ranks could not be started: {error}")
    for each in followers:
        each.kill()


def _first_loss(followers: list[_Follower], abandoned: threading.Event) -> str:
    with selectors.DefaultSelector() as selector:
        for each in followers:
            selector.register(each.lifeline, selectors.EVENT_READ, each)
        counted_at = time.monotonic()
        while not abandoned.is_set():
            losses: list[str | None] = [
                key.data.listen() for key, _ in selector.select(follower.BEAT_SECONDS)
            ]
            if time.monotonic() - counted_at >= follower.BEAT_SECONDS:
                counted_at = time.monotonic()
                losses += [each.count_silence() for each in followers]
            if loss := next(filter(None, losses), None):
                return loss
    return _ABANDONED
