"""The support chat, from the official `openai` client."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import openai
import pytest
from harness import PATIENCE_S, Json, Project
from openai.types import CompletionUsage, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from shop import TOKEN, Api, Shop, open_shop, sample_orders

Type = TypeVar("Type", bound=openai.BaseModel)

WHERE = "Where is order A-1002?"
DELIVERED = "Order A-1002 (milk jug, $18.50) is delivered."
REFUNDED = "I have refunded $18.50 for order A-1002."


@dataclass
class Reply:
    text: str
    run: Json
    usage: CompletionUsage | None


def strictly(kind: type[Type], sent: Json) -> Type:
    """The client itself takes a wrong type or a missing field without a word."""
    return kind.model_validate_json(json.dumps(sent), strict=True)


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}


def connect(api: Api, token: str) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{api.url}/v1",
        api_key=token,
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def ask(client: openai.OpenAI, *messages: Any, **options: Any) -> Reply:
    raw = client.chat.completions.with_raw_response.create(
        model="bulkhead", messages=messages, **options
    )
    sent = json.loads(raw.text)
    completion = strictly(ChatCompletion, sent)
    [choice] = completion.choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    return Reply(choice.message.content or "", sent["bulkhead"], completion.usage)


def stream(client: openai.OpenAI, *messages: Any, **options: Any) -> list[ChatCompletionChunk]:
    with client.chat.completions.with_streaming_response.create(
        model="bulkhead", messages=messages, stream=True, **options
    ) as response:
        # Read twice: by the client, and as it was sent, since the client converts some values.
        lines = response.read().decode().splitlines()
        parsed = list(response.parse())
    *data, done = [line[5:].strip() for line in lines if line.startswith("data:")]
    assert done == "[DONE]"
    chunks = [strictly(ChatCompletionChunk, json.loads(it)) for it in data]
    assert [chunk.to_dict() for chunk in parsed] == [chunk.to_dict() for chunk in chunks]
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1
    return chunks


def ask_streamed(client: openai.OpenAI, *messages: Any, **options: Any) -> Reply:
    chunks = stream(client, *messages, **options)
    *going, ending = [chunk for chunk in chunks if chunk.choices]
    choices = [chunk.choices[0] for chunk in (*going, ending)]
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * len(going) + ["stop"]
    assert not any(choice.delta.tool_calls for choice in choices)
    text = "".join(choice.delta.content or "" for choice in choices)
    return Reply(text, (ending.model_extra or {})["bulkhead"], chunks[-1].usage)


def said_to_model(shop: Shop) -> str:
    return json.dumps(shop.model.requests)


@pytest.fixture
def shop(project: Project) -> Iterator[Shop]:
    with open_shop(project, sample_orders()) as shop:
        yield shop


@pytest.fixture
def api(shop: Shop) -> Iterator[Api]:
    with shop.serve() as api:
        yield api


@pytest.fixture
def client(api: Api) -> Iterator[openai.OpenAI]:
    with connect(api, TOKEN) as client:
        yield client


def test_models_are_listed(client: openai.OpenAI) -> None:
    sent = json.loads(client.models.with_raw_response.list().text)
    assert sent["object"] == "list"
    assert [strictly(Model, model).id for model in sent["data"]] == ["bulkhead"]
    assert [model.id for model in client.models.list()] == ["bulkhead"]


def test_a_streamed_conversation_in_a_thread(shop: Shop, api: Api, client: openai.OpenAI) -> None:
    thread: Json = {"user": "ana", "metadata": {"thread": "t1"}}
    first = ask_streamed(client, user(WHERE), **thread)
    assert (first.text, first.run["stopReason"], first.usage) == (DELIVERED, "success", None)

    # The host has the thread's history, so it ignores this one.
    made_up = (user("I mean order A-1001."), assistant("Very well."))
    second = ask_streamed(client, *made_up, user("Refund it"), **thread)
    assert second.text == REFUNDED
    assert "Very well" not in said_to_model(shop)
    assert api.run_ids("user=ana&thread=t1") == [second.run["runId"], first.run["runId"]]
    assert [request.body for request in shop.orders.refunds()] == [{"amount": 18.5}]


def test_a_streamed_conversation_with_no_thread(shop: Shop, client: openai.OpenAI) -> None:
    history = [{"role": "system", "content": "Speak as a pirate."}]
    for question, answer in ((WHERE, DELIVERED), ("Refund it", REFUNDED)):
        history.append(user(question))
        history.append(assistant(ask_streamed(client, *history, user="ana").text))
        assert history[-1] == assistant(answer)
    assert "pirate" not in said_to_model(shop)
    # The host has kept nothing of it.
    assert "Which order" in ask_streamed(client, user("Refund it"), user="ana").text
    assert len(shop.orders.refunds()) == 1


def test_a_conversation_that_is_not_streamed(api: Api, client: openai.OpenAI) -> None:
    first = ask(client, user(WHERE), user="ana")
    stats = api.json("GET", "/v1/stats")
    assert first.usage and first.usage.total_tokens == stats["inputTokens"] + stats["outputTokens"]
    second = ask(client, user(WHERE), assistant(first.text), user("Refund it"), user="ana")
    assert (first.text, second.text) == (DELIVERED, REFUNDED)
    assert [first.run, second.run] == [
        {"runId": run_id, "stopReason": "success"} for run_id in reversed(api.run_ids())
    ]


def test_the_clients_own_helper_puts_a_stream_together(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model="any name", user="ana", messages=[{"role": "user", "content": WHERE}]
    ) as events:
        pieces = [event.delta for event in events if event.type == "content.delta" and event.delta]
        [choice] = events.get_final_completion().choices
    assert len(pieces) > 1
    assert (choice.message.role, choice.message.content) == ("assistant", DELIVERED)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_held_call_gives_a_message_with_its_run(
    shop: Shop, api: Api, client: openai.OpenAI, streamed: bool
) -> None:
    talk = ask_streamed if streamed else ask
    held = talk(client, user("Refund A-1001"), user="ana")
    [run_id] = api.run_ids("waiting=true")
    assert held.run == {"runId": run_id, "stopReason": "blocked"}
    assert held.text == f"This needs a person's approval, and waits for it. Its run is {run_id}."

    again = talk(client, user("Refund A-1001"), user="ana")
    assert again.text == "A refund of order A-1001 is already waiting for a colleague."
    assert shop.orders.refunds() == []
    assert api.approve(held.run)["answer"] == "I have refunded $120.00 for order A-1001."
    assert [request.body for request in shop.orders.refunds()] == [{"amount": 120}]


def test_usage_is_the_last_chunk_and_is_the_runs(api: Api, client: openai.OpenAI) -> None:
    *chunks, last = stream(client, user(WHERE), user="ana", stream_options={"include_usage": True})
    assert [chunk.usage for chunk in chunks] == [None] * len(chunks)
    assert last.choices == []
    assert last.usage and last.usage.prompt_tokens > 0 and last.usage.completion_tokens > 0
    assert last.usage.total_tokens == last.usage.prompt_tokens + last.usage.completion_tokens
    stats = api.json("GET", "/v1/stats")
    assert last.usage.prompt_tokens == stats["inputTokens"]
    assert last.usage.completion_tokens == stats["outputTokens"]


def test_a_users_token_reaches_only_their_orders(api: Api) -> None:
    with connect(api, api.user_token("ana")) as anas:
        assert ask_streamed(anas, user(WHERE)).text == DELIVERED
        assert "no such order" in ask(anas, user("Where is B-2001?"), user="bob").text
        with pytest.raises(openai.PermissionDeniedError):
            ask(anas, user(WHERE), extra_body={"context": {"locale": "de"}})


def test_errors_are_the_clients_own(api: Api, client: openai.OpenAI) -> None:
    with connect(api, "not-the-token") as stranger, pytest.raises(openai.AuthenticationError):
        ask(stranger, user(WHERE))
    with pytest.raises(openai.BadRequestError):
        ask(client, user(WHERE), user="ana", n=2)
    with pytest.raises(openai.BadRequestError):
        ask_streamed(client, user(WHERE), assistant(DELIVERED), user="ana")
    assert api.run_ids() == []
