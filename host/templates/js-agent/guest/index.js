// An agent that looks up a policy, and has the model answer from it.

/** @import { Context, Decision } from "bulkhead:agent/agent@0.2.0" */
/** @import { Message, ModelError } from "bulkhead:agent/model@0.2.0" */
import { complete } from "bulkhead:agent/model@0.2.0";
import { search } from "bulkhead:agent/read-memory@0.2.0";

import { answer, call, stop } from "./bulkhead/decisions.js";
import * as events from "./bulkhead/events.js";

/** The export, found by this name. One instance serves a whole run. */
export const agent = {
  /** @type {(context: Context) => Decision} */
  decide(context) {
    const [result] = context.observations;
    if (!result) {
      events.toolSelected("lookup_policy", "an answer must rest on the policy");
      return call("lookup_policy", { topic: context.goal });
    }
    switch (result.status) {
      case "ok":
        return answerFrom(result.content, context);
      case "refused":
        return stop("refused", result.content);
      case "error":
        return stop("tool-failure", result.content);
    }
  },
};

/** @type {(policy: string, context: Context) => Decision} */
function answerFrom(policy, context) {
  const notes = search(context.goal, 3).map((note) => `Note: ${note.text}`);
  /** @type {Message[]} */
  const chat = [
    { tag: "system", val: [context.instructions, `Policy: ${policy}`, ...notes].join("\n") },
    { tag: "user", val: context.goal },
  ];
  try {
    return answer(complete(chat, []).message.content ?? "");
  } catch (error) {
    return stop("agent-failure", /** @type {{ payload: ModelError }} */ (error).payload.val);
  }
}
