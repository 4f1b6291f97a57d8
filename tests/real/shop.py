"""Runs examples/support-chat on free ports, and talks to `bulkhead serve` as a web backend does."""

import json
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import NamedTuple
from urllib.parse import urlsplit

from harness import PATIENCE_S, REPO, Env, Json, Project, Running

sys.path.append(str(REPO / "examples/support-chat"))

import order_api
import stand_in_model
from loopback import Server
from order_api import Order, sample_orders
from stand_in_model import call, say

__all__ = ["Order", "call", "sample_orders", "say"]

EXAMPLE = REPO / "examples/support-chat"
TOKEN = "token-of-the-web-backend"
APPROVER = "token-of-the-back-office"
ORDERS_KEY = "key-of-the-order-api"
ENV = {"BULKHEAD_TOKEN": TOKEN, "BULKHEAD_APPROVER_TOKEN": APPROVER, "ORDERS_KEY": ORDERS_KEY}


class Request(NamedTuple):
    method: str
    target: str
    body: Json | None


class Orders(order_api.OrderApi):
    """Records every request, repeated or not, before the API judges it."""

    def __init__(self, orders: list[Order]) -> None:
        super().__init__(0, ORDERS_KEY, orders)
        self.requests: list[Request] = []
        self.before_reply: Callable[[Request], None] = lambda _: None

    def answer(self, method: str, target: str, body: Json | None) -> tuple[int, Json]:
        request = Request(method, target, body)
        self.requests.append(request)
        reply = super().answer(method, target, body)
        self.before_reply(request)
        return reply

    def refunds(self) -> list[Request]:
        return [request for request in self.requests if request.method == "POST"]


class Model(stand_in_model.StandInModel):
    """Records every request. Replies in `script` go before the rules."""

    def __init__(self) -> None:
        super().__init__(0)
        self.requests: list[Json] = []
        self.script: list[Json] = []
        self.before_reply: Callable[[Json], None] = lambda _: None

    def reply(self, request: Json) -> Json:
        self.requests.append(request)
        self.before_reply(request)
        return self.script.pop(0) if self.script else super().reply(request)


@dataclass
class Api:
    url: str
    server: Running

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        token: str = TOKEN,
        headers: Env | None = None,
        status: int = 200,
    ) -> Iterator[HTTPResponse]:
        sent = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE_S)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {**sent, **(headers or {})})
            response = connection.getresponse()
            assert response.status == status, (
                f"{method} {path}: {response.status} {response.read()!r}"
            )
            yield response

    def json(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        token: str = TOKEN,
        headers: Env | None = None,
        status: int = 200,
    ) -> Json:
        with self.open(method, path, body, token=token, headers=headers, status=status) as response:
            reply: Json = json.load(response)
            return reply

    def stream(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        token: str = TOKEN,
        headers: Env | None = None,
    ) -> Iterator[tuple[str, Json]]:
        """The name and the data of each server-sent event."""
        headers = {"Accept": "text/event-stream", **(headers or {})}
        with self.open(method, path, body, token=token, headers=headers) as response:
            fields: dict[str, str] = {}
            for line in response:
                if line == b"\n":
                    if "data" in fields:
                        yield fields["event"], json.loads(fields["data"])
                    fields = {}
                else:
                    name, _, value = line.decode().partition(":")
                    fields[name] = value.strip()

    def turn(self, user: str, goal: str, thread: str = "chat") -> Json:
        return self.json("POST", "/v1/runs", {"goal": goal, "user": user, "thread": thread})

    def approve(self, run: Json) -> Json:
        return self.json("POST", f"/v1/runs/{run['runId']}/approve", {}, token=APPROVER)

    def run_ids(self, query: str = "") -> list[str]:
        """The newest first, from every page."""
        ids: list[str] = []
        before = ""
        while True:
            page = self.json("GET", f"/v1/runs?limit=100&{query}{before}")
            ids += [run["runId"] for run in page["runs"]]
            if not page["next"]:
                return ids
            before = f"&before={page['next']}"


@dataclass
class Shop:
    project: Project
    orders: Orders
    model: Model

    @contextmanager
    def serve(self, *arguments: str) -> Iterator[Api]:
        with self.project.start("serve", "--port", "0", *arguments, env=ENV) as server:
            yield Api(server.wait_for_output(r"listening on (\S+)\n", PATIENCE_S)[1], server)


@contextmanager
def in_background(server: Server) -> Iterator[None]:
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def open_shop(project: Project, stock: list[Order]) -> Iterator[Shop]:
    """The example as it is shipped, but for its two ports."""
    orders, model = Orders(stock), Model()
    manifest = (EXAMPLE / "bulkhead.toml").read_text(encoding="utf-8")
    for port, url in ((order_api.PORT, orders.url), (stand_in_model.PORT, model.url)):
        assert f"http://127.0.0.1:{port}/" in manifest
        manifest = manifest.replace(f"http://127.0.0.1:{port}/", f"{url}/")
    project.write("bulkhead.toml", manifest)
    shutil.copytree(EXAMPLE / "evals", project.path / "evals")
    with in_background(orders), in_background(model):
        yield Shop(project, orders, model)
