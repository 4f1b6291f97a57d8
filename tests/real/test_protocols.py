"""Each model protocol against its provider's own Python SDK: the requests, and one stream."""

import base64
import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
from harness import Json, Project, events
from mock_provider import FORMS, MODEL, Call, Provider, Request, Step
from provider_sdks import KEY, READERS, Reading, faults, send
from shop import ENV, Shop, in_background, open_shop, sample_orders

GOAL = "Where are my two orders?"
LOOK_UP = Step(
    "Ana has two orders, so I’ll ask for both.",
    "c2lnbmVkIG9uY2Uu",
    'I’ll look for "both" of them.\nOne moment ☕',
    (Call("call_a", "get_order", {"id": "A-1001"}), Call("call_b", "get_order", {"id": "A-1002"})),
)
ANSWER = Step("Both were found.", "c2lnbmVkIHR3aWNl", "Both have been delivered.")
OUTPUT = {"delivered": 2}
SCHEMA = {
    "type": "object",
    "properties": {"delivered": {"type": "integer"}},
    "required": ["delivered"],
    "additionalProperties": False,
}
FILES = {
    "dot.png": "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
    "receipt.pdf": base64.b64encode(b"%PDF-1.4\ntrailer <<>>\n%%EOF\n").decode(),
}
STEPS = ("first", "after calls", "second turn")
CASES = (*STEPS, *(f"{step}, streamed" for step in STEPS), "schema", "attachments")
CHAT_IN = {"chat": "messages", "anthropic": "messages", "responses": "input", "gemini": "contents"}
SCHEMA_IN = {
    "chat": ("response_format", "json_schema", "schema"),
    "anthropic": ("output_config", "format", "schema"),
    "responses": ("text", "format", "schema"),
    "gemini": ("generationConfig", "responseJsonSchema"),
}
HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "anthropic-version", "content-type")


@dataclass
class Talk:
    """What Bulkhead sent in one protocol, by case, and what it made of the replies."""

    provider: Provider
    requests: dict[str, Request] = field(default_factory=dict)
    runs: dict[str, Json] = field(default_factory=dict)
    streamed_text: str = ""

    @property
    def api(self) -> str:
        return self.provider.api

    def over_http(self, shop: Shop) -> None:
        with shop.serve() as server:
            sent = self.provider.expect(LOOK_UP, ANSWER, ANSWER, LOOK_UP, ANSWER, ANSWER)
            self.runs["first"] = server.turn("ana", GOAL, "whole")
            self.runs["second turn"] = server.turn("ana", "Thank you.", "whole")
            for case, goal in (("first", GOAL), ("second turn", "Thank you.")):
                body = {"goal": goal, "user": "ana", "thread": "streamed"}
                *going, (_, run) = server.stream("POST", "/v1/runs", body)
                self.runs[f"{case}, streamed"] = run
                self.streamed_text += "".join(it["text"] for kind, it in going if kind == "text")
        assert [run.get("answer") for run in self.runs.values()] == [ANSWER.text] * 4, self.runs
        self.requests.update(zip(CASES[:6], sent, strict=True))

    def on_the_command_line(self, shop: Shop) -> None:
        for name, data in FILES.items():
            (shop.project.path / name).write_bytes(base64.b64decode(data))
        sent = self.provider.expect(ANSWER, replace(ANSWER, text=json.dumps(OUTPUT)))
        run = ("run", "--goal", GOAL, "--user", "ana")
        shop.project.run(*run, *(f"--attach={name}" for name in FILES), env=ENV)
        shop.project.write("answer.json", json.dumps(SCHEMA))
        shop.amend("[agent]", '[agent]\noutput_schema = "answer.json"')
        self.runs["schema"] = shop.project.json(*run, env=ENV)
        self.requests["attachments"], self.requests["schema"] = sent

    def read_by_the_sdk(self, step: Step) -> Reading:
        self.provider.expect(step)
        return READERS[self.api](self.provider)


