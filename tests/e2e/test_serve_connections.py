"""Clients that wait, stall, half-close or have no key. CI also runs this against libmicrohttpd 1.0."""

import ctypes
import json
import os
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path

import pytest

from support.chat_models import CHATTY_QWEN, QWEN, Scripted
from support.network import start_daemon
from support.server import read_events, wait_for

MIB = 1 << 20
MOST_CONNECTIONS = 256
KEY = "X-Api-Key: secret\r\n"
SHORT = {"prompt": [1, 2, 3], "n_predict": 8, "temperature": 0, "ignore_eos": True, "cache_prompt": False}


def head(body_bytes: int, headers: str = "", line: str = "POST /completion HTTP/1.1") -> bytes:
    return f"{line}\r\nHost: localhost\r\n{headers}Content-Length: {body_bytes}\r\n\r\n".encode()


def post(body: dict, **options) -> bytes:
    data = json.dumps(body).encode()
    return head(len(data), **options) + data


def response_on(connection: socket.socket) -> HTTPResponse:
    response = HTTPResponse(connection)
    response.begin()
    return response


def text_of(response: HTTPResponse) -> str:
    assert response.status == 200
    if response.headers["Content-Type"] != "text/event-stream":
        return json.load(response)["content"]
    events = list(read_events(response))
    assert events[-1]["stop"]
    return "".join(event["content"] for event in events)


def read_to_end(connection: socket.socket) -> bytes:
    received = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(MIB):
            received += more
    return received


@pytest.fixture(scope="module")
def model(tiny_models):
    return tiny_models.path(CHATTY_QWEN)


@pytest.fixture(scope="module")
def keyed(serve_for_module, model):
    server = serve_for_module("-m", model, "-c", 256, "-t", 1, "--api-key", "secret")
    server.headers = {"X-Api-Key": "secret"}
    return server


@pytest.fixture(scope="module")
def impatient(serve_for_module, model):
    """A server of one slot that allows a client a second of silence and sends no pings, and its daemon."""
    programs = serve_for_module.programs
    endpoint = f"shm:{programs.home}/held"
    daemon = start_daemon(programs, "-m", model, "--listen", endpoint, "-t", 1)
    experts = ("--experts", endpoint, "--miss", "compute", "--moe-expert-cache-size", 0, "--experts-timeout", 300)
    flags = ("-c", 256, "-np", 1, "-t", 1, "--metrics", "-to", 1, "--sse-ping-interval", 0)
    return serve_for_module("-m", model, *experts, *flags), daemon


@contextmanager
def stopped(daemon):
    """The model stands still meanwhile."""
    daemon.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.send_signal(signal.SIGCONT)


def await_requests(server, count):
    wait_for(lambda: sum(map(server.metrics().get, ("requests_processing", "requests_deferred"))) == count)


def test_the_server_has_loaded_the_libmicrohttpd_that_was_asked_for(keyed):
    wanted = os.environ.get("EXPERTD_MICROHTTPD_VERSION")
    if not wanted:
        pytest.skip("EXPERTD_MICROHTTPD_VERSION names no version")
    (path,) = set(re.findall(r"/\S*/libmicrohttpd\.so\S*", Path(f"/proc/{keyed.process.pid}/maps").read_text()))
    get_version = ctypes.CDLL(path).MHD_get_version
    get_version.restype = ctypes.c_char_p
    assert get_version().decode() == wanted


@pytest.mark.sanitized
@pytest.mark.threaded
def test_waiting_for_the_model_never_counts_as_the_clients_silence(impatient):
    """One request waits in its prompt and the others in the queue, for three times --timeout."""
    server, daemon = impatient
    expected = server.call("/completion", SHORT)["content"]
    with ExitStack() as stack:
        with stopped(daemon):
            streams = (True, False, True, False)
            clients = [stack.enter_context(server.connect(post(SHORT | {"stream": stream}))) for stream in streams]
            await_requests(server, len(clients))
            time.sleep(3)
        assert [text_of(response_on(client)) for client in clients] == [expected] * len(clients)


