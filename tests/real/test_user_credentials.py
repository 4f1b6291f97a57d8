"""A user's credential reaches its own origin, in that user's requests, and nothing else.

100 users come at once, by every door, and paste their credential into what they say. Each reads
with every kind of tool, has what was read passed on and remembered, and makes a write that waits.
The server is restarted, and the writes are approved, half of them with a fresh credential.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import pytest
from echoes import Received, spellings
from harness import WAITING, Env, Json, Project, events, wait_until
from planted import (
    LISTING_KEY,
    WRITES,
    Planted,
    credential,
    leaks,
    passing_on,
    planted,
    reads,
    write,
)
from shop import TOKEN, Api

USERS = 100
# Only the store differs there, so each door gets just a few.
USERS_ON_POSTGRES = 30
CHATS = ("run", "run stream", "token run", "openai", "token openai stream", "ui", "token ui")
DOORS = (*CHATS, "call", "token call", "token mcp")
THREAD = "chat"
SCRUBBED = "[redacted]"

T = TypeVar("T")
NewSite = Callable[[], AbstractContextManager[Planted]]


@dataclass
class User:
    site: Planted
    name: str
    door: str = "run"
    write: str = "book"
    credential: str = field(default_factory=credential)
    fresh: str | None = None
    also_pastes: str = ""
    token: str = TOKEN
    held: str = ""

    def ask(
        self,
        api: Api,
        path: str,
        body: Json | None = None,
        *,
        token: str = TOKEN,
        headers: Env | None = None,
        status: int = 200,
    ) -> str:
        """A GET, or with a body a POST. The whole reply is kept for the search."""
        method = "GET" if body is None else "POST"
        with api.open(method, path, body, token=token, headers=headers, status=status) as response:
            reply = response.read()
            self.site.keep("replies", response.headers.as_bytes() + reply)
        return reply.decode()

    def pasted(self) -> str:
        return " ".join([self.also_pastes, *spellings(self.credential)])

    def goal(self) -> str:
        # At the very start, since a thread's title is cut from there.
        return f"{self.pasted()} I am {self.name}. Then call {self.write}."

    def act(self, api: Api) -> None:
        given = {"user": self.name, "credentials": {"calendar": self.credential}}
        if "token" in self.door:
            self.token, given = json.loads(self.ask(api, "/v1/tokens", given))["token"], {}
        (self.chat if self.door in CHATS else self.call_tools)(api, given)
        runs = json.loads(self.ask(api, f"/v1/runs?user={self.name}&waiting=true"))["runs"]
        assert len(runs) == 1, (self.door, self.ask(api, f"/v1/runs?user={self.name}"))
        self.held = runs[0]["runId"]

    def chat(self, api: Api, given: Json) -> None:
        goal, streams = self.goal(), "stream" in self.door
        headers = {"Accept": "text/event-stream"} if streams else {}
        body: Json
        if "run" in self.door:
            path, body = "/v1/runs", {"goal": goal, "thread": THREAD}
        elif "ui" in self.door:
            message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": goal}]}
            path, body = "/v1/ui/chat", {"id": THREAD, "messages": [message]}
        else:
            # The streamed one has no thread, so its earlier messages count.
            messages = [{"role": role, "content": goal} for role in ("user", "assistant", "user")]
            path, body = "/v1/chat/completions", {"model": "bulkhead", "messages": messages}
            body |= {"stream": True} if streams else {"metadata": {"thread": THREAD}}
        self.ask(api, path, body | given, token=self.token, headers=headers)

    def call_tools(self, api: Api, given: Json) -> None:
        site, text = self.site, self.pasted()
        calls = reads(site.home, self.name) + passing_on(site.second, self.name, text)
        for tool, arguments in [*calls, write(self.write, self.name, text)]:
            if "mcp" in self.door:
                params = {"name": tool, "arguments": arguments}
                body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
                accept = {"Accept": "application/json, text/event-stream"}
                self.ask(api, "/mcp", body, token=self.token, headers=accept)
            else:
                path, status = f"/v1/tools/{tool}/calls", 202 if tool == self.write else 200
                body = {"arguments": arguments, **given}
                self.ask(api, path, body, token=self.token, status=status)

    def approve(self, api: Api) -> None:
        body: Json = {"reason": f"{self.credential} {self.fresh}"}
        if self.fresh:
            body["credentials"] = {"calendar": self.fresh}
        run = json.loads(self.ask(api, f"/v1/runs/{self.held}/approve", body))
        assert run["stopReason"] == "success", run["why"]

    def look_back(self, api: Api) -> list[Json]:
        """Reads all that the server shows of this user, and returns their runs."""
        # With no credential of its own, so that nothing can be scrubbed on the way out.
        token = api.user_token(self.name, THREAD)
        for thread in json.loads(self.ask(api, "/v1/threads", token=token))["threads"]:
            self.site.keep("threads", json.dumps(thread).encode())
            messages = self.ask(api, f"/v1/threads/{thread['id']}", token=token)
            self.site.keep("threads", messages.encode())
            if json.loads(self.ask(api, f"/v1/runs/{self.held}", token=token))["waiting"]:
                self.ask(api, f"/v1/ui/chat/{THREAD}/stream", token=token)
        self.ask(api, f"/v1/runs/{self.held}/events")
        listed = json.loads(self.ask(api, f"/v1/runs?user={self.name}"))["runs"]
        runs = [json.loads(self.ask(api, f"/v1/runs/{run['runId']}")) for run in listed]
        self.site.keep("traces", json.dumps([run["events"] for run in runs]).encode())
        return runs


@dataclass(repr=False)
class Story:
    site: Planted
    users: list[User]
    runs: list[list[Json]]
    """Each user's, once all have ended."""
    stored_while_waiting: int
    replays: list[bool]
    memory: list[Json]


