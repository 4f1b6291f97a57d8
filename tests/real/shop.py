"""Runs examples/support-chat on free ports, and talks to `bulkhead serve` as a web backend does."""

import base64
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

from harness import PATIENCE_S, REPO, Env, Json, Project, Running, wait_until

sys.path.append(str(REPO / "examples/support-chat"))

import back_office
import order_api
import stand_in_model
from loopback import Form, Handler, Server
from order_api import Order, sample_orders
from shop_backend import ShopBackend
from stand_in_model import call, say

__all__ = ["Handler", "Order", "Server", "ShopBackend", "call", "sample_orders", "say"]

EXAMPLE = REPO / "examples/support-chat"
TOKEN = "token-of-the-web-backend"
APPROVER = "token-of-the-back-office"
ORDERS_KEY = "key-of-the-order-api"
HOOK_SECRET = "whsec_" + base64.b64encode(b"secret-of-the-back-office").decode()
# Enough for every command but `serve`.
ENV = {"ORDERS_KEY": ORDERS_KEY}
SERVER_ENV = {
    **ENV,
    "BULKHEAD_TOKEN": TOKEN,
    "BULKHEAD_APPROVER_TOKEN": APPROVER,
    "HOOK_SECRET": HOOK_SECRET,
}


class Request(NamedTuple):
    method: str
    target: str
    # The form's fields, which are all numbers. None if the body is no form.
    body: Json | None


class Orders(order_api.OrderApi):
    """Records every request, repeated or not, before the API judges it."""

    def __init__(self, orders: list[Order]) -> None:
        super().__init__(0, ORDERS_KEY, orders)
        self.requests: list[Request] = []
        self.before_reply: Callable[[Request], None] = lambda _: None

    def answer(self, method: str, target: str, form: Form | None) -> tuple[int, Json]:
        body = None if form is None else {name: json.loads(text) for name, text in form.items()}
        request = Request(method, target, body)
        self.requests.append(request)
        reply = super().answer(method, target, form)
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


class Office(back_office.BackOffice):
    """Keeps the lines that it would print."""

    def __init__(self) -> None:
        super().__init__(0, HOOK_SECRET)
        self.lines: list[str] = []

    def show(self, line: str) -> None:
        self.lines.append(line)

    def wait_for(self, part: str) -> str:
        return wait_until(lambda: next((it for it in self.lines if part in it), None), part)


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

    def user_token(self, user: str, thread: str = "chat") -> str:
        return str(self.json("POST", "/v1/tokens", {"user": user, "thread": thread})["token"])

    def turn(self, user: str, goal: str, thread: str = "chat") -> Json:
        return self.json("POST", "/v1/runs", {"goal": goal, "user": user, "thread": thread})

    def approve(self, run: Json, body: Json | None = None, status: int = 200) -> Json:
        path = f"/v1/runs/{run['runId']}/approve"
        return self.json("POST", path, body or {}, token=APPROVER, status=status)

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
    office: Office

    def amend(self, old: str, new: str) -> None:
        """Replaces a piece of each manifest that has it."""
        texts = {
            it: it.read_text(encoding="utf-8") for it in self.project.path.glob("**/bulkhead.toml")
        }
        assert any(old in text for text in texts.values())
        for file, text in texts.items():
            file.write_text(text.replace(old, new), encoding="utf-8")

    def set_daily_total(self, most: int) -> None:
        self.amend("max = 100 }", f"max = {most} }}")

    @contextmanager
    def serve(self, *arguments: str) -> Iterator[Api]:
        with self.project.start("serve", "--port", "0", *arguments, env=SERVER_ENV) as server:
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
def open_shop(project: Project, stock: list[Order], *, whole: bool = False) -> Iterator[Shop]:
    """The example as it is shipped, but for its ports. Unless it is `whole`, billing stands alone."""
    shop = Shop(project, Orders(stock), Model(), Office())
    shutil.copy(EXAMPLE / "orders.yaml", project.path)
    front_desk, billing = (
        (EXAMPLE / folder / "bulkhead.toml").read_text(encoding="utf-8")
        for folder in (".", "billing")
    )
    if whole:
        project.write("bulkhead.toml", front_desk)
        for folder in ("billing", "evals", "kb"):
            shutil.copytree(EXAMPLE / folder, project.path / folder)
    else:
        own = billing.partition("[limits]")[0].replace("../orders.yaml", "orders.yaml")
        project.write("bulkhead.toml", own + front_desk[front_desk.index("[budgets]") :])
        shutil.copytree(EXAMPLE / "billing/evals", project.path / "evals")
    for port, server in (
        (order_api.PORT, shop.orders),
        (stand_in_model.PORT, shop.model),
        (back_office.PORT, shop.office),
    ):
        shop.amend(f"http://127.0.0.1:{port}", server.url)
    with in_background(shop.orders), in_background(shop.model), in_background(shop.office):
        yield shop