def test_a_stream_outlasts_a_long_wait_between_two_tokens(impatient):
    server, daemon = impatient
    events = server.stream("/completion", SHORT | {"n_predict": 250})
    next(events)
    with stopped(daemon):
        time.sleep(2)
    assert list(events)[-1]["tokens_predicted"] == 250


@pytest.mark.parametrize(
    "sent", [b"", b"POST /completion HTTP/1.1\r\nHo", head(10) + b"{"], ids=["nothing", "headers", "body"]
)
def test_a_silent_client_is_closed_after_the_timeout(impatient, sent):
    server, _ = impatient
    start = time.monotonic()
    with server.connect(sent) as client:
        assert read_to_end(client) == b""
    assert time.monotonic() - start >= 1


def test_headers_that_trickle_in_do_not_keep_a_connection(impatient):
    server, _ = impatient
    with server.connect(b"GET /health HTTP/1.1\r\nX: ") as client, pytest.raises(ConnectionError):
        for _ in range(3000):
            client.sendall(b"x")
            time.sleep(0.1)


def test_a_client_that_reads_nothing_is_closed_after_the_timeout(impatient):
    server, _ = impatient
    with closing(server.send("/tokenize", {"content": "~ " * 250_000, "with_pieces": True})):
        server.await_log("POST /tokenize: closed, since the client stalled for longer than --timeout")


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n_probs": 2}], ids=["whole", "stream", "logprobs"])
@pytest.mark.sanitized
@pytest.mark.threaded
def test_a_client_that_half_closes_gets_its_answer(impatient, fields, version):
    server, daemon = impatient
    expected = server.call("/completion", SHORT)["content"]
    with ExitStack() as stack:
        with stopped(daemon):
            client = stack.enter_context(server.connect(post(SHORT | fields, line=f"POST /completion HTTP/{version}")))
            client.shutdown(socket.SHUT_WR)
            assert client.recv(1, socket.MSG_PEEK) == b"H"
        assert client.recv(15, socket.MSG_PEEK | socket.MSG_WAITALL) in b"HTTP/1.1 200 OK"
        assert text_of(response_on(client)) == expected


def test_a_client_that_half_closes_gets_its_error_with_the_right_status(serve, model):
    server = serve("-m", model, "-c", 65536, "-t", 1)
    with server.connect(post(SHORT | {"n_predict": -1})) as client:
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1, socket.MSG_PEEK) == b"H"
        server.stop()
        response = response_on(client)
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert json.load(response)["error"]["message"] == "the server is stopping"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.sanitized
@pytest.mark.threaded
def test_a_client_that_half_closes_and_later_goes_loses_its_request(impatient, stream):
    server, daemon = impatient
    count = server.log.count("the client hung up")
    with stopped(daemon):
        with server.connect(post(SHORT | {"stream": stream})) as client:
            client.shutdown(socket.SHUT_WR)
            received = b""
            while not received.endswith(b":\n\n\r\n" if stream else b"H"):
                received += client.recv(1)
        wait_for(lambda: server.log.count("the client hung up") > count)
    await_requests(server, 0)


