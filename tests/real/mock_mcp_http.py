"""The mock MCP server on HTTP. A call's `fault` argument says what goes wrong with it.

A fault is a status, one of those below, or a way in which the mock on stdio writes a reply.

Usage: mock_mcp_http.py PORT. Every request to /STATUS, such as /401, is refused with that status.
"""

import json
import sys
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mock_mcp import FOREVER, Json, answer, error, log, spell, text

sessions: set[str] = set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send(405, "")

    def do_DELETE(self) -> None:
        self.send(200, "")

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(**request)
        method, params = request["method"], request.get("params") or {}
        arguments = params.get("arguments") or {}
        self.session = self.headers["Mcp-Session-Id"]
        if method == "initialize":
            self.session = uuid.uuid4().hex
            sessions.add(self.session)

        if self.path[1:].isdigit():
            self.send(int(self.path[1:]), "Not today", "text/plain")
        elif self.session not in sessions:
            status = arguments.get("if_stale", 400)
            words = "Bad Request: No valid session ID provided" if status == 400 else "Not Found"
            self.send(status, json.dumps(error(None, -32000, words)))
        elif "id" not in request:
            self.send(202, "")
        else:
            reply = {"jsonrpc": "2.0", "id": request["id"], **answer(method, params)}
            self.reply(reply, arguments.get("fault"))

    def reply(self, reply: Json, fault: object) -> None:
        match fault:
            case int(status):
                self.send(status, "Not today", "text/plain")
            case "already_paid":
                refusal = error(reply["id"], -32602, "checkout session cs_1 is already paid")
                self.send(400, json.dumps(refusal))
            case "no_answer":
                self.send(200, ": working\n\n", "text/event-stream")
            case "half_an_event":
                self.send(200, f"data: {spell(reply, 'cut_short')}", "text/event-stream")
            case "hang_up":
                pass
            case "mislabelled":
                body = json.dumps({**reply, **text("Zoë paid 5 €")}, ensure_ascii=False)
                self.send(200, body, "application/json; charset=ISO-8859-1")
            case "forget_sessions":
                sessions.clear()
                self.send(200, json.dumps(reply))
            case "stop_listening":
                # Before the answer, so that the next call can't get in first.
                self.server.shutdown()
                self.server.server_close()
                self.send(200, json.dumps(reply))
            case _:
                self.send(200, spell(reply, fault))

    def send(self, status: int, body: str, content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body.encode())))
        if self.command == "POST" and self.session in sessions:
            self.send_header("Mcp-Session-Id", self.session)
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    # It no longer listens, and has one answer still to send.
    time.sleep(FOREVER)
