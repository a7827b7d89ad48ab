"""What a service manager relies on: word of readiness, and the commands in the Kubernetes manifests."""

import json
import socket
import subprocess

import pytest
import yaml

from harness.running import loopback_endpoint
from support.network import daemon_status, new_key
from support.programs import TIMEOUT_S
from support.server import Server, wait_for
from support.tiny_models import GraniteMoe

LAYERS = 5


@pytest.fixture
def model(tiny_models):
    return tiny_models.path(GraniteMoe.narrow(layer_count=LAYERS, expert_count=8, experts_used=2), "Q8_0")


@pytest.fixture
def manager(programs):
    """The socket on which systemd would listen."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(programs.home / "notify"))
        listener.settimeout(TIMEOUT_S)
        yield listener


def test_the_daemon_says_when_it_is_ready_and_when_it_stops(programs, model, manager):
    daemon = programs.start("expertd", "-m", model, env={"NOTIFY_SOCKET": manager.getsockname()})
    assert manager.recv(99) == b"READY=1"
    assert daemon_status(programs, "-m", model)["ready"]
    daemon.terminate()
    assert (manager.recv(99), daemon.wait(TIMEOUT_S)) == (b"STOPPING=1", 0)


def test_the_server_alone_speaks_for_the_daemon_that_it_starts(serve, model, manager):
    server = serve("-m", model, "-t", 1, waits=False, env={"NOTIFY_SOCKET": manager.getsockname()})
    assert manager.recv(99) == b"READY=1"
    assert server.request("/health").status == 200
    server.stop()
    assert manager.recv(99) == b"STOPPING=1"


def test_the_pods_share_the_layers_and_pass_their_probes(programs, serve, model, pytestconfig):
    home, folder = programs.home, pytestconfig.rootpath / "deploy/kubernetes"
    daemon, client = (
        next(yaml.safe_load_all((folder / name).read_text()))["spec"]["template"]["spec"]["containers"][0]
        for name in ("daemons.yaml", "client.yaml")
    )
    new_key(programs, home / "key")
    (home / "api-keys").write_text("sesame\n")
    endpoints = [loopback_endpoint(), loopback_endpoint()]
    environment = programs.environment | {
        "PATH": f"{programs.build / 'bin'}:{programs.environment['PATH']}",
        "MODEL": str(model),
        "LAYERS": str(LAYERS),
        "SHARDS": "2",
        "LLAMA_ARG_PORT": "0",
        "LLAMA_ARG_N_GPU_LAYERS": "0",
    }

    def in_pod(command: list[str], shard: int, **options) -> subprocess.Popen:
        """With this machine's paths and addresses in place of the cluster's."""
        text = json.dumps(command)
        for theirs, ours in {
            "/secret/": f"{home}/",
            "/run/expertd/": f"{home}/{shard}-",
            "tcp://*:7000": endpoints[shard],
            "tcp://expertd-$shard.expertd:7000": f"$(set -- {' '.join(endpoints)}; shift $shard; echo $1)",
        }.items():
            text = text.replace(theirs, ours)
        assert ":7000" not in text
        variables = environment | {"HOSTNAME": f"expertd-{shard}"}
        programs.started.append(subprocess.Popen(json.loads(text), env=variables, start_new_session=True, **options))
        return programs.started[-1]

    def passes(probe: str, shard: int) -> bool:
        return in_pod(daemon[probe]["exec"]["command"], shard).wait(TIMEOUT_S) == 0

    assert not passes("readinessProbe", 0) and not passes("livenessProbe", 0)
    for shard, layers in enumerate([(0, 1), (2, 4)]):
        pod = in_pod(daemon["command"] + daemon["args"], shard)
        wait_for(lambda: pod.poll() is not None or passes("readinessProbe", shard))  # noqa: B023
        assert passes("livenessProbe", shard)
        status = daemon_status(programs, "--experts", f"shm:{home}/{shard}-socket")
        assert (status["first_layer"], status["last_layer"]) == layers

    with (home / "log").open("w") as log:
        server = Server(in_pod(client["command"] + client["args"], 0, stderr=log), home / "log")
    server.await_log("^ready")
    assert server.request(client["readinessProbe"]["httpGet"]["path"]).status == 200
    server.headers = {"Authorization": "Bearer sesame"}
    expected = serve("-m", model, "-t", 1).complete("Hi", 8, temperature=0)["tokens"]
    assert server.complete("Hi", 8, temperature=0)["tokens"] == expected
    server.stop()
