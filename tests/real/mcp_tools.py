"""Manifest tables for MCP servers, and what a run and the mocks have to show afterwards."""

import json
import re
import sys
from pathlib import Path

from harness import HERE, WAITING, Json, Project, events, say

READS = 'side_effect = "read"\n'
IMPATIENT = "[limits]\ntool_timeout_s = 3\n"
# So long that only a call that hangs meets it.
PATIENT = "[limits]\ntool_timeout_s = 60\n"
ALLOW_WRITES = '[policy]\nwrite = "allow"\n'
DONE = say("Done.")
MOCK_TOOLS = ["die", "echo", "environment", "fail", "hang", "notes_read", "order", "reject"]


def server(*command: str | Path) -> str:
    return f"[[tools]]\nmcp = {json.dumps([str(word) for word in command])}\n"


def mock(*flags: str) -> str:
    return server(sys.executable, HERE / "mock_mcp.py", *flags)


def mock_log(project: Project, key: str) -> list[Json]:
    log = project.path / "mock.jsonl"
    lines = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    return [entry for entry in map(json.loads, lines) if key in entry]


def messages(project: Project, method: str) -> list[Json]:
    """What the mock was sent with that method, whether or not it acted on it."""
    return [entry for entry in mock_log(project, "method") if entry["method"] == method]


def received(project: Project) -> list[str]:
    """The tools that the mock was asked to call."""
    return [entry["tool"] for entry in mock_log(project, "tool")]


def disclosed(run: Json) -> list[str]:
    return sorted(events(run, "context_built")[0]["toolsDisclosed"])


def results(run: Json) -> list[tuple[str, str]]:
    return [(it["status"], it["content"]) for it in events(run, "tool_result")]


def plain_error(result: tuple[str, str]) -> str:
    """The words of an error, which must come from neither a timeout nor the SDK's types."""
    status, content = result
    assert status == "error", content
    assert_plain(content)
    return content


def assert_plain(words: str) -> None:
    assert "tool_timeout_s" not in words
    assert not re.search(r"\w::\w|\w<\w|Error [({]|Error\(", words), words


def assert_in_doubt(project: Project, why: str) -> None:
    """Runs a script whose one write must reach the server once, and then wait for a person."""
    run = project.json(code=WAITING)
    assert [it["kind"] for it in run["waiting"]] == ["in_doubt"]
    assert why in json.dumps(run["waiting"])
    assert_plain(json.dumps(run["waiting"]))
    assert project.json("resolve", "last", "--happened")["answer"] == "Done."
    assert len(received(project)) == 1


def assert_first_call_was_cancelled(project: Project) -> None:
    """Runs a script of two reads. The first must time out, and the second is a bare `echo`."""
    (status, content), after = results(project.json())
    assert status == "error"
    assert "tool_timeout_s" in content
    assert after == ("ok", "{}")
    unanswered, _ = messages(project, "tools/call")
    [cancelled] = messages(project, "notifications/cancelled")
    assert cancelled["params"]["requestId"] == unanswered["id"]
