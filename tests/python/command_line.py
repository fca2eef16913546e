"""Runs `nybble` as a user does."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "nybble"]
TIMEOUT_SECONDS = 300


def nybble_command(*arguments, stdin=b"", **environment):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | environment,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def succeed(*arguments, **options):
    result = nybble_command(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def refusal(*arguments, **options):
    """The message for a user's mistake: one, on standard error, with no traceback."""
    result = nybble_command(*arguments, **options)
    assert result.returncode in (1, 2), result.stderr
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert result.stderr.lower().count("error: ") == 1, result.stderr
    return result.stderr
