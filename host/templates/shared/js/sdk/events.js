// Explain a choice in the trace. Needs the `event-sink` grant.

import { emit } from "bulkhead:agent/event-sink@0.2.0";

/** @type {(tool: string, why: string) => void} */
export const toolSelected = (tool, why) => emit({ tag: "tool-selected", val: tool }, why);

/** @type {(tool: string, why: string) => void} */
export const alternativeRejected = (tool, why) =>
  emit({ tag: "alternative-rejected", val: tool }, why);

/** @type {(what: string, why: string) => void} */
export const contextPruned = (what, why) => emit({ tag: "context-pruned", val: what }, why);

/** @type {(boundary: string, why: string) => void} */
export const boundaryCrossing = (boundary, why) =>
  emit({ tag: "boundary-crossing", val: boundary }, why);

/** @type {(name: string, payload: unknown, why: string) => void} */
export const custom = (name, payload, why) =>
  emit({ tag: "custom", val: { name, payload: JSON.stringify(payload) } }, why);
