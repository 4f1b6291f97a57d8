"""Offer plain functions as tools."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import TypeVar

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports.types import SideEffect, ToolSpec

Function = TypeVar("Function", bound=Callable[..., str])

_tools: dict[str, tuple[ToolSpec, Callable[..., str]]] = {}


class ToolError(Exception):
    """Its message goes back to the agent, which may try again."""


def tool(
    *, parameters: Mapping[str, object], side_effect: SideEffect
) -> Callable[[Function], Function]:
    """Offer a function under its own name, with its docstring as the description.

    The host checks each call against `parameters`, a JSON Schema. The function then gets the
    arguments by keyword.
    """

    def register(function: Function) -> Function:
        name, description = function.__name__, inspect.getdoc(function) or ""
        spec = ToolSpec(name, description, json.dumps(dict(parameters)), side_effect)
        _tools[name] = (spec, function)
        return function

    return register


class Toolbox(exports.Tool):
    """Serves every function that is marked with `tool`."""

    def describe(self) -> list[ToolSpec]:
        return [spec for spec, _ in _tools.values()]

    def call(self, name: str, arguments: str) -> str:
        if name not in _tools:
            raise Err(f"this component has no tool named {name}")
        _, function = _tools[name]
        try:
            return function(**json.loads(arguments))
        except ToolError as error:
            raise Err(str(error)) from error
