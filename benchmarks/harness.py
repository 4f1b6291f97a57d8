"""What the benchmarks share: running a command, checking its work, printing a table."""

import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = ROOT / "benchmarks/project/bulkhead.toml"
PEER_PYTHON = ROOT / "target/peers/langgraph/bin/python"
USER = "ana"
GOAL = "What is the refund policy?"
ANSWER = "done"
ENTRIES = ["mem_1", "mem_2", "mem_3"]

Command = Sequence[str | int | Path]


def require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"error: {fault}")


def progress(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def work_folder() -> Iterator[Path]:
    """A folder for stores, and for the cache of compiled components."""
    # /tmp may be in memory, where a commit costs less than on a disk.
    parent = ROOT / "target/benchmarks"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        os.environ["BULKHEAD_CACHE_DIR"] = f"{folder}/cache"
        yield Path(folder)


@contextmanager
def scratch(bench: bool = True) -> Iterator[Path]:
    """Sets the variables that runs need, and gives a folder for their stores and cache."""
    for name in ["BULKHEAD", "BULKHEAD_BASELINE"] if bench else ["BULKHEAD"]:
        found = shutil.which(os.environ.get(name, ""))
        require(found, f"{name} names no executable. Use benchmarks/run.sh")
    require(shutil.which("time"), "GNU time is missing. Install the package `time`")
    os.environ["BASELINE_SECRET"] = "a-made-up-secret-5f2c9e71b8d4"
    with work_folder() as folder:
        yield folder


@dataclass
class Finished:
    """A process that printed lines of JSON and exited with 0. Times count from its start."""

    first: Any
    last: Any
    first_line_ms: float
    exit_ms: float


def execute(command: Command) -> Finished:
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            lines = [process.stdout.readline()]
            first_line = time.perf_counter()
            lines += process.stdout.readlines()
        end = time.perf_counter()
        errors.seek(0)
        said = errors.read()[-2000:] or lines[-1][:2000].decode(errors="replace")
    require(process.returncode == 0, f"{' '.join(words)} exited with {process.returncode}\n{said}")
    first, last = json.loads(lines[0]), json.loads(lines[-1])
    return Finished(first, last, (first_line - start) * 1000, (end - start) * 1000)


def execute_with_peak(command: Command) -> tuple[Finished, float]:
    """Also gives the peak resident memory, in MB of 2^20 bytes.

    Linux starts a child's peak at its parent's size, so the parent must be smaller than Python.
    """
    with tempfile.NamedTemporaryFile("r") as peak:
        finished = execute(["time", "--format", "%M", "--output", peak.name, *command])
        return finished, int(peak.read()) / 1024


@contextmanager
def serving(command: Callable[[int], Command], log: Path) -> Iterator[str]:
    """Starts the command for a free port, and gives its URL once it listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()

    def is_open() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    words, deadline = [str(word) for word in command(address[1])], time.monotonic() + 120
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as process:
        try:
            while not is_open():
                is_starting = process.poll() is None and time.monotonic() < deadline
                require(is_starting, f"{' '.join(words)} did not start\n{log.read_text()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()


def message(head: str, content: Any) -> bytes:
    body = json.dumps(content)
    headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n{headers}\r\n\r\n{body}".encode()


@dataclass
class Project:
    store: Path | str
    manifest: Path = MANIFEST

    def command(self, *arguments: str | int | Path) -> Command:
        flags: Command = ["--json", "--manifest", self.manifest, "--store", self.store]
        return [os.environ["BULKHEAD"], *arguments, *flags]

    def call(self, *arguments: str | int | Path) -> Finished:
        return execute(self.command(*arguments))

    def bench(self, runs: int, *more: str | int) -> tuple[Any, float]:
        """Makes runs through the library. Gives the bench's report, and its peak memory.

        `more` is a user, and the turns in each thread.
        """
        bench = os.environ["BULKHEAD_BASELINE"]
        finished, peak = execute_with_peak([bench, self.manifest, self.store, runs, *more])
        require(finished.last["runs"] == runs, f"the bench did not make {runs} runs")
        return finished.last, peak

    def check_stored(self, count: int, tools: int = 3) -> None:
        """At least `count` runs are stored and all succeeded. Three are checked event by event."""
        runs = self.call("runs", "--limit", 2 * count + 1000).last
        require(len(runs) >= count, f"{len(runs)} runs are stored, and not {count}")
        require(all(run["stopReason"] == "success" for run in runs), "a stored run failed")
        for run in (runs[0], runs[len(runs) // 2], runs[-1]):
            check_run(self.call("trace", run["runId"]).last, tools=tools)


def check_run(run: Any, steps: int = 2, tools: int = 3) -> None:
    """Every step had the entries and the tools, and all but the last looked up the policy."""

    def events(kind: str) -> list[Any]:
        return [event["data"] for event in run["events"] if event["type"] == kind]

    name = f"run {run['runId']}"
    require(run["answer"] == ANSWER, f"{name} ended as {run['stopReason']}: {run['why']}")
    packets = [(it["memoryRefs"], len(it["toolsDisclosed"])) for it in events("context_built")]
    require(packets == [(ENTRIES, tools)] * steps, f"{name} lacks a step, an entry or a tool")
    require(len(events("model_call")) == steps, f"{name} did not ask the model at each step")
    results = [(it["tool"], "Refunds" in it["content"]) for it in events("tool_result")]
    require(results == [("lookup_policy", True)] * (steps - 1), f"{name} lacks a tool's result")


def figure(value: float) -> str:
    """Three significant digits, or all that come before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def spread(values: Sequence[float]) -> str:
    """The median and the range."""
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GB of memory, Linux {platform.release()}."
    )
