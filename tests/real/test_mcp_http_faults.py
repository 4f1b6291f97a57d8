"""MCP servers on HTTP that fail: which calls are sent again, and which writes are in doubt."""

import sys
from collections.abc import Iterator

import pytest
from harness import BAD_INPUT, HERE, Project, call, free_port, running
from mcp_tools import (
    ALLOW_WRITES,
    DONE,
    IMPATIENT,
    PATIENT,
    READS,
    assert_first_call_was_cancelled,
    assert_in_doubt,
    assert_plain,
    messages,
    plain_error,
    received,
    results,
)


@pytest.fixture
def origin(project: Project) -> Iterator[str]:
    port = free_port()
    with running([sys.executable, HERE / "mock_mcp_http.py", str(port)], cwd=project.path) as mock:
        mock.wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


def table(origin: str, path: str = "/mcp") -> str:
    return f'[[tools]]\nmcp = {{ url = "{origin}{path}" }}\n'


def writes(origin: str, path: str = "/mcp") -> str:
    return table(origin, path) + ALLOW_WRITES + PATIENT


@pytest.mark.parametrize("status", [404, 400])
def test_a_stale_session_is_renewed_and_the_write_made_once(
    project: Project, origin: str, status: int
) -> None:
    forget = call("notes_read", fault="forget_sessions")
    project.script(writes(origin), forget, call("echo", if_stale=status), DONE)
    assert results(project.json())[1] == ("ok", f'{{"if_stale": {status}}}')
    assert received(project) == ["notes.read", "echo"]
    assert len(messages(project, "initialize")) == 2


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (401, "401 Unauthorized"),
        (429, "429 Too Many Requests"),
        (501, "501 Not Implemented"),
        ("already_paid", "checkout session cs_1 is already paid"),
    ],
)
def test_a_refused_write_is_a_plain_error_and_is_sent_once(
    project: Project, origin: str, fault: object, why: str
) -> None:
    project.script(writes(origin), call("echo", fault=fault), DONE)
    [result] = results(project.json())
    assert why in plain_error(result)
    assert len(messages(project, "tools/call")) == 1
    assert len(messages(project, "initialize")) == 1


def test_a_write_that_cannot_connect_is_a_plain_error(project: Project, origin: str) -> None:
    project.script(writes(origin), call("notes_read", fault="stop_listening"), call("echo"), DONE)
    _, result = results(project.json())
    assert "connect" in plain_error(result).lower()
    assert received(project) == ["notes.read"]


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (500, "500 Internal Server Error"),
        (502, "502 Bad Gateway"),
        ("no_answer", "the stream ended"),
        ("half_an_event", "its reply can't be read"),
        ("cut_short", "its reply can't be read"),
        ("hang_up", "gave no result"),
    ],
)
def test_a_write_that_may_have_happened_is_in_doubt(
    project: Project, origin: str, fault: object, why: str
) -> None:
    project.script(writes(origin), call("echo", fault=fault), DONE)
    assert_in_doubt(project, why)


def test_a_read_whose_stream_ends_early_fails_and_the_next_works(
    project: Project, origin: str
) -> None:
    calls = call("echo", fault="no_answer"), call("echo")
    project.script(table(origin) + READS + PATIENT, *calls, DONE)
    failed, after = results(project.json())
    assert "the stream ended" in plain_error(failed)
    assert after == ("ok", "{}")


def test_a_call_that_times_out_is_cancelled(project: Project, origin: str) -> None:
    project.script(table(origin) + READS + IMPATIENT, call("hang"), call("echo"), DONE)
    assert_first_call_was_cancelled(project)


@pytest.mark.parametrize(
    ("fault", "content"),
    [("mislabelled", "Zoë paid 5 €"), ("half_an_emoji", "Thanks \N{REPLACEMENT CHARACTER}")],
)
def test_oddly_encoded_text_arrives(
    project: Project, origin: str, fault: str, content: str
) -> None:
    project.script(writes(origin), call("echo", fault=fault), DONE)
    assert results(project.json()) == [("ok", content)]


@pytest.mark.parametrize(
    ("path", "why"), [("/401", "401 Unauthorized"), ("/200", "its reply can't be read")]
)
def test_a_failed_handshake_is_told_in_plain_words(
    project: Project, origin: str, path: str, why: str
) -> None:
    project.script(writes(origin, path), DONE)
    error = project.run(code=BAD_INPUT).stderr
    assert why in error
    assert_plain(error)
