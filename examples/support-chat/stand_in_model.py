"""NOT A LANGUAGE MODEL: a few rules behind OpenAI's chat completions API, so that no key is needed.

It knows order ids such as A-1001 and the word "refund", and ignores its instructions. Like a model
it keeps no state, so "refund it" works only if the earlier turns are in the request.
"""

import json
import re
from collections.abc import Iterator

from loopback import Handler, Json, Server

PORT = 8422
ORDER_ID = re.compile(r"\b[A-Z]-\d+\b")


def say(text: str) -> Json:
    return {"role": "assistant", "content": text}


def call(tool: str, **arguments: object) -> Json:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    calls = [{"id": tool, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def next_message(messages: list[Json]) -> Json:
    said = [message["content"] for message in messages if message["role"] == "user"]
    wants_refund = "refund" in said[-1].lower()
    ids = ORDER_ID.findall(" ".join(said if wants_refund else said[-1:]).upper())
    if not ids:
        return say("I can look up an order or refund it. Which order, such as A-1001?")
    order_id, last = ids[-1], messages[-1]
    if last["role"] == "user":
        return call("get_order", id=order_id)

    result = last["content"]
    failed = result.startswith(("Error:", "Refused:"))
    if messages[-2]["tool_calls"][0]["function"]["name"] == "refund_order":
        if failed:
            return say(f"I could not refund order {order_id}. {result}")
        return say(f"I have refunded order {order_id}.")
    if failed:
        return say(f"I could not look up order {order_id}. {result}")
    order = json.loads(result)
    if order["refunded"]:
        return say(f"Order {order_id} has been refunded: ${order['refunded']:.2f}.")
    if wants_refund:
        return call("refund_order", id=order_id, amount=order["total"])
    return say(f"Order {order_id} ({order['item']}, ${order['total']:.2f}) is {order['status']}.")


def deltas(message: Json) -> Iterator[Json]:
    """The message as a model streams it: text and arguments come a word at a time."""
    yield {"role": "assistant"}
    for word in words(message["content"] or ""):
        yield {"content": word}
    for index, tool_call in enumerate(message.get("tool_calls", [])):
        function = tool_call["function"]
        opening = {**tool_call, "index": index, "function": {**function, "arguments": ""}}
        yield {"tool_calls": [opening]}
        for word in words(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


class StandInModel(Server):
    def __init__(self, port: int) -> None:
        super().__init__(port, ModelHandler)

    def reply(self, request: Json) -> Json:
        return next_message(request["messages"])


class ModelHandler(Handler):
    server: StandInModel

    def do_POST(self) -> None:
        request = self.read_json()
        if self.path != "/v1/chat/completions":
            self.send_json(404, {"error": {"message": "no such route"}})
        elif not request or not request.get("messages"):
            self.send_json(400, {"error": {"message": "the body must be JSON, with messages"}})
        else:
            self.send_reply(self.server.reply(request), bool(request.get("stream")))

    def send_reply(self, message: Json, streamed: bool) -> None:
        ending = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        if not streamed:
            choices = [{**ending, "message": message}]
            self.send_json(200, {"object": "chat.completion", "choices": choices})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        pieces = [{"index": 0, "delta": delta} for delta in deltas(message)]
        for choice in [*pieces, {**ending, "delta": {}}]:
            chunk = {"object": "chat.completion.chunk", "choices": [choice]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


if __name__ == "__main__":
    StandInModel(PORT).run("The rule-based stand-in for a model")