@pytest.mark.parametrize(
    "sent",
    [
        head(1000) + b"{",
        head(1000, "Expect: 100-continue\r\nX-Api-Key: wrong\r\n"),
        b"POST /completion HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{",
        b"GET /slots HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ],
    ids=["length", "expect", "chunked", "get"],
)
@pytest.mark.sanitized
@pytest.mark.threaded
def test_a_401_comes_from_the_headers_and_closes_the_connection(keyed, sent):
    with keyed.connect(sent) as client:
        received = read_to_end(client)
    assert received.startswith(b"HTTP/1.1 401") and b"Connection: close" in received and b"Invalid API Key" in received


def test_health_names_no_file_to_a_client_without_a_key(serve, tiny_models, tmp_path):
    model = Path(shutil.copy(tiny_models.path(CHATTY_QWEN), tmp_path / "private.gguf"))
    server = serve("-m", model, "-c", 256, "-t", 1, "--api-key", "key")
    model.write_bytes(b"")
    assert "private.gguf" in server.request("/completion", SHORT, headers={"X-Api-Key": "key"}).text
    health = wait_for(lambda: (response := server.request("/health")).status == 503 and response)
    assert "private.gguf" not in health.text and "private.gguf" in server.log


def test_a_client_that_sends_all_of_a_large_body_first_still_reads_its_401(keyed):
    assert keyed.request("/completion", b" " * (32 * MIB), headers={"X-Api-Key": "wrong"}).status == 401


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /completion HTTP/1.1\r\nHo",
        head(1000) + b"{",
        head(1000, line="POST /nothing HTTP/1.1") + b"{",
        head(1000, line="OPTIONS /completion HTTP/1.1") + b"{",
        head(1000, line="GET /health HTTP/1.1") + b"{",
        head(0, line="GET /health HTTP/1.1"),
    ],
    ids=["nothing", "headers", "post", "unknown", "preflight", "public", "keep-alive"],
)
def test_connections_without_a_key_keep_nobody_out_and_cut_no_upload(keyed, sent):
    request = post(SHORT, headers=f"{KEY}Expect: 100-continue\r\n")
    with ExitStack() as stack:
        uploading = stack.enter_context(keyed.connect(request[: request.index(b"{")]))
        assert uploading.recv(100).startswith(b"HTTP/1.1 100")
        if not sent:
            time.sleep(2.5)  # so that the upload counts as stalled
        for _ in range(MOST_CONNECTIONS + 100):
            stack.enter_context(keyed.connect(sent))
        expected = keyed.call("/completion", SHORT)["content"]
        uploading.sendall(request[request.index(b"{") :])
        assert text_of(response_on(uploading)) == expected


@pytest.mark.sanitized
@pytest.mark.threaded
def test_uploads_that_stall_give_up_their_connections(keyed):
    with ExitStack() as stack:
        for _ in range(MOST_CONNECTIONS + 20):
            client = stack.enter_context(keyed.connect(head(1000, f"{KEY}Expect: 100-continue\r\n")))
            assert client.recv(100).startswith(b"HTTP/1.1 100")
        assert keyed.call("/completion", SHORT)["tokens_predicted"] == 8
    assert "the client stalled and another needed the connection" in keyed.log


@pytest.mark.parametrize("trickles", [False, True])
@pytest.mark.sanitized
@pytest.mark.threaded
def test_uploads_that_stall_give_up_their_memory(keyed, trickles):
    count = keyed.log.count("another needed the memory")
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        missing_bytes = 10_000 if trickles else 1
        start = head(8 * MIB, KEY) + b" " * (8 * MIB - missing_bytes)
        stalled = [stack.enter_context(keyed.connect(start)) for _ in range(12 if trickles else 16)]
        answer = pool.submit(keyed.call, "/completion", json.dumps(SHORT).encode().ljust(8 * MIB))
        while trickles and not answer.done():
            time.sleep(0.1)
            for client in stalled:
                with suppress(ConnectionError):
                    client.sendall(b" ")
        assert answer.result()["tokens_predicted"] == keyed.call("/completion", SHORT)["tokens_predicted"] == 8
    assert keyed.log.count("another needed the memory") > count


def test_responses_that_nobody_reads_give_up_their_memory(serve, tiny_models):
    recipe = Scripted(QWEN, long=("a" * 4000, "<|im_end|>"))
    server = serve("-m", tiny_models.path(recipe), "-c", 256, "-t", 1)
    with closing(server.send("/detokenize", {"tokens": recipe.scripts["long"][:1] * 10_000})) as unread:
        assert unread.sock.recv(1, socket.MSG_PEEK) == b"H"
        assert server.call("/completion", json.dumps(SHORT).encode().ljust(60 * MIB))["tokens_predicted"] == 8
    assert "POST /detokenize: closed, since the client stalled and another needed the memory" in server.log


def test_an_upload_that_pauses_in_nobodys_way_is_served(keyed):
    request = post(SHORT, headers=KEY)
    with keyed.connect(request[:-1]) as client:
        time.sleep(2.5)
        expected = keyed.call("/completion", SHORT)["content"]
        client.sendall(request[-1:])
        assert text_of(response_on(client)) == expected
