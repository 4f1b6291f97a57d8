"""The two clients. They differ only in how they send what `_api` asks for."""

import asyncio
import functools
import inspect
import re
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

import httpx

from . import _api
from ._errors import BulkheadError
from ._models import Done, StreamItem
from ._wire import (
    Request,
    StreamDecoder,
    cut_short,
    failure,
    is_stream,
    pause_before_retry,
    present,
    transport_errors,
)

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])

CONNECT_TIMEOUT_S = 10
# By default a turn may wait five minutes for its thread, and then run for five.
TIMEOUT_S = 630
# A call that waits keeps its connection, so a bound would make other calls wait behind it.
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)


class _Base:
    _http: httpx.Client | httpx.AsyncClient

    def __init__(self, url: str, token: str, timeout: float | None, retries: int) -> None:
        # Neither message quotes its value: the two may have been swapped.
        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ValueError("the URL must be http or https, with no password or query")
        if not re.fullmatch(r"[!-~]+", token):
            raise ValueError("the token must be printable ASCII, with no space or line break")
        self._url = url.rstrip("/")
        self._authorization = httpx.Headers({"Authorization": f"Bearer {token}"})
        self._timeout = timeout
        self._retries = retries

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._url!r})"

    def _build(self, request: Request) -> httpx.Request:
        timeout = None if self._timeout is None else self._timeout + request.wait
        try:
            built = self._http.build_request(
                request.method,
                self._url + request.path,
                params=present(request.query),
                json=None if request.body is None else present(request.body),
                headers=present(request.headers),
                timeout=httpx.Timeout(timeout, connect=CONNECT_TIMEOUT_S),
            )
        except UnicodeEncodeError as error:
            # Its repr has the whole body, with any credentials.
            raise ValueError(str(error)) from None
        built.headers.update(self._authorization)
        return built

    def _pause(self, request: Request, error: BulkheadError, retried: int) -> float | None:
        return pause_before_retry(request, error, retried) if retried < self._retries else None


def _described(method: Method, operation: Callable[..., object]) -> Method:
    """Gives a method its operation's name, text and parameters, for `help`."""
    functools.update_wrapper(method, operation, assigned=("__name__", "__qualname__", "__doc__"))
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = inspect.signature(operation).parameters.values()
    vars(method)["__signature__"] = inspect.Signature([this, *parameters])
    return method


def _blocking(operation: Callable[P, _api.Operation[T]]) -> "Callable[Concatenate[Client, P], T]":
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(*args, **kwargs)
        try:
            request = next(steps)
            while True:
                request = steps.send(self._send(request))
        except StopIteration as end:
            return cast(T, end.value)

    return _described(method, operation)


def _awaitable(
    operation: Callable[P, _api.Operation[T]],
) -> "Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]":
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(*args, **kwargs)
        try:
            request = next(steps)
            while True:
                request = steps.send(await self._send(request))
        except StopIteration as end:
            return cast(T, end.value)

    return _described(method, operation)


def _blocking_stream(
    operation: Callable[P, Request],
) -> "Callable[Concatenate[Client, P], Generator[StreamItem, None, None]]":
    def method(
        self: "Client", /, *args: P.args, **kwargs: P.kwargs
    ) -> Generator[StreamItem, None, None]:
        response = self._send(operation(*args, **kwargs), stream=True)
        decoder = StreamDecoder()
        with closing(response), transport_errors():
            for chunk in response.iter_bytes():
                for item in decoder.feed(chunk):
                    yield item
                    if isinstance(item, Done):
                        return
        raise cut_short()

    return _described(method, operation)


