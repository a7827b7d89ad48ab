"""One run of either engine, and what can be seen of it from outside."""

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from comparison.table import Metric
from harness.running import BenchError, failure, running

Sample = dict[str, Any]
PEAK = "peak_vram_bytes"
POLL_SECONDS = 0.05
# llama-batched-bench prints its result from a logging thread that it does not wait for at exit, so a busy machine can
# lose the line.
MOST_ATTEMPTS = 10


class NoResultError(BenchError):
    """The program ended well, and printed no JSON."""


@dataclass(frozen=True)
class Run:
    """One command line. Rows that need equal runs share the samples."""

    program: Path
    arguments: tuple[object, ...]
    settings: str  # the few flags that the table shows
    renames: tuple[tuple[str, Metric], ...] = ()  # from the program's keys to ours
    watches_vram: bool = False
    daemon_arguments: tuple[object, ...] = ()

    @property
    def command(self) -> list[str]:
        return [str(self.program.absolute()), *map(str, self.arguments)]


def used_vram_bytes() -> int:
    """Summed over all cards, since the driver need not number them as CUDA does."""
    try:
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
    except pynvml.NVMLError as error:
        raise BenchError(f"cannot read the card's memory: {error}") from error


@contextmanager
def watching_vram(sample: Sample) -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise BenchError(f"cannot watch the card's memory: {error}") from error
    readings, is_over = [used_vram_bytes()], threading.Event()

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            readings.append(used_vram_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        pynvml.nvmlShutdown()
    sample[PEAK] = max(readings) - readings[0]


def read_report(run: Run) -> Sample:
    """Runs the program. Each prints its JSON before it frees anything, so that moment is taken as its start-up time."""
    with tempfile.TemporaryFile() as log:
        start, seconds, text = time.monotonic(), 0.0, b""
        try:
            process = subprocess.Popen(run.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        except OSError as error:
            raise BenchError(f"cannot run {run.program}: {error.strerror}") from error
        with process:
            for line in process.stdout or ():
                if text or line.startswith(b"{"):
                    seconds, text = seconds or time.monotonic() - start, text + line
        if process.returncode:
            log.seek(0)
            raise failure(run.program, process.returncode, log.read())
    if not text:
        raise NoResultError(f"{run.program} printed no result")
    try:
        report, _ = json.JSONDecoder().raw_decode(text.decode(errors="replace"))
        return {**report, **{ours: float(report[theirs]) for theirs, ours in run.renames}, Metric.START: seconds}
    except (ValueError, KeyError) as error:
        raise BenchError(f"{run.program} printed a result that cannot be read") from error


def measure_once(run: Run) -> Sample:
    watched: Sample = {}
    with ExitStack() as stack:
        if run.daemon_arguments:
            stack.enter_context(running(run.program.with_name("expertd"), *run.daemon_arguments))
        if run.watches_vram:
            stack.enter_context(watching_vram(watched))
        report = read_report(run)
    return report | watched


def measure(run: Run) -> Sample:
    for _ in range(MOST_ATTEMPTS - 1):
        with suppress(NoResultError):
            return measure_once(run)
    return measure_once(run)
