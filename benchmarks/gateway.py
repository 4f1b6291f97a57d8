"""Times what the gateway adds to a read call, beside a direct call and FastMCP's proxy.

One client makes one call at a time, over loopback. Each side is set against a direct call to the
same tool from the same client library. The sides take turns in short blocks, so that a slow spell
of the machine falls on them all, and work that one leaves behind falls on no other.
"""

import argparse
import asyncio
import gc
import itertools
import math
import os
import platform
import secrets
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version

import httpx2
from harness import (
    ROOT,
    Command,
    Project,
    figure,
    hardware,
    print_table,
    progress,
    require,
    serving,
    work_folder,
)
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

SERVER: Command = [sys.executable, ROOT / "benchmarks/peers/fastmcp_server.py"]
MANIFEST = """
[[tools]]
mcp = {{ url = "{upstream}/mcp" }}
side_effect = "read"

[[tools]]
name = "get_order_by_rest"
description = "Look up an order."
request = {{ method = "GET", url = "{upstream}/orders/{{id}}" }}
parameters = {{ type = "object", required = ["id"], properties.id = {{ type = "string" }} }}
"""
USER, THREAD = "ana", "chat"
REVISION = "2026-07-28"
BLOCK = 20
PAUSE_S = 0.02
PERCENTILES = {"Median": 50, "99th percentile": 99}

# Takes an order's id, and gives the tool's answer.
Call = Callable[[str], Awaitable[str]]
order_ids = (f"A-{number}" for number in itertools.count())


@dataclass
class Side:
    name: str
    call: Call
    direct: "Side | None" = None
    calls: int = 0
    times_ms: list[float] = field(default_factory=list)

    async def timed(self) -> float:
        order, start = next(order_ids), time.perf_counter()
        answer = await self.call(order)
        elapsed = time.perf_counter() - start
        require(answer == f"Order {order} has shipped.", f"{self.name}: {order} got {answer!r}")
        self.calls += 1
        return elapsed * 1000

    async def block(self) -> list[float]:
        await asyncio.sleep(PAUSE_S)
        # The first may have to open a connection again.
        await self.timed()
        return [await self.timed() for _ in range(BLOCK)]

    def at(self, percentile: int) -> float:
        return sorted(self.times_ms)[math.ceil(len(self.times_ms) * percentile / 100) - 1]

    def adds(self, percentile: int) -> float:
        assert self.direct
        return self.at(percentile) - self.direct.at(percentile)


def http_client(url: str, token: str | None = None) -> httpx2.AsyncClient:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False)


async def by_mcp_client(stack: AsyncExitStack, url: str, token: str | None = None) -> Call:
    http = await stack.enter_async_context(http_client(url, token))
    transport = streamable_http_client(f"{url}/mcp", http_client=http)
    client = await stack.enter_async_context(Client(transport))
    require(client.protocol_version == REVISION, f"{url} speaks {client.protocol_version}")
    await client.list_tools()

    async def call(order: str) -> str:
        result = await client.call_tool("get_order", {"id": order})
        [block] = result.content
        return block.text if isinstance(block, TextContent) and not result.is_error else str(result)

    return call


def by_bare_mcp_request(http: httpx2.AsyncClient) -> Call:
    """Without the MCP client, whose own work would otherwise count in the gateway's favour."""
    headers = {
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": REVISION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": "get_order",
    }
    meta = {
        "io.modelcontextprotocol/protocolVersion": REVISION,
        "io.modelcontextprotocol/clientCapabilities": {},
    }

    async def call(order: str) -> str:
        params = {"name": "get_order", "arguments": {"id": order}, "_meta": meta}
        body = {"jsonrpc": "2.0", "id": order, "method": "tools/call", "params": params}
        reply = (await http.post("/mcp", json=body, headers=headers)).raise_for_status().json()
        return str(reply["result"]["content"][0]["text"])

    return call


def by_rest(http: httpx2.AsyncClient) -> Call:
    async def call(order: str) -> str:
        return (await http.get(f"/orders/{order}")).raise_for_status().text

    return call


def by_calls_route(http: httpx2.AsyncClient, tool: str) -> Call:
    async def call(order: str) -> str:
        response = await http.post(f"/v1/tools/{tool}/calls", json={"arguments": {"id": order}})
        reply = response.raise_for_status().json()
        return str(reply["content"] if reply["status"] == "ok" else reply)

    return call


async def take_turns(sides: list[Side], seconds: float) -> None:
    progress("Warming up")
    for side in sides * 2:
        await side.block()
    progress(f"Measuring for {seconds:g} s")
    # The client's own collections would be most of each 99th percentile.
    gc.collect()
    gc.freeze()
    gc.disable()
    deadline = time.monotonic() + seconds
    while not sides[0].times_ms or time.monotonic() < deadline:
        for side in sides:
            side.times_ms += await side.block()
            gc.collect()
    gc.enable()


