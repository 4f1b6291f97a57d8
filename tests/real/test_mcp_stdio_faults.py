"""MCP servers on stdio that bend the protocol."""

import json

import pytest
from harness import BAD_INPUT, Json, Project, call
from mcp_tools import (
    ALLOW_WRITES,
    DONE,
    IMPATIENT,
    MOCK_TOOLS,
    PATIENT,
    READS,
    assert_first_call_was_cancelled,
    assert_in_doubt,
    assert_plain,
    disclosed,
    mock,
    mock_log,
    plain_error,
    received,
    results,
)

ENDLESS = "[limits]\ntool_timeout_s = 3600\ntimeout_s = 3600\n"


def starts(project: Project) -> int:
    return len(mock_log(project, "pids"))


class TestStart:
    @pytest.mark.parametrize(
        ("fault", "limits"),
        [("--die-on", PATIENT), ("--hang-on", IMPATIENT), ("--hang-on", ENDLESS)],
        ids=["dies", "hangs", "hangs with no timeout near"],
    )
    def test_a_server_that_discovery_breaks_starts_again_without_it(
        self, project: Project, fault: str, limits: str
    ) -> None:
        project.script(mock(fault, "server/discover") + READS + limits, call("echo"), DONE)
        assert results(project.json()) == [("ok", "{}")]
        assert starts(project) == 2
        methods = [it["method"] for it in mock_log(project, "method")]
        assert methods[:3] == ["server/discover", "initialize", "notifications/initialized"]

    # The slow start outlasts the silence after which a server counts as hung.
    @pytest.mark.parametrize(
        "flag",
        ["--start-after=14", "--answer-notifications", "--null-id-on=server/discover", "--twice"],
    )
    def test_a_server_that_is_only_slow_or_fussy_starts_once(
        self, project: Project, flag: str
    ) -> None:
        project.script(mock(flag) + READS + PATIENT, call("echo"), DONE)
        assert results(project.json()) == [("ok", "{}")]
        assert starts(project) == 1


class TestToolsThatCannotBeUsed:
    def test_they_are_left_out_with_a_warning(self, project: Project) -> None:
        project.script(mock("--odd-tools") + READS, call("notes_read"), DONE)
        done = project.run("--json")
        run = json.loads(done.stdout)
        assert disclosed(run) == MOCK_TOOLS
        assert results(run) == [("ok", "{}")]
        assert received(project) == ["notes.read"]
        warnings = [line for line in done.stderr.splitlines() if "is left out" in line]
        names = sorted(line.split("`")[1] for line in warnings)
        assert names == ["", "bad_schema", "bad_type", "notes/read"]
        assert_plain(done.stderr)

    @pytest.mark.parametrize(
        ("tool", "why"),
        [("notes/read", "`notes.read` has the name"), ("bad_type", "its schema is not valid")],
    )
    def test_one_in_only_is_an_error(self, project: Project, tool: str, why: str) -> None:
        project.script(mock("--odd-tools") + f'only = ["notes.read", "{tool}"]', DONE)
        error = project.run(code=BAD_INPUT).stderr
        assert f"has the tool `{tool}`, but {why}" in error
        assert_plain(error)


# A number is the code of an error with a null id.
@pytest.mark.parametrize("how", ["cut_short", "raw_newline", "python_repr", -32700, -32603])
class TestUnreadableReply:
    def test_a_read_fails_at_once_and_the_next_works(self, project: Project, how: object) -> None:
        project.script(mock() + READS + PATIENT, call("echo", reply=how), call("echo"), DONE)
        failed, after = results(project.json())
        assert "its reply can't be read" in plain_error(failed)
        assert after == ("ok", "{}")
        assert received(project) == ["echo", "echo"]

    def test_a_write_is_in_doubt(self, project: Project, how: object) -> None:
        project.script(mock() + ALLOW_WRITES + PATIENT, call("echo", reply=how), DONE)
        assert_in_doubt(project, "its reply can't be read")


class TestNullIdAfterANotification:
    FUSSY = mock("--answer-notifications") + READS

    def test_the_error_for_a_cancellation_fails_no_call(self, project: Project) -> None:
        project.script(self.FUSSY + IMPATIENT, call("echo", reply="none"), call("echo"), DONE)
        assert_first_call_was_cancelled(project)
        assert starts(project) == 1

    @pytest.mark.parametrize("table", [FUSSY, mock() + READS], ids=["answered", "unanswered"])
    def test_the_error_for_a_call_still_fails_it(self, project: Project, table: str) -> None:
        project.script(table + PATIENT, call("echo", reply=-32603), DONE)
        [result] = results(project.json())
        assert "something broke" in plain_error(result)


class TestReadableReply:
    @pytest.mark.parametrize(
        ("flags", "how", "content"),
        [
            ([], "pretty", '{"reply": "pretty"}'),
            ([], "half_an_emoji", "Thanks \N{REPLACEMENT CHARACTER}"),
            ([], "behind_a_prefix", '{"reply": "behind_a_prefix"}'),
            ([], "after_a_log", '{"reply": "after_a_log"}'),
            (["--log-lines"], "plain", '{"reply": "plain"}'),
            (["--echo-requests"], "plain", '{"reply": "plain"}'),
        ],
        ids=["pretty", "half_an_emoji", "behind_a_prefix", "after_a_log", "logged", "echoed"],
    )
    def test_a_write_is_made_once_and_has_its_true_result(
        self, project: Project, flags: list[str], how: str, content: str
    ) -> None:
        project.script(mock(*flags) + ALLOW_WRITES + PATIENT, call("echo", reply=how), DONE)
        assert results(project.json()) == [("ok", content)]
        assert received(project) == ["echo"]
        assert starts(project) == 1


class TestStructuredContent:
    @pytest.mark.parametrize(
        "content", [[], [{"type": "text", "text": '{ "order": "A-7" }'}]], ids=["alone", "repeated"]
    )
    def test_it_arrives_once(self, project: Project, content: list[Json]) -> None:
        result = {"content": content, "structuredContent": {"order": "A-7"}}
        project.script(mock() + READS, call("echo", result=result), DONE)
        [(status, text)] = results(project.json())
        assert (status, json.loads(text)) == ("ok", {"order": "A-7"})

    def test_it_arrives_beside_a_summary_without_base64(self, project: Project) -> None:
        image = {"type": "image", "mimeType": "image/png", "data": "QUJD" * 100}
        result = {
            "content": [{"type": "text", "text": "Found 1 order."}, image],
            "structuredContent": {"order": "A-7", "photo": image["data"]},
        }
        project.script(mock() + READS, call("echo", result=result), DONE)
        [(status, content)] = results(project.json())
        assert status == "ok"
        summary, described, structured = content.splitlines()
        assert summary == "Found 1 order."
        assert described == "[image: image/png, 300 bytes, not shown]"
        assert json.loads(structured) == {"order": "A-7", "photo": "[300 bytes, not shown]"}


def test_a_call_that_times_out_is_cancelled_and_a_live_server_is_kept(project: Project) -> None:
    project.script(mock() + READS + IMPATIENT, call("echo", reply="none"), call("echo"), DONE)
    assert_first_call_was_cancelled(project)
    assert starts(project) == 1
