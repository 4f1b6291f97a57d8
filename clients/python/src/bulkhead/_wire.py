"""Requests, errors, retries and server-sent events, with no I/O."""

import json
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx

from ._errors import BulkheadError
from ._models import Done, Drop, Event, Json, Started, StreamItem, Text, read_run

T = TypeVar("T")

FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 10


@dataclass(frozen=True)
class Request:
    """Entries that are None are not sent."""

    method: str
    path: str
    # It may hold credentials.
    body: Mapping[str, object] | None = field(default=None, repr=False)
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str | None] = field(default_factory=dict)
    wait: int = 0
    """The seconds for which the server is asked to hold its answer back."""


def present(entries: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in entries.items() if value is not None}


@contextmanager
def transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        code = "timeout" if isinstance(error, httpx.TimeoutException) else "connection"
        raise BulkheadError(str(error) or type(error).__name__, code) from error


def failure(response: httpx.Response) -> BulkheadError:
    """The error for a response that is not the one asked for."""
    header = response.headers.get("Retry-After", "")
    retry_after = float(header) if header.isdecimal() else None
    try:
        error = response.json()["error"]
        message, code = error["message"], error["code"]
    except (ValueError, KeyError, TypeError):
        # A proxy's page may quote the request's headers, so none of it is kept.
        message, code = "the answer is not one of Bulkhead's", "invalid_response"
    return BulkheadError(message, code, response.status_code, retry_after)


def read(response: httpx.Response, reader: Callable[[Json], T]) -> T:
    try:
        return reader(response.json())
    except (ValueError, KeyError, TypeError):
        raise failure(response) from None


def pause_before_retry(request: Request, error: BulkheadError, retried: int) -> float | None:
    """The seconds to wait before the request is sent again, or None if it must not be."""
    may_pass = error.code == "connection" or error.status in (429, 502, 503, 504)
    if not (may_pass and request.headers.get("Idempotency-Key")):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_PAUSE_S else None
    return min(FIRST_PAUSE_S * 2.0**retried * random.uniform(1, 1.25), LONGEST_PAUSE_S)


def is_stream(response: httpx.Response) -> bool:
    kind: str = response.headers.get("Content-Type", "")
    return response.is_success and kind.startswith("text/event-stream")


def cut_short() -> BulkheadError:
    return BulkheadError("the stream ended before the run stopped", "connection")


class StreamDecoder:
    """Reads server-sent events. httpx's own lines would also end at a U+2028 in a text."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[StreamItem]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(self._line + end).removesuffix(b"\r")
            self._line.clear()
            name, _, value = line.partition(b":")
            if name == b"event":
                self._name = value.strip()
            elif name == b"data":
                self._data.append(value)
            elif not line and (item := self._finish()):
                yield item
        self._line += rest

    def _finish(self) -> StreamItem | None:
        name, data = self._name, b"\n".join(self._data)
        self._name, self._data = b"", []
        try:
            return _item(name, json.loads(data)) if name and data else None
        except (ValueError, KeyError, TypeError) as error:
            raise BulkheadError("an event can't be read", "invalid_response") from error


def _item(name: bytes, data: Json) -> StreamItem | None:
    match name:
        case b"run":
            return Started(data["runId"])
        case b"text":
            return Text(data["reply"], data["text"])
        case b"drop":
            return Drop(data["reply"])
        case b"event":
            return Event(data["seq"], data["type"], data["data"], data)
        case b"done":
            return Done(read_run(data))
        case b"error":
            raise BulkheadError(data["error"]["message"], data["error"]["code"])
    return None
