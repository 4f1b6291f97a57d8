"""NOT A LANGUAGE MODEL: a few rules behind OpenAI's chat completions API, so that no key is needed.

It knows order ids such as A-1001, amounts such as $50, and the words "refund" and "news". It
ignores its instructions, and is careless on purpose: it refunds an order whenever it is told to,
and asked for news of a refund that waits, it makes the call again. Like a model it keeps no state,
so "refund it" works only if the earlier turns are in the request. It answers any other question
by quoting and citing the first of its notes from memory. As the front desk it hands orders over to
billing, and as billing it hands all else back.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise

from loopback import Handler, Json, Server

PORT = 8422
ORDER_ID = re.compile(r"\b[A-Z]-\d+\b")
AMOUNT = re.compile(r"\$(\d+(?:\.\d+)?)")
# What the host and its built-in agent tell a model about a call.
EDITED = re.compile(r"`amount` was changed from \S+ to (\d+(?:\.\d+)?)")
FAILED = re.compile(r"^(Result: )?(Error|Refused):", re.MULTILINE)
NOTES = "\n\nNotes from memory"
NOTE = re.compile(r'^- (\[\^\w+\]) (".*")$', re.MULTILINE)
WAITS, REPEATED = "This waits for a person", "This call was not made"


def say(text: str) -> Json:
    return {"role": "assistant", "content": text}


def call(tool: str, **arguments: object) -> Json:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    calls = [{"id": tool, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def refunds_in(messages: list[Json]) -> list[tuple[Json, str]]:
    """The arguments and the result of each call of refund_order."""
    return [
        (json.loads(function["arguments"]), result["content"])
        for asked, result in pairwise(messages)
        if result["role"] == "tool" and asked.get("tool_calls")
        if (function := asked["tool_calls"][0]["function"])["name"] == "refund_order"
    ]


def report(arguments: Json, result: str) -> Json:
    order_id = arguments["id"]
    if REPEATED in result:
        return say(f"A refund of order {order_id} is already waiting for a colleague.")
    if FAILED.search(result):
        return say(f"I could not refund order {order_id}. {result}")
    amount = float(edited[1]) if (edited := EDITED.search(result)) else arguments["amount"]
    return say(f"I have refunded ${amount:.2f} for order {order_id}.")


def text_of(message: Json) -> str:
    """A message with an attachment comes in parts."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(it.get("text", "") for it in content)


def next_message(messages: list[Json], tools: list[str]) -> Json:
    if just_made := refunds_in(messages[-2:]):
        return report(*just_made[0])
    turns = [text_of(message) for message in messages if message["role"] == "user"]
    said = [turn.partition(NOTES)[0] for turn in turns]
    is_for_billing = ORDER_ID.search(said[-1].upper()) or re.search("(?i)refund|news", said[-1])
    if "billing" in tools and is_for_billing:
        last = messages[-1]
        return call("billing", goal=said[-1]) if last["role"] == "user" else say(last["content"])
    if "hand_back" in tools and not is_for_billing:
        return call("hand_back", reason="It is not about an order.")
    earlier = [refund for refund in refunds_in(messages) if REPEATED not in refund[1]]
    if earlier and "news" in said[-1].lower():
        arguments, result = earlier[-1]
        return call("refund_order", **arguments) if WAITS in result else report(arguments, result)

    wants_refund = "refund" in said[-1].lower()
    ids = ORDER_ID.findall(" ".join(said if wants_refund else said[-1:]).upper())
    if not ids and not wants_refund and (note := NOTE.search(turns[-1])):
        _headings, _, passage = json.loads(note[2]).partition("\n\n")
        return say(f"{passage} {note[1]}")
    if not ids:
        return say("I can look up an order or refund it. Which order, such as A-1001?")
    order_id, last = ids[-1], messages[-1]
    if last["role"] == "user":
        return call("get_order", id=order_id)

    if FAILED.match(last["content"]):
        return say(f"I could not look up order {order_id}. {last['content']}")
    order = json.loads(last["content"])
    if wants_refund:
        amount = float(named[1]) if (named := AMOUNT.search(said[-1])) else order["total"]
        return call("refund_order", id=order_id, amount=amount)
    if order["refunded"]:
        return say(f"Order {order_id} has been refunded: ${order['refunded']:.2f}.")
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
        tools = [tool["function"]["name"] for tool in request.get("tools", [])]
        return next_message(request["messages"], tools)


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
