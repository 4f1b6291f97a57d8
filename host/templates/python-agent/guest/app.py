"""An agent that looks up a policy, and has the model answer from it."""

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.agent import Context, Decision, Status, StopReason
from wit_world.imports import model, read_memory

from bulkhead import decisions, events


class Agent(exports.Agent):
    """The export, found by this name. One instance serves a whole run."""

    def decide(self, context: Context) -> Decision:
        if not context.observations:
            events.tool_selected("lookup_policy", "an answer must rest on the policy")
            return decisions.call("lookup_policy", {"topic": context.goal})

        result = context.observations[0]
        match result.status:
            case Status.OK:
                return answer_from(result.content, context)
            case Status.REFUSED:
                return decisions.stop(StopReason.REFUSED, result.content)
            case Status.ERROR:
                return decisions.stop(StopReason.TOOL_FAILURE, result.content)


def answer_from(policy: str, context: Context) -> Decision:
    notes = [f"Note: {note.text}" for note in read_memory.search(context.goal, 3)]
    prompt = "\n".join([context.instructions, f"Policy: {policy}", *notes])
    try:
        reply = model.complete([model.Message_System(prompt), model.Message_User(context.goal)], [])
    except Err as error:
        return decisions.stop(StopReason.AGENT_FAILURE, error.value.value)
    return decisions.answer(reply.message.content or "")
