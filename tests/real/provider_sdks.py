"""What the providers' own Python SDKs make of a request, and of a stream."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from types import UnionType
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin, get_type_hints

import anthropic
import openai
from anthropic.types import message_create_params as messages
from google import genai
from google.genai import types as gemini
from harness import PATIENCE_S, Json
from mock_provider import MODEL, Call, Provider, Request
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from typing_extensions import is_typeddict

KEY = "key-of-the-model"
# For a whole reply, and for a stream.
REQUEST_TYPES = {
    "chat": (chat.CompletionCreateParamsNonStreaming, chat.CompletionCreateParamsStreaming),
    "anthropic": (messages.MessageCreateParamsNonStreaming, messages.MessageCreateParamsStreaming),
    "responses": (
        responses.ResponseCreateParamsNonStreaming,
        responses.ResponseCreateParamsStreaming,
    ),
}


class GeminiRequest(BaseModel):
    """The SDK has a type for each of these, and none for the whole body."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)

    contents: list[gemini.Content]
    system_instruction: gemini.Content | None = None
    tools: list[gemini.Tool] | None = None
    generation_config: gemini.GenerationConfig | None = None


@cache
def fields_of(kind: type) -> Json:
    return get_type_hints(kind, include_extras=True)


def is_required(field: object) -> bool:
    origin: object = get_origin(field)
    return origin is Required


def misfits(value: object, kind: Any, at: str) -> list[str]:
    """Where JSON does not fit a type. Pydantic would check an `Iterable` only as it is read."""
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if kind in (object, Any):
        return []
    if origin in (Required, Annotated):
        return misfits(value, inner[0], at)
    if origin in (Union, UnionType):
        # Reports on the variant that was meant: one whose `type` and `role` fit.
        tags = (f"{at}: ", f"{at}.type: ", f"{at}.role: ")
        each = [misfits(value, variant, at) for variant in inner]
        return min(each, key=lambda found: (sum(it.startswith(tags) for it in found), len(found)))
    if is_typeddict(kind) and isinstance(value, dict):
        fields = fields_of(kind)
        required = [key for key, field in fields.items() if is_required(field)]
        found = [f"{at}.{key}: missing" for key in required if key not in value]
        for key, item in value.items():
            here = f"{at}.{key}"
            found += misfits(item, fields[key], here) if key in fields else [f"{here}: unknown"]
        return found
    if origin is dict and isinstance(value, dict):
        return [it for key in value for it in misfits(value[key], inner[1], f"{at}.{key}")]
    is_a_list = origin in (list, Iterable) or getattr(origin, "__name__", "") == "SequenceNotStr"
    if is_a_list and isinstance(value, list):
        return [it for n, item in enumerate(value) for it in misfits(item, inner[0], f"{at}.{n}")]
    if origin is Literal:
        fits = any(type(value) is type(it) and value == it for it in inner)
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
    return [] if fits else [f"{at}: {value!r:.80} is no {kind}"]


