"""A model's server that gives the same replies in each of the four protocols, whole or streamed."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness import Json
from shop import Handler, Server

MODEL = "canned-1"
# The input includes what was read from the cache and written to it, and the output the reasoning.
INPUT, CACHED, WRITTEN, OUTPUT, REASONING = 1300, 1000, 200, 90, 60


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Step:
    """One reply. Gemini's SDK decodes `signature`, so it must be base64."""

    thought: str
    signature: str
    text: str
    calls: tuple[Call, ...] = ()


def pieces(text: str) -> list[str]:
    return [text[start : start + 5] for start in range(0, len(text), 5)]


def chat_reply(step: Step) -> Json:
    """OpenAI sends no reasoning here, so this has DeepSeek's field and Google's signature."""
    message: Json = {"role": "assistant", "content": step.text, "reasoning_content": step.thought}
    for id, name, arguments in step.calls:
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    for first in message.get("tool_calls", [])[:1]:
        first["extra_content"] = {"google": {"thought_signature": step.signature}}
    finish = "tool_calls" if step.calls else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": INPUT,
            "completion_tokens": OUTPUT,
            "total_tokens": INPUT + OUTPUT,
            "prompt_tokens_details": {"cached_tokens": CACHED, "cache_write_tokens": WRITTEN},
            "completion_tokens_details": {"reasoning_tokens": REASONING},
        },
    }


def chat_events(whole: Json) -> Iterator[Json]:
    [choice] = whole["choices"]
    message = choice["message"]
    last = {**whole, "object": "chat.completion.chunk", "choices": []}

    def chunk(finish: str | None = None, **delta: object) -> Json:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {**last, "choices": choices, "usage": None}

    yield chunk(role="assistant", content="")
    for key in ("reasoning_content", "content"):
        yield from (chunk(None, **{key: piece}) for piece in pieces(message[key]))
    for index, call in enumerate(message.get("tool_calls", [])):
        opened = {**call["function"], "arguments": ""}
        yield chunk(tool_calls=[{**call, "index": index, "function": opened}])
        for piece in pieces(call["function"]["arguments"]):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(choice["finish_reason"])
    yield last


def anthropic_reply(step: Step) -> Json:
    calls = [
        {"type": "tool_use", "id": id, "name": name, "input": arguments}
        for id, name, arguments in step.calls
    ]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [
            {"type": "thinking", "thinking": step.thought, "signature": step.signature},
            {"type": "redacted_thinking", "data": step.signature[::-1]},
            {"type": "text", "text": step.text},
            *calls,
        ],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {
            "input_tokens": INPUT - CACHED - WRITTEN,
            "cache_read_input_tokens": CACHED,
            "cache_creation_input_tokens": WRITTEN,
            "output_tokens": OUTPUT,
            "output_tokens_details": {"thinking_tokens": REASONING},
        },
    }


def anthropic_events(whole: Json) -> Iterator[Json]:
    so_far = {**whole["usage"], "output_tokens": 1, "output_tokens_details": None}
    message: Json = {**whole, "content": [], "stop_reason": None, "usage": so_far}
    yield {"type": "message_start", "message": message}
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        empty: Json = {}
        deltas: list[Json] = []
        if (kind := block["type"]) in ("thinking", "text"):
            empty[kind] = ""
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
        if kind == "thinking":
            empty["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        if kind == "tool_use":
            empty["input"] = {}
            each = ["", *pieces(json.dumps(block["input"]))]
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in each]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": it} for it in deltas)
        yield {"type": "content_block_stop", "index": index}
    # A count that is null or absent keeps its first value.
    usage = {key: whole["usage"][key] for key in ("output_tokens", "output_tokens_details")}
    delta = {"stop_reason": whole["stop_reason"]}
    yield {"type": "message_delta", "delta": delta, "usage": {**usage, "input_tokens": None}}
    yield {"type": "message_stop"}


def responses_reply(step: Step) -> Json:
    reasoning = {
        "type": "reasoning",
        "id": f"rs_{step.signature}",
        "summary": [{"type": "summary_text", "text": step.thought}],
        "encrypted_content": step.signature,
    }
    message = {
        "type": "message",
        "id": f"msg_{step.signature}",
        "role": "assistant",
        "status": "completed",
        "phase": "commentary" if step.calls else "final_answer",
        "content": [{"type": "output_text", "text": step.text, "annotations": []}],
    }
    calls = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "status": "completed"}
        | {"name": name, "arguments": json.dumps(arguments)}
        for id, name, arguments in step.calls
    ]
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": MODEL,
        "status": "completed",
        "error": None,
        "output": [reasoning, message, *calls],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": INPUT,
            "input_tokens_details": {"cached_tokens": CACHED, "cache_write_tokens": WRITTEN},
            "output_tokens": OUTPUT,
            "output_tokens_details": {"reasoning_tokens": REASONING},
            "total_tokens": INPUT + OUTPUT,
        },
    }


