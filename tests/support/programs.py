"""Runs the built programs as a user would, apart from that user's daemons and caches."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TIMEOUT_S = 300  # Meant to catch a hang, even in the emulator under a sanitizer.

# The program and flags that select each back end.
BACKENDS = {"cpu": ("expert", "-ngl", "0"), "emulated": ("expert-emulated",), "card": ("expert",)}


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str


class Programs:
    """The programs in `build`/bin. `home` holds their sockets, so its path must be short."""

    def __init__(self, build: Path, home: Path) -> None:
        self.build = build
        self.home = home
        self.environment = os.environ | {
            "XDG_RUNTIME_DIR": str(home),
            "XDG_CACHE_HOME": str(home / "cache"),
            "XDG_STATE_HOME": str(home / "state"),
            "EMULATOR_VRAM_BYTES": "1G",
        }
        # An installed or unpacked copy has no such library.
        if (naps := build / "bin/nap_in_waits.so").exists():
            self.environment |= {
                "LD_PRELOAD": str(naps),
                "ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
            }
        self.started: list[subprocess.Popen] = []

    def start(
        self, program: str, *arguments: object, env: Mapping[str, str] | None = None, prefix: Sequence = (), **options
    ):
        """Starts a program and returns its Popen, to which `options` go. `close` ends it if the test does not.

        `prefix` is a command that runs it, such as ("nice",).
        """
        path = self.build / "bin" / program
        assert path.exists(), f"{path} is not built; EXPERTD_BUILD names the build folder"
        command = [*map(str, prefix), path, *map(str, arguments)]
        environment = {**self.environment, **(env or {})}
        self.started.append(subprocess.Popen(command, env=environment, start_new_session=True, **options))
        return self.started[-1]

    def run(
        self,
        program: str,
        *arguments: object,
        stdin: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout_s: float = TIMEOUT_S,
        check: bool = True,
        prefix: Sequence = (),
    ) -> Result:
        """Runs a program to its end. With `check`, any exit status but 0 fails the test."""
        # Files, since a daemon that the client started would hold a pipe open after the client has gone.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = self.start(
                program, *arguments, env=env, prefix=prefix, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr
            )
            with suppress(subprocess.TimeoutExpired):
                process.communicate(stdin.encode() if isinstance(stdin, str) else stdin, timeout_s)
            timed_out = process.poll() is None
            end(process)
            result = Result(process.returncode, read_text(stdout), read_text(stderr))

        command = " ".join(map(str, process.args))
        assert not timed_out, f"{command}\nstill ran after {timeout_s} s:\n{result.stderr}"
        assert not check or result.returncode == 0, f"{command}\nexited with {result.returncode}:\n{result.stderr}"
        return result

    def logits(
        self, model: Path, tokens: Sequence[int], prefill: int, *flags: object, backend: str = "cpu", **options
    ) -> np.ndarray:
        """`expert logits`, as an array of len(tokens) - prefill + 1 rows. `options` go to `run`."""
        return self.logits_and_result(model, tokens, prefill, *flags, backend=backend, **options)[0]

    def logits_and_result(
        self, model: Path | None, tokens: Sequence[int], prefill: int, *flags: object, backend: str = "cpu", **options
    ) -> tuple[np.ndarray, Result]:
        """With standard error, to prove that the case was reached. With no `model`, the flags name a daemon."""
        program, *backend_flags = BACKENDS[backend]
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "logits.f32")
            request = ["--tokens", ",".join(map(str, tokens)), "--prefill", prefill, "-o", out]
            request += ["-m", model] if model else []
            result = self.run(program, "logits", *request, *backend_flags, *flags, **options)
            return np.fromfile(out, "<f4").reshape(len(tokens) - prefill + 1, -1), result

    def logits_and_stats(
        self, model: Path, tokens: Sequence[int], prefill: int, *flags: object, **options
    ) -> tuple[np.ndarray, dict]:
        """With the counters of `--stats`, and standard error under "log"."""
        with tempfile.NamedTemporaryFile() as stats:
            logits, result = self.logits_and_result(model, tokens, prefill, "--stats", stats.name, *flags, **options)
            return logits, json.load(stats) | {"log": result.stderr}

    def plan(self, model: Path, *flags: object, backend: str | None = None, **options) -> dict:
        """`expert plan --json`, with "bytes" added: {(name, place): bytes}."""
        program, *backend_flags = BACKENDS[backend] if backend else ("expert",)
        result = self.run(program, "plan", "--json", "-m", model, *backend_flags, *flags, check=False, **options)
        assert result.stdout, result.stderr
        plan = json.loads(result.stdout)
        assert result.returncode == (0 if plan["fits"] else 1)
        return plan | {"bytes": {(pool["name"], pool["place"]): pool["bytes"] for pool in plan["pools"]}}

    def close(self) -> None:
        for process in self.started:
            end(process)


def end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_text(file) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
