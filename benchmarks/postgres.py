"""Times the baseline run on one Postgres, in Bulkhead, LangGraph and DBOS, and what it costs there.

Each process gets a new copy of its side's database. A count for each run is the difference between
a long process and a short one, so starting, warming up and stopping are not in it.

The server's files are under TMPDIR, or else /var/tmp.
"""

import argparse
import os
import platform
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import (
    MANIFEST,
    PEER_PYTHON,
    ROOT,
    USER,
    Project,
    check_run,
    execute,
    figure,
    hardware,
    print_table,
    progress,
    require,
    scratch,
    spread,
)
from round_trips import counting

sys.path += [str(ROOT), str(ROOT / "benchmarks/peers")]
from timing import WARM_UP, summary

from tests.real.postgres import Server, server

DATABASE = "measured"
DURABILITY = ["fsync", "synchronous_commit", "full_page_writes"]
# The runs of a short process. Like the warm-up, they fill whole threads.
FEW = 10

BULKHEAD = "Bulkhead"
LANGGRAPH = 'LangGraph, `durability="exit"`'
LANGGRAPH_DEFAULT = "LangGraph, its default durability"
DBOS = "DBOS, four steps"
FLOOR = "Two bare commits and a read"
LONG = ", threads of 10 turns"

TIMES = {"perRunMs": "Median", "meanMs": "Mean", "p99Ms": "99th percentile"}
ROUND_TRIPS = "Round trips"
COSTS = ["Commits that write", "Postgres's CPU time (ms)", "WAL (bytes)", "Stored (bytes)"]
# Bulkhead's side, and the peer's.
PAIRS = [
    (BULKHEAD, LANGGRAPH),
    (BULKHEAD, LANGGRAPH_DEFAULT),
    (BULKHEAD, DBOS),
    (BULKHEAD + LONG, LANGGRAPH + LONG),
]

FLOOR_TABLE = "CREATE TABLE runs (key bigserial PRIMARY KEY, goal text, answer text)"
FLOOR_SCRIPT = r"""
INSERT INTO runs (goal) VALUES ('What is the refund policy?') RETURNING key \gset
SELECT goal FROM runs WHERE key = :key;
UPDATE runs SET answer = 'done' WHERE key = :key;
"""

Samples = dict[tuple[str, str], list[float]]


@dataclass
class Side:
    name: str
    # The database that it starts from.
    template: str
    # Of a long process.
    runs: int
    # Takes a URL and a number of runs, and gives the times.
    make_runs: Callable[[str, int], Any]
    # For a side whose process leaves it to others to check what it stored.
    check: Callable[[str, int], None] = lambda url, runs: None


