"""Each model protocol against aimock, through a call, an approval and a second turn."""

import json
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path

import pytest
from harness import PATIENCE_S, WORK, Json, Project, events, free_port, running
from shop import APPROVER, TOKEN, Api, open_shop, sample_orders

KEY = "key-of-the-model"
REFUNDED = "I have refunded $120 for order A-1001."
WELCOME = "You are welcome."
THINKING = 'params = { thinking = { type = "enabled", budget_tokens = 1024 } }'
# The path of `base_url`, and the rest of [model]. Aimock reasons only as a model that it knows to.
MODELS = {
    "chat": ("/v1", 'name = "deepseek-reasoner"'),
    "anthropic": ("/v1", f'name = "claude-opus-4-6"\n{THINKING}'),
    "responses": ("/v1", 'name = "gpt-5"'),
    "gemini": ("/v1beta", 'name = "gemini-2.5-pro"'),
}


def calls(tool: str, **arguments: object) -> Json:
    call = {"id": f"call_{tool}", "name": tool, "arguments": json.dumps(arguments)}
    return {"reasoning": f"This needs {tool}.", "toolCalls": [call]}


# The first that matches is taken. A result matches only if it arrived in the protocol's own form.
FIXTURES = [
    ({"userMessage": "Thank you"}, {"content": WELCOME}),
    ({"toolCallId": "call_get_order"}, calls("refund_order", id="A-1001", amount=120)),
    ({"toolCallId": "call_refund_order"}, {"reasoning": "It was paid.", "content": REFUNDED}),
    ({"userMessage": "Refund", "hasToolResult": False}, calls("get_order", id="A-1001")),
]


@pytest.fixture(scope="module")
def port(tmp_path_factory: pytest.TempPathFactory) -> Iterator[int]:
    """Strict, so that it refuses a request with no fixture, or a call without its thinking."""
    file = tmp_path_factory.mktemp("aimock") / "fixtures.json"
    fixtures = [{"match": match, "response": response} for match, response in FIXTURES]
    file.write_text(json.dumps({"fixtures": fixtures}), encoding="utf-8")
    port = free_port()
    command: list[str | Path] = [WORK / "aimock/node_modules/.bin/llmock", "--fixtures", file]
    command += ["--host", "127.0.0.1", "--port", str(port), "--strict", "--chunk-size", "7"]
    with running(command, env={"AIMOCK_API_KEYS": KEY}) as mock:
        mock.wait_for_port(port)
        yield port


def journal(port: int) -> list[Json]:
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    connection.request("GET", "/__aimock/journal", headers={"Authorization": f"Bearer {KEY}"})
    with connection.getresponse() as response:
        entries: list[Json] = json.load(response)
    connection.close()
    return entries


def post(server: Api, streams: bool, path: str, body: Json, token: str = TOKEN) -> Json:
    if not streams:
        return server.json("POST", path, body, token=token)
    *going, (last, run) = server.stream("POST", path, body, token=token)
    assert last == "done", run
    assert "".join(it["text"] for kind, it in going if kind == "text") == (run.get("answer") or "")
    return run


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", MODELS)
def test_a_call_an_approval_and_a_second_turn(
    project: Project, port: int, monkeypatch: pytest.MonkeyPatch, api: str, streams: bool
) -> None:
    monkeypatch.setenv("MODEL_KEY", KEY)
    root, table = MODELS[api]
    thread, earlier = {"user": "ana", "thread": "t1"}, len(journal(port))
    with open_shop(project, sample_orders()) as shop:
        shop.amend(f"{shop.model.url}/v1", f"http://127.0.0.1:{port}{root}")
        shop.amend('name = "stand-in"', f'api = "{api}"\napi_key_env = "MODEL_KEY"\n{table}')
        with shop.serve() as server:
            held = post(server, streams, "/v1/runs", {"goal": "Refund A-1001.", **thread})
            assert [it["tool"] for it in held.get("waiting", [])] == ["refund_order"], held
            assert shop.orders.refunds() == []

            first = post(server, streams, f"/v1/runs/{held['runId']}/approve", {}, APPROVER)
            assert first.get("answer") == REFUNDED, first
            second = post(server, streams, "/v1/runs", {"goal": "Thank you.", **thread})
            assert second.get("answer") == WELCOME, second
        [refund] = shop.orders.refunds()
        assert refund.body == {"amount": 120}

    made = events(first, "model_call")
    assert [it.get("api", "chat") for it in made] == [api] * 3
    assert "This needs get_order." in json.dumps(made[0]["reply"])
    # The journal has each request as a chat completion's.
    asked = journal(port)[earlier:]
    # It wants thinking before an earlier turn's calls too, so the host asks again with that off.
    refused = [400] if api == "anthropic" else []
    assert [it["response"]["status"] for it in asked] == [200, 200, 200, *refused, 200]
    assert {bool(it["body"].get("stream")) for it in asked if it["body"]} == {streams}
    history = asked[-1]["body"]["messages"]
    assert [it["role"] for it in history].count("tool") == 2
    assert REFUNDED in [it["content"] for it in history]