def faults(api: str, request: Request) -> list[str]:
    """All that the SDK's types do not allow in a request's body."""
    if api != "gemini":
        return misfits(request.body, REQUEST_TYPES[api][request.streams], "body")
    try:
        GeminiRequest.model_validate_json(json.dumps(request.body), strict=True, by_name=False)
    except ValidationError as error:
        return [f"body.{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()]
    return []


def openai_client(provider: Provider) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{provider.url}/v1",
        api_key=KEY,
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def anthropic_client(provider: Provider) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=provider.url,
        api_key=KEY,
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def gemini_client(provider: Provider) -> genai.Client:
    options = gemini.HttpOptions(
        base_url=provider.url, timeout=PATIENCE_S * 1000, client_args={"trust_env": False}
    )
    return genai.Client(vertexai=False, api_key=KEY, http_options=options)


def send(provider: Provider, request: Request) -> None:
    """Has the SDK ask for the same. Gemini's refuses here the fields that only Vertex takes."""
    if provider.api == "gemini":
        asked = GeminiRequest.model_validate_json(json.dumps(request.body))
        config = gemini.GenerateContentConfig(
            system_instruction=asked.system_instruction,
            tools=[*(asked.tools or [])],
            **request.body.get("generationConfig", {}),
        )
        call: Json = {"model": MODEL, "contents": asked.contents, "config": config}
        with gemini_client(provider) as google:
            if request.streams:
                list(google.models.generate_content_stream(**call))
            else:
                google.models.generate_content(**call)
        return
    client: Any = (anthropic_client if provider.api == "anthropic" else openai_client)(provider)
    with client:
        if provider.api == "anthropic":
            reply = client.messages.create(**request.body)
        elif provider.api == "chat":
            reply = client.chat.completions.create(**request.body)
        else:
            reply = client.responses.create(**request.body)
        if request.streams:
            list(reply)


@dataclass
class Reading:
    """A reply. `blocks` are what goes back to the model, and `usage` is in Bulkhead's terms."""

    text: str
    calls: list[Call]
    usage: dict[str, int]
    blocks: list[Json]


def usage(input: int, output: int, cached: int, written: int, reasoning: int) -> dict[str, int]:
    names = ("inputTokens", "outputTokens", "cachedTokens", "cacheWriteTokens", "reasoningTokens")
    counts = zip(names, (input, output, cached, written, reasoning), strict=True)
    return {name: count for name, count in counts if count}


def on_the_wire(parsed: Any) -> Any:
    """Without nulls, and the fields that the SDKs' stream helpers add."""
    if isinstance(parsed, BaseModel):
        return on_the_wire(parsed.model_dump(mode="json", by_alias=True, warnings=False))
    if isinstance(parsed, dict):
        kept = (key for key in parsed if parsed[key] is not None and key != "index")
        return {key: on_the_wire(parsed[key]) for key in kept}
    return [on_the_wire(it) for it in parsed] if isinstance(parsed, list) else parsed


def read_chat(provider: Provider) -> Reading:
    with (
        openai_client(provider) as client,
        client.chat.completions.stream(model=MODEL, messages=[]) as stream,
    ):
        reply = stream.get_final_completion()
    message, counts = reply.choices[0].message, reply.usage
    assert counts and counts.prompt_tokens_details and counts.completion_tokens_details
    return Reading(
        message.content or "",
        [
            Call(it.id, it.function.name, json.loads(it.function.arguments))
            for it in message.tool_calls or []
        ],
        usage(
            counts.prompt_tokens,
            counts.completion_tokens,
            counts.prompt_tokens_details.cached_tokens or 0,
            counts.prompt_tokens_details.cache_write_tokens or 0,
            counts.completion_tokens_details.reasoning_tokens or 0,
        ),
        [on_the_wire(message)],
    )


def read_anthropic(provider: Provider) -> Reading:
    with (
        anthropic_client(provider) as client,
        client.messages.stream(model=MODEL, max_tokens=1024, messages=[]) as stream,
    ):
        reply, text = stream.get_final_message(), stream.get_final_text()
    counts = reply.usage
    cached, written = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
    assert counts.output_tokens_details
    return Reading(
        text,
        [Call(it.id, it.name, it.input) for it in reply.content if it.type == "tool_use"],
        usage(
            counts.input_tokens + cached + written,
            counts.output_tokens,
            cached,
            written,
            counts.output_tokens_details.thinking_tokens,
        ),
        on_the_wire(reply.content),
    )


def read_responses(provider: Provider) -> Reading:
    with (
        openai_client(provider) as client,
        client.responses.stream(model=MODEL, input="Go on.") as stream,
    ):
        reply = stream.get_final_response()
    counts = reply.usage
    assert counts
    return Reading(
        reply.output_text,
        [
            Call(it.call_id, it.name, json.loads(it.arguments))
            for it in reply.output
            if it.type == "function_call"
        ],
        usage(
            counts.input_tokens,
            counts.output_tokens,
            counts.input_tokens_details.cached_tokens,
            counts.input_tokens_details.cache_write_tokens,
            counts.output_tokens_details.reasoning_tokens,
        ),
        on_the_wire(reply.output),
    )


def joined(parts: list[Json]) -> list[Json]:
    """Gemini's SDK keeps each piece of a text as a part. Bulkhead joins those with no signature."""
    whole: list[Json] = []
    for rest, run in groupby(parts, lambda part: {**part, "text": ""}):
        if rest.keys() <= {"text", "thought"}:
            whole.append({**rest, "text": "".join(part["text"] for part in run)})
        else:
            whole += run
    return whole


def read_gemini(provider: Provider) -> Reading:
    with gemini_client(provider) as client:
        session = client.chats.create(model=MODEL)
        chunks = list(session.send_message_stream("Go on."))
    _, *said = session.get_history(curated=True)
    counts = chunks[-1].usage_metadata
    assert counts and counts.prompt_token_count and counts.total_token_count
    return Reading(
        "".join(chunk.text or "" for chunk in chunks),
        [
            Call(it.id or "", it.name or "", it.args or {})
            for chunk in chunks
            for it in chunk.function_calls or []
        ],
        usage(
            counts.prompt_token_count,
            counts.total_token_count - counts.prompt_token_count,
            counts.cached_content_token_count or 0,
            0,
            counts.thoughts_token_count or 0,
        ),
        joined([on_the_wire(part) for content in said for part in content.parts or []]),
    )


READERS = {
    "chat": read_chat,
    "anthropic": read_anthropic,
    "responses": read_responses,
    "gemini": read_gemini,
}
