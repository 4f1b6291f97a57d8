"""Measures Bulkhead at a usual size and at ten times that, to show what outgrows the job."""

import argparse
import asyncio
import http.client
import json
import os
import re
import resource
import secrets
import socket
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from harness import (
    GOAL,
    MANIFEST,
    Project,
    check_run,
    execute_with_peak,
    figure,
    hardware,
    message,
    print_table,
    progress,
    require,
    scratch,
)

REPEATS = 5
MODEL_DELAY_S = 2
LOOKUP, FINAL = json.loads(MANIFEST.with_name("replies.json").read_text())

Figures = dict[str, float]


def variant(work: Path, *, model: str = "", more: str = "") -> Project:
    """The baseline project, with another `[model]` or more tables."""
    text = MANIFEST.read_text()
    if model:
        text = text.replace('script = "replies.json"', model)
    paths = r'\b(script|seed|component|host) = "(?!/)'
    text = re.sub(paths, lambda key: f"{key[0]}{MANIFEST.parent}/", text)
    (work / "bulkhead.toml").write_text(f"{text}\n{more}")
    return Project(work / "store", work / "bulkhead.toml")


def stored_kb(project: Project) -> float:
    """The database's pages in use, counting those that are still in its write-ahead log."""
    with closing(sqlite3.connect(Path(project.store) / "bulkhead.db")) as db:
        pages, free, size = (
            int(db.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size / 1024


def timed(project: Project, *arguments: str | int) -> tuple[float, Any]:
    """A command's median time in milliseconds, and what it printed last."""
    calls = [project.call(*arguments) for _ in range(REPEATS)]
    return statistics.median(call.exit_ms for call in calls), calls[-1].last


@contextmanager
def server(project: Project, *arguments: str | int) -> Iterator[tuple[SplitResult, int]]:
    """Starts `ui` or `serve`, and gives its URL and process id."""
    words = [str(word) for word in project.command(*arguments, "--port", 0)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            require(line, f"`{arguments[0]}` did not start")
            yield urlsplit(json.loads(line)["url"]), process.pid
        finally:
            process.terminate()


def page_ms(url: SplitResult, page: str, shows: str) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        with closing(http.client.HTTPConnection(url.netloc, timeout=60)) as connection:
            connection.request("GET", url.path + page)
            response = connection.getresponse()
            body = response.read().decode()
        times.append((time.perf_counter() - start) * 1000)
        require(response.status == 200, f"the page /{page} gave {response.status}")
        require(shows in body, f"the page /{page} does not show {shows}")
    return statistics.median(times)


def steps(work: Path, count: int) -> Figures:
    call = LOOKUP["tool_calls"][0]
    script = [{**LOOKUP, "tool_calls": [{**call, "id": f"c{n}"}]} for n in range(1, count)]
    (work / "script.json").write_text(json.dumps([*script, FINAL]))
    limits = f"[limits]\nmax_steps = {count}\ncpu_s = 60\n"
    project = variant(work, model=f'script = "{work}/script.json"', more=limits)

    project.call("run")
    before = stored_kb(project)
    run_ms, run = timed(project, "run")
    stored = (stored_kb(project) - before) / REPEATS
    trace_ms, trace = timed(project, "trace", "last")
    check_run(run, steps=count)
    check_run(trace, steps=count)
    return {
        "`run` (ms)": run_ms,
        "Thousands of tokens sent to the model": run["usage"]["inputTokens"] / 1000,
        "`trace last` (ms)": trace_ms,
        "Stored for the run (kB)": stored,
        "Peak memory (MB)": execute_with_peak(project.command("run"))[1],
    }


def runs(work: Path, count: int) -> Figures:
    project = Project(work / "store")
    # This user's only run is the oldest, which is the worst case for a scan from the newest.
    oldest = project.call("run", "--user", "x").last["runId"]
    report, peak = project.bench(count)
    project.check_stored(1 + count)
    figures = {
        "Time per run while filling (ms)": report["perRunMs"],
        "Memory after a tenth of them (MB)": report["residentMbAtATenth"],
        "Memory after all of them (MB)": report["residentMbAtTheEnd"],
        "Peak memory (MB)": peak,
        "Stored (MB)": stored_kb(project) / 1024,
    }

    figures["`run` (ms)"], run = timed(project, "run")
    check_run(run)
    newest = run["runId"]
    figures["`runs --limit 50` (ms)"], listed = timed(project, "runs", "--limit", 50)
    require(len(listed) == 50 and listed[0]["runId"] == newest, "`runs` lacks the newest 50")
    figures["`runs --user x` (ms)"], listed = timed(project, "runs", "--user", "x")
    require([it["runId"] for it in listed] == [oldest], "`runs --user` lacks the user's run")
    figures["`trace last` (ms)"], trace = timed(project, "trace", "last")
    require(trace["runId"] == newest, "`trace last` shows another run")
    figures["`stats` (ms)"], stats = timed(project, "stats")
    require(stats["runs"] > count, "`stats` did not count every run")

    # Each page, and a text that it must show.
    pages = {
        "": "",
        "runs": newest,
        f"runs/{newest}": "lookup_policy",
        "approvals": "",
        "memory": "",
        "evals": "",
    }
    with server(project, "ui") as (url, _):
        for page, shows in pages.items():
            figures[f"Page `/{page.replace(newest, 'ID')}` (ms)"] = page_ms(url, page, shows)
    return figures


def tools(work: Path, count: int) -> Figures:
    # No tool here is called, so nothing listens at their port. Their schemas all differ.
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{unused.getsockname()[1]}"
        tables = [
            f"""
            [[tools]]
            name = "get_record_{n}"
            description = "Get a record of kind {n} by its id."
            request = {{ method = "GET", url = "{origin}/kinds/{n}/{{id}}" }}
            parameters.type = "object"
            parameters.required = ["id"]
            parameters.properties.id = {{ type = "string", description = "An id of kind {n}" }}
            """
            for n in range(count - 3)
        ]
        project = variant(work, more="".join(tables))
        project.call("run")
        start_ms, _ = timed(project, "run")
        before, bench_runs = stored_kb(project), 200
        report, peak = project.bench(bench_runs)
    project.check_stored(1 + REPEATS + bench_runs, tools=count)
    return {
        "`run`, with start-up (ms)": start_ms,
        "Time per run (ms)": report["perRunMs"],
        "Stored for each run (kB)": (stored_kb(project) - before) / bench_runs,
        "Peak memory (MB)": peak,
    }


class SlowModel:
    """A chat endpoint that gives the baseline's replies, each after a wait."""

    def __init__(self) -> None:
        self.calls = self.waiting = self.most_waiting = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError)
        with closing(writer), suppress(*ended):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: (\d+)", head)
                assert length
                body = await self.reply(json.loads(await reader.readexactly(int(length[1]))))
                writer.write(message("HTTP/1.1 200 OK", body))

    async def reply(self, request: Any) -> Any:
        self.calls += 1
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        await asyncio.sleep(MODEL_DELAY_S)
        self.waiting -= 1
        has_result = request["messages"][-1]["role"] == "tool"
        return {"choices": [{"message": FINAL if has_result else LOOKUP}]}


async def post_run(url: SplitResult, user: str) -> Any:
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    with closing(writer):
        # In HTTP/1.0 a reply has no chunks, and ends with the connection.
        token = os.environ["BULKHEAD_TOKEN"]
        request = f"POST /v1/runs HTTP/1.0\r\nHost: {url.netloc}\r\nAuthorization: Bearer {token}"
        writer.write(message(request, {"goal": GOAL, "user": user}))
        head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    if not re.match(r"HTTP/1\.[01] 2", head):
        raise RuntimeError(f"`serve` replied: {head}\n{body}")
    return json.loads(body)


async def serve_at_once(work: Path, count: int) -> Figures:
    model = SlowModel()
    async with await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=count) as mock:
        port = mock.sockets[0].getsockname()[1]
        project = variant(work, model=f'base_url = "http://127.0.0.1:{port}/v1"\nname = "slow"')
        with server(project, "serve", "--max-runs", 2000) as (url, pid):
            start = time.perf_counter()
            posts = asyncio.gather(*(post_run(url, f"user-{n}") for n in range(count)))
            answered = await asyncio.wait_for(posts, timeout=120)
            wall_s = time.perf_counter() - start
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            assert peak

    for run in answered:
        check_run(run)
    require(model.calls == 2 * count, f"the model had {model.calls} calls for {count} runs")
    project.check_stored(count)
    return {
        "Wall time (s)": wall_s,
        f"Beyond the model's {2 * MODEL_DELAY_S} s (ms)": (wall_s - 2 * MODEL_DELAY_S) * 1000,
        "Most model calls at once": model.most_waiting,
        "Peak memory (MB)": int(peak[1]) / 1024,
    }


def serve(work: Path, count: int) -> Figures:
    os.environ["BULKHEAD_TOKEN"] = secrets.token_hex(16)
    # A run takes two sockets here and two in the server, and the usual limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Fills the cache, so that compiling is no part of the server's peak.
    Project(work / "warm-up").call("run")
    return asyncio.run(serve_at_once(work, count))


# A title, the measurement, its usual size, and its size for --quick.
SECTIONS: dict[str, tuple[str, Callable[[Path, int], Figures], int, int]] = {
    "steps": ("Steps in a run", steps, 100, 3),
    "runs": ("Stored runs", runs, 10_000, 50),
    "tools": ("Tools", tools, 20, 4),
    "serve": ("Runs at once through `serve`", serve, 100, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}. Default: all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_intermixed_args()
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"`{name}` is not one of {', '.join(SECTIONS)}")

    with scratch() as work:
        for name in dict.fromkeys(options.sections or SECTIONS):
            title, measure, usual, quick = SECTIONS[name]
            size = quick if options.quick else usual
            columns = []
            for count in (size, 10 * size):
                progress(f"{title}: {count:,}")
                folder = work / f"{name}-{count}"
                folder.mkdir()
                columns.append(measure(folder, count))
            small, large = columns
            rows = [
                [row, figure(value), figure(large[row]), figure(large[row] / value)]
                for row, value in small.items()
            ]
            if measure is serve:
                # The difference leaves out what an idle server takes.
                added_kb = (large["Peak memory (MB)"] - small["Peak memory (MB)"]) * 1024
                rows.append(["Memory for each run (kB)", "", figure(added_kb / (9 * size)), ""])
            print_table([title, f"{size:,}", f"{10 * size:,}", "Ratio"], rows)
    print(hardware())


if __name__ == "__main__":
    main()
