"""Serves the chat page, and gets it a user's token. It needs BULKHEAD_TOKEN, which no page sees."""

import json
import os
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from loopback import Handler, Json, Server

PORT = 8424
API = "http://127.0.0.1:8420"
# There is no sign-in here. A real backend takes the user from its session, never from the page.
USER, THREAD = "ana", "web"
FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/chat.js": ("dist/chat.js", "text/javascript"),
}


class ShopBackend(Server):
    def __init__(self, port: int, page: Path, api: str, token: str) -> None:
        super().__init__(port, PageHandler)
        self.page, self.api, self.token = page, api, token

    def session(self) -> tuple[int, Json]:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        body = json.dumps({"user": USER, "thread": THREAD})
        try:
            with closing(HTTPConnection(urlsplit(self.api).netloc, timeout=10)) as connection:
                connection.request("POST", "/v1/tokens", body, headers)
                reply = connection.getresponse()
                if reply.status != 200:
                    return 502, {"error": f"bulkhead serve answered {reply.status}"}
                return 200, {"api": self.api, "thread": THREAD, "token": json.load(reply)["token"]}
        except OSError as error:
            return 502, {"error": f"bulkhead serve can't be reached: {error}"}


class PageHandler(Handler):
    server: ShopBackend

    def do_GET(self) -> None:
        if file := FILES.get(urlsplit(self.path).path):
            name, kind = file
            self.send_bytes(200, f"{kind}; charset=utf-8", (self.server.page / name).read_bytes())
        else:
            self.send_json(404, {"error": "no such route"})

    def do_POST(self) -> None:
        if self.path == "/session":
            self.send_json(*self.server.session())
        else:
            self.send_json(404, {"error": "no such route"})


if __name__ == "__main__":
    token = os.environ.get("BULKHEAD_TOKEN") or sys.exit("Set BULKHEAD_TOKEN to the server's.")
    page = Path(__file__).with_name("page")
    if not (page / "dist/chat.js").is_file():
        sys.exit(f"Build the page first: cd {page} && npm install && npm run build")
    ShopBackend(PORT, page, API, token).run("The shop's backend")
