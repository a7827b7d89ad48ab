"""A system that is too old is told so before anything is installed or built. Its tools are stand-ins."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OLDEST = ("Debian 12", "Ubuntu 24.04")


def write_jansson(folder: Path, version: str) -> dict[str, str]:
    (folder / "jansson.pc").write_text(f"Name: Jansson\nDescription: A stand-in\nVersion: {version}\n")
    return os.environ | {"PKG_CONFIG_PATH": str(folder)}


@pytest.mark.parametrize(
    ("release", "jansson", "is_refused"),
    [
        ('PRETTY_NAME="Ubuntu 22.04.5 LTS"\nVERSION_CODENAME=jammy', "2.13.1", True),
        ('PRETTY_NAME="Linux Mint 21.3"\nVERSION_CODENAME=virginia\nUBUNTU_CODENAME=jammy', "2.13.1", True),
        ('PRETTY_NAME="Debian GNU/Linux 11"\nVERSION_CODENAME=bullseye', "2.13.1", True),
        ('PRETTY_NAME="Ubuntu 22.04.5 LTS"\nVERSION_CODENAME=jammy', "2.14", False),
        ('PRETTY_NAME="Ubuntu 24.04 LTS"\nVERSION_CODENAME=noble', "0", False),
        ("NAME=Other", "0", False),
    ],
)
def test_the_quick_start_refuses_an_old_release_before_it_does_anything(tmp_path, release, jansson, is_refused):
    private = ["unshare", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private user and mount namespace")
    (tmp_path / "os-release").write_text(f"{release}\n")
    (tmp_path / "model.gguf").touch()
    for tool in ("apt-get", "cmake"):
        (tmp_path / tool).write_text("#!/bin/sh\necho went on >&2\nexit 1\n")
        (tmp_path / tool).chmod(0o755)
    environment = write_jansson(tmp_path, jansson) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = 'mount --bind os-release /etc/os-release && exec "$0" model.gguf'
    command = [*private, "sh", "-c", script, ROOT / "deploy/quickstart"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert ("went on" not in result.stderr) == all(name in result.stderr for name in OLDEST) == is_refused


def test_cmake_refuses_an_old_jansson_and_names_the_oldest_releases(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DEXPERTD_CUDA=OFF"]
    result = subprocess.run(command, env=write_jansson(tmp_path, "2.13.1"), capture_output=True, text=True)
    message = " ".join(result.stderr.split())
    assert result.returncode and all(part in message for part in ("jansson 2.14", *OLDEST))
    assert all(name in (ROOT / "README.md").read_text() for name in OLDEST)
