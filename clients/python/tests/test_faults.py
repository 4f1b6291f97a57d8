"""What the real server won't do on demand: lost connections, a proxy's pages, broken streams."""

import inspect
import pickle
import threading
import traceback
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from servers import TOKEN, Connect, events

from bulkhead import AsyncClient, BulkheadError, Client, Drop, Started, Text
from bulkhead._models import read_time
from bulkhead._wire import StreamDecoder

HANG_UP = b""
OK = b'HTTP/1.0 200 OK\r\n\r\n{"runId": "r", "status": "ok", "content": "Paid."}'
BUSY = b'HTTP/1.0 503 Busy\r\nRetry-After: 0\r\n\r\n{"error": {"code": "busy", "message": "Wait."}}'
STREAM = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


class Scripted(HTTPServer):
    """Answers each request with the next of `replies`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Replier)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies: list[bytes] = []
        self.requests: list[tuple[str, str | None]] = []


class Replier(BaseHTTPRequestHandler):
    server: Scripted

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers["Idempotency-Key"]))
        self.wfile.write(self.server.replies.pop(0))


@pytest.fixture
def server() -> Iterator[Scripted]:
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_request_with_a_key_is_retried(connect: Connect, server: Scripted) -> None:
    server.replies = [HANG_UP, BUSY, OK, BUSY, BUSY, BUSY]
    client = connect(server.url + "/prefix/")
    assert client.call("a/b c", idempotency_key="k").content == "Paid."
    assert server.requests == [("/prefix/v1/tools/a%2Fb%20c/calls", "k")] * 3
    with pytest.raises(BulkheadError) as busy:
        client.call("refund", idempotency_key="k")
    assert (busy.value.status, busy.value.retry_after, len(server.requests)) == (503, 0, 6)
    assert str(pickle.loads(pickle.dumps(busy.value))) == "503 busy: Wait."


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (HANG_UP, "connection"),
        (BUSY, "busy"),
        (b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n", "invalid_response"),
        (b"HTTP/1.0 200 OK\r\n\r\n[]", "invalid_response"),
        (b"HTTP/1.0 502 Bad\r\n\r\nYou sent Bearer " + TOKEN.encode(), "invalid_response"),
    ],
    ids=["hang-up", "busy", "redirect", "other JSON", "proxy's page"],
)
def test_no_other_request_is_sent_twice_and_no_error_has_the_token(
    connect: Connect, server: Scripted, reply: bytes, code: str
) -> None:
    server.replies = [reply, OK]
    with pytest.raises(BulkheadError) as failed:
        connect(server.url).call("refund")
    assert (failed.value.code, len(server.requests)) == (code, 1)
    assert TOKEN not in repr(failed.value) + "".join(traceback.format_exception(failed.value))


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (b"event: done\ndata: {", "connection"),
        (b"event: done\ndata: {\n\n", "invalid_response"),
        (events(("error", {"error": {"code": "conflict", "message": "No."}})), "conflict"),
    ],
    ids=["cut short", "not JSON", "error"],
)
def test_a_stream_without_done_raises(
    connect: Connect, server: Scripted, end: bytes, code: str
) -> None:
    server.replies = [STREAM + events(("run", {"runId": "r"})) + end]
    stream = connect(server.url).stream("Hi")
    assert next(stream) == Started("r")
    with pytest.raises(BulkheadError) as failed:
        next(stream)
    assert failed.value.code == code


def test_a_stream_may_be_split_anywhere() -> None:
    text = "\u00e9\u2028\u0085"
    stream = b": ping\n\n" + events(("new", {}), ("text", {"reply": 1, "text": text}))
    decoder = StreamDecoder()
    chunks = (bytes([byte]) for byte in stream.replace(b"\n", b"\r\n"))
    assert [item for chunk in chunks for item in decoder.feed(chunk)] == [Text(1, text)]


def test_a_stream_says_which_reply_to_drop() -> None:
    stream = events(("text", {"reply": 1, "text": "Hal"}), ("drop", {"reply": 1}))
    assert list(StreamDecoder().feed(stream)) == [Text(1, "Hal"), Drop(1)]


@pytest.mark.parametrize("name", ["", ".", ".."])
def test_a_name_cannot_lead_to_another_route(connect: Connect, server: Scripted, name: str) -> None:
    with pytest.raises(ValueError, match="not a tool's name"):
        connect(server.url).cancel(name)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_client_never_shows_its_token(kind: type[Client], server: Scripted) -> None:
    client = kind(server.url, TOKEN)
    assert TOKEN not in f"{client!r} {vars(client)}"
    for url, token in (TOKEN, server.url), (server.url, TOKEN + "\n"):
        with pytest.raises(ValueError, match="must be") as bad:
            kind(url, token)
        assert TOKEN not in str(bad.value)


def test_both_clients_have_the_same_described_methods() -> None:
    names = {name for name in vars(Client) if not name.startswith("_")} - {"close"}
    assert names == {name for name in vars(AsyncClient) if not name.startswith("_")} - {"aclose"}
    for name in names:
        blocking, awaitable = getattr(Client, name), getattr(AsyncClient, name)
        assert blocking.__name__ == awaitable.__name__ == name
        assert blocking.__doc__
        assert inspect.signature(blocking) == inspect.signature(awaitable)


@pytest.mark.parametrize(("fraction", "micros"), [("", 0), (".5", 500000), (".123456789", 123456)])
def test_a_time_has_any_number_of_digits(fraction: str, micros: int) -> None:
    assert read_time(f"2026-01-02T03:04:05{fraction}Z").microsecond == micros
