"""Counts baseline runs a second over HTTP, through `bulkhead serve` and LangGraph behind uvicorn.

Each client keeps one connection, and posts a run with a user and a new thread as soon as it has the
answer to the last. The clients share the cores with the server, so they are bare streams, and the
replies are parsed and checked only after the clock has stopped.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import secrets
import sqlite3
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import SplitResult, urlsplit

from harness import (
    ANSWER,
    GOAL,
    PEER_PYTHON,
    ROOT,
    USER,
    Command,
    Project,
    check_run,
    figure,
    hardware,
    message,
    print_table,
    progress,
    require,
    scratch,
    serving,
    spread,
)

sys.path.append(str(ROOT / "benchmarks/peers"))
from timing import summary

CLIENTS = (1, 16)
WORKERS = (1, 2)
BULKHEAD = "Bulkhead"
# As LangGraph names them. "exit" is its fastest, and keeps nothing of a run that crashes.
DURABILITIES = {
    "LangGraph, its default durability": "async",
    'LangGraph, `durability="exit"`': "exit",
}
RATE = "runsPerSecond"
MEASURES = {RATE: "Runs a second", "perRunMs": "Median (ms)", "p99Ms": "99th percentile (ms)"}
LENGTH = re.compile(rb"(?i)\r\ncontent-length: (\d+)")

Figures = dict[str, float]
# Each run's thread, and the body of its reply.
Replies = dict[str, bytes]
# By a side's name, its workers and its clients.
Samples = dict[tuple[str, int, int], list[Figures]]


@dataclass
class Side:
    name: str
    workers: int
    # Takes a store and a port.
    command: Callable[[Path, int], Command]
    check_reply: Callable[[Any], None]
    # Takes a store and the number of runs made, and gives the thread of each that finished there.
    stored: Callable[[Path, int], list[str]]


def bulkhead() -> Side:
    def command(store: Path, port: int) -> Command:
        return Project(store).command("serve", "--port", port)

    def stored(store: Path, count: int) -> list[str]:
        Project(store).check_stored(count)
        runs = Project(store).call("runs", "--user", USER, "--limit", count + 1).last
        return [run["thread"] for run in runs]

    return Side(BULKHEAD, 1, command, check_run, stored)


def langgraph(name: str, workers: int) -> Side:
    def command(store: Path, port: int) -> Command:
        script = ROOT / "benchmarks/peers/langgraph_server.py"
        return [PEER_PYTHON, script, store, DURABILITIES[name], port]

    def check_reply(reply: Any) -> None:
        expected = [GOAL, "", "Refunds need approval.", ANSWER]
        require(reply["messages"] == expected, f"{name} replied {reply}")

    def stored(store: Path, count: int) -> list[str]:
        # A run takes five steps, numbered from -1.
        step = "json_extract(CAST(metadata AS TEXT), '$.step')"
        query = f"SELECT thread_id FROM checkpoints WHERE {step} = 3"
        with closing(sqlite3.connect(store / "runs.db")) as db:
            return [it for (it,) in db.execute(query)]

    return Side(name, workers, command, check_reply, stored)


async def client(url: SplitResult, until: float, replies: Replies) -> list[float]:
    """Gives each run's milliseconds."""
    token, name, times = os.environ["BULKHEAD_TOKEN"], secrets.token_hex(8), list[float]()
    post = f"POST /v1/runs HTTP/1.1\r\nHost: {url.netloc}\r\nAuthorization: Bearer {token}"
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    with closing(writer):
        while not times or time.perf_counter() < until:
            thread = f"{name}-{len(times)}"
            request = message(post, {"goal": GOAL, "user": USER, "thread": thread})
            start = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            length = LENGTH.search(head)
            body = await reader.readexactly(int(length[1])) if length else b""
            times.append((time.perf_counter() - start) * 1000)
            if not body or not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the server replied: {(head + body).decode()}")
            replies[thread] = body
    return times