def bulkhead(name: str, runs: int, turns: int = 1, clients: int = 1) -> Side:
    def make_runs(url: str, runs: int) -> Any:
        bench = os.environ["BULKHEAD_BASELINE"]
        return execute([bench, MANIFEST, url, runs, USER, turns, clients]).last

    def check(url: str, runs: int) -> None:
        project, total = Project(url), runs + WARM_UP * clients
        project.check_stored(1 + total)
        stored = project.call("runs", "--limit", 2 * total).last
        threads = Counter(run["thread"] for run in stored if run["user"] == USER)
        full = list(threads.values()).count(turns)
        require(full >= total // turns, f"{name}: only {full} threads have {turns} turns")

    return Side(name, "bulkhead", runs, make_runs, check)


def peer(script: str, *arguments: str | int) -> Any:
    return execute([PEER_PYTHON, ROOT / "benchmarks/peers" / script, *arguments]).last


def langgraph(name: str, runs: int, durability: str, turns: int = 1) -> Side:
    run = partial(peer, "langgraph_postgres.py", durability)
    return Side(name, "langgraph", runs, lambda url, runs: run(url, runs, turns))


def floor(postgres: Server, runs: int) -> Side:
    script = postgres.folder / "floor.sql"
    script.write_text(FLOOR_SCRIPT)
    script.chmod(0o644)

    def make_runs(url: str, runs: int) -> Any:
        flags = ["--no-vacuum", "--protocol=prepared", "--log", f"--transactions={WARM_UP + runs}"]
        postgres.run("pgbench", *flags, "--file", script, url)
        [log] = postgres.folder.glob("pgbench_log.*")
        times_ms = [int(line.split()[2]) / 1000 for line in log.read_text().splitlines()]
        log.unlink()
        return summary(times_ms[WARM_UP:])

    def check(url: str, runs: int) -> None:
        stored = int(postgres.sql("SELECT count(answer) FROM runs", DATABASE))
        require(stored == WARM_UP + runs, f"pgbench stored {stored} runs")

    return Side(FLOOR, "floor", runs, make_runs, check)


def make_templates(postgres: Server, sides: list[Side]) -> list[str]:
    """Gives the peers' versions."""
    versions = []
    for template, side in {side.template: side for side in sides}.items():
        postgres.sql(f"CREATE DATABASE {template}")
        if template == "bulkhead":
            check_run(Project(postgres.url(template)).call().last)
        elif template == "floor":
            postgres.sql(FLOOR_TABLE, template)
        else:
            versions.append(side.make_runs(postgres.url(template), FEW)["version"])
    return versions


@contextmanager
def fresh_database(postgres: Server, side: Side) -> Iterator[None]:
    postgres.sql(f"CREATE DATABASE {DATABASE} TEMPLATE {side.template}")
    # Or else the runs would pay for the copy.
    postgres.sql("CHECKPOINT")
    yield
    postgres.sql(f"DROP DATABASE {DATABASE} WITH (FORCE)")


def cpu_ms(postgres: Server) -> float:
    """Of all the server's processes, those that have ended too."""
    leader = (postgres.folder / "data/postmaster.pid").read_text().split()[0]

    def ticks() -> dict[str, int]:
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                # From the state on: the parent is at 1, and user and system time at 11 to 14.
                fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
                if leader in (process.name, fields[1].decode()):
                    found[process.name] = sum(map(int, fields[11:15]))
        return found

    # The time of a process that ends moves to the leader, so one look could miss it.
    earlier = ticks()
    while (later := ticks()).keys() != earlier.keys() or later[leader] != earlier[leader]:
        earlier = later
        time.sleep(0.01)
    return sum(later.values()) * 1000 / os.sysconf("SC_CLK_TCK")


def counters(postgres: Server) -> list[float]:
    """In the order of COSTS."""
    row = postgres.sql(
        "SELECT pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn() - '0/0',"
        f" pg_database_size('{DATABASE}')"
    )
    commits, wal, stored = map(float, row.split("|"))
    return [commits, cpu_ms(postgres), wal, stored]


def measure(postgres: Server, side: Side, runs: int) -> tuple[Any, list[float]]:
    """Gives the times, and what the whole process cost the server."""
    url = postgres.url(DATABASE)
    with fresh_database(postgres, side):
        before = counters(postgres)
        times = side.make_runs(url, runs)
        costs = [now - then for now, then in zip(counters(postgres), before, strict=True)]
        require(times["runs"] == runs, f"{side.name} did not make {runs} runs")
        side.check(url, runs)
    return times, costs


def round_trips(postgres: Server, side: Side, more: int) -> float:
    def count(runs: int) -> int:
        with fresh_database(postgres, side), counting(postgres.port) as proxy:
            side.make_runs(postgres.url(DATABASE, proxy.port), runs)
        return proxy.round_trips

    return (count(FEW + more) - count(FEW)) / more


def report(sides: list[Side], crowds: dict[int, Side], samples: Samples) -> None:
    def middle(name: str, measure: str) -> float:
        return median(samples[name, measure])

    def cell(name: str, measure: str) -> str:
        return spread(samples[name, measure])

    rows = [[side.name, *(cell(side.name, it) for it in TIMES)] for side in sides]
    print_table(["Time per run (ms)", *TIMES.values()], rows)

    rows = [
        [theirs, figure(middle(theirs, "perRunMs") / middle(ours, "perRunMs"))]
        for ours, theirs in PAIRS
        if (theirs, "perRunMs") in samples
    ]
    if rows:
        print_table(["Times faster at the median than", "Measured"], rows)

    rows = [
        [str(clients), *(cell(side.name, it) for it in ("runsPerSecond", "perRunMs", "p99Ms"))]
        for clients, side in crowds.items()
    ]
    head = ["Runs a second", "Median (ms)", "99th percentile (ms)"]
    print_table(["Bulkhead's clients", *head], rows)

    rows = [
        [side.name, *(f"{middle(side.name, it):.1f}" for it in (ROUND_TRIPS, COSTS[0]))]
        + [figure(middle(side.name, it)) for it in COSTS[1:]]
        for side in sides
    ]
    print_table(["For each run", ROUND_TRIPS, *COSTS], rows)


def describe(postgres: Server) -> str:
    """Also makes sure that a commit waits for a disk."""
    for setting in DURABILITY:
        require(postgres.sql(f"SHOW {setting}") == "on", f"{setting} is off")
    command = ["df", "--output=fstype", str(postgres.folder)]
    kind = subprocess.check_output(command, text=True).split()[-1]
    require(kind not in ("tmpfs", "ramfs"), "the database is in memory. Set TMPDIR to a disk")
    version = postgres.sql("SHOW server_version").split()[0]
    settings = ", ".join(f"`{setting}`" for setting in DURABILITY)
    return f"Postgres {version} on the same machine, over loopback, on {kind}. On: {settings}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["bulkhead"], help="skip the peers")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args()
    repeats, runs, peer_runs, crowd_runs, proxied = (
        (1, 40, 20, 128, 10) if options.quick else (3, 1000, 150, 2560, 20)
    )
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    os.environ["BULKHEAD_SEALING_KEY"] = secrets.token_hex(32)
    # /tmp may be in memory, and the server's user may have no way into the repository.
    tempfile.tempdir = os.environ.get("TMPDIR", "/var/tmp")

    samples: Samples = defaultdict(list)
    # No database lives long enough to need a vacuum, and one would be charged to whoever ran then.
    with scratch(), server("autovacuum = off") as postgres:
        setting = describe(postgres)
        peers = [
            langgraph(LANGGRAPH, peer_runs, "exit"),
            langgraph(LANGGRAPH + LONG, peer_runs, "exit", turns=10),
            langgraph(LANGGRAPH_DEFAULT, peer_runs, "async"),
            Side(DBOS, "dbos", peer_runs, partial(peer, "dbos_postgres.py")),
        ]
        ours = [bulkhead(BULKHEAD, runs), bulkhead(BULKHEAD + LONG, runs, turns=10)]
        sides = [*ours, *([] if options.only else peers), floor(postgres, runs)]
        crowds = {it: bulkhead(f"{it} clients", crowd_runs, clients=it) for it in (16, 128)}

        progress("Warming up")
        versions = make_templates(postgres, sides)
        progress("Counting round trips")
        for side in sides:
            samples[side.name, ROUND_TRIPS].append(round_trips(postgres, side, proxied))
        overheads = {side.name: measure(postgres, side, FEW)[1] for side in sides}
        for repeat in range(repeats):
            progress(f"Repeat {repeat + 1} of {repeats}")
            for side in [*sides, *crowds.values()]:
                times, costs = measure(postgres, side, side.runs)
                for name in times.keys() & {*TIMES, "runsPerSecond"}:
                    samples[side.name, name].append(times[name])
                if side.name in overheads:
                    for name, cost, overhead in zip(COSTS, costs, overheads[side.name]):
                        samples[side.name, name].append((cost - overhead) / (side.runs - FEW))

    report(sides, {1: ours[0], **crowds}, samples)
    print(f"Median (range) of {repeats} repeats, each with {runs:,} runs in Bulkhead,", end=" ")
    print(f"or {crowd_runs:,} with several clients.")
    if versions:
        print(f"{' and '.join(versions)} make {peer_runs} runs in each,", end=" ")
        print(f"on Python {platform.python_version()}.")
    print(setting, "Off: `autovacuum`.")
    print(hardware())


if __name__ == "__main__":
    main()
