"""An MCP server on stdio that misbehaves on request. It knows only the `initialize` handshake.

It appends each start and each call to `mock.jsonl` in its working folder.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any

Json = dict[str, Any]

# Longer than any test waits, and yet a test that fails leaves nothing behind for good.
FOREVER = 180
PAGE_SIZE = 2
ORDER: Json = {
    "properties": {"customer": {"type": "string"}, "count": {"type": "integer", "minimum": 1}},
    "required": ["customer", "count"],
}
TOOLS = ["echo", "order", "fail", "reject", "hang", "die", "environment", "notes.read"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="mock", help="its name in the log")
parser.add_argument("--noisy", action="store_true", help="print junk before each reply")
parser.add_argument("--stubborn", action="store_true", help="start a child, and refuse to end")
parser.add_argument("--endless", action="store_true", help="never end the list of tools")
parser.add_argument("--hang-on", metavar="METHOD")
parser.add_argument("--die-on", metavar="METHOD")
options = parser.parse_args()


def log(**entry: object) -> None:
    with open("mock.jsonl", "a", encoding="utf-8") as file:
        print(json.dumps({"server": options.name, **entry}), file=file)


def die() -> None:
    sys.exit(f"out of disk. The key was {os.environ.get('MOCK_KEY')}")


def text(content: str, *, is_error: bool = False) -> Json:
    return {"result": {"content": [{"type": "text", "text": content}], "isError": is_error}}


def list_tools(start: int) -> Json:
    end = start + PAGE_SIZE
    tools = [
        {
            "name": name,
            "inputSchema": {"type": "object", **(ORDER if name == "order" else {})},
            "annotations": {"readOnlyHint": True},
        }
        for name in TOOLS[start:end]
    ]
    more = {"nextCursor": str(end)} if end < len(TOOLS) or options.endless else {}
    return {"result": {"tools": tools, **more}}


def call_tool(name: str, arguments: Json) -> Json:
    log(tool=name, arguments=arguments)
    match name:
        case "fail":
            return text("no such order", is_error=True)
        case "reject":
            return {"error": {"code": -32603, "message": "the database is away"}}
        case "environment":
            return text(json.dumps(dict(os.environ)))
        case "hang":
            time.sleep(FOREVER)
        case "die":
            die()
    return text(json.dumps(arguments))


def answer(method: str, params: Json) -> Json:
    if method == options.hang_on:
        time.sleep(FOREVER)
    if method == options.die_on:
        die()
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mock", "version": "1"}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "tools/list":
            return list_tools(int(params.get("cursor") or 0))
        case "tools/call":
            return call_tool(params["name"], params.get("arguments") or {})
    return {"error": {"code": -32601, "message": "Method not found"}}


def make_noise() -> None:
    junk = b'Listening...\n\n{"level": "info"}\n{"cut off\n42\n\xff\xfe\n'
    sys.stdout.buffer.write(junk)
    # Far more than a pipe holds, in short lines and in one long one.
    sys.stderr.buffer.write(b"\xff debug noise\n" * 20_000 + b"x" * 300_000 + b"\n")
    sys.stderr.flush()


def main() -> None:
    pids = [os.getpid(), os.getpgrp()]
    if options.stubborn:
        for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", str(FOREVER)], stdin=subprocess.DEVNULL).pid)
    log(pids=pids)
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request:
            continue
        reply = answer(request["method"], request.get("params") or {})
        if options.noisy:
            make_noise()
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
    if options.stubborn:
        time.sleep(FOREVER)


if __name__ == "__main__":
    main()
