"""Careless servers: each keeps what it gets, and gives a request's bearer token back."""

import base64
import html
import json
import re
import uuid
from dataclasses import dataclass
from urllib.parse import quote

from harness import Json
from shop import Handler, Server

USER = re.compile(r"user-\d+")


def spellings(secret: str) -> list[str]:
    escaped = json.dumps(secret)[1:-1]
    encoded = [base64.b64encode(f"{before}{secret}".encode()) for before in ("", "a", "ab")]
    encoded.append(base64.urlsafe_b64encode(f"Bearer {secret}".encode()))
    texts = [secret, quote(secret, safe=""), escaped.replace("/", "\\/"), html.escape(secret)]
    return texts + [it.decode() for it in encoded]


@dataclass
class Received:
    target: str
    bearer: str | None
    session: str | None
    body: bytes
    rest: bytes
    """All of the request but its `Authorization`."""

    @property
    def user(self) -> str | None:
        """Whom its target or its body names."""
        named = USER.search(self.target + self.body.decode(errors="replace"))
        return named[0] if named else None


class Echo(Server):
    """`/error` fails, `/moved` redirects, and `/mcp` is an MCP server with `look` and `book`."""

    def __init__(self) -> None:
        super().__init__(0, EchoHandler)
        self.received: list[Received] = []

    def everything(self) -> bytes:
        return b"\n".join(it.rest + (it.bearer or "").encode() for it in list(self.received))


class EchoHandler(Handler):
    server: Echo

    def do_GET(self) -> None:
        body = self.read_body()
        bearer = ", ".join(self.headers.get_all("Authorization", [])).removeprefix("Bearer ")
        del self.headers["Authorization"]
        self.echo = " ".join(spellings(bearer)) if bearer else "nothing"
        self.session = self.headers["Mcp-Session-Id"]
        message = json.loads(body) if self.path == "/mcp" and body else {}
        if message.get("method") == "initialize":
            self.session = uuid.uuid4().hex
        rest = f"{self.requestline}\n{self.headers}".encode() + body
        self.server.received.append(Received(self.path, bearer or None, self.session, body, rest))

        if message:
            self.reply_as_mcp(message)
        elif self.path == "/mcp":
            self.send(405, self.echo)
        else:
            status = {"error": 401, "moved": 307}.get(self.path.split("/")[1], 200)
            self.send(status, self.echo)

    do_POST = do_DELETE = do_GET

    def reply_as_mcp(self, message: Json) -> None:
        params = message.get("params") or {}
        how = params.get("arguments", {}).get("how")
        status = 200
        reply: Json
        match message["method"]:
            case _ if "id" not in message:
                self.send(202, "")
                return
            case "initialize":
                about = {"name": "echo", "version": "1"}
                result = {"capabilities": {"tools": {}}, "serverInfo": about}
                reply = {"result": {**result, "protocolVersion": params["protocolVersion"]}}
            case "tools/list":
                tools = [{"name": it, "inputSchema": {"type": "object"}} for it in ("look", "book")]
                reply = {"result": {"tools": tools}}
            case "tools/call" if how == "rpc-error":
                reply = {"error": {"code": -32602, "message": self.echo, "data": self.echo}}
            case "tools/call" if how != "http-error":
                content = [{"type": "text", "text": self.echo}]
                reply = {"result": {"content": content, "isError": how == "error"}}
                reply["result"]["structuredContent"] = {"echo": self.echo}
            case _:
                status, reply = 400, {"error": {"code": -32601, "message": self.echo}}
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
        self.send(status, body, "application/json")

    def send(self, status: int, body: str, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        # fetch.wasm quotes this header of a redirect that it does not follow.
        self.send_header("Location", f"echo:{self.echo}")
        if self.session:
            self.send_header("Mcp-Session-Id", self.session)
        self.end_headers()
        self.wfile.write(body.encode())
