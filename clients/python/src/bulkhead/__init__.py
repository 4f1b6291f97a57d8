"""A client for the HTTP API of `bulkhead serve`. `bulkhead.langchain` has tools for LangGraph."""

from ._client import AsyncClient, Client
from ._errors import BulkheadError
from ._models import (
    Call,
    Citation,
    Done,
    Drop,
    Event,
    Notice,
    Page,
    Run,
    Started,
    StreamItem,
    Text,
    Token,
    Tool,
    Waiting,
)
from ._webhooks import verify_webhook

__all__ = [
    "AsyncClient",
    "BulkheadError",
    "Call",
    "Citation",
    "Client",
    "Done",
    "Drop",
    "Event",
    "Notice",
    "Page",
    "Run",
    "Started",
    "StreamItem",
    "Text",
    "Token",
    "Tool",
    "Waiting",
    "verify_webhook",
]
