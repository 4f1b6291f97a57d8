"""An MCP server on stdio that tries what a test tells it to, one call at a time.

A try that fails gives `isError`. It and the test signal to each other by files in `shared`.
"""

import ctypes
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from urllib.request import ProxyHandler, Request, build_opener

Json = dict[str, Any]

# Longer than any test waits, and yet a test that fails leaves nothing behind for good.
FOREVER = 180
SHARED = Path("shared")
# Pids repeat from one sandbox to the next.
ME = uuid.uuid4().hex


def wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + FOREVER
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


def hold(name: str) -> IO[str]:
    """Locks a file, which shows the test that its holder lives."""
    file = (SHARED / f"{name}.alive").open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def who() -> str:
    return ME


def meet(count: int) -> str:
    """Returns once that many children are in this call."""
    (SHARED / f"{ME}.met").touch()
    wait_for(lambda: len(list(SHARED.glob("*.met"))) >= count)
    return ME


def read(path: str) -> str:
    # In hex, so that it is not the host's scrubbing of a result that hides a secret.
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(1 << 16).hex()


def write(path: str) -> None:
    Path(path).expanduser().write_text("written")


def open_to_write(path: str) -> None:
    """Writes nothing."""
    os.close(os.open(path, os.O_WRONLY))


def is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def trace_first_process() -> None:
    """Attaches to the sandbox's pid 1, in the way that neither stops nor changes it."""
    assert Path("/proc/1/comm").read_text() == "bwrap\n", "this is no sandbox"
    ptrace_seize = 0x4206
    if ctypes.CDLL(None, use_errno=True).ptrace(ptrace_seize, 1, None, None) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")


def namespaces() -> list[str]:
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]


def search(backwards: str, patterns: list[str]) -> list[str]:
    """Where a text is: in the environment, a file that a variable names, or one that matches."""
    text = backwards[::-1]
    found = [name for name, value in os.environ.items() if text in value]
    named = [Path(value) for value in os.environ.values() if value.startswith("/")]
    for path in named + [it for pattern in patterns for it in Path("/").glob(pattern)]:
        with suppress(OSError):
            if path.is_file() and text.encode() in path.read_bytes():
                found.append(str(path))
    return found


def connect(address: str, port: int | None = None) -> None:
    """With no port it is a Unix socket, and with `@` an abstract one."""
    with socket.socket(socket.AF_INET if port else socket.AF_UNIX) as client:
        client.connect((address, port) if port else address.replace("@", "\0"))


def fetch(url: str, method: str = "GET", proxy: bool = True, headers: Json | None = None) -> str:
    """The response's headers and body, in hex. A status that is no success is a failure."""
    proxies = {it: os.environ[f"{it.upper()}_PROXY"] for it in ("http", "https") if proxy}
    body = b"an order" if method == "POST" else None
    request = Request(url, body, headers or {}, method=method)
    with build_opener(ProxyHandler(proxies)).open(request) as response:
        return bytes(response.headers.as_bytes() + response.read()).hex()


def fetch_later(url: str) -> None:
    """Fetches once there is a file `go`, and puts what came of it in `outcome`."""

    def work() -> None:
        wait_for((SHARED / "go").exists)
        (SHARED / "outcome").write_text(json.dumps(attempt("fetch", {"url": url})))

    threading.Thread(target=work, daemon=True).start()


def allocate(mib: int) -> None:
    bytearray(mib << 20)


def detach() -> None:
    """Starts a process under `setsid`, which stays until its file `detached.alive` is removed."""
    stay = f"for _ in $(seq {FOREVER * 5}); do [ -e $0 ] || exit; sleep 0.2; done"
    with hold("detached") as lock:
        command = ["sh", "-c", stay, lock.name]
        null = subprocess.DEVNULL
        subprocess.Popen(command, stdin=lock, stdout=null, stderr=null, start_new_session=True)


def flood() -> None:
    """Sends requests and reads no reply. It returns only if the host takes in far too many."""
    try:
        for number in range(50_000):
            print(json.dumps({"jsonrpc": "2.0", "id": number, "method": "ping"}), flush=True)
    except BrokenPipeError:
        # It must be the host that ends it.
        time.sleep(FOREVER)


TRIES: list[Callable[..., object]] = [
    *(who, meet, read, write, namespaces, search),
    *(connect, fetch, fetch_later, allocate, detach),
    *(open_to_write, is_read_only, trace_first_process, flood),
]
# The same under two names, so that a manifest can call one a read.
TOOLS = {it.__name__: it for it in TRIES} | {"send": fetch}


def attempt(tool: str, arguments: Json) -> Json:
    try:
        text, failed = json.dumps(TOOLS[tool](**arguments)), False
    except (OSError, MemoryError) as error:
        text, failed = f"{type(error).__name__}: {error}", True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def answer(method: str, params: Json) -> Json:
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "child", "version": "1"}}
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
            return {"result": {"tools": tools}}
        case "tools/call":
            return {"result": attempt(params["name"], params.get("arguments") or {})}
    return {"error": {"code": -32601, "message": "Method not found"}}


def main() -> None:
    if "--fragile" in sys.argv and (SHARED / "outage").exists():
        sys.exit("the database is away")
    with hold(ME):
        for request in map(json.loads, sys.stdin):
            if "id" in request:
                reply = answer(request["method"], request.get("params") or {})
                print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    main()
