"""Context and a user's credentials on runs, calls, tokens and decisions, against the real server."""

import json
import traceback
from collections.abc import Iterator

import pytest
from harness import REPO, Json
from servers import Api, Connect, new_project, serving

from bulkhead import BulkheadError, Done, _api

MANIFEST = f"""
[agent]
component = '{REPO / "tests/guests/puppet.wasm"}'
grants = ["read-memory", "write-memory", "event-sink", "model"]

[[tools]]
name = "events"
description = "List the user's events."
request = {{ method = "GET", url = "API/events/{{user}}/{{locale}}", bearer_run = "calendar" }}
bind = {{ user = "run.user", locale = "run.context.locale" }}

[[tools]]
name = "book"
description = "Book a room."
request = {{ method = "POST", url = "API/book" }}
parameters = {{ type = "object", properties = {{ answer_with = {{ type = "integer" }} }} }}
"""
OLD, FRESH = "the-first-credential", "the-fresh-credential"
GIVEN: Json = {"context": {"locale": "de", "seats": 2}, "credentials": {"calendar": OLD}}
RENEWED: Json = {"credentials": {"calendar": FRESH}}
EVENTS = ["call", "events", {}]


@pytest.fixture(scope="module")
def calendar(api: Api, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """A server whose agent obeys its goal, which is a JSON list of orders."""
    project = new_project(tmp_path_factory.mktemp("calendar"))
    project.script(MANIFEST.replace("API", api.url))
    with serving(project) as url:
        yield url


def bearers(api: Api, user: str) -> list[str]:
    """The credential of each request for the user's events in German."""
    asked = (each.headers for each in api.received if each.path == f"/events/{user}/de")
    sent = [value for each in asked for name, value in each.items() if name == "authorization"]
    return [value.removeprefix("Bearer ") for value in sent]


def test_a_run_takes_both(connect: Connect, calendar: str, api: Api, user: str) -> None:
    client, goal = connect(calendar), json.dumps([EVENTS])
    assert client.run(goal, user=user, **GIVEN).stop_reason == "success"
    *_, streamed = client.stream(goal, user=user, **GIVEN)
    *_, followed = client.follow(client.start(goal, user=user, **GIVEN))
    assert isinstance(streamed, Done)
    assert isinstance(followed, Done)
    assert bearers(api, user) == [OLD] * 3


def test_a_call_takes_both(connect: Connect, calendar: str, api: Api, user: str) -> None:
    client = connect(calendar)
    assert client.call("events", user=user, **GIVEN).status == "ok"
    for name, value in GIVEN.items():
        assert client.call("events", user=user, **{name: value}).status == "refused"
    assert bearers(api, user) == [OLD]


def test_a_token_takes_both_and_its_holder_can_give_neither(
    connect: Connect, calendar: str, api: Api, user: str
) -> None:
    agent = connect(calendar, connect(calendar).create_token(user, **GIVEN).token)
    assert agent.call("events").status == "ok"
    for name, value in GIVEN.items():
        with pytest.raises(BulkheadError) as own:
            agent.call("events", **{name: value})
        assert own.value.status == 403
    assert bearers(api, user) == [OLD]


@pytest.mark.parametrize("verb", ["approve", "deny", "answer", "resolve"])
def test_a_decision_brings_fresh_credentials(
    connect: Connect, calendar: str, api: Api, user: str, verb: str
) -> None:
    client = connect(calendar)
    book = ["call", "book", {"answer_with": 500 if verb == "resolve" else 200}]
    pause = ["ask", "Which day?"] if verb == "answer" else book
    run_id = client.run(json.dumps([EVENTS, pause, EVENTS]), user=user, **GIVEN).run_id
    match verb:
        case "approve":
            client.approve(run_id, **RENEWED)
        case "deny":
            client.deny(run_id, **RENEWED)
        case "answer":
            client.answer(run_id, text="Monday", **RENEWED)
        case "resolve":
            client.approve(run_id)
            client.resolve(run_id, happened=True, **RENEWED)
    assert bearers(api, user) == [OLD, FRESH]


@pytest.mark.parametrize(
    "credentials",
    [{"calendar": f"Bearer {OLD}"}, {f"{OLD}.": "calendar"}, {"calendar": f"{OLD}\ud800"}],
    ids=["with a space", "swapped with its name", "not text"],
)
def test_no_error_has_a_credential(connect: Connect, calendar: str, credentials: Json) -> None:
    with pytest.raises((BulkheadError, ValueError)) as bad:
        connect(calendar).call("events", credentials=credentials)
    assert OLD not in repr(bad.value) + "".join(traceback.format_exception(bad.value))


def test_a_requests_repr_has_no_credential() -> None:
    assert OLD not in repr(_api.stream("Hi", **GIVEN))
