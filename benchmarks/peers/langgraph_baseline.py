"""The baseline run in LangGraph, with its checkpoints in SQLite.

Usage: python langgraph_baseline.py STORE RUNS

Prints a line of JSON at the first answer, and another after timing RUNS more runs.
"""

import json
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.sqlite import SqliteStore

ENTRIES = [
    "Write tools require approval.",
    "The current task may use read tools only.",
    "Another task prefers email.",
]
POLICY = "Refunds need approval."


class Script(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "script"

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        assert len(kwargs["tools"]) == 3
        assert all(text in messages[0].content for text in ENTRIES)
        if messages[-1].type == "tool":
            reply = AIMessage("done")
        else:
            call = {"name": "lookup_policy", "args": {"topic": "refunds"}, "id": "c1"}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def fixed_tool(name: str, result: str) -> BaseTool:
    def run(topic: str) -> str:
        return result

    return tool(name, description=name)(run)


TOOLS = [
    fixed_tool("draft_message", "drafted"),
    fixed_tool("lookup_policy", POLICY),
    fixed_tool("send_message", "sent"),
]
MODEL = Script().bind(tools=[convert_to_openai_tool(it) for it in TOOLS])


def decide(state: MessagesState, runtime: Runtime[None]) -> MessagesState:
    assert runtime.store
    notes = "\n".join(item.value["text"] for item in runtime.store.search(("u",)))
    system = SystemMessage(f"Answer policy questions.\n{notes}")
    return {"messages": [MODEL.invoke([system, *state["messages"]])]}


def build(
    saver: BaseCheckpointSaver[str], store: BaseStore
) -> CompiledStateGraph[MessagesState, None, MessagesState, MessagesState]:
    builder = StateGraph(MessagesState).add_node("model", decide).add_node("tools", ToolNode(TOOLS))
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    return builder.compile(checkpointer=saver, store=store)


def measure(saver: SqliteSaver, store: SqliteStore, runs: int) -> None:
    graph = build(saver, store)

    def once() -> float:
        thread = str(uuid.uuid4())
        start = time.perf_counter()
        question: MessagesState = {"messages": [HumanMessage("What is the refund policy?")]}
        state = graph.invoke(question, {"configurable": {"thread_id": thread}})
        assert [message.content for message in state["messages"][-2:]] == [POLICY, "done"]
        return (time.perf_counter() - start) * 1000

    def stored() -> int:
        query = "SELECT count(DISTINCT thread_id) FROM checkpoints"
        return int(saver.conn.execute(query).fetchone()[0])

    once()
    print(json.dumps({"answer": "done"}), flush=True)
    before = stored()
    per_run = statistics.median(once() for _ in range(runs))
    assert stored() == before + runs
    print(json.dumps({"version": version("langgraph"), "runs": runs, "perRunMs": per_run}))


@contextmanager
def on_sqlite(folder: str) -> Iterator[tuple[SqliteSaver, SqliteStore]]:
    file = Path(folder, "runs.db")
    file.parent.mkdir(exist_ok=True)
    is_new = not file.exists()
    with (
        SqliteSaver.from_conn_string(str(file)) as saver,
        SqliteStore.from_conn_string(str(file)) as store,
    ):
        saver.setup()
        store.setup()
        # Faster than LangGraph's default, and the same as Bulkhead's setting.
        saver.conn.execute("PRAGMA synchronous = NORMAL")
        if is_new:
            for number, text in enumerate(ENTRIES, 1):
                store.put(("u",), f"mem_{number}", {"text": text})
        yield saver, store


def main() -> None:
    with on_sqlite(sys.argv[1]) as (saver, store):
        measure(saver, store, int(sys.argv[2]))


if __name__ == "__main__":
    main()
