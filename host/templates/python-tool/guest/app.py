"""A tool component. Each call gets a fresh instance."""

from wit_world.imports.types import SideEffect

from bulkhead import events
from bulkhead.tools import Toolbox, ToolError, tool


@tool(
    parameters={
        "type": "object",
        "properties": {"text": {"type": "string"}},
        "required": ["text"],
        "additionalProperties": False,
    },
    side_effect=SideEffect.READ,
)
def count_words(text: str) -> str:
    """Count the words in a text."""
    words = len(text.split())
    if words == 0:
        raise ToolError("the text is blank")
    events.custom("counted", {"words": words}, "white space separates words")
    return str(words)


class Tool(Toolbox):
    """The export, found by this name."""
