// A tool loop and a structured answer through the Vercel AI SDK, for test_sdks.py.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const settings = { baseURL: `${process.env.URL}/v1`, apiKey: "none" };
const model = {
  openai: createOpenAI(settings),
  anthropic: createAnthropic(settings),
  compatible: createOpenAICompatible({ ...settings, name: "pyllama", supportsStructuredOutputs: true }),
}[process.env.PROVIDER]("local");

const calls = [];
const tools = {
  tide: tool({
    inputSchema: z.object({ port: z.string(), note: z.string() }),
    execute: async (input) => calls.push(input) && "At six.",
  }),
  invite: tool({ inputSchema: z.object({ to: z.email() }) }),
};
const question = { model, prompt: "When is high tide?", maxRetries: 0 };
const loop = { ...question, tools, stopWhen: stepCountIs(3) };
const texts = [(await generateText(loop)).text, await streamText(loop).text];
const schema = z.object({ hour: z.int(), place: z.string() });
const { output } = await generateText({ ...question, output: Output.object({ schema }) });
console.log(JSON.stringify({ calls, texts, output }));
