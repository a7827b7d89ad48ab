"""What /proc says of a running program."""

from contextlib import suppress
from pathlib import Path


def of_each_thread(pid: int, name: str) -> list[list[int]]:
    """The numbers in the file `name` of each thread."""
    rows = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            rows.append(list(map(int, (task / name).read_text().split())))
    return rows


def children_of(pid: int) -> list[int]:
    """Zombies too."""
    return [child for row in of_each_thread(pid, "children") for child in row]


def processor_seconds(pid: int) -> float:
    return sum(running_ns for running_ns, *_ in of_each_thread(pid, "schedstat")) / 1e9
