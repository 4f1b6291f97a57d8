"""Times the baseline run in Bulkhead, LangGraph and Mastra, side by side."""

import argparse
import json
import os
import platform
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import (
    ANSWER,
    ENTRIES,
    GOAL,
    ROOT,
    Command,
    Project,
    check_run,
    execute,
    execute_with_peak,
    figure,
    hardware,
    print_table,
    progress,
    require,
    scratch,
)

PEERS: dict[str, Command] = {
    "LangGraph": [
        ROOT / "target/peers/langgraph/bin/python",
        ROOT / "benchmarks/peers/langgraph_baseline.py",
    ],
    "Mastra": ["node", ROOT / "target/peers/mastra/mastra_baseline.mjs"],
}

RUN = "Time per run (ms)"
MEAN = "The same as a mean, which has the waits for checkpoints (ms)"
USER_RUN = "Time per run that has a user (ms)"
START = "Process start to first answer (ms)"
PEAK = "Peak memory (MB)"
EVAL = {jobs: f"`eval --jobs {jobs}`, per case (ms)" for jobs in (1, 2)}

# A name, Bulkhead's figure, the figure to divide by it, the ratio to reach, and the aim.
TARGETS = [
    ("Time per run, against LangGraph", RUN, ("LangGraph", RUN), 25, 50),
    ("Time per run, against Mastra", RUN, ("Mastra", RUN), 150, 300),
    ("Process start to first answer, against LangGraph", START, ("LangGraph", START), 100, 200),
    ("Peak memory, against LangGraph", PEAK, ("LangGraph", PEAK), 2, 3),
    ("`eval --jobs 1` per case, against a LangGraph run", EVAL[1], ("LangGraph", RUN), 25, 50),
    ("`eval --jobs 1` per case, against a Mastra run", EVAL[1], ("Mastra", RUN), 150, 300),
    ("`eval --jobs 2`, against `--jobs 1`", EVAL[2], ("Bulkhead", EVAL[1]), 1.6, 1.9),
]

Figures = dict[str, float]


def fresh_store(work: Path, name: str) -> Path:
    """A copy of the store that the warm-up left, so that every repeat starts alike."""
    store = work / "store"
    shutil.rmtree(store, ignore_errors=True)
    shutil.copytree(work / name, store)
    # Or else the first process to sync would pay for the copy.
    for file in store.iterdir():
        if file.is_file():
            with file.open("rb") as copy:
                os.fsync(copy.fileno())
    return store


def measure_peer(work: Path, name: str, runs: int) -> Figures:
    finished, peak = execute_with_peak([*PEERS[name], fresh_store(work, name), runs])
    require(finished.first["answer"] == ANSWER, f"{name} gave no answer")
    require(finished.last["runs"] == runs, f"{name} did not make {runs} runs")
    return {RUN: finished.last["perRunMs"], START: finished.first_line_ms, PEAK: peak}


def measure_bulkhead(work: Path, runs: int) -> Figures:
    project = Project(fresh_store(work, "Bulkhead"))
    starts = [project.call() for _ in range(9)]
    for start in starts:
        check_run(start.last)
    report, peak = project.bench(runs)
    for_user, _ = project.bench(runs, "ana")
    project.check_stored(1 + len(starts) + 2 * runs)
    first_answer = median(start.first_line_ms for start in starts)
    return {
        RUN: report["perRunMs"],
        MEAN: report["meanMs"],
        USER_RUN: for_user["perRunMs"],
        START: first_answer,
        PEAK: peak,
    }


def measure_eval(work: Path, cases: int, jobs: int) -> Figures:
    expected = {
        "toolsCalled": ["lookup_policy"],
        "memoryIncluded": ENTRIES,
        "answerContains": [ANSWER],
    }
    suite = [{"caseId": f"case-{n}", "input": GOAL, "expected": expected} for n in range(cases)]
    (work / "cases.json").write_text(json.dumps(suite))
    project = Project(fresh_store(work, "Bulkhead"))
    finished = project.call("eval", work / "cases.json", "--jobs", jobs)
    require(finished.last["passed"] == cases, f"not all of {cases} cases passed")
    project.check_stored(1 + cases)
    return {EVAL[jobs]: finished.exit_ms / cases}


def report(names: list[str], samples: dict[tuple[str, str], list[float]]) -> None:
    def cell(values: list[float] | None) -> str:
        if not values:
            return ""
        middle, low, high = (figure(pick(values)) for pick in (median, min, max))
        return f"{middle} ({low} to {high})"

    measures = [RUN, MEAN, USER_RUN, START, PEAK, *EVAL.values()]
    rows = [[it, *(cell(samples.get((name, it))) for name in names)] for it in measures]
    print_table(["Median (range)", *names], rows)

    rows = []
    for title, ours, theirs, must, aim in TARGETS:
        if theirs in samples:
            ratio = median(samples[theirs]) / median(samples["Bulkhead", ours])
            reached = "the aim" if ratio >= aim else "yes" if ratio >= must else "no"
            rows.append([title, figure(ratio), str(must), str(aim), reached])
    print_table(["Times less", "Measured", "Must reach", "Aim", "Reached"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["bulkhead"], help="skip the peers")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args()
    repeats, runs, peer_runs = (1, 20, 3) if options.quick else (9, 2000, 100)
    peers = [] if options.only else list(PEERS)
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"

    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with scratch() as work:
        progress("Warming up")
        check_run(Project(work / "Bulkhead").call().last)
        versions = [f"{it} {execute([*PEERS[it], work / it, 1]).last['version']}" for it in peers]
        for repeat in range(repeats):
            progress(f"Repeat {repeat + 1} of {repeats}")
            measured = [("Bulkhead", measure_bulkhead(work, runs))]
            measured += [("Bulkhead", measure_eval(work, runs, jobs)) for jobs in EVAL]
            measured += [(name, measure_peer(work, name, peer_runs)) for name in peers]
            for name, figures in measured:
                for measure, value in figures.items():
                    samples[name, measure].append(value)

    report(["Bulkhead", *peers], samples)
    print(f"Repeats: {repeats}, each with {runs:,} runs and {runs:,} cases in Bulkhead.")
    if peers:
        node = subprocess.check_output(["node", "--version"], text=True).strip()
        print(f"{' and '.join(versions)} make {peer_runs} runs in each,", end=" ")
        print(f"on Python {platform.python_version()} and Node {node.removeprefix('v')}.")
    print(hardware())


if __name__ == "__main__":
    main()
