"""Runs each contender in a process of its own, so that a crash, a hang or a CUDA error harms no other.

The processes get ready together. Then they take turns, and each has the device to itself.
"""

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

    def measure(self) -> Iterator[Record]: ...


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
    """Appends results to `path` as they come. Getting ready, and each turn, may take `patience` seconds.

    The caller must not have used CUDA, which does not survive a fork.
    """
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(job, path))) for job in jobs]
        ready = [worker for worker in workers if worker.listen(start + patience)]
        print(f"{time.monotonic() - start:5.1f} s: {len(ready)} of {len(jobs)} ready", flush=True)
        for worker in ready:
            worker.take_turn(time.monotonic() + patience)
            print(f"{time.monotonic() - start:5.1f} s: {worker.summary()}", flush=True)


class _Worker:
    def __init__(self, job: Job, path: Path) -> None:
        self._job = job
        self._path = path
        self._records: list[Record] = []
        context = multiprocessing.get_context("fork")
        self._connection, remote = context.Pipe()
        self._process = context.Process(target=_work, args=(job, remote), daemon=True)
        self._process.start()
        remote.close()

    def listen(self, deadline: float) -> bool:
        """Saves results until the job pauses, and says whether it did. If not, the job is over."""
        failure = {"status": "failed", "reason": "it ran out of time"}
        try:
            while self._connection.poll(max(0.0, deadline - time.monotonic())):
                kind, record = self._connection.recv()
                if kind == "pause":
                    return True
                if kind == "failure":
                    failure = record
                    break
                self._save(record)
        except (EOFError, ConnectionError):
            self._process.join(1)
            failure["reason"] = f"its process ended with status {self._process.exitcode}"
        self.close()
        print(f"{self._job.name}: {failure['status']}: {failure['reason']}", flush=True)
        for cell in self._job.cells():
            if not any(cell.items() <= record.items() for record in self._records):
                self._save(cell | failure)
        return False

    def take_turn(self, deadline: float) -> None:
        with contextlib.suppress(ConnectionError):  # listening will find that the process has gone
            self._connection.send(None)
        self.listen(deadline)
        self.close()

    def summary(self) -> str:
        statuses = [record["status"] for record in self._records]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
        return f"{self._job.name}: {counts}"

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _save(self, record: Record) -> None:
        self._records.append(record)
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _work(job: Job, connection: Connection) -> None:
    try:
        with torch.no_grad():
            job.prepare()
            connection.send(("pause", None))
            connection.recv()
            for record in job.measure():
                connection.send(("result", record))
        connection.send(("pause", None))
    except Exception as error:
        connection.send(("failure", describe_failure(error)))
