"""Whom a daemon serves, as users meet it. tests/rdma has the same for rdma://."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.running import loopback_endpoint
from support.network import new_key, start_daemon
from support.programs import Programs
from support.tiny_models import Llama, random_tokens

OWNER, GUEST, STRANGER = 60001, 60002, 60003


@pytest.fixture
def model(tiny_models) -> Path:
    return tiny_models.path(Llama.narrow(), "Q8_0")


def as_user(user: int) -> tuple:
    return ("setpriv", "--reuid", user, "--regid", user, "--clear-groups")


class Machine:
    """Copies of the programs and the model that every user can read, and a socket in a folder of OWNER's."""

    def __init__(self, programs: Programs, model: Path) -> None:
        (programs.home / "bin").mkdir(0o755)
        for name in ("expert", "expertd"):
            shutil.copy(programs.build / "bin" / name, programs.home / "bin")
        programs.build = programs.home
        del programs.environment["LD_PRELOAD"]  # It lies in the build folder, which may be private.
        programs.home.chmod(0o1777)
        self.programs = programs
        self.model = Path(shutil.copy(model, programs.home))
        self.folder = programs.home / "run"
        self.folder.mkdir(0o755)
        os.chown(self.folder, OWNER, OWNER)
        self.endpoint = f"shm:{self.folder}/socket"

    def serve(self, *flags: object) -> None:
        start_daemon(self.programs, "-m", self.model, "--listen", self.endpoint, *flags, prefix=as_user(OWNER))

    def refusal(self, user: int) -> str:
        result = self.programs.run("expert", "status", "--experts", self.endpoint, prefix=as_user(user), check=False)
        assert result.returncode == 1 and not result.stdout and self.endpoint in result.stderr
        return result.stderr

    def decode(self, user: int) -> tuple[bytes, int]:
        """The logits, and how many requests to compute the daemon has had."""
        out, shared = self.programs.home / f"{user}.f32", ("--experts", self.endpoint)
        request = ("-ngl", 0, "-m", self.model, "--tokens", ",".join(map(str, random_tokens(8))), "--prefill", 4)
        self.programs.run("expert", "logits", *request, "-o", out, *shared, prefix=as_user(user))
        status = json.loads(self.programs.run("expert", "status", "--json", *shared).stdout)
        return out.read_bytes(), status["compute_count"]


@pytest.fixture
def machine(programs, model) -> Machine:
    if subprocess.run([*map(str, as_user(OWNER)), "true"], capture_output=True).returncode:
        pytest.skip("only root can act as other users")
    return Machine(programs, model)


def test_shm_admits_no_other_user_even_where_the_socket_is_open_to_all(machine):
    machine.serve()
    assert f"--allow-user {GUEST}" in machine.refusal(GUEST)
    (machine.folder / "socket").chmod(0o666)
    assert f"--allow-user {GUEST}" in machine.refusal(GUEST)


def test_an_allowed_user_gets_the_same_logits_without_the_memory(machine):
    machine.serve("--allow-user", "nobody", "--allow-user", GUEST)
    assert f"--allow-user {STRANGER}" in machine.refusal(STRANGER)
    expected, request_count = machine.decode(OWNER)
    assert request_count == 0
    logits, request_count = machine.decode(GUEST)
    assert logits == expected and request_count > 0


def test_a_client_distrusts_another_users_socket_in_a_common_folder(machine):
    machine.endpoint = f"shm:{machine.programs.home}/socket"
    machine.serve("--allow-user", GUEST)
    assert "does not own the socket's folder" in machine.refusal(GUEST)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--allow-user", "nobody"], "--listen shm:PATH"),
        (["--listen", "shm:socket", "--allow-user", "no such user"], "there is no user 'no such user'"),
        (["--listen", "tcp://*:7000"], "--key-file"),
        (["--listen", "rdma://127.0.0.1:7000"], "rdma://127.0.0.1:7000"),
    ],
)
def test_a_daemon_does_not_start_with_unclear_admission(programs, model, flags, part):
    result = programs.run("expertd", "-m", model, *flags, check=False)
    assert result.returncode == 2 and part in result.stderr


def test_rdma_without_a_device_or_its_libraries_is_refused_by_name(programs, model, tmp_path):
    if Path("/dev/infiniband").exists():
        pytest.skip("this machine may have an RDMA device")
    endpoint, key = loopback_endpoint().replace("tcp", "rdma"), new_key(programs, tmp_path / "key")
    for command in (("expertd", "-m", model, "--listen"), ("expert", "status", "--experts")):
        result = programs.run(*command, endpoint, "--key-file", key, check=False)
        cause = {1: "no RDMA device", 2: "libibverbs"}[result.returncode]
        assert endpoint in result.stderr and cause in result.stderr
