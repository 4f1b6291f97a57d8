"""What an agent's `decide` can return."""

import json
from collections.abc import Mapping

from wit_world.exports import agent


def answer(text: str) -> agent.Decision:
    """End the run with success. The text must not be blank."""
    return agent.Decision_Answer(text)


def call(tool: str, arguments: Mapping[str, object]) -> agent.Decision:
    """Call one tool. Its result is among the next step's observations."""
    return agent.Decision_Call([agent.Call(tool, json.dumps(dict(arguments)))])


def ask(question: str) -> agent.Decision:
    """Block the run until a person answers."""
    return agent.Decision_Ask(question)


def stop(reason: agent.StopReason, why: str) -> agent.Decision:
    """End the run with no answer."""
    return agent.Decision_Stop(agent.Stop(reason, why))
