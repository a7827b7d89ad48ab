"""Too little RAM for the experts, and the limits of cgroups and of `ulimit`."""

import json
import re
import shlex
import subprocess
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from e2e.test_daemon import container, memory_files, start
from harness.running import loopback_endpoint
from support.network import new_key, start_daemon
from support.programs import TIMEOUT_S, Result, end
from support.server import wait_for
from support.stalled_disk import stalled_options
from support.tiny_models import Llama

MIB = 1 << 20
BENCH = ("bench", "-ngl", 0, "-t", 1, "-p", 1, "-n", 1, "-c", 256)
CRAMPED = ("-ngl", 0, "-c", 1 << 17)


@pytest.fixture
def model(tiny_models) -> Path:
    return tiny_models.path(Llama.narrow(), "Q8_0")


@pytest.fixture
def large(tiny_models) -> Path:
    """96 MiB of experts."""
    return tiny_models.path(Llama(expert_count=64))


@pytest.fixture
def within(programs, tmp_path):
    """`within(limit_mib, program, ...)` runs it in a cgroup whose memory.high is that, and whose memory.max is more."""

    def run(limit_mib: int, *command: object) -> Result:
        with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
            process = programs.start(*command, stdout=out, stderr=err, preexec_fn=throttled(tmp_path, limit_mib))
        return Result(process.wait(TIMEOUT_S), (tmp_path / "out").read_text(), (tmp_path / "err").read_text())

    return run


def throttled(folder: Path, high_mib: int | None, group: str = "pod/app", max_mib: int = 4096):
    high = "max" if high_mib is None else high_mib * MIB
    return container(folder, 2, memory_files(2, group, max_mib, 0, 0) | {f"{group}/memory.high": high})


@pytest.mark.parametrize("group", ["pod/app", "pod"])
@pytest.mark.parametrize(("high_mib", "max_mib", "name"), [(8, 4096, "high"), (4096, 8, "max"), (None, 8, "max")])
def test_the_lower_of_memory_high_and_memory_max_binds(programs, large, tmp_path, group, high_mib, max_mib, name):
    daemon = start(programs, "-m", large, prepare=throttled(tmp_path, high_mib, group, max_mib))
    daemon.assert_fails(1, f"the cgroup's memory limit is 8.0 MiB (memory.{name})")


