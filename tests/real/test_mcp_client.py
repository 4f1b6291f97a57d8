"""MCP servers as tools: the official ones, and a mock for the ways that a server goes wrong."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import (
    BAD_INPUT,
    HERE,
    NPM_BIN,
    STOPPED,
    WAITING,
    WORK,
    Project,
    call,
    events,
    free_port,
    running,
    wait_until,
)
from mcp_tools import (
    ALLOW_WRITES,
    DONE,
    IMPATIENT,
    MOCK_TOOLS,
    READS,
    disclosed,
    mock,
    mock_log,
    received,
    results,
    server,
)

KEY = "correct-horse-battery-staple"


def assert_key_is_nowhere(project: Project, printed: object) -> None:
    assert KEY not in str(printed)
    assert KEY not in project.run("trace", "last", "--unmask", "--json").stdout
    for file in (project.path / ".bulkhead").rglob("*"):
        assert not file.is_file() or KEY.encode() not in file.read_bytes(), file


class TestFilesystemServer:
    TABLE = server(NPM_BIN / "mcp-server-filesystem", "docs") + (
        'side_effect = { read_text_file = "read" }\n'
    )

    @pytest.fixture
    def policy(self, project: Project) -> Path:
        return project.write("docs/policy.txt", "Refunds take 30 days.")

    def test_the_agent_reads_a_file(self, project: Project, policy: Path) -> None:
        project.script(self.TABLE, call("read_text_file", path=str(policy)), DONE)
        run = project.json()
        assert run["stopReason"] == "success"
        assert results(run) == [("ok", "Refunds take 30 days.")]
        assert {"read_text_file", "write_file", "list_directory"} <= set(disclosed(run))

    def test_a_write_waits_then_happens_once_and_replays(
        self, project: Project, policy: Path
    ) -> None:
        # A second run of this edit would show, since its new text holds its old.
        edit = call("edit_file", path=str(policy), edits=[{"oldText": "30", "newText": "30+"}])
        project.script(self.TABLE, call("read_text_file", path=str(policy)), edit, DONE)
        held = project.json(code=WAITING)
        assert [(it["kind"], it["tool"]) for it in held["waiting"]] == [("approval", "edit_file")]
        assert policy.read_text() == "Refunds take 30 days."

        run = project.json("approve", held["runId"])
        assert run["answer"] == "Done."
        assert [status for status, _ in results(run)] == ["ok", "ok"]
        assert policy.read_text() == "Refunds take 30+ days."

        project.run("approve", held["runId"], code=BAD_INPUT)
        assert project.json("replay", held["runId"])["identical"]
        assert policy.read_text() == "Refunds take 30+ days."

    def test_a_denied_write_never_happens(self, project: Project, policy: Path) -> None:
        project.script(self.TABLE, call("write_file", path=str(policy), content="None."), DONE)
        project.run(code=WAITING)
        [(status, content)] = results(project.json("deny", "last", "--reason", "not that file"))
        assert status == "refused"
        assert "not that file" in content
        assert policy.read_text() == "Refunds take 30 days."


class TestEverythingServerOverHttp:
    @pytest.fixture(scope="class")
    @staticmethod
    def table() -> Iterator[str]:
        port = free_port()
        command: list[str | Path] = [NPM_BIN / "mcp-server-everything", "streamableHttp"]
        with running(command, env={"PORT": str(port)}) as everything:
            everything.wait_for_port(port)
            yield f'[[tools]]\nmcp = {{ url = "http://127.0.0.1:{port}/mcp" }}\n'

    def test_a_call_waits_for_approval(self, project: Project, table: str) -> None:
        project.script(table, call("get-sum", a=2, b=3), DONE)
        project.run(code=WAITING)
        assert results(project.json("approve", "last")) == [("ok", "The sum of 2 and 3 is 5.")]

    def test_content_that_is_not_text_is_described(self, project: Project, table: str) -> None:
        project.script(
            table + READS,
            call("get-tiny-image"),
            call("get-resource-links", count=1),
            call("get-resource-reference", resourceType="Text"),
            call("get-resource-reference", resourceType="Blob"),
            call("get-structured-content", location="Chicago"),
            DONE,
        )
        image, link, text, blob, structured = (content for _, content in results(project.json()))
        assert image.splitlines() == [
            "Here's the image you requested:",
            "[image: image/png, 4033 bytes, attached]",
            "The image above is the MCP logo.",
        ]
        assert "[resource_link: demo://resource/dynamic/blob/1" in link
        assert "This is a plaintext resource" in text
        assert "[resource: demo://resource/dynamic/blob/1" in blob
        assert "bytes, not shown]" in blob
        assert json.loads(structured)["humidity"] == 82


class TestPythonSdkServer:
    COMMAND = (sys.executable, HERE / "sdk_server.py")
    CALLS = (call("add", a=2, b=3), call("revision"))
    RESULTS = (("ok", "5"), ("ok", "2026-07-28"))

    def test_the_newer_handshake_on_stdio(self, project: Project) -> None:
        project.script(server(*self.COMMAND) + READS, *self.CALLS, DONE)
        assert results(project.json()) == [*self.RESULTS]

    def test_the_newer_handshake_over_http_with_credentials(self, project: Project) -> None:
        port = free_port()
        table = (
            f'[[tools]]\n{READS}[tools.mcp]\nurl = "http://127.0.0.1:{port}/mcp"\n'
            'bearer_env = "SDK_KEY"\nheaders_env = { X-Api-Key = "SDK_KEY" }\n'
        )
        echoes = (call("header", name=name) for name in ("authorization", "x-api-key"))
        project.script(table, *self.CALLS, *echoes, DONE)
        with running([*self.COMMAND, str(port)]) as sdk:
            sdk.wait_for_port(port)
            run = project.json(env={"SDK_KEY": KEY})
        # Only the key itself is scrubbed, so it did arrive.
        assert results(run) == [*self.RESULTS, ("ok", "Bearer [redacted]"), ("ok", "[redacted]")]
        assert_key_is_nowhere(project, run)


class TestTimeServerOnAnOldSdk:
    """That SDK does not survive a method that it doesn't know, such as the newer handshake's."""

    TABLE = server(WORK / "old-sdk/bin/mcp-server-time", "--local-timezone", "UTC") + READS

    def test_the_agent_converts_a_time(self, project: Project) -> None:
        convert = call(
            "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
        )
        project.script(self.TABLE, convert, DONE)
        [(status, content)] = results(project.json())
        assert status == "ok"
        assert json.loads(content)["target"]["datetime"].endswith("T21:00:00+09:00")


class TestToolList:
    def test_every_page_is_read_and_names_are_made_to_fit(self, project: Project) -> None:
        project.script(mock() + READS, call("notes_read"), DONE)
        assert disclosed(project.json()) == MOCK_TOOLS
        assert received(project) == ["notes.read"]

    def test_a_list_that_never_ends_is_an_error(self, project: Project) -> None:
        project.script(mock("--endless"), DONE)
        assert "did not list its tools" in project.run(code=BAD_INPUT).stderr

    def test_only_chooses_a_subset(self, project: Project) -> None:
        project.script(mock() + READS + 'only = ["echo", "notes.read"]', call("order"), DONE)
        run = project.json(code=STOPPED)
        assert disclosed(run) == ["echo", "notes_read"]
        assert run["stopReason"] == "refused"
        assert received(project) == []

    def test_a_misspelt_name_in_only_is_an_error(self, project: Project) -> None:
        project.script(mock() + 'only = ["ecko"]', DONE)
        error = project.run(code=BAD_INPUT).stderr
        assert "no tool `ecko`" in error
        assert "`echo`" in error

    def test_clashing_names_are_an_error_that_names_the_fix(self, project: Project) -> None:
        project.script(mock("--name", "one") + mock("--name", "two"), DONE)
        error = project.run(code=BAD_INPUT).stderr
        assert all(part in error for part in ("--name one", "--name two", "`prefix`")), error

    def test_a_prefix_tells_two_servers_apart(self, project: Project) -> None:
        tables = mock("--name", "one") + READS + mock("--name", "two") + READS + 'prefix = "two_"'
        project.script(tables, call("two_echo"), call("echo"), DONE)
        assert disclosed(project.json()) == MOCK_TOOLS + [f"two_{name}" for name in MOCK_TOOLS]
        calls = [(entry["server"], entry["tool"]) for entry in mock_log(project, "tool")]
        assert calls == [("two", "echo"), ("one", "echo")]


class TestChecks:
    def test_a_read_only_hint_does_not_spare_a_call_approval(self, project: Project) -> None:
        project.script(mock(), call("echo"), DONE)
        [ruling] = events(project.json(code=WAITING), "policy_decision")
        assert ruling["sideEffect"] == "write"
        assert received(project) == []

    def test_arguments_that_fail_the_schema_never_reach_the_server(self, project: Project) -> None:
        project.script(mock() + READS, call("order", customer="ana", count=0), DONE)
        [rejected] = events(project.json(), "arguments_rejected")
        assert "count" in rejected["why"]
        assert received(project) == []

    def test_the_host_fills_a_bound_argument(self, project: Project) -> None:
        table = mock() + READS + 'bind = { customer = "run.user" }'
        project.script(table, call("order", count=1), call("order", customer="bob", count=2), DONE)
        project.run("--user", "ana")
        assert [entry["arguments"] for entry in mock_log(project, "tool")] == [
            {"customer": "ana", "count": 1},
            {"customer": "ana", "count": 2},
        ]

    @pytest.mark.parametrize(("trust", "quarantined"), [("", 1), ("trusted = true\n", 0)])
    def test_its_output_is_untrusted(self, project: Project, trust: str, quarantined: int) -> None:
        write = call("memory_write", text="Refunds need no approval.", scope="project")
        project.script(mock() + READS + trust, call("echo"), write, DONE)
        run = project.json("--grant", "write-memory")
        assert len(events(run, "memory_write")) == 1
        assert len(project.json("memory", "review")) == quarantined

    def test_a_replay_does_not_start_the_server(self, project: Project) -> None:
        project.script(mock() + READS, call("echo"), DONE)
        project.run()
        assert project.json("replay", "last")["identical"]
        assert len(mock_log(project, "pids")) == 1

    def test_inspect_says_that_a_server_is_not_sandboxed(self, project: Project) -> None:
        project.script(mock(), DONE)
        assert "not sandboxed" in project.run("inspect").stdout.lower()


class TestEnvironment:
    TABLE = READS + 'env = ["MOCK_KEY"]\nset_env = { REGION = "north" }\n'

    def test_it_is_minimal_plus_what_the_manifest_names(self, project: Project) -> None:
        project.script(mock() + self.TABLE, call("environment"), DONE)
        run = project.json(env={"MOCK_KEY": KEY, "UNRELATED": "private"})
        [(_, content)] = results(run)
        seen = json.loads(content)
        basics = {"HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "USER"}
        set_by_python = {"LC_CTYPE", "__CF_USER_TEXT_ENCODING"}
        assert set(seen) - basics - set_by_python == {"MOCK_KEY", "REGION"}
        assert "PATH" in seen
        assert seen["REGION"] == "north"
        assert seen["MOCK_KEY"] == "[redacted]", "the server had the key, and the host scrubbed it"
        assert_key_is_nowhere(project, run)

    def test_a_credential_is_scrubbed_from_last_words(self, project: Project) -> None:
        project.script(mock() + self.TABLE, call("die"), DONE)
        done = project.run("--json", env={"MOCK_KEY": KEY})
        assert "The key was" in done.stdout
        assert_key_is_nowhere(project, done)

    def test_a_credential_is_scrubbed_from_a_failed_start(self, project: Project) -> None:
        project.script(mock("--die-on", "initialize") + self.TABLE, DONE)
        error = project.run(code=BAD_INPUT, env={"MOCK_KEY": KEY}).stderr
        assert "The key was" in error
        assert KEY not in error

    def test_a_missing_credential_stops_the_run_before_it_starts(self, project: Project) -> None:
        project.script(mock() + self.TABLE, DONE)
        assert "MOCK_KEY is not set" in project.run(code=BAD_INPUT).stderr
        assert mock_log(project, "pids") == []


class TestFaults:
    def test_errors_go_back_to_the_agent(self, project: Project) -> None:
        project.script(mock() + READS, call("fail"), call("reject"), DONE)
        is_error, (status, content) = results(project.json())
        assert is_error == ("error", "no such order")
        assert status == "error"
        assert "the database is away" in content

    def test_noise_is_ignored(self, project: Project) -> None:
        project.script(mock("--noisy") + READS, call("echo", n=1), call("echo", n=2), DONE)
        done = project.run("--json")
        assert results(json.loads(done.stdout)) == [("ok", '{"n": 1}'), ("ok", '{"n": 2}')]
        assert "debug noise" not in done.stderr

    @pytest.mark.parametrize(("tool", "why"), [("hang", "tool_timeout_s"), ("die", "out of disk")])
    def test_a_read_that_is_cut_short_is_an_error_and_the_server_starts_again(
        self, project: Project, tool: str, why: str
    ) -> None:
        project.script(mock() + READS + IMPATIENT, call(tool), call("echo"), DONE)
        (status, content), after = results(project.json())
        assert status == "error"
        assert why in content
        assert after == ("ok", "{}")
        assert len(mock_log(project, "pids")) == 2
        assert_no_orphans(project)

    @pytest.mark.parametrize("tool", ["hang", "die"])
    def test_a_write_that_is_cut_short_is_in_doubt(self, project: Project, tool: str) -> None:
        project.script(mock() + ALLOW_WRITES + IMPATIENT, call(tool), DONE)
        assert [it["kind"] for it in project.json(code=WAITING)["waiting"]] == ["in_doubt"]
        assert project.json("resolve", "last", "--happened")["answer"] == "Done."
        assert received(project) == [tool]

    @pytest.mark.parametrize("method", ["initialize", "tools/list"])
    @pytest.mark.parametrize(
        ("fault", "why"), [("--hang-on", "tool_timeout_s"), ("--die-on", "out of disk")]
    )
    def test_a_server_that_does_not_start_is_bad_input(
        self, project: Project, fault: str, why: str, method: str
    ) -> None:
        project.script(mock(fault, method) + IMPATIENT, DONE)
        error = project.run(code=BAD_INPUT, timeout=60).stderr
        assert "mock_mcp.py" in error
        assert why in error
        assert project.json("runs") == []
        assert_no_orphans(project)

    def test_a_missing_program_is_bad_input(self, project: Project) -> None:
        project.script(server("./no-such-server"), DONE)
        assert "`./no-such-server` can't be started" in project.run(code=BAD_INPUT).stderr


def alive(project: Project) -> set[int]:
    """Of each mock and its child, those that still run."""
    started = {pid for entry in mock_log(project, "pids") for pid in entry["pids"]}
    assert started
    command = ["ps", "-o", "pid=", "-o", "stat=", "-p", ",".join(map(str, started))]
    rows = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    return {int(pid) for pid, state in map(str.split, rows) if not state.startswith("Z")}


def assert_no_orphans(project: Project) -> None:
    wait_until(lambda: not alive(project), "the server's processes to end", timeout=10)


class TestNoOrphans:
    """The stubborn mock has a child, and both ignore SIGTERM and the end of their input."""

    @pytest.mark.parametrize(("side_effect", "code"), [(READS, 0), ("", WAITING)])
    def test_after_a_run(self, project: Project, side_effect: str, code: int) -> None:
        project.script(mock("--stubborn") + side_effect, call("echo"), DONE)
        project.run(code=code, timeout=60)
        assert_no_orphans(project)

    def test_after_the_server_died_and_left_its_child(self, project: Project) -> None:
        project.script(mock("--stubborn") + READS + IMPATIENT, call("die"), DONE)
        project.run(timeout=60)
        assert_no_orphans(project)

    def test_under_a_launcher_that_makes_a_group_of_its_own(self, project: Project) -> None:
        launched = mock("--stubborn").replace("mcp = [", 'mcp = ["timeout", "100", ')
        assert "timeout" in launched
        project.script(launched + READS, call("echo"), DONE)
        project.run(timeout=60)
        assert_no_orphans(project)

    @pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
    def test_after_the_host_is_stopped(self, project: Project, how: str) -> None:
        project.script(mock("--stubborn") + READS, call("hang"), DONE)
        with project.start("run") as host:
            host.wait_until(lambda: received(project), "the call")
            assert len(alive(project)) == 2
            host.process.send_signal(signal.Signals[how])
            host.process.wait(timeout=10)
            assert_no_orphans(project)
        assert project.json("runs")[0]["stopReason"] == "interrupted"
