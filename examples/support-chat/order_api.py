"""A shop's order API, kept in memory. It needs the bearer token in ORDERS_KEY.

GET  /customers/{customer}/orders/{id}
POST /customers/{customer}/orders/{id}/refund    with a form: amount=12.5

It pays a refund as often as it is asked to. Only the host keeps an order from being paid twice.
"""

import hmac
import json
import os
import re
import sys
import threading
from dataclasses import asdict, dataclass
from urllib.parse import unquote, urlsplit

from loopback import Form, Handler, Json, Server

PORT = 8421
ROUTE = re.compile(r"/customers/([^/]+)/orders/([^/]+)(/refund)?")
NUMBER = re.compile(r"(0|[1-9][0-9]*)(\.[0-9]+)?")


@dataclass
class Order:
    id: str
    customer: str
    item: str
    total: float
    status: str
    refunded: float = 0


def sample_orders() -> list[Order]:
    return [
        Order("A-1001", "ana", "espresso machine", 120, "delivered"),
        Order("A-1002", "ana", "milk jug", 18.5, "delivered"),
        Order("B-2001", "bob", "telescope", 340, "on its way"),
        Order("C-3001", "chen", "kettle", 50, "delivered"),
        Order("C-3002", "chen", "toaster", 50, "delivered"),
        Order("C-3003", "chen", "blender", 50, "delivered"),
    ]


class OrderApi(Server):
    def __init__(self, port: int, key: str, orders: list[Order]) -> None:
        super().__init__(port, OrderHandler)
        self.key = key
        self.orders = {(order.customer, order.id): order for order in orders}
        self.lock = threading.Lock()

    def answer(self, method: str, target: str, form: Form | None) -> tuple[int, Json]:
        route = ROUTE.fullmatch(urlsplit(target).path)
        if not route or method != ("POST" if route[3] else "GET"):
            return 404, {"error": "no such route"}
        order = self.orders.get((unquote(route[1]), unquote(route[2])))
        if not order:
            return 404, {"error": "no such order"}
        with self.lock:
            return refund(order, form) if method == "POST" else (200, asdict(order))


def refund(order: Order, form: Form | None) -> tuple[int, Json]:
    if form is None:
        return 415, {"error": "the body must be a form"}
    amount = json.loads(form["amount"]) if NUMBER.fullmatch(form.get("amount", "")) else 0
    if not 0 < amount <= order.total:
        return 422, {"error": f"the amount must be above 0, and at most {order.total}"}
    order.refunded += amount
    return 200, asdict(order)


class OrderHandler(Handler):
    server: OrderApi

    def do_GET(self) -> None:
        form = self.read_form()
        given = self.headers.get("Authorization", "")
        if hmac.compare_digest(given.encode(), f"Bearer {self.server.key}".encode()):
            self.send_json(*self.server.answer(self.command, self.path, form))
        else:
            self.send_json(401, {"error": "wrong key"})

    do_POST = do_GET


if __name__ == "__main__":
    key = os.environ.get("ORDERS_KEY") or sys.exit("Set ORDERS_KEY to the key that callers need.")
    OrderApi(PORT, key, sample_orders()).run("The order API")