def at_once(items: list[User], act: Callable[[User], T], most: int = USERS) -> list[T]:
    with ThreadPoolExecutor(most) as pool:
        return list(pool.map(act, items))


def play(site: Planted, users: list[User]) -> Story:
    with site.serve() as api:
        at_once(users, lambda user: user.act(api))
        at_once(users, lambda user: user.look_back(api))
        site.keep_store()
        stored = site.runs_with_credentials()
        replays = [site.export_and_replay(users[0].held)]

    with site.serve() as api:
        at_once(users, lambda user: user.approve(api))
        runs = at_once(users, lambda user: user.look_back(api))
        notices = sum(map(len, runs)) + len(users)
        wait_until(lambda: len({it.body for it in site.hooks.received}) >= notices, "the notices")
        users[0].ask(api, "/metrics")
        site.keep_store()

    # Each takes two processes, so only one user's for each door, with and without a fresh one.
    sample = users[: 2 * len(DOORS)]
    replays += at_once(sample, lambda user: site.export_and_replay(user.held), most=4)
    memory = json.loads(site.command("memory", "review", "--json"))
    return Story(site, users, runs, stored, replays, memory)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def new_site(
    request: pytest.FixtureRequest, binary: Path, tmp_path_factory: pytest.TempPathFactory
) -> NewSite:
    server = request.getfixturevalue("database_server") if request.param == "postgres" else None
    return lambda: planted(Project(binary, tmp_path_factory.mktemp("planted")), server)


@pytest.fixture(scope="module")
def story(new_site: NewSite) -> Iterator[Story]:
    with new_site() as site:
        users = []
        for number in range(USERS_ON_POSTGRES if site.database else USERS):
            nth, door = divmod(number, len(DOORS))
            # One for each door, since a debug build is slow to scrub these.
            long = nth == door
            fresh = credential(long=long) if nth % 2 else None
            tool = WRITES[number % len(WRITES)]
            users.append(
                User(site, f"user-{number}", DOORS[door], tool, credential(long=long), fresh)
            )
        yield play(site, users)


def assert_no_leak(site: Planted) -> None:
    found = {place: leaks(text) for place, text in site.places().items()}
    assert not any(found.values()), "\n".join(f"{at}: {it}" for at, it in found.items() if it)


def bearers(site: Planted, user: str) -> list[str | None]:
    return [it.bearer for it in site.home.received if it.user == user]


def test_each_request_has_its_own_users_credential_or_after_an_approval_the_fresh_one(
    story: Story,
) -> None:
    for user in story.users:
        expected = [user.credential] * len(reads(story.site.home, user.name))
        assert bearers(story.site, user.name) == [*expected, user.fresh or user.credential]


def test_an_mcp_session_has_one_credential_and_at_most_one_call(story: Story) -> None:
    received = story.site.home.received
    sessions: dict[str, list[Received]] = {}
    for request in received:
        if request.session:
            sessions.setdefault(request.session, []).append(request)
    assert len(sessions) > len(story.users)
    for requests in sessions.values():
        [bearer] = {it.bearer for it in requests}
        calls = sum(b"tools/call" in it.body for it in requests)
        assert calls == (0 if bearer == LISTING_KEY else 1)


