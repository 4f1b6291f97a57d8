"""Each model protocol that llama.cpp serves, against the small model that llama.sh sets up."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import pytest
from browser import button, dashboard, link, press
from harness import HERE, REPO, WORK, Json, Project, events, free_port, running
from playwright.sync_api import Page, expect
from shop import TOKEN, Api

KEY = "key-of-the-model"
# Each names its limit on a reply's length differently.
PARAMS = {
    "chat": "max_tokens = 100, parallel_tool_calls = false",
    "anthropic": "max_tokens = 100",
    "responses": "max_output_tokens = 100, parallel_tool_calls = false",
}
# A model this small calls a tool for some wordings only.
INSTRUCTIONS = 'instructions = "You answer support questions."'
QUESTION = "What is the refund policy?"
TOOLS = """
[[tools]]
component = "support.wasm"

[policy]
read = "approval_required"
draft = "deny"
"""
SCHEMA = {
    "type": "object",
    "required": ["days"],
    "properties": {"days": {"type": "integer"}},
    "additionalProperties": False,
}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("api", PARAMS)]
each_manner = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def url() -> Iterator[str]:
    installed = subprocess.check_output([HERE / "llama.sh", "--install"], encoding="utf-8")
    port = free_port()
    command = [installed.splitlines()[-1], "--model", str(WORK / "smol.gguf"), "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", "1"]
    # The model's own chat template drops `tools` without a word.
    command += ["--jinja", "--chat-template-file", str(HERE / "tools.jinja")]
    with running(command) as server:
        server.wait_for_output("all slots are idle")
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def serve(project: Project, url: str, api: str, rest: str) -> Iterator[Api]:
    """`rest` goes on from the keys of [agent]."""
    shutil.copy(REPO / "guests/support.wasm", project.path)
    project.write("answer.json", json.dumps(SCHEMA))
    manifest = f"""
        [model]
        api = "{api}"
        base_url = "{url}"
        name = "smollm2"
        api_key_env = "MODEL_KEY"
        params = {{ temperature = 0, {PARAMS[api]} }}

        [agent]
        grants = ["model", "event-sink"]
        {INSTRUCTIONS}
        {rest}
    """
    project.write("bulkhead.toml", manifest)
    env = {"BULKHEAD_TOKEN": TOKEN, "MODEL_KEY": KEY}
    with project.start("serve", "--port", "0", env=env) as server:
        yield Api(server.wait_for_output(r"listening on (\S+)\n")[1], server)


def post(server: Api, streams: bool, path: str, body: Json) -> Json:
    if not streams:
        return server.json("POST", path, body)
    *going, (last, run) = server.stream("POST", path, body)
    assert last == "done", run
    if run["answer"]:
        dropped = {it["reply"] for kind, it in going if kind == "drop"}
        kept = [it["text"] for kind, it in going if kind == "text" and it["reply"] not in dropped]
        assert len(kept) > 1
        assert "".join(kept).strip() == run["answer"]
    return run


def outline(run: Json) -> str:
    """What to show when a test fails."""
    return json.dumps([run["why"], *(it.get("reply") for it in events(run, "model_call"))])


@each_manner
def test_a_call_an_approval_and_a_second_turn(
    project: Project, url: str, api: str, streams: bool
) -> None:
    thread = {"user": "ana", "thread": "t1"}
    with serve(project, url, api, TOOLS) as server:
        held = post(server, streams, "/v1/runs", {"goal": QUESTION, **thread})
        assert [it["tool"] for it in held["waiting"]] == ["lookup_policy"], outline(held)
        assert events(held, "tool_result") == []

        first = post(server, streams, f"/v1/runs/{held['runId']}/approve", {})
        assert [it["status"] for it in events(first, "tool_result")] == ["ok"]
        assert "30 days" in (first["answer"] or ""), outline(first)

        second = post(server, streams, "/v1/runs", {"goal": "How many days was that?", **thread})
        # The policy has two periods, and only the first turn's messages have either.
        assert re.search("30 days|5 business days", second["answer"] or ""), outline(second)

    made = events(first, "model_call") + events(second, "model_call")
    assert [(it.get("api", "chat"), it["attempts"]) for it in made] == [(api, 1)] * 3
    usage = [it["usage"] for it in made]
    for before, after in pairwise(usage):
        assert after["outputTokens"] > 0 and not after.get("estimated")
        assert after["inputTokens"] > before["inputTokens"]
        # A later turn is also told of the approval, so only the first request repeats whole.
        assert after["inputTokens"] > after["cachedTokens"] >= usage[0]["inputTokens"]
    for run in first, second:
        assert project.json("replay", run["runId"])["identical"]


@each_manner
def test_a_typed_answer(project: Project, url: str, api: str, streams: bool) -> None:
    # llama.cpp enforces a schema only for chat, and a model this small can't follow one unaided.
    goal = 'A refund takes 12 days. How many days is that? Reply with JSON, like {"days": 12}.'
    with serve(project, url, api, 'output_schema = "answer.json"') as server:
        run = post(server, streams, "/v1/runs", {"goal": goal})
    assert run.get("output") == {"days": 12}, outline(run)


def test_a_typed_run_can_still_call_a_tool(project: Project, url: str, api: str) -> None:
    """Given both `tools` and `response_format`, llama.cpp lets the model only answer."""
    goal = 'Call the tool lookup_policy with the topic "refunds".'
    with serve(project, url, api, f'output_schema = "answer.json"\n{TOOLS}') as server:
        held = server.json("POST", "/v1/runs", {"goal": goal})
    assert [it["tool"] for it in held["waiting"]] == ["lookup_policy"], outline(held)


def test_the_playground_streams_its_answer(
    project: Project, page: Page, url: str, api: str
) -> None:
    with serve(project, url, api, ""), dashboard(project, {"MODEL_KEY": KEY}) as address:
        page.goto(f"{address}playground")
        page.get_by_label("Message").fill("In two sentences, what is a parcel?")
        press(button(page, "Send"))
        expect(page.locator("#draft")).to_contain_text(re.compile(r"\w"))
        start = page.locator("#draft").inner_text()
        link(page, "This turn's trace").click()
        expect(page.locator("#answer")).to_contain_text(start)
        usage = project.json("trace", "last")["usage"]
        expect(page.locator("#facts")).to_contain_text(
            f"{usage['inputTokens']} / {usage['outputTokens']}"
        )
