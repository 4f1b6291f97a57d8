"""Each project that `bulkhead init` makes, built with its real toolchain."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
import termios
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from harness import NOT_GRANTED, REPO, STOPPED, Json, Project, call, events, free_port, say

LANGUAGES = ["rust", "python", "js"]
AGENTS = [f"{language}-agent" for language in LANGUAGES]
TOOLS = [f"{language}-tool" for language in LANGUAGES]
GUESTS = [*AGENTS, *TOOLS]
TEMPLATES = ["starter", *GUESTS]

PYTHON = [sys.executable, "-m"]
LINTERS = {
    "rust": [
        ["cargo", "fmt", "--all", "--check"],
        # Both Rust templates are one package to the shared target folder.
        ["touch", "guest/lib.rs"],
        ["cargo", "clippy", "--release", "--target=wasm32-wasip2", "--all", "--", "-Dwarnings"],
    ],
    "python": [
        [*PYTHON, "ruff", "check", "--line-length", "100"],
        [*PYTHON, "ruff", "format", "--line-length", "100", "--check"],
        [*PYTHON, "mypy", "--strict"],
    ],
    "js": [
        ["npx", "tsc", "--checkJs", "--noEmit"],
        ["npx", "--yes", "oxlint@1.99.0", "--deny-warnings", "guest"],
        ["npx", "--yes", "prettier@3.10.3", "--print-width", "100", "--check", "guest"],
    ],
}


@dataclass
class Built:
    project: Project
    #: The files that `init` wrote.
    sources: set[str]
    #: What a terminal showed during the project's first run.
    first_run: str


Build = Callable[[str], Built]


def shell(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(
        command, cwd=folder, capture_output=True, encoding="utf-8", timeout=1200, check=False
    )
    assert done.returncode == 0, f"{command} failed\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_on_a_terminal(project: Project) -> str:
    """Returns stderr. Anywhere but on a terminal, a short wait shows no progress."""
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with subprocess.Popen(
        [project.binary],
        cwd=project.path,
        env={**os.environ, "TERM": "xterm"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    ) as process:
        os.close(terminal)
        shown = b""
        # Linux reports the end of a terminal as an error.
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
        os.close(reader)
    assert process.returncode == 0, shown
    return shown.decode(errors="replace")


@pytest.fixture(scope="module")
def scratch() -> Iterator[Path]:
    """A folder outside the checkout, with an empty compile cache. Toolchains make it large."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BULKHEAD_CACHE_DIR", f"{folder}/cache")
        patch.delenv("CARGO_TARGET_DIR", raising=False)
        yield Path(folder)


@pytest.fixture(scope="module")
def build(binary: Path, scratch: Path) -> Build:
    """Makes, builds and runs a template, the first time that a test asks for it."""

    @cache
    def once(template: str) -> Built:
        language, _, kind = template.partition("-")
        flags = ["--lang", language] if kind else []
        if kind == "tool":
            flags.append("--tool")
        path = scratch / template
        shutil.rmtree(path, ignore_errors=True)
        Project(binary, scratch).run("init", *flags, template)
        sources = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}

        if language == "rust":
            shared = REPO / "target/guests"
            shared.mkdir(parents=True, exist_ok=True)
            (path / "target").symlink_to(shared)
        if template in GUESTS:
            shell(scratch, path / "build.sh")
        project = Project(binary, path)
        return Built(project, sources, run_on_a_terminal(project))

    return once


def copy(built: Built, to: Path) -> Project:
    """The project without its toolchain and its runs, for a test to change."""
    left_out = shutil.ignore_patterns(".*", "node_modules", "target")
    shutil.copytree(built.project.path, to, ignore=left_out, dirs_exist_ok=True)
    return Project(built.project.binary, to)


def edit_manifest(project: Project, old: str, new: str) -> None:
    manifest = (project.path / "bulkhead.toml").read_text(encoding="utf-8")
    assert manifest.count(old) == 1
    project.write("bulkhead.toml", manifest.replace(old, new))


def from_guests(run: Json, kind: str) -> list[Json]:
    return [e["data"] for e in run["events"] if (e["type"], e["source"]) == (kind, "guest")]


