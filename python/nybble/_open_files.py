"""The process's limit on open files, of which each connection takes one."""

import contextlib
import resource


def raise_open_file_limit() -> None:
    """The usual soft limit of 1024 is far below what the system allows."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Some sandboxes refuse, and small loads still work.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
