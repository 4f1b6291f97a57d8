"""The baseline graph behind uvicorn, with its checkpoints in SQLite.

Usage: python langgraph_server.py STORE DURABILITY PORT

One worker. Like `bulkhead serve`, it takes `POST /v1/runs` with the token in BULKHEAD_TOKEN.
"""

import os
import secrets
import sys
from pathlib import Path
from typing import cast

import uvicorn
import uvloop
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import MessagesState
from langgraph.store.base import BaseStore
from langgraph.types import Durability
from langgraph_baseline import build, on_sqlite
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def application(saver: AsyncSqliteSaver, store: BaseStore, durability: Durability) -> Starlette:
    graph, authorization = build(saver, store), f"Bearer {os.environ['BULKHEAD_TOKEN']}"

    async def post_run(request: Request) -> Response:
        if not secrets.compare_digest(request.headers.get("authorization", ""), authorization):
            return Response(status_code=401)
        asked = await request.json()
        question: MessagesState = {"messages": [HumanMessage(asked["goal"])]}
        ids = {"user_id": asked["user"], "thread_id": asked["thread"]}
        state = await graph.ainvoke(question, {"configurable": ids}, durability=durability)
        messages = [message.content for message in state["messages"]]
        return JSONResponse({"thread": asked["thread"], "messages": messages})

    return Starlette(routes=[Route("/v1/runs", post_run, methods=["POST"])])


async def main() -> None:
    folder, durability, port = sys.argv[1], cast(Durability, sys.argv[2]), int(sys.argv[3])
    with on_sqlite(folder) as (_, store):
        async with AsyncSqliteSaver.from_conn_string(str(Path(folder, "runs.db"))) as saver:
            await saver.setup()
            # The setting belongs to a connection, and this is a new one.
            await saver.conn.execute("PRAGMA synchronous = NORMAL")
            app = application(saver, store, durability)
            config = uvicorn.Config(app, port=port, http="httptools", access_log=False)
            await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main())
