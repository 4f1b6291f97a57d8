"""An MCP server on stdio that misbehaves on request. It knows only the `initialize` handshake.

It appends each start, message and call to `mock.jsonl` in its working folder. A call's `reply`
argument says how its answer is written, and its `result` argument what the answer is.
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
ODD_TOOLS: list[Json] = [
    {"name": "", "inputSchema": {"type": "object"}},
    {"name": "notes/read", "inputSchema": {"type": "object"}},
    {"name": "bad_type", "inputSchema": {"type": "object", "properties": {"n": {"type": "int"}}}},
    {"name": "bad_schema", "inputSchema": "an object"},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="mock", help="its name in the log")
parser.add_argument("--noisy", action="store_true", help="print junk before each reply")
parser.add_argument("--stubborn", action="store_true", help="start a child, and refuse to end")
parser.add_argument("--endless", action="store_true", help="never end the list of tools")
parser.add_argument("--odd-tools", action="store_true", help="also list tools that can't be used")
parser.add_argument("--log-lines", action="store_true", help="print each line in and out")
parser.add_argument("--echo-requests", action="store_true", help="print each line in, as it is")
parser.add_argument("--answer-notifications", action="store_true", help="with an error")
parser.add_argument("--null-id-on", metavar="METHOD", help="answer it with an error with no id")
parser.add_argument("--twice", action="store_true", help="print each reply twice")
parser.add_argument("--start-after", type=float, default=0, metavar="SECONDS")
parser.add_argument("--hang-on", metavar="METHOD")
parser.add_argument("--die-on", metavar="METHOD")
# The defaults, for the mock on HTTP. `main` reads the command line.
options = parser.parse_args([])


def log(**entry: object) -> None:
    with open("mock.jsonl", "a", encoding="utf-8") as file:
        print(json.dumps({"server": options.name, **entry}), file=file)


def die() -> None:
    sys.exit(f"out of disk. The key was {os.environ.get('MOCK_KEY')}")


def text(content: str, *, is_error: bool = False) -> Json:
    return {"result": {"content": [{"type": "text", "text": content}], "isError": is_error}}


def list_tools(start: int) -> Json:
    end = start + PAGE_SIZE
    tools: list[Json] = [
        {
            "name": name,
            "inputSchema": {"type": "object", **(ORDER if name == "order" else {})},
            "annotations": {"readOnlyHint": True},
        }
        for name in TOOLS[start:end]
    ]
    if options.odd_tools and end == len(TOOLS):
        tools += ODD_TOOLS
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
    if "result" in arguments:
        return {"result": arguments["result"]}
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


def error(request_id: object, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def spell(reply: Json, how: object) -> str:
    """The reply as a careless server would print it."""
    line = json.dumps(reply)
    match how:
        case "none":
            return ""
        case "cut_short":
            return line[:-10]
        case "raw_newline":
            # With the id last, as the TypeScript SDK has it, neither half is known for a reply.
            reordered = {**text("one\ntwo"), "jsonrpc": "2.0", "id": reply["id"]}
            return json.dumps(reordered).replace("\\n", "\n")
        case "python_repr":
            return repr(reply)
        case int(code):
            return json.dumps(error(None, code, "something broke"))
        case "pretty":
            return json.dumps(reply, indent=2)
        case "half_an_emoji":
            return json.dumps({**reply, **text("Thanks \ud83d")})
        case "behind_a_prefix":
            return f"[info] working... {line}"
        case "after_a_log":
            return f'upstream said {{"jsonrpc":"2.0","id":77,"result":"0x10"}} in 12ms\n{line}'
    return line


def send(line: str) -> None:
    if options.log_lines:
        print(f"Sending: {line}")
    for _ in range(2 if options.twice else 1):
        print(line, flush=True)


def make_noise() -> None:
    junk = b'Listening...\n\n{"level": "info"}\n{"cut off\n42\n\xff\xfe\n'
    sys.stdout.buffer.write(junk)
    # Far more than a pipe holds, in short lines and in one long one.
    sys.stderr.buffer.write(b"\xff debug noise\n" * 20_000 + b"x" * 300_000 + b"\n")
    sys.stderr.flush()


def main() -> None:
    parser.parse_args(namespace=options)
    pids = [os.getpid(), os.getpgrp()]
    if options.stubborn:
        for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", str(FOREVER)], stdin=subprocess.DEVNULL).pid)
    log(pids=pids)
    time.sleep(options.start_after)
    for line in sys.stdin:
        if options.log_lines:
            print(f"Received: {line}", end="", flush=True)
        request = json.loads(line)
        log(**request)
        # An echo of a request may be taken for one, and be answered.
        if "method" not in request:
            continue
        if options.echo_requests:
            print(line, end="", flush=True)
        if "id" not in request:
            if options.answer_notifications:
                send(json.dumps(error(None, -32600, "Invalid Request")))
            continue
        params = request.get("params") or {}
        reply = {"jsonrpc": "2.0", "id": request["id"], **answer(request["method"], params)}
        if request["method"] == options.null_id_on:
            reply = error(None, -32600, "Invalid Request")
        if options.noisy:
            make_noise()
        send(spell(reply, params.get("arguments", {}).get("reply")))
    if options.stubborn:
        time.sleep(FOREVER)


if __name__ == "__main__":
    main()