async def measure(
    upstream: str, proxy: str, gateway: str, seconds: float
) -> tuple[list[Side], Side, list[Side]]:
    """Gives every side, then the proxy's, then the gateway's."""
    async with http_client(gateway, os.environ["BULKHEAD_TOKEN"]) as backend:
        made = await backend.post("/v1/tokens", json={"user": USER, "thread": THREAD})
        token = made.raise_for_status().json()["token"]

    async with AsyncExitStack() as stack:
        to_upstream = await stack.enter_async_context(http_client(upstream))
        to_gateway = await stack.enter_async_context(http_client(gateway, token))
        mcp = Side("MCP tool, MCP client: direct", await by_mcp_client(stack, upstream))
        bare = Side("MCP tool, HTTP client: direct", by_bare_mcp_request(to_upstream))
        rest = Side("REST tool, HTTP client: direct", by_rest(to_upstream))
        theirs = Side(
            "MCP tool, MCP client: FastMCP's proxy", await by_mcp_client(stack, proxy), mcp
        )
        ours = [
            Side(
                "MCP tool, MCP client: Bulkhead's `/mcp`",
                await by_mcp_client(stack, gateway, token),
                mcp,
            ),
            Side(
                "MCP tool, HTTP client: Bulkhead's `/v1/tools`",
                by_calls_route(to_gateway, "get_order"),
                bare,
            ),
            Side(
                "REST tool, HTTP client: Bulkhead's `/v1/tools`",
                by_calls_route(to_gateway, "get_order_by_rest"),
                rest,
            ),
        ]
        sides = [mcp, theirs, ours[0], bare, ours[1], rest, ours[2]]
        await take_turns(sides, seconds)
    return sides, theirs, ours


def check_stored(project: Project, calls: int) -> None:
    runs = project.call("runs", "--limit", calls + 1).last
    require(len(runs) == calls, f"{len(runs)} runs are stored, and not {calls}")
    facts = {(run["stopReason"], run["user"], run["thread"]) for run in runs}
    require(facts == {("success", USER, THREAD)}, f"the stored runs are {facts}")


def report(sides: list[Side], theirs: Side, ours: list[Side]) -> None:
    def times(side: Side) -> list[str]:
        added = [figure(side.adds(it)) if side.direct else "" for it in PERCENTILES.values()]
        return [side.name, *(figure(side.at(it)) for it in PERCENTILES.values()), *added]

    def ratio(side: Side, percentile: int) -> str:
        proxy, gateway = theirs.adds(percentile), side.adds(percentile)
        return figure(proxy / gateway) if proxy > 0 and gateway > 0 else "within the noise"

    added = [f"Added at the {name.lower()}" for name in PERCENTILES]
    print_table(["A read call (ms)", *PERCENTILES, *added], [times(side) for side in sides])
    rows = [[side.name, *(ratio(side, it) for it in PERCENTILES.values())] for side in ours]
    print_table(["Times less than the proxy adds", *PERCENTILES], rows)
    print(f"{len(theirs.times_ms):,} calls on each side, in blocks of {BLOCK}.", end=" ")
    print(f"FastMCP {version('fastmcp')} and mcp {version('mcp')}, by MCP {REVISION},", end=" ")
    print(f"on Python {platform.python_version()}.")
    print(hardware())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--bulkhead", metavar="PATH", default=os.environ.get("BULKHEAD", ""), help="the binary"
    )
    parser.add_argument("--quick", action="store_true", help="one block, to try the script")
    options = parser.parse_args()
    require(shutil.which(options.bulkhead), "--bulkhead names no executable")
    os.environ["BULKHEAD"], os.environ["BULKHEAD_TOKEN"] = options.bulkhead, secrets.token_hex(16)

    with work_folder() as work, ExitStack() as servers:

        def start(name: str, command: Callable[[int], Command]) -> str:
            return servers.enter_context(serving(command, work / f"{name}.log"))

        upstream = start("upstream", lambda port: [*SERVER, port])
        proxy = start("proxy", lambda port: [*SERVER, port, f"{upstream}/mcp"])
        project = Project(work / "store", work / "bulkhead.toml")
        project.manifest.write_text(MANIFEST.format(upstream=upstream))
        gateway = start("gateway", lambda port: project.command("serve", "--port", port))
        seconds = 0 if options.quick else 100
        sides, theirs, ours = asyncio.run(measure(upstream, proxy, gateway, seconds))
        check_stored(project, sum(side.calls for side in ours))
    report(sides, theirs, ours)


if __name__ == "__main__":
    main()
