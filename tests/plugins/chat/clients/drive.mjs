// The real clients, driven by lines of JSON: [number, client, method, ...arguments]. Each is answered by [number, value].

import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { CopilotKitCore } from "@copilotkit/core";
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses, validateUIMessages } from "ai";
import { z } from "zod";

const pause = () => new Promise((resolve) => setTimeout(resolve, 5));
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {}; // a run that fails says so in its result

class Client {
  constructor(base, agent, chat, headers) {
    Object.assign(this, { base, agent, chat, headers, errors: [], tools: [], asked: [] });
    this.fetch = (url, options) => fetch(this.base + url, options);
  }
  moveTo(base) {
    this.base = base;
  }
  declare(name) {
    this.tools = [{ name, description: "Runs here.", parameters: { type: "object", properties: {} } }];
  }
  async stored() {
    return (await this.fetch(`/conversations/${this.chat}/messages?format=${this.format}`, { headers: this.headers })).json();
  }
  async shows(text) {
    while (!JSON.stringify(this.messages()).includes(text)) await pause();
  }
  state() {
    return { messages: this.messages(), errors: this.errors.splice(0), asked: this.asked, warnings: warnings.splice(0) };
  }
}

// What useChat wraps, with a plain object for React's state.
class Chat extends AbstractChat {}

class AiSdk extends Client {
  format = "ai-sdk";
  open(messages = []) {
    const state = {
      status: "ready",
      messages,
      snapshot: (value) => structuredClone(value),
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.map((old, n) => (n === at ? structuredClone(message) : old))),
    };
    const body = () => ({ tools: Object.fromEntries(this.tools.map((tool) => [tool.name, tool])) });
    this.client = new Chat({
      id: this.chat,
      state,
      transport: new DefaultChatTransport({ api: `/ai-sdk/${this.agent}`, headers: this.headers, fetch: this.fetch, body }),
      sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
      onError: (error) => this.errors.push(error.message),
      onToolCall: ({ toolCall }) => this.asked.push(toolCall.toolCallId),
      onFinish: () => this.finished?.(),
    });
  }
  messages() {
    return this.client.messages;
  }
  async reload() {
    this.open(await validateUIMessages({ messages: await this.stored() }));
    await this.resume();
  }
  send(text, file) {
    const files = file && [{ type: "file", mediaType: file.type, filename: file.name, url: `data:${file.type};base64,${file.data}` }];
    return this.client.sendMessage({ text, files });
  }
  resume() {
    return this.client.resumeStream();
  }
  edit(at, text) {
    return this.client.sendMessage({ text, messageId: this.messages().filter((each) => each.role === "user").at(at).id });
  }
  regenerate() {
    return this.client.regenerate();
  }
  stop() {
    return this.client.stop();
  }
  async give(output) {
    for (const toolCallId of this.asked.splice(0)) await this.client.addToolOutput({ toolCallId, output });
    await this.client.sendMessage();
  }
  async answer(approved, reason) {
    const finished = new Promise((resolve) => (this.finished = resolve));
    for (const part of this.messages().flatMap((each) => each.parts))
      if (part.state === "approval-requested") await this.client.addToolApprovalResponse({ id: part.approval.id, approved, reason });
    await finished;
  }
}

class AgUi extends Client {
  format = "ag-ui";
  open() {
    this.client = new HttpAgent({ url: `/ag-ui/${this.agent}`, threadId: this.chat, headers: this.headers, fetch: this.fetch });
  }
  messages() {
    return this.client.messages;
  }
  reload() {
    this.open();
    return this.resume();
  }
  async resume(parameters) {
    const onRunErrorEvent = ({ event }) => void this.errors.push(event.message);
    const onRunFinishedEvent = ({ event }) => void (this.asked = event.outcome.pendingToolCallIds ?? []);
    const subscriber = { onRunErrorEvent, onRunFinishedEvent };
    await this.client.runAgent({ tools: this.tools, ...parameters }, subscriber).catch((error) => this.errors.push(error.message));
  }
  send(text, file) {
    const source = file && { type: "data", value: file.data, mimeType: file.type };
    const content = file ? [{ type: "image", source, metadata: { filename: file.name } }, { type: "text", text }] : text;
    this.client.addMessage({ id: Math.random().toString(36).slice(2), role: "user", content });
    return this.resume();
  }
  edit(at, text, parameters) {
    const message = this.messages().filter((each) => each.role === "user").at(at);
    this.client.setMessages([...this.messages().slice(0, this.messages().indexOf(message)), { ...message, content: text ?? message.content }]);
    return this.resume(parameters);
  }
  regenerate() {
    return this.edit(-1, undefined, { forwardedProps: { regenerate: true } });
  }
  stop() {
    this.client.abortRun();
  }
  give(content) {
    for (const toolCallId of this.asked) this.client.addMessage({ id: `of ${toolCallId}`, role: "tool", toolCallId, content });
    return this.resume();
  }
  answer(approved, reason) {
    const resume = this.client.pendingInterrupts.map(({ id, reason: kind }) =>
      ({ interruptId: id, status: "resolved", payload: kind === "tool_call" ? { approved, reason } : { answer: reason } }));
    return this.resume({ resume });
  }
}

// It runs the tool "locate" by itself, and asks for suggestions after each answer.
class CopilotKit extends AgUi {
  open() {
    super.open();
    this.core = new CopilotKitCore({
      agents__unsafe_dev_only: { default: this.client },
      headers: this.headers,
      tools: [{ name: "locate", description: "Runs here.", parameters: z.object({}), handler: () => "Oslo" }],
      suggestionsConfig: [{ instructions: "Be brief." }],
    });
    this.core.subscribe({ onError: ({ error }) => this.errors.push(error.message) });
  }
  async resume(parameters) {
    await this.core.runAgent({ agent: this.client, ...parameters });
  }
  async suggestions() {
    while (this.core.getSuggestions("default").isLoading) await pause();
    return this.core.getSuggestions("default").suggestions.map((each) => each.message);
  }
}

const clients = {};
for await (const line of createInterface({ input: process.stdin })) {
  const [number, name, method, ...given] = JSON.parse(line);
  const run = async () => {
    if (method !== "new") return clients[name][method](...given);
    (clients[name] = new { "ai-sdk": AiSdk, "ag-ui": AgUi, copilotkit: CopilotKit }[given[0]](...given.slice(1))).open();
  };
  run().then((value) => [number, value ?? null], (error) => [number, null, error.stack]).then((answer) => console.log(JSON.stringify(answer)));
}
process.exit();