def growth_of(item: Json) -> Iterator[tuple[str, Json]]:
    """The events of one item of a response, up to the one that closes it."""
    at = {"item_id": item["id"]}
    if item["type"] == "reasoning":
        yield "output_item.added", {"item": {**item, "summary": [], "encrypted_content": "partial"}}
        [part], at = item["summary"], {**at, "summary_index": 0}
        yield "reasoning_summary_part.added", {**at, "part": {**part, "text": ""}}
        for piece in pieces(part["text"]):
            yield "reasoning_summary_text.delta", {**at, "delta": piece}
    elif item["type"] == "message":
        yield "output_item.added", {"item": {**item, "content": [], "status": "in_progress"}}
        [part], at = item["content"], {**at, "content_index": 0}
        yield "content_part.added", {**at, "part": {**part, "text": ""}}
        for piece in pieces(part["text"]):
            yield "output_text.delta", {**at, "delta": piece, "logprobs": []}
    else:
        yield "output_item.added", {"item": {**item, "arguments": "", "status": "in_progress"}}
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", {**at, "delta": piece}
    yield "output_item.done", {"item": item}


def responses_events(whole: Json) -> Iterator[Json]:
    begun: Json = {**whole, "status": "in_progress", "output": [], "usage": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += [(kind, {**event, "output_index": index}) for kind, event in growth_of(item)]
    events.append(("completed", {"response": whole}))
    for number, (kind, event) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **event}


def gemini_reply(step: Step) -> Json:
    calls: list[Json] = [
        {"functionCall": {"id": id, "name": name, "args": arguments}}
        for id, name, arguments in step.calls
    ]
    # The signature is on the first call, or else on an empty text at the end.
    signed, *rest = calls or [{"text": ""}]
    parts = [
        {"text": step.thought, "thought": True},
        {"text": step.text},
        {**signed, "thoughtSignature": step.signature},
        *rest,
    ]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": INPUT,
            "cachedContentTokenCount": CACHED,
            "candidatesTokenCount": OUTPUT - REASONING,
            "thoughtsTokenCount": REASONING,
            "totalTokenCount": INPUT + OUTPUT,
        },
    }


def gemini_events(whole: Json) -> Iterator[Json]:
    """A call comes whole, since only Vertex sends arguments in pieces."""
    [candidate] = whole["candidates"]
    parts: list[Json] = []
    for part in candidate["content"]["parts"]:
        parts += [{**part, "text": piece} for piece in pieces(part.get("text", ""))] or [part]
    *going, last = [{"content": {"role": "model", "parts": [part]}} for part in parts]
    yield from ({"candidates": [it], "usageMetadata": {"promptTokenCount": INPUT}} for it in going)
    yield {**whole, "candidates": [candidate | last]}


class Form(NamedTuple):
    # The path of Bulkhead's `base_url`.
    root: str
    reply: Callable[[Step], Json]
    events: Callable[[Json], Iterator[Json]]


FORMS = {
    "chat": Form("/v1", chat_reply, chat_events),
    "anthropic": Form("/v1", anthropic_reply, anthropic_events),
    "responses": Form("/v1", responses_reply, responses_events),
    "gemini": Form("/v1", gemini_reply, gemini_events),
}


@dataclass
class Request:
    target: str
    headers: dict[str, str]
    body: Json

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True or ":streamGenerateContent" in self.target


class Provider(Server):
    """Records every request, and answers it with the next of `script`."""

    def __init__(self, api: str) -> None:
        super().__init__(0, ProviderHandler)
        self.api = api
        self.requests: list[Request] = []
        self.script: list[Step] = []

    def expect(self, *steps: Step) -> list[Request]:
        """Returns the list that the requests for these steps will go in."""
        self.script, self.requests = list(steps), []
        return self.requests


class ProviderHandler(Handler):
    server: Provider

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, self.read_json() or {})
        self.server.requests.append(request)
        if not self.server.script:
            return self.send_json(400, {"error": {"message": "the script has no more replies"}})
        form = FORMS[self.server.api]
        whole = form.reply(self.server.script.pop(0))
        if not request.streams:
            return self.send_json(200, whole)
        stream = ""
        for event in form.events(whole):
            stream += f"event: {event['type']}\n" if "type" in event else ""
            stream += f"data: {json.dumps(event, ensure_ascii=False)}\n\n"
        stream += "data: [DONE]\n\n" if self.server.api == "chat" else ""
        self.send_bytes(200, "text/event-stream", stream.encode())
