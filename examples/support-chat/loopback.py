"""The HTTP plumbing that the example's servers share."""

import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

Json = dict[str, Any]
Form = dict[str, str]


class Handler(BaseHTTPRequestHandler):
    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def read_body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def read_json(self) -> Json | None:
        """The request's body, if that is a JSON object."""
        try:
            body = json.loads(self.read_body())
        except ValueError:
            return None
        return body if isinstance(body, dict) else None

    def read_form(self) -> Form | None:
        """The request's body, if that is a form."""
        body = self.read_body().decode(errors="replace")
        is_form = self.headers.get_content_type() == "application/x-www-form-urlencoded"
        return dict(parse_qsl(body, keep_blank_values=True)) if is_form else None

    def send_json(self, status: int, body: Json) -> None:
        self.send_bytes(status, "application/json", json.dumps(body).encode())

    def send_bytes(self, status: int, content_type: str, data: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    # The default, 5, drops connections when many conversations start at once.
    request_queue_size = 512

    def __init__(self, port: int, handler: type[Handler]) -> None:
        super().__init__(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def run(self, name: str) -> None:
        print(f"{name} is listening on {self.url}", flush=True)
        with self, contextlib.suppress(KeyboardInterrupt):
            self.serve_forever()
