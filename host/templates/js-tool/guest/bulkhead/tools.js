// Offer plain functions as tools.

/** @import { SideEffect } from "bulkhead:agent/types@0.2.0" */

/**
 * @template Arguments
 * @typedef {object} Tool
 * @property {string} name
 * @property {string} description
 * @property {object} parameters A JSON Schema. The host checks each call against it.
 * @property {SideEffect} sideEffect
 * @property {(args: Arguments) => string} call What it throws goes back to the agent.
 */

/**
 * Makes the component's `tool` export.
 * @param {Tool<any>[]} tools
 * @returns {typeof import("bulkhead:agent/tool@0.2.0")}
 */
export function toolbox(...tools) {
  return {
    describe: () =>
      tools.map(({ name, description, parameters, sideEffect }) => ({
        name,
        description,
        parameters: JSON.stringify(parameters),
        sideEffect,
      })),

    call(name, args) {
      try {
        const tool = tools.find((candidate) => candidate.name === name);
        if (!tool) throw new Error(`this component has no tool named ${name}`);
        return tool.call(JSON.parse(args));
      } catch (error) {
        // A thrown string becomes the error of the WIT result.
        throw error instanceof Error ? error.message : String(error);
      }
    },
  };
}
