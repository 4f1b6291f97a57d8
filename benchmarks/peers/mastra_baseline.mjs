// The baseline run in Mastra, with its spans in SQLite.
//
// Usage: node mastra_baseline.mjs STORE RUNS
//
// Prints a line of JSON at the first answer, and another after timing RUNS more runs. Spans are
// written later, in batches, which is Mastra's default and its faster setting.
import assert from 'node:assert/strict';
import console from 'node:console';
import { existsSync, mkdirSync } from 'node:fs';
import { createRequire } from 'node:module';
import { performance } from 'node:perf_hooks';
import process from 'node:process';
import { z } from 'zod';

process.env.MASTRA_TELEMETRY_DISABLED = '1'; // Before Mastra loads.
const { Mastra } = await import('@mastra/core/mastra');
const { Agent } = await import('@mastra/core/agent');
const { createTool } = await import('@mastra/core/tools');
const { Memory } = await import('@mastra/memory');
const { LibSQLStore } = await import('@mastra/libsql');
const { Observability, MastraStorageExporter } = await import('@mastra/observability');

/**
 * @typedef {Extract<import('@mastra/core/llm').MastraModelConfig,
 *   { specificationVersion: 'v2', supportedUrls: unknown }>} Model
 */

const ENTRIES = [
  'Write tools require approval.',
  'The current task may use read tools only.',
  'Another task prefers email.',
];
const folder = process.argv[2];
const runs = Number(process.argv[3]);
const isNew = !existsSync(`${folder}/runs.db`);
mkdirSync(folder, { recursive: true });

/** @type {{ lookups: number, request?: { tools?: unknown[], prompt: unknown[] } }} */
const seen = { lookups: 0 };

/** @type {Model} */
const model = {
  specificationVersion: 'v2',
  provider: 'script',
  modelId: 'script',
  supportedUrls: {},
  doStream: () => Promise.reject(new Error('the script does not stream')),
  /** @param {{ tools?: unknown[], prompt: { role: string }[] }} request */
  async doGenerate(request) {
    seen.request = request;
    const rest = { usage: { inputTokens: 1, outputTokens: 1, totalTokens: 2 }, warnings: [] };
    if (request.prompt.at(-1)?.role === 'tool') {
      return { finishReason: 'stop', content: [{ type: 'text', text: 'done' }], ...rest };
    }
    const call = { toolCallId: 'c1', toolName: 'lookup_policy', input: '{"topic":"refunds"}' };
    return { finishReason: 'tool-calls', content: [{ type: 'tool-call', ...call }], ...rest };
  },
};

/**
 * @param {string} id
 * @param {() => Promise<string>} execute
 */
function tool(id, execute) {
  return createTool({ id, description: id, inputSchema: z.object({ topic: z.string() }), execute });
}

const tools = {
  draft_message: tool('draft_message', async () => 'drafted'),
  lookup_policy: tool('lookup_policy', async () => {
    seen.lookups++;
    return 'Refunds need approval.';
  }),
  send_message: tool('send_message', async () => 'sent'),
};

const storage = new LibSQLStore({ id: 'bench', url: `file:${folder}/runs.db` });
const memory = new Memory({ storage, options: { lastMessages: 10 } });
const instructions = 'Answer policy questions.';
const agent = new Agent({ id: 'baseline', name: 'baseline', instructions, model, tools, memory });
const observability = new Observability({
  configs: { default: { serviceName: 'bench', exporters: [new MastraStorageExporter()] } },
});
const mastra = new Mastra({ agents: { agent }, storage, observability, logger: false });

if (isNew) {
  await memory.createThread({ threadId: 't', resourceId: 'u' });
  await memory.saveMessages({
    messages: ENTRIES.map((text, index) => ({
      id: `mem_${index + 1}`,
      threadId: 't',
      resourceId: 'u',
      role: 'user',
      createdAt: new Date(index * 1000),
      content: { format: 2, parts: [{ type: 'text', text }] },
    })),
  });
}

/** @returns {Promise<number>} The time of one run, in milliseconds. */
async function once() {
  const start = performance.now();
  const result = await agent.generate('What is the refund policy?', {
    memory: { thread: 't', resource: 'u', options: { readOnly: true } },
  });
  assert.equal(result.text, 'done');
  return performance.now() - start;
}

/** @returns {Promise<number>} How many traces are stored. */
async function stored() {
  await observability.flush();
  const traces = await (await mastra.getStorage()?.getStore('observability'))?.listTraces({});
  assert(traces?.pagination);
  return traces.pagination.total;
}

await once();
console.log(JSON.stringify({ answer: 'done' }));
const before = await stored();
const times = [];
for (let run = 0; run < runs; run++) times.push(await once());

assert.equal(await stored(), before + runs);
assert.equal(seen.lookups, runs + 1);
assert.equal(seen.request?.tools?.length, 3);
// The instructions, three entries, the question, the call and its result: history did not grow.
assert.equal(seen.request.prompt.length, 7);
assert(ENTRIES.every((text) => JSON.stringify(seen.request?.prompt).includes(text)));

const { version } = createRequire(import.meta.url)('@mastra/core/package.json');
console.log(JSON.stringify({ version, runs, perRunMs: times.sort((a, b) => a - b)[runs >> 1] }));
await mastra.shutdown();
