"""A link with latency, on one machine and without privileges: a relay that holds back what it passes on."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread

CHUNK_BYTES = 1 << 20

Chunks = SimpleQueue[tuple[float, bytes]]


def receive(source: socket.socket, chunks: Chunks, delay_s: float) -> None:
    with suppress(OSError):
        while data := source.recv(CHUNK_BYTES):
            chunks.put((time.monotonic() + delay_s, data))
    chunks.put((0, b""))


def send(target: socket.socket, chunks: Chunks) -> None:
    with suppress(OSError):
        while (chunk := chunks.get())[1]:
            time.sleep(max(chunk[0] - time.monotonic(), 0))
            target.sendall(chunk[1])
        target.shutdown(socket.SHUT_RDWR)


def relay(listener: socket.socket, port: int, delay_s: float) -> None:
    with suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in (ends, ends[::-1]):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                chunks: Chunks = SimpleQueue()
                Thread(target=receive, args=(source, chunks, delay_s), daemon=True).start()
                Thread(target=send, args=(target, chunks), daemon=True).start()


@contextmanager
def delayed(endpoint: str, round_trip_s: float) -> Iterator[str]:
    """Gives another endpoint for a tcp:// one on the loopback address. The round trip is at least that much longer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=relay, args=(listener, int(endpoint.rpartition(":")[2]), round_trip_s / 2), daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
