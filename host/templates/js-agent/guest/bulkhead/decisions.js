// What an agent's `decide` can return.

/** @import { Decision, StopReason } from "bulkhead:agent/agent@0.2.0" */

/**
 * Ends the run with success. The text must not be blank.
 * @type {(text: string) => Decision}
 */
export const answer = (text) => ({ tag: "answer", val: text });

/**
 * Calls one tool. Its result is among the next step's observations.
 * @type {(tool: string, args: object) => Decision}
 */
export const call = (tool, args) => ({
  tag: "call",
  val: [{ tool, arguments: JSON.stringify(args) }],
});

/**
 * Blocks the run until a person answers.
 * @type {(question: string) => Decision}
 */
export const ask = (question) => ({ tag: "ask", val: question });

/**
 * Ends the run with no answer.
 * @type {(reason: StopReason, why: string) => Decision}
 */
export const stop = (reason, why) => ({ tag: "stop", val: { reason, why } });