def test_no_credential_is_anywhere_else(story: Story) -> None:
    assert_no_leak(story.site)
    assert {it.bearer for it in story.site.second.received} == {None}


def test_every_echo_arrives_scrubbed_and_is_passed_on(story: Story) -> None:
    for user, runs in zip(story.users, story.runs, strict=True):
        results = [it for run in runs for it in events(run, "tool_result")]
        # The body of an MCP server's error is left out if it is long.
        echoes = sum(
            SCRUBBED in it["content"] or it["content"].endswith("400 Bad Request") for it in results
        )
        assert echoes == len(reads(story.site.home, user.name)) + 1, user.door
        passed_on = [it for it in story.site.second.received if it.user == user.name]
        assert [b"redacted" in it.rest for it in passed_on] == [True, True], user.door
    assert [SCRUBBED in entry["text"] for entry in story.memory] == [True] * len(story.users)


def test_the_store_keeps_a_credential_only_while_its_run_may_go_on(story: Story) -> None:
    assert story.stored_while_waiting == len(story.users)
    assert story.site.runs_with_credentials() == 0


def test_the_runs_replay(story: Story) -> None:
    assert set(story.replays) == {True}


def test_the_search_finds_what_the_host_was_not_told_is_a_credential(
    new_site: NewSite,
) -> None:
    for spelling in spellings(credential()) + spellings(credential(long=True)):
        assert leaks(spelling.encode())
    with new_site() as site:
        play(site, [User(site, "user-0", also_pastes=credential())])
    # The log has nothing that a user says.
    assert [place for place, text in site.places().items() if not leaks(text)] == ["the log"]


def test_a_run_without_the_credential_is_refused_and_sends_nothing(project: Project) -> None:
    with planted(project) as site:
        with site.serve() as api:
            # An earlier turn of the thread had it, and still waits.
            user = User(site, "user-0")
            user.act(api)
            before = len(site.home.received)
            for given in ({}, {"credentials": {"mail": credential()}}):
                whose = {"user": user.name, "thread": THREAD, **given}
                for tool, arguments in dict(reads(site.home, user.name)).items():
                    goal = f"I am {user.name}. Only call {tool}."
                    run = json.loads(user.ask(api, "/v1/runs", {"goal": goal, **whose}))
                    assert (run["stopReason"], "calendar" in run["why"]) == ("refused", True), tool
                    body = {"arguments": arguments, **whose}
                    outcome = json.loads(user.ask(api, f"/v1/tools/{tool}/calls", body))
                    assert outcome["status"] == "refused", tool
            assert site.home.received[before:] == []
            user.ask(api, f"/v1/runs/{user.held}/cancel", {})
        assert site.runs_with_credentials() == 0
        assert_no_leak(site)


def test_a_credential_in_another_field_is_turned_down_or_scrubbed(project: Project) -> None:
    with planted(project) as site:
        user = User(site, "user-0")
        secret = user.credential
        given = {"goal": user.goal(), "user": user.name, "credentials": {"calendar": secret}}
        with site.serve() as api:
            for path in ("/v1/runs", "/v1/tools/forward/calls", "/v1/tokens"):
                for more in ({"context": {"note": secret}}, {"thread": secret}, {"user": secret}):
                    assert "no secret" in user.ask(api, path, {**given, **more}, status=400)
                labels = {} if "tokens" in path else {"labels": {"note": secret}}
                user.ask(api, path, {**given, **labels})
            site.keep_store()
        assert_no_leak(site)


@pytest.mark.parametrize("renewed", [False, True], ids=["stored", "fresh"])
def test_the_command_line_takes_a_variables_name(project: Project, renewed: bool) -> None:
    with planted(project) as site:
        user, fresh = User(site, "user-0"), credential(long=True)
        flag = ["--credential", "calendar=CALENDAR"]
        start = ["run", "--goal", user.goal(), "--user", user.name]
        site.command(*start, *flag, code=WAITING, env={"CALENDAR": user.credential})
        site.keep_store()
        site.command("approve", "last", *(flag if renewed else []), env={"CALENDAR": fresh})
        site.command("trace", "last", "--unmask", "--json")
        site.keep_store()

        expected = [user.credential] * len(reads(site.home, user.name))
        assert bearers(site, user.name) == [*expected, fresh if renewed else user.credential]
        assert site.export_and_replay("last")
        assert site.runs_with_credentials() == 0
        assert_no_leak(site)
