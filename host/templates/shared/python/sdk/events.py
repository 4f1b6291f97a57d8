"""Explain a choice in the trace. Needs the `event-sink` grant."""

import json

from wit_world.imports import event_sink as sink


def tool_selected(tool: str, why: str) -> None:
    sink.emit(sink.Event_ToolSelected(tool), why)


def alternative_rejected(tool: str, why: str) -> None:
    sink.emit(sink.Event_AlternativeRejected(tool), why)


def context_pruned(what: str, why: str) -> None:
    sink.emit(sink.Event_ContextPruned(what), why)


def boundary_crossing(boundary: str, why: str) -> None:
    sink.emit(sink.Event_BoundaryCrossing(boundary), why)


def custom(name: str, payload: object, why: str) -> None:
    sink.emit(sink.Event_Custom(sink.CustomEvent(name, json.dumps(payload))), why)
