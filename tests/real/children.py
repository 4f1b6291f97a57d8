"""Sets up mock_child.py as a project's server, and calls its tools through the gateway."""

import fcntl
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import HERE, Env, Json, Project, events
from mcp_tools import server
from shop import TOKEN, Api

SHARED = '{ host = "shared", write = true }'


def child(*flags: str, sandbox: bool = True, dirs: str = SHARED) -> str:
    table = server(sys.executable, HERE / "mock_child.py", *flags)
    return table + f"sandbox = {json.dumps(sandbox)}\ndirs = [{dirs}]\n"


def shared(project: Project) -> Path:
    folder = project.path / "shared"
    folder.mkdir(exist_ok=True)
    return folder


def living(project: Project) -> set[str]:
    """The names of the processes that still hold their locks."""
    names = set()
    for path in shared(project).glob("*.alive"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                names.add(path.stem)
    return names


@dataclass
class Gateway:
    project: Project
    api: Api
    whose: Json = field(default_factory=dict)

    def of(self, **whose: object) -> "Gateway":
        """For a `tenant` or a `user`, or with `credentials`."""
        return replace(self, whose=whose)

    def tools(self) -> set[str]:
        return {tool["name"] for tool in self.api.json("GET", "/v1/tools")["tools"]}

    def call(self, tool: str, status: int = 200, /, **arguments: object) -> Json:
        body = {"arguments": arguments, **self.whose}
        return self.api.json("POST", f"/v1/tools/{tool}/calls", body, status=status)

    def succeeds(self, tool: str, /, **arguments: object) -> Any:
        outcome = self.call(tool, **arguments)
        assert outcome["status"] == "ok", outcome
        return json.loads(outcome["content"])

    def fails(self, tool: str, /, **arguments: object) -> str:
        outcome = self.call(tool, **arguments)
        assert outcome["status"] == "error", outcome
        return str(outcome["content"])

    def requests(self, outcome: Json) -> list[Json]:
        return events(self.api.json("GET", f"/v1/runs/{outcome['runId']}"), "http_request")


@contextmanager
def serving(project: Project, env: Env | None = None) -> Iterator[Gateway]:
    shared(project)
    with project.start(
        "serve", "--port", "0", env={"BULKHEAD_TOKEN": TOKEN, **(env or {})}
    ) as host:
        yield Gateway(project, Api(host.wait_for_output(r"listening on (\S+)\n")[1], host))