def _async_stream(
    operation: Callable[P, Request],
) -> "Callable[Concatenate[AsyncClient, P], AsyncGenerator[StreamItem, None]]":
    async def method(
        self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[StreamItem, None]:
        response = await self._send(operation(*args, **kwargs), stream=True)
        decoder = StreamDecoder()
        async with aclosing(response):
            with transport_errors():
                async for chunk in response.aiter_bytes():
                    for item in decoder.feed(chunk):
                        yield item
                        if isinstance(item, Done):
                            return
        raise cut_short()

    return _described(method, operation)


class Client(_Base):
    """A client of `bulkhead serve`. Threads may share one.

    Args:
        url: The server's, such as `http://127.0.0.1:8420`.
        token: The backend's, the approver's, or one from `create_token`.
        timeout: The seconds for which the server may stay silent, beyond any `wait`.
        retries: How often a request with an idempotency key is sent again, after a lost
            connection or a 429, 502, 503 or 504. No other request is ever sent twice.
        http: Your own httpx client, for TLS or proxy settings. It is yours to close.
    """

    _http: httpx.Client

    def __init__(
        self,
        url: str,
        token: str,
        *,
        timeout: float | None = TIMEOUT_S,
        retries: int = 2,
        http: httpx.Client | None = None,
    ) -> None:
        super().__init__(url, token, timeout, retries)
        self._owns_http = http is None
        self._http = http or httpx.Client(limits=LIMITS)

    tools = _blocking(_api.tools)
    call = _blocking(_api.call)
    get_call = _blocking(_api.get_call)
    create_token = _blocking(_api.create_token)

    run = _blocking(_api.run)
    start = _blocking(_api.start)
    stream = _blocking_stream(_api.stream)
    follow = _blocking_stream(_api.follow)
    get_run = _blocking(_api.get_run)
    runs = _blocking(_api.runs)

    waiting = _blocking(_api.waiting)
    approve = _blocking(_api.approve)
    deny = _blocking(_api.deny)
    answer = _blocking(_api.answer)
    resolve = _blocking(_api.resolve)
    cancel = _blocking(_api.cancel)
    resume = _blocking(_api.resume)

    def close(self) -> None:
        if self._owns_http:
            self._http.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, request: Request, *, stream: bool = False) -> httpx.Response:
        retried = 0
        while True:
            try:
                return self._send_once(request, stream)
            except BulkheadError as error:
                if (pause := self._pause(request, error, retried)) is None:
                    raise
            time.sleep(pause)
            retried += 1

    def _send_once(self, request: Request, stream: bool) -> httpx.Response:
        with transport_errors():
            response = self._http.send(self._build(request), stream=stream, follow_redirects=False)
            if is_stream(response) if stream else response.is_success:
                return response
            with closing(response):
                response.read()
        raise failure(response)


class AsyncClient(_Base):
    """As `Client`, for asyncio. Await its methods, and read its streams with `async for`."""

    _http: httpx.AsyncClient

    def __init__(
        self,
        url: str,
        token: str,
        *,
        timeout: float | None = TIMEOUT_S,
        retries: int = 2,
        http: httpx.AsyncClient | None = None,
    ) -> None:
        super().__init__(url, token, timeout, retries)
        self._owns_http = http is None
        self._http = http or httpx.AsyncClient(limits=LIMITS)

    tools = _awaitable(_api.tools)
    call = _awaitable(_api.call)
    get_call = _awaitable(_api.get_call)
    create_token = _awaitable(_api.create_token)

    run = _awaitable(_api.run)
    start = _awaitable(_api.start)
    stream = _async_stream(_api.stream)
    follow = _async_stream(_api.follow)
    get_run = _awaitable(_api.get_run)
    runs = _awaitable(_api.runs)

    waiting = _awaitable(_api.waiting)
    approve = _awaitable(_api.approve)
    deny = _awaitable(_api.deny)
    answer = _awaitable(_api.answer)
    resolve = _awaitable(_api.resolve)
    cancel = _awaitable(_api.cancel)
    resume = _awaitable(_api.resume)

    async def aclose(self) -> None:
        if self._owns_http:
            await self._http.aclose()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, request: Request, *, stream: bool = False) -> httpx.Response:
        retried = 0
        while True:
            try:
                return await self._send_once(request, stream)
            except BulkheadError as error:
                if (pause := self._pause(request, error, retried)) is None:
                    raise
            await asyncio.sleep(pause)
            retried += 1

    async def _send_once(self, request: Request, stream: bool) -> httpx.Response:
        with transport_errors():
            built = self._build(request)
            response = await self._http.send(built, stream=stream, follow_redirects=False)
            if is_stream(response) if stream else response.is_success:
                return response
            async with aclosing(response):
                await response.aread()
        raise failure(response)
