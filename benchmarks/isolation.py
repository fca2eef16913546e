"""Runs each contender in a process of its own, so that a crash, a hang or a CUDA error harms no other.

The processes get ready together. Then they take turns, and each has the device to itself. One that
dies loses only the cell that it was timing: a new process takes the rest, after the others' turns.
"""

import collections
import contextlib
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch

Record = dict[str, Any]


class UnsupportedError(Exception):
    """The contender does not claim to handle this case."""


class Job(Protocol):
    @property
    def name(self) -> str: ...

    def cells(self) -> list[Record]:
        """The fields that identify each result that is owed."""

    def prepare(self) -> None:
        """Slow work, done while nothing is being timed."""

    def measure(self, cell: Record) -> Iterator[Record]: ...


def describe_failure(error: Exception) -> Record:
    """A result's fields. An unexpected error's traceback is printed too."""
    if isinstance(error, UnsupportedError):
        return {"status": "unsupported", "reason": str(error)}
    if isinstance(error, ModuleNotFoundError):
        return {"status": "not installed", "reason": str(error)}
    print("".join(traceback.format_exception(error, limit=-5))[-1500:], file=sys.stderr, flush=True)
    first_line = str(error).strip().partition("\n")[0]
    return {"status": "failed", "reason": f"{type(error).__name__}: {first_line[:200]}"}


def run_jobs(jobs: Sequence[Job], path: Path, patience: float) -> None:
    """Appends results to `path` as they come. Getting ready, and each cell, may take `patience` seconds.

    The caller must not have used CUDA, which does not survive a fork.
    """
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(job, path))) for job in jobs]
        for worker in workers:
            worker.wait_until_ready(start + patience)
        queue = collections.deque(workers)
        while queue:
            worker = queue.popleft()
            worker.take_turn(patience)
            print(f"{time.monotonic() - start:5.1f} s: {worker.summary()}", flush=True)
            if worker.owed:
                queue.append(worker)


class Worker:
    """A job's process, which starts to get ready at once."""

    def __init__(self, job: Job, path: Path) -> None:
        self.owed = job.cells()
        self._job = job
        self._path = path
        self._statuses: collections.Counter[str] = collections.Counter()
        self._start(prepare=True)

    def wait_until_ready(self, deadline: float) -> None:
        """A job that fails to get ready takes its turn unprepared, unless its library is missing."""
        failure = self._listen(deadline)
        if failure is not None and failure["status"] == "not installed":
            for cell in self.owed:
                self._save(cell | failure)
            self.owed = []

    def take_turn(self, patience: float) -> None:
        """Times the cells that are owed, up to the first that ends the process."""
        if self.owed and not self._process.is_alive():
            self._start(prepare=False)
        while self.owed:
            cell = self.owed.pop(0)
            with contextlib.suppress(ConnectionError):  # listening will find that the process has gone
                self._connection.send(cell)
            if failure := self._listen(time.monotonic() + patience):
                self._save(cell | failure)
                # The same number of tokens is likely to take the same kernel, so those cells go last.
                self.owed.sort(key=lambda other: other["tokens"] == cell["tokens"])
                break
        self.close()

    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in sorted(self._statuses.items()))
        return f"{self._job.name}: {counts}"

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _start(self, prepare: bool) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, remote = context.Pipe()
        self._process = context.Process(target=_work, args=(self._job, remote, prepare), daemon=True)
        self._process.start()
        remote.close()

    def _listen(self, deadline: float) -> Record | None:
        """Saves results until the process pauses. If it does not, ends it and returns what went wrong."""
        failure = {"status": "failed", "reason": "it ran out of time"}
        try:
            while self._connection.poll(max(0.0, deadline - time.monotonic())):
                kind, record = self._connection.recv()
                if kind == "pause":
                    return None
                if kind == "failure":
                    failure = record
                    break
                self._save(record)
        except (EOFError, ConnectionError):
            self._process.join(1)
            failure["reason"] = f"its process ended with status {self._process.exitcode}"
        self.close()
        print(f"{self._job.name}: {failure['status']}: {failure['reason']}", flush=True)
        return failure

    def _save(self, record: Record) -> None:
        self._statuses[record["status"]] += 1
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _work(job: Job, connection: Connection, prepare: bool) -> None:
    try:
        with torch.no_grad():
            if prepare:
                job.prepare()
                connection.send(("pause", None))
            while True:
                for record in job.measure(connection.recv()):
                    connection.send(("result", record))
                connection.send(("pause", None))
    except Exception as error:
        connection.send(("failure", describe_failure(error)))
