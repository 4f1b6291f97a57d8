// A tool component. Each call gets a fresh instance.

/** @import { Tool } from "./bulkhead/tools.js" */
import * as events from "./bulkhead/events.js";
import { toolbox } from "./bulkhead/tools.js";

/** @type {Tool<{ text: string }>} */
const countWords = {
  name: "count_words",
  description: "Count the words in a text.",
  parameters: {
    type: "object",
    properties: { text: { type: "string" } },
    required: ["text"],
    additionalProperties: false,
  },
  sideEffect: "read",

  call({ text }) {
    const words = text.match(/\S+/g)?.length;
    if (!words) throw new Error("the text is blank");
    events.custom("counted", { words }, "white space separates words");
    return String(words);
  },
};

/** The export, found by this name. */
export const tool = toolbox(countWords);