@pytest.mark.parametrize("is_named", [False, True])
def test_experts_past_the_free_ram_do_not_fit_until_the_advised_daemon_holds_them(
    programs, large, within, tmp_path, is_named
):
    model = tmp_path / "it's large.gguf"
    model.symlink_to(large)
    source = ("-m", model, *(("--experts", f"shm:{programs.home}/named") if is_named else ()))
    planning = ("expert", "plan", "-ngl", 0, "-c", 256, *source)
    result = within(80, *planning, "--json")
    plan = json.loads(result.stdout)
    assert (result.returncode, plan["fits"], plan["shortfall"]["place"]) == (1, False, "daemon")
    assert plan["shortfall"]["bytes"] >= plan["ram_bytes"] + plan["daemon_bytes"] - 84 * MIB
    text = within(80, *planning).stdout
    assert plan["remedy"]["daemon_command"][:-4] in text and "Another host" in text

    program, *flags = shlex.split(plan["remedy"]["daemon_command"])
    assert program == "expertd" and flags[-2] == "--ram"
    daemon = start(programs, *flags, prepare=throttled(tmp_path, 80 - plan["ram_bytes"] // MIB))
    assert "more on disk" in daemon.ready_line
    assert json.loads(within(80, *planning, "--json").stdout)["fits"]
    assert within(80, "expert", *BENCH, *source).returncode == 0

    end(daemon.process)  # Killed, so that its socket stays behind.
    assert not json.loads(within(80, *planning, "--json").stdout)["fits"]


def saved_mib(within, model: Path, *flags: object) -> int:
    """The default of --cache-ram, where two full slots would take more than all the RAM."""
    plan = json.loads(within(1400, "expert", "plan", "--serve", "--json", "-m", model, *CRAMPED, *flags).stdout)
    return next(pool["bytes"] for pool in plan["pools"] if pool["name"] == "saved_conversations") // MIB


@pytest.mark.parametrize("is_named", [False, True])
def test_ram_that_a_daemon_has_yet_to_load_is_not_given_to_saved_conversations(programs, large, within, is_named):
    endpoint = f"shm:{programs.home}/expertd-named/socket"
    (programs.home / "expertd-named").mkdir()
    listening, source = (("--listen", endpoint), ("--experts", endpoint)) if is_named else ((), ())
    absent = saved_mib(within, large, *source)

    loading = programs.start("expertd", "-m", large, *listening, **stalled_options())
    wait_for(lambda: any(path.is_socket() for path in programs.home.glob("expertd-*/*")))
    assert abs(saved_mib(within, large, *source) - absent) <= 4
    end(loading)

    start_daemon(programs, "-m", large, *listening)  # The cgroup's figures do not show its memory.
    assert saved_mib(within, large, *source) >= absent + 40


def test_a_plan_waits_for_a_daemon_that_is_on_its_way_out(programs, large, within):
    absent = saved_mib(within, large)
    leaving = programs.start("expertd", "-m", large, **stalled_options())  # It takes two seconds to end.
    (socket,) = wait_for(lambda: [path for path in programs.home.glob("expertd-*/*") if path.is_socket()])
    leaving.terminate()
    wait_for(lambda: not socket.exists())
    assert abs(saved_mib(within, large) - absent) <= 4


def test_a_load_whose_experts_do_not_fit_starts_no_daemon_and_another_host_needs_no_room(programs, large, within):
    result = within(80, "expert", *BENCH, "-m", large)
    assert result.returncode == 1 and not list(programs.home.glob("expertd-*/*"))
    assert re.search("the experts do not fit.*memory.high.*another host.*expertd --ram", result.stderr.splitlines()[-1])
    assert within(80, "expert", "plan", "-ngl", 0, "-m", large, "--experts", loopback_endpoint()).returncode == 0


def test_a_smaller_context_is_advised_before_the_disk_and_vram_flags_beside_it(large, within):
    def remedy(limit_mib: int, *flags: object) -> dict:
        return json.loads(within(limit_mib, "expert", "plan", "--json", "-m", large, *flags).stdout)["remedy"]

    long = ("-ngl", 0, "-c", 1 << 17)
    advice = remedy(240, *long)
    assert advice["flags"].startswith("-c ") and advice["daemon_command"] is None
    assert within(240, "expert", *BENCH, "-m", large, *advice["flags"].split()).returncode == 0

    advice = remedy(360, "--vram", "580M", "--moe-expert-cache-size", 64)
    assert advice["flags"].startswith("--moe-expert-cache-size") and "--ram" in advice["daemon_command"]


# For each limit: its option of prlimit, and values from too low up to enough.
LIMITS = {
    "-n": ("--nofile", range(4, 64)),
    "-f": ("--fsize", [2**power for power in range(13, 28, 2)]),
    "-d": ("--data", range(8 * MIB, 1024 * MIB, 6 * MIB)),
    "-v": ("--as", range(40 * MIB, 1024 * MIB, 12 * MIB)),
}


def climb(name: str, attempt) -> None:
    """Raises the limit until `attempt(prefix)` gives None, where each failure before that gives its last line."""
    option, values = LIMITS[name]
    for count, value in enumerate(values):
        line = attempt(("prlimit", f"{option}={value}"))
        if line is None:
            assert count > 0, "the lowest limit was enough, so nothing was tested"
            return
        assert f"(ulimit {name}) is" in line, f"{option}={value}"
    pytest.fail("the highest limit was not enough")


def last_line(result: Result) -> str | None:
    assert result.returncode in (0, 1), result.stderr
    return result.stderr.splitlines()[-1] if result.returncode else None


@pytest.mark.parametrize("name", ["-n", "-f", "-v"])
def test_a_client_that_starts_its_daemon_works_or_names_the_ulimit(programs, model, name):
    def attempt(prefix):
        env = {"XDG_RUNTIME_DIR": tempfile.mkdtemp(dir=programs.home)}  # So that it joins no earlier daemon.
        return last_line(programs.run("expert", *BENCH, "-m", model, prefix=prefix, env=env, check=False))

    climb(name, attempt)
    wait_for(lambda: not [path for path in programs.home.rglob("*") if path.is_socket()])


@pytest.mark.parametrize(("scheme", "name"), [("tcp", "-n"), ("tcp", "-v"), ("tcp", "-d"), ("shm", "-n")])
def test_a_client_of_a_running_daemon_works_or_names_the_ulimit(programs, model, tmp_path, scheme, name):
    link = (loopback_endpoint(), "--key-file", new_key(programs, tmp_path / "key"))
    link = link if scheme == "tcp" else (f"shm:{programs.home}/daemon",)
    start_daemon(programs, "-m", model, "-t", 1, "--listen", *link)
    command = ("expert", *BENCH, "--experts", *link)
    climb(name, lambda prefix: last_line(programs.run(*command, prefix=prefix, check=False)))


@pytest.mark.parametrize(("scheme", "name"), [("tcp", "-n"), ("tcp", "-v"), ("tcp", "-f"), ("shm", "-n")])
def test_a_daemon_serves_or_names_the_ulimit_to_its_user_or_its_client(programs, model, tmp_path, scheme, name):
    key = ("--key-file", new_key(programs, tmp_path / "key"))

    def attempt(prefix):
        link = (loopback_endpoint(), *key) if scheme == "tcp" else (f"shm:{programs.home}/daemon",)
        flags = ("-m", model, "-t", 1, "--listen", *link)
        daemon = programs.start("expertd", *flags, prefix=prefix, stderr=subprocess.PIPE, text=True)
        line = ""
        for line in daemon.stderr:
            if line.startswith("ready"):
                break
        else:
            return last_line(Result(daemon.wait(), "", line))
        line = last_line(programs.run("expert", *BENCH, "--experts", *link, check=False))
        assert daemon.poll() is None
        end(daemon)
        return line

    climb(name, attempt)


def test_a_server_answers_or_names_ulimit_n(programs, model):
    start_daemon(programs, "-m", model, "-t", 1, "--listen", endpoint := f"shm:{programs.home}/daemon")
    flags = ("--port", 0, "-ngl", 0, "-t", 1, "-c", 256, "--experts", endpoint)

    def attempt(prefix):
        server = programs.start("expert", "serve", *flags, prefix=prefix, stderr=subprocess.PIPE, text=True)
        line = ""
        for line in server.stderr:
            if line.startswith("ready at "):
                with closing(HTTPConnection(line.strip().rpartition("/")[2], timeout=TIMEOUT_S)) as connection:
                    connection.request("GET", "/health")
                    assert connection.getresponse().status == 200
                return None
        return last_line(Result(server.wait(), "", line))

    climb("-n", attempt)


def test_output_past_ulimit_f_names_the_limit(programs, model):
    result = programs.run("expert", "plan", "--json", "-m", model, prefix=("prlimit", "--fsize=512"), check=False)
    assert result.returncode == 1 and "(ulimit -f) is 512 B" in result.stderr
