"""Runs jobs in an engine's own environment, with nybble's plug-ins installed there from this checkout."""

import json
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import nybble

PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"


def entry_points():
    """Each group's target, as pyproject.toml has it."""
    return dict(re.findall(r'\[project\.entry-points\."(.+)"\]\nnybble = "(.+)"', PYPROJECT.read_text()))


def python_of(engine):
    variable = f"NYBBLE_{engine.upper()}_PYTHON"
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a Python that has {engine}")
    return os.environ[variable]


def version_of(engine):
    program = f"from importlib import metadata; print(metadata.version('{engine.lower()}'))"
    return subprocess.check_output([python_of(engine), "-c", program], text=True).strip()


def _install(folder):
    """An editable install keeps the extension module apart from the sources, so link each."""
    (folder / "nybble").mkdir()
    package = Path(nybble.__file__).parent
    for path in {path.name: path for path in [*package.iterdir(), Path(nybble._core.__file__)]}.values():
        (folder / "nybble" / path.name).symlink_to(path)
    (folder / "nybble_plugins").symlink_to(package.parent / "nybble_plugins")
    record = folder / f"nybble-{nybble.__version__}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: nybble\nVersion: {nybble.__version__}\n")
    groups = [f"[{group}]\nnybble = {target}\n" for group, target in entry_points().items()]
    (record / "entry_points.txt").write_text("".join(groups))


def run_jobs(engine, jobs, ranks=1, script="run"):
    """The results by name, as running.py describes them, and as "log" all that the engine printed."""
    runner = Path(__file__).parent / f"{script}_in_{engine.lower()}.py"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _install(folder)
        (folder / "jobs.json").write_text(json.dumps(jobs))
        log, processes = folder / "log", []
        output = stack.enter_context(log.open("w"))
        environment = os.environ | {"PYTHONPATH": str(folder)}
        for rank in range(ranks):
            command = [python_of(engine), runner, folder, str(rank), str(ranks)]
            processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            stack.callback(processes[-1].kill)
        assert [process.wait(timeout=1800) for process in processes] == [0] * ranks, log.read_text()[-5000:]
        results = {job["name"]: torch.load(folder / f"{job['name']}.pt") for job in jobs}
        return results | {"log": log.read_text()}