@pytest.mark.parametrize("template", TEMPLATES)
def test_it_runs_replays_and_passes_its_evals(build: Build, template: str) -> None:
    project = build(template).project
    run = project.json()
    assert run["stopReason"] == "success"
    assert [result["status"] for result in events(run, "tool_result")] == ["ok"]

    replay = project.json("replay", "last")
    assert (replay["runId"], replay["identical"]) == (run["runId"], True)

    report = project.json("eval", "evals")
    assert (report["passed"], report["failed"]) == (len(list(project.path.glob("evals/*"))), 0)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_commands_in_its_readme_work(build: Build, template: str) -> None:
    project = build(template).project
    readme = (project.path / "README.md").read_text(encoding="utf-8")
    (commands,) = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)
    # Building again would cost another compile.
    for line in commands.splitlines():
        program, *arguments = line.partition("#")[0].split()
        if program != "./build.sh":
            assert program == "bulkhead"
            project.run(*arguments)


@pytest.mark.parametrize("template", TEMPLATES)
def test_git_takes_its_sources_and_no_build_output(build: Build, template: str) -> None:
    built = build(template)
    shell(built.project.path, "git", "init", "--quiet")
    listed = shell(built.project.path, "git", "ls-files", "--others", "--exclude-standard")
    assert set(listed.splitlines()) - {"Cargo.lock", "package-lock.json"} == built.sources


@pytest.mark.parametrize("template", GUESTS)
def test_its_code_passes_the_linters(build: Build, template: str) -> None:
    language, _, _ = template.partition("-")
    for command in [["shellcheck", "build.sh"], *LINTERS[language]]:
        shell(build(template).project.path, *command)


@pytest.mark.parametrize("template", [name for name in GUESTS if not name.startswith("rust")])
def test_a_slow_compile_shows_progress_and_happens_once(
    build: Build, scratch: Path, template: str
) -> None:
    def cached() -> dict[Path, int]:
        return {file: file.stat().st_ino for file in (scratch / "cache").rglob("*")}

    built = build(template)
    assert re.search(r"compiling \S*guest\.wasm", built.first_run)
    before = cached()
    assert "compiling" not in run_on_a_terminal(built.project)
    assert cached() == before


@pytest.mark.parametrize("template", AGENTS)
def test_an_agent_explains_itself_and_uses_its_imports(build: Build, template: str) -> None:
    run = build(template).project.json("--goal", "Refund für Zoë? 🙂")
    assert from_guests(run, "tool_selected") == [
        {"tool": "lookup_policy", "why": "an answer must rest on the policy"}
    ]
    assert events(run, "decision")[0]["calls"][0]["arguments"] == {"topic": "Refund für Zoë? 🙂"}
    reads = [[entry["id"] for entry in read["entries"]] for read in events(run, "memory_read")]
    assert reads == [["mem_1"]]
    assert run["answer"] == "You can get a refund within 30 days of delivery."


@pytest.mark.parametrize("template", AGENTS)
def test_an_agent_says_why_its_model_failed(build: Build, tmp_path: Path, template: str) -> None:
    project = copy(build(template), tmp_path)
    project.write("replies.json", json.dumps([call("lookup_policy", topic="refunds")]))
    assert project.json(code=STOPPED)["stopReason"] == "invalid_decision"

    nobody = f"127.0.0.1:{free_port()}"
    edit_manifest(project, 'script = "replies.json"', f'base_url = "http://{nobody}"\nname = "m"')
    run = project.json(code=STOPPED)
    assert run["stopReason"] == "agent_failure"
    assert run["why"].startswith("the agent stopped")
    assert nobody in run["why"]


@pytest.mark.parametrize("grant", ["read-memory", "event-sink", "model"])
@pytest.mark.parametrize("template", AGENTS)
def test_an_agent_is_refused_without_a_grant(build: Build, template: str, grant: str) -> None:
    assert grant in build(template).project.run("--revoke", grant, code=NOT_GRANTED).stderr


@pytest.mark.parametrize("template", TOOLS)
def test_a_tool_explains_itself_and_reports_errors(
    build: Build, tmp_path: Path, template: str
) -> None:
    project = copy(build(template), tmp_path)
    replies = [call("count_words", text=" "), call("count_words", text="für\nZoë 🙂"), say("3")]
    project.write("replies.json", json.dumps(replies))
    run = project.json()
    results = [(result["status"], result["content"]) for result in events(run, "tool_result")]
    assert results == [("error", "the text is blank"), ("ok", "3")]
    (event,) = from_guests(run, "custom")
    assert (event["name"], event["payload"]) == ("counted", {"words": 3})


@pytest.mark.parametrize("template", TOOLS)
def test_a_tool_is_refused_without_its_grant(build: Build, tmp_path: Path, template: str) -> None:
    project = copy(build(template), tmp_path)
    edit_manifest(project, 'grants = ["event-sink"]\n', "")
    assert "event-sink" in project.run(code=NOT_GRANTED).stderr