async def load(urls: list[SplitResult], clients: int, seconds: float, replies: Replies) -> Figures:
    start = time.perf_counter()
    crowd = (client(urls[n % len(urls)], start + seconds, replies) for n in range(clients))
    each = await asyncio.wait_for(asyncio.gather(*crowd), timeout=seconds + 60)
    elapsed = time.perf_counter() - start
    figures = summary([ms for times in each for ms in times])
    return {**figures, RATE: figures["runs"] / elapsed}


def measure(work: Path, side: Side, seconds: float) -> dict[int, Figures]:
    """By the number of clients, on new processes and a new store."""
    replies: Replies = {}
    figures = {}
    with tempfile.TemporaryDirectory(dir=work) as folder:
        store = Path(folder, "store")
        with ExitStack() as servers:
            # A port for each worker, since on a shared one the first to wake may take every client.
            logs = [Path(folder, f"{worker}.log") for worker in range(side.workers)]
            command = partial(side.command, store)
            urls = [urlsplit(servers.enter_context(serving(command, log))) for log in logs]
            for clients in CLIENTS:
                if clients >= side.workers:
                    asyncio.run(load(urls, clients, seconds / 6, replies))  # To warm up.
                    figures[clients] = asyncio.run(load(urls, clients, seconds, replies))

        for thread, body in replies.items():
            reply = json.loads(body)
            require(reply["thread"] == thread, f"{side.name} answered for another thread")
            side.check_reply(reply)
        stored = side.stored(store, len(replies))
        require(sorted(stored) == sorted(replies), f"{side.name} did not store each run once")
    return figures


def report(names: list[str], samples: Samples) -> None:
    def rate(key: tuple[str, int, int]) -> float:
        return median(it[RATE] for it in samples[key])

    def best(name: str, clients: int) -> tuple[str, int, int]:
        return max((key for key in samples if key[0] == name and key[2] == clients), key=rate)

    rows = []
    for key in (best(name, clients) for clients in CLIENTS for name in names):
        name, workers, clients = key
        cells = [spread([figures[it] for figures in samples[key]]) for it in MEASURES]
        rows.append([name, str(clients), str(workers), *cells])
    print_table(["Over HTTP", "Clients", "Processes", *MEASURES.values()], rows)

    rows = [
        [name, *(figure(rate(best(BULKHEAD, it)) / rate(best(name, it))) for it in CLIENTS)]
        for name in names
        if name != BULKHEAD
    ]
    if rows:
        head = [f"{it} client{'s' if it > 1 else ''}" for it in CLIENTS]
        print_table(["Times as many runs a second as", *head], rows)


def peer_versions() -> str:
    folders = [str(it) for it in PEER_PYTHON.parent.parent.glob("lib/*/site-packages")]
    found = {it.name: it.version for it in distributions(path=folders)}
    return ", ".join(f"{it} {found[it.lower()]}" for it in ("LangGraph", "Starlette", "uvicorn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["bulkhead"], help="skip the peer")
    parser.add_argument("--quick", action="store_true", help="a moment each, to try the script")
    options = parser.parse_args()
    repeats, seconds = (1, 0.2) if options.quick else (3, 3)
    peers = [] if options.only else list(DURABILITIES)
    sides = [bulkhead(), *(langgraph(name, workers) for name in peers for workers in WORKERS)]
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    os.environ["BULKHEAD_TOKEN"] = secrets.token_hex(16)

    samples: Samples = defaultdict(list)
    with scratch(bench=False) as work:
        for repeat in range(repeats):
            progress(f"Repeat {repeat + 1} of {repeats}")
            for side in sides:
                for clients, figures in measure(work, side, seconds).items():
                    samples[side.name, side.workers, clients].append(figures)

    report([BULKHEAD, *peers], samples)
    print(f"Median (range) of {repeats} repeats of {seconds:g} s.")
    if peers:
        print(f"{peer_versions()}, on Python {platform.python_version()},", end=" ")
        print(f"with the better of {' and '.join(map(str, WORKERS))} workers.")
    print(hardware())


if __name__ == "__main__":
    main()