@pytest.fixture(scope="module", params=FORMS)
def talk(
    request: pytest.FixtureRequest, binary: Path, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Talk]:
    talk = Talk(Provider(request.param))
    project = Project(binary, tmp_path_factory.mktemp(talk.api))
    with (
        in_background(talk.provider),
        open_shop(project, sample_orders()) as shop,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MODEL_KEY", KEY)
        shop.amend(f"{shop.model.url}/v1", talk.provider.url + FORMS[talk.api].root)
        shop.amend('"stand-in"', f'"{MODEL}"\napi = "{talk.api}"\napi_key_env = "MODEL_KEY"')
        talk.over_http(shop)
        talk.on_the_command_line(shop)
        yield talk


def objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else []:
        yield from objects(inner)


def without(request: Request, *keys: str) -> Request:
    request = copy.deepcopy(request)
    for part in objects(request.body):
        for key in keys:
            part.pop(key, None)
    return request


def standard(api: str, request: Request) -> Request:
    """Without the mock's additions to chat completions, which go back only because it sent them."""
    return without(request, *(("reasoning_content", "extra_content") if api == "chat" else ()))


def echoed(api: str, request: Request) -> list[Json]:
    """The first reply, as a later request gives it back."""
    chat: list[Json] = without(request, "cache_control").body[CHAT_IN[api]]
    if api == "responses":
        return [it for it in chat if it.get("role") != "user" and "output" not in it]
    [reply] = [it for it in chat if it["role"] in ("assistant", "model")]
    return [reply] if api == "chat" else list(reply["parts" if api == "gemini" else "content"])


@pytest.mark.parametrize("case", CASES)
def test_a_request_fits_the_sdks_types_and_goes_where_the_sdks_does(talk: Talk, case: str) -> None:
    ours = talk.requests[case]
    assert ours.streams == case.endswith("streamed")
    assert faults(talk.api, standard(talk.api, ours)) == []

    sent = talk.provider.expect(ANSWER)
    send(talk.provider, ours)
    [theirs] = sent
    assert ours.target == theirs.target
    wanted = {it: theirs.headers[it] for it in HEADERS if it in theirs.headers}
    assert {it: ours.headers.get(it) for it in wanted} == wanted
    assert any(KEY in ours.headers.get(it, "") for it in HEADERS)


def test_the_check_refuses_a_fault_at_any_depth(talk: Talk) -> None:
    request = standard(talk.api, talk.requests["after calls"])
    free_form = ("parameters", "input_schema", "parametersJsonSchema", "args", "response")
    anything = [
        inner
        for part in objects(request.body)
        for key in (*free_form, "input")
        if isinstance(part.get(key), dict)
        for inner in objects(part[key])
    ]
    typed = [part for part in objects(request.body) if not any(part is it for it in anything)]
    assert len(typed) > 8
    for part in typed:
        for key in (*part, "madeUp"):
            sound = dict(part)
            part[key] = 0.5
            if key not in free_form:
                assert faults(talk.api, request), f"{key} in {sound}"
            part.clear()
            part.update(sound)
    assert faults(talk.api, request) == []
    # Gemini's types make every field of a part optional.
    needed = {"chat": "tool_call_id", "anthropic": "signature", "responses": "summary"}
    assert faults(talk.api, without(request, needed.get(talk.api, "contents")))


@pytest.mark.parametrize("how", ["", ", streamed"], ids=["whole", "streamed"])
def test_a_reply_is_read_and_given_back_as_the_sdk_has_it(talk: Talk, how: str) -> None:
    expected = [talk.read_by_the_sdk(step) for step in (LOOK_UP, ANSWER)]
    assert (expected[0].text, tuple(expected[0].calls)) == (LOOK_UP.text, LOOK_UP.calls)
    assert LOOK_UP.signature in json.dumps(expected[0].blocks)

    made = events(talk.runs[f"first{how}"], "model_call")
    for ours, theirs in zip(made, expected, strict=True):
        assert (ours["model"], ours.get("api", "chat")) == (MODEL, talk.api)
        message = ours["reply"]["message"]
        assert message["content"] == theirs.text
        calls = message.get("calls", [])
        assert [(it["id"], it["name"], json.loads(it["arguments"])) for it in calls] == theirs.calls
        assert {key: n for key, n in ours["usage"].items() if key != "cost"} == theirs.usage
        if talk.api != "chat":
            assert json.loads(ours["reply"]["blocks"]) == theirs.blocks
    assert echoed(talk.api, talk.requests[f"after calls{how}"]) == expected[0].blocks


def test_a_streams_reader_gets_the_text_and_no_reasoning(talk: Talk) -> None:
    assert talk.streamed_text == LOOK_UP.text + ANSWER.text * 2


@pytest.mark.parametrize("case", ["after calls", "second turn"])
def test_each_result_names_its_call(talk: Talk, case: str) -> None:
    parts = list(objects(talk.requests[case].body))
    results = {
        "chat": [(it.get("tool_call_id"), it) for it in parts if it.get("role") == "tool"],
        "anthropic": [(it["tool_use_id"], it) for it in parts if "tool_use_id" in it],
        "responses": [(it.get("call_id"), it) for it in parts if "output" in it],
        "gemini": [(it.get("id"), it) for it in parts if "response" in it],
    }[talk.api]
    calls = [it for it in parts if {"function", "input", "arguments", "args"} & it.keys()]
    ids = [it.get("call_id", it.get("id")) for it in calls]
    for (id, result), call in zip(results, LOOK_UP.calls, strict=True):
        assert id in ids
        assert call.arguments["id"] in json.dumps(result)


def test_the_schema_goes_to_the_provider_and_the_answer_is_parsed(talk: Talk) -> None:
    sent = talk.requests["schema"].body
    for key in SCHEMA_IN[talk.api]:
        sent = sent[key]
    assert (sent, talk.runs["schema"]["output"]) == (SCHEMA, OUTPUT)


def test_each_attachment_is_sent_once_with_its_type(talk: Talk) -> None:
    parts = list(objects(talk.requests["attachments"].body))
    for data, media_type in zip(FILES.values(), ("image/png", "application/pdf"), strict=True):
        [part] = [
            part
            for part in parts
            if any(isinstance(it, str) and it.endswith(data) for it in part.values())
        ]
        assert media_type in json.dumps(part)
