"""Runs the binary in a folder of its own, and the servers that it talks to."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
REPO = HERE.parents[1]
WORK = REPO / "target/real"
NPM_BIN = WORK / "npm/node_modules/.bin"

# Exit codes.
STOPPED, BAD_INPUT, NOT_GRANTED, WAITING = 1, 2, 3, 4
# Only there so that a hang fails.
PATIENCE_S = 120

Json = dict[str, Any]
Env = Mapping[str, str]
T = TypeVar("T")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(probe: Callable[[], T | None], what: str, timeout: float = PATIENCE_S) -> T:
    """Returns the first true value that `probe` gives."""
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return found


def call(tool: str, /, **arguments: object) -> Json:
    """A scripted model's reply that calls one tool."""
    return {"tool_calls": [{"function": {"name": tool, "arguments": arguments}}]}


def say(text: str) -> Json:
    """A scripted model's answer."""
    return {"content": text}


def events(run: Json, kind: str) -> list[Json]:
    """The data of each event of that type."""
    return [event["data"] for event in run["events"] if event["type"] == kind]


@dataclass
class Running:
    """A command in the background. `log` has its stdout and its stderr."""

    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def wait_until(
        self, probe: Callable[[], T | None], what: str, timeout: float = PATIENCE_S
    ) -> T:
        """As `wait_until`, but fails as soon as the command has ended."""

        def while_alive() -> T | None:
            ended, found = self.process.poll() is not None, probe()
            assert found or not ended, f"it ended before {what}:\n{self.output()}"
            return found

        return wait_until(while_alive, what, timeout)

    def wait_for_output(self, pattern: str, timeout: float = PATIENCE_S) -> re.Match[str]:
        return self.wait_until(lambda: re.search(pattern, self.output()), pattern, timeout)

    def wait_for_port(self, port: int, timeout: float = PATIENCE_S) -> None:
        def is_open() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.wait_until(is_open, f"a listener on port {port}", timeout)


@contextmanager
def running(
    command: Sequence[str | Path], *, cwd: Path | None = None, env: Env | None = None
) -> Iterator[Running]:
    """Starts a command, and ends its whole process group afterwards. `env` adds variables."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Running(process, Path(log.name))
        finally:
            for how in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, how)
                    process.wait(timeout=5)


@dataclass
class Project:
    """A folder in which the binary runs. Each `env` adds to the test's own variables."""

    binary: Path
    path: Path

    def write(self, name: str, text: str) -> Path:
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        return file

    def copy_example(self) -> None:
        """Makes this the example project of the checkout."""
        shutil.copy(REPO / "bulkhead.toml", self.path)
        shutil.copytree(REPO / "examples", self.path / "examples")
        (self.path / "guests").mkdir()
        for guest in (REPO / "guests").glob("*.wasm"):
            shutil.copy(guest, self.path / "guests")

    def script(self, manifest: str, *replies: Json) -> None:
        """Sets up the built-in agent on a scripted model. `manifest` has the other tables."""
        self.write("replies.json", json.dumps(replies))
        head = 'goal = "Do the task."\n[model]\nscript = "replies.json"\n'
        self.write("bulkhead.toml", head + manifest)

    def run(
        self,
        *arguments: str | Path,
        code: int = 0,
        env: Env | None = None,
        stdin: str = "",
        timeout: float = 300,
    ) -> subprocess.CompletedProcess[str]:
        """Runs the binary to its end, and checks its exit code."""
        done = subprocess.run(
            [self.binary, *arguments],
            cwd=self.path,
            env={**os.environ, **(env or {})},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=timeout,
            check=False,
        )
        assert done.returncode == code, (
            f"{done.args} exited {done.returncode}, not {code}\n{done.stderr}\n{done.stdout}"
        )
        return done

    def json(
        self, *arguments: str | Path, code: int = 0, env: Env | None = None, timeout: float = 300
    ) -> Any:
        """As `run`, with `--json`. Returns what it printed."""
        done = self.run(*arguments, "--json", code=code, env=env, timeout=timeout)
        return json.loads(done.stdout)

    @contextmanager
    def start(self, *arguments: str | Path, env: Env | None = None) -> Iterator[Running]:
        """Runs the binary in the background."""
        with running([self.binary, *arguments], cwd=self.path, env=env) as command:
            yield command
