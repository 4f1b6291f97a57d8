"""Times the baseline run in Bulkhead, LangGraph and Mastra, side by side."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from harness import (
    ANSWER,
    ENTRIES,
    GOAL,
    PEER_PYTHON,
    ROOT,
    USER,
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
    spread,
)

PEERS: dict[str, Command] = {
    "LangGraph": [PEER_PYTHON, ROOT / "benchmarks/peers/langgraph_baseline.py"],
    "Mastra": ["node", ROOT / "target/peers/mastra/mastra_baseline.mjs"],
}

RUN = "Time per run (ms)"
MEAN = "The same as a mean, which has the waits for checkpoints (ms)"
START = "Process start to first answer (ms)"
PEAK = "Peak memory (MB)"
EVAL = {jobs: f"`eval --jobs {jobs}`, per case (ms)" for jobs in (1, 2)}
APART = "Two `eval --jobs 1` processes at once, per case (ms)"

# A name, Bulkhead's figure, and the figure to divide by it.
RATIOS = [
    ("Time per run, against LangGraph", RUN, ("LangGraph", RUN)),
    ("Time per run, against Mastra", RUN, ("Mastra", RUN)),
    ("Process start to first answer, against LangGraph", START, ("LangGraph", START)),
    ("Peak memory, against LangGraph", PEAK, ("LangGraph", PEAK)),
    ("`eval --jobs 1` per case, against a LangGraph run", EVAL[1], ("LangGraph", RUN)),
    ("`eval --jobs 1` per case, against a Mastra run", EVAL[1], ("Mastra", RUN)),
    ("`eval --jobs 2`, against `--jobs 1`", EVAL[2], ("Bulkhead", EVAL[1])),
]

Figures = dict[str, float]


def eval_peak(cases: int) -> str:
    return f"`eval --jobs 1`, peak memory with {cases:,} cases (MB)"


def fresh_store(work: Path, name: str, copy_name: str = "store") -> Path:
    """A copy of the store that the warm-up left, so that every repeat starts alike."""
    store = work / copy_name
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
    starts = [project.call("run", "--user", USER, "--thread", uuid.uuid4().hex) for _ in range(9)]
    for start in starts:
        check_run(start.last)
    # One turn in each thread, so every run starts a new one.
    report, peak = project.bench(runs, USER, 1)
    project.check_stored(1 + len(starts) + runs)
    first_answer = median(start.first_line_ms for start in starts)
    return {RUN: report["perRunMs"], MEAN: report["meanMs"], START: first_answer, PEAK: peak}


def write_suite(work: Path, cases: int) -> Path:
    expected = {
        "toolsCalled": ["lookup_policy"],
        "memoryIncluded": ENTRIES,
        "answerContains": [ANSWER],
    }
    suite = [{"caseId": f"case-{n}", "input": GOAL, "expected": expected} for n in range(cases)]
    (work / "cases.json").write_text(json.dumps(suite))
    return work / "cases.json"


def check_eval(project: Project, passed: int, cases: int) -> None:
    require(passed == cases, f"not all of {cases} cases passed")
    project.check_stored(1 + cases)


def one_eval(work: Path, cases: int, jobs: int) -> tuple[float, float]:
    """Gives the milliseconds for each case, and the peak memory."""
    project = Project(fresh_store(work, "Bulkhead"))
    command = project.command("eval", write_suite(work, cases), "--jobs", jobs)
    finished, peak = execute_with_peak(command)
    check_eval(project, finished.last["passed"], cases)
    return finished.exit_ms / cases, peak


def two_evals(work: Path, cases: int) -> float:
    """The milliseconds for each case when two processes share nothing but the machine.

    Each has its own store and half of the cases, so the total work is that of `--jobs 2`.
    """
    half = cases // 2
    suite = write_suite(work, half)
    # Reports go to files, so that reading the first takes no time from the other process.
    projects = {work / f"{it}.json": Project(fresh_store(work, "Bulkhead", it)) for it in "ab"}
    start = time.perf_counter()
    with ExitStack() as running:
        processes = []
        for file, project in projects.items():
            words = [str(word) for word in project.command("eval", suite, "--jobs", 1)]
            with file.open("w") as output:
                processes.append(running.enter_context(subprocess.Popen(words, stdout=output)))
    elapsed_ms = (time.perf_counter() - start) * 1000
    require(all(it.returncode == 0 for it in processes), "one of two evals at once failed")
    for file, project in projects.items():
        check_eval(project, json.loads(file.read_text())["passed"], half)
    return elapsed_ms / (2 * half)


def measure_evals(work: Path, cases: int) -> Figures:
    one_job, peak = one_eval(work, cases, 1)
    return {
        EVAL[1]: one_job,
        EVAL[2]: one_eval(work, cases, 2)[0],
        APART: two_evals(work, cases),
        eval_peak(cases // 10): one_eval(work, cases // 10, 1)[1],
        eval_peak(cases): peak,
    }


def report(names: list[str], samples: dict[tuple[str, str], list[float]], cases: int) -> None:
    rows = [
        [it, *(spread(samples[name, it]) if (name, it) in samples else "" for name in names)]
        for side, it in samples
        if side == "Bulkhead"
    ]
    print_table(["Median (range)", *names], rows)

    middle = {key: median(values) for key, values in samples.items()}
    rows = [
        [title, figure(middle[theirs] / middle["Bulkhead", ours])]
        for title, ours, theirs in RATIOS
        if theirs in middle
    ]
    print_table(["Times less", "Measured"], rows)

    shares = {
        "Throughput of `eval --jobs 2`, of that of two processes at once": (
            middle["Bulkhead", APART] / middle["Bulkhead", EVAL[2]]
        )
    }
    if "LangGraph" in names:
        title = f"Peak memory of `eval --jobs 1` with {cases:,} cases, of LangGraph's peak"
        shares[title] = middle["Bulkhead", eval_peak(cases)] / middle["LangGraph", PEAK]
    print_table(["Share", "Measured"], [[title, f"{it:.0%}"] for title, it in shares.items()])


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
            measured += [("Bulkhead", measure_evals(work, runs))]
            measured += [(name, measure_peer(work, name, peer_runs)) for name in peers]
            for name, figures in measured:
                for measure, value in figures.items():
                    samples[name, measure].append(value)

    report(["Bulkhead", *peers], samples, runs)
    print(f"Repeats: {repeats}, each with {runs:,} runs and {runs:,} cases in Bulkhead.")
    if peers:
        node = subprocess.check_output(["node", "--version"], text=True).strip()
        print(f"{' and '.join(versions)} make {peer_runs} runs in each,", end=" ")
        print(f"on Python {platform.python_version()} and Node {node.removeprefix('v')}.")
    print(hardware())


if __name__ == "__main__":
    main()
