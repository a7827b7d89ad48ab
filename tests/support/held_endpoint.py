"""A stand-in for a running daemon, so that the plan of a large model does not depend on this machine's free RAM."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def held_endpoint(folder: Path) -> Iterator[tuple[str, str]]:
    """Gives the flags that name it. It holds the endpoint's lock, and serves nobody."""
    with (folder / "held.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield "--experts", f"shm:{folder}/held"
