// The AI SDK's useChat, kept equal to a conversation that quiesce stores. `quiesce new chat-hook` wrote this file.
//
// What is shown is the server's messages, and after them the outbox: what the user has said and the server has not
// yet confirmed. No action changes the messages itself. It is posted, and its outcome comes back with the next sync.

import { Chat, type UIMessage, useChat } from "@ai-sdk/react";
import { useEffect, useMemo } from "react";

export type Metadata = {
  /** A user's message has "sending" or "unsent" until it is stored, and then no metadata. */
  status: "sending" | "unsent" | "queued" | "running" | "waiting" | "committed" | "failed" | "cancelled";
  agent?: string;
  error?: string;
  output?: unknown;
};
export type StoredMessage = UIMessage<Metadata>;

export type ClientTool = {
  description: string;
  /** The JSON Schema of an object. */
  parameters?: object;
  /** Runs at most once for a call, in the tab that asked. Without it, give the result with `addToolOutput`. */
  execute?: (input: any) => unknown;
};

export type StoredChatOptions = {
  /** Where the app is mounted, such as "/chat". */
  api: string;
  agent: string;
  id: string;
  /** Who is signed in. It is not sent: it keeps one user's messages, sent and unsent, from the next user. */
  user: string;
  headers?: HeadersInit | (() => HeadersInit | Promise<HeadersInit>);
  credentials?: RequestCredentials;
  tools?: Record<string, ClientTool>;
  /** Milliseconds between looks for changes, while nothing is under way and the tab is shown. By default 2000. */
  pollInterval?: number;
};

export function useStoredChat(options: StoredChatOptions) {
  const key = JSON.stringify([options.api, options.agent, options.user, options.id]);
  const chat = useMemo(() => new StoredChat(`quiesce ${key}`, options), [key]);
  useEffect(() => {
    chat.options = options;
  });
  useEffect(() => chat.open(), [chat]);
  const helpers = useChat({ chat });
  return { ...helpers, id: options.id, resend: chat.resend, discard: chat.discard };
}

type Base = Chat<StoredMessage>;
type Part = StoredMessage["parts"][number];
type ToolPart = Extract<Part, { toolCallId: string }>;
type RequestOptions = { headers?: HeadersInit; body?: object };
type Result = { state: "output-available"; output: unknown } | { state: "output-error"; errorText: string };

type SyncEvent =
  | { type: "messages"; after: string | null; messages: StoredMessage[] }
  | { type: "parts"; id: string; from: number; parts: Part[]; metadata: Metadata }
  | { type: "text"; id: string; delta: string }
  | { type: "rest"; version: string }
  | { type: "error"; errorText: string };

type Outgoing = {
  /** A "message" or a "result" counts once however often it is posted, so only those are tried again unasked. */
  kind: "message" | "result" | "edit" | "command";
  id: string;
  path: string;
  body: { message?: StoredMessage; messageId?: string; [more: string]: unknown };
  headers?: HeadersInit;
  error?: string;
  isDelivered?: boolean;
};

const LONGEST_PAUSE = 5_000;
const LONGEST_SILENCE = 45_000; // the server sends a comment every 15 seconds
const LONGEST_POST = 120_000;
const REMEMBERED = 100; // answers and calls

class StoredChat extends Chat<StoredMessage> {
  options: StoredChatOptions;
  private readonly storageKey: string;
  private stored: StoredMessage[] = [];
  private version: string | undefined;
  private isLoaded = false;
  private outbox: Outgoing[] = [];
  private askedHere: string[] = []; // the answers whose client tools this tab runs
  private started: string[] = []; // calls, also before a reload
  private handled = new Set<string>(); // calls that are running or have been answered, since the page was loaded
  private faults: { sync?: Error; post?: Error; refusal?: Error } = {};
  private clearedFailure: string | undefined;
  private life: AbortController | undefined;
  private round = new AbortController(); // one request to sync, and the pause after it
  private posting: Promise<void> = Promise.resolve();

  constructor(key: string, options: StoredChatOptions) {
    super({ id: key }); // early versions of useChat subscribe again only if the id changes
    this.storageKey = key;
    this.options = options;
    this.state.status = "submitted";
  }

  open(): () => void {
    const life = new AbortController();
    this.life = life;
    this.restore();
    this.publish();
    document.addEventListener("visibilitychange", () => document.hidden || this.round.abort(), { signal: life.signal });
    window.addEventListener("online", () => this.round.abort(), { signal: life.signal });
    void this.keepInSync(life.signal);
    void this.flush();
    return () => {
      this.life = undefined;
      life.abort();
      this.round.abort();
    };
  }

  // What the page calls

  override sendMessage: Base["sendMessage"] = async (given, options) => {
    if (!given) return this.resumeStream();
    const id = this.generateId();
    const parts = given.parts ?? [...(await fileParts(given.files)), ...textParts("text" in given && given.text)];
    const unsent = this.outbox.find((each) => each.id === given.messageId && each.error);
    const messageId = unsent?.body.messageId ?? given.messageId;
    const isEdit = this.stored.some((each) => each.id === messageId);
    if (unsent) this.discard(unsent.id);
    for (const [answer, part] of this.openCalls()) {
      const result: Result = { state: "output-error", errorText: "the user went on, and the client gave no result" };
      if (!this.handled.has(callKey(answer, part))) this.giveResult(answer, part, result);
    }
    const message = { id: isEdit ? messageId! : id, role: "user" as const, parts };
    await this.ask(isEdit ? "edit" : "message", id, { message, messageId: isEdit ? messageId : undefined }, options);
  };

  override regenerate: Base["regenerate"] = async ({ messageId, ...options } = {}) => {
    const id = messageId ?? this.messages.at(-1)?.id;
    if (this.outbox.some((each) => each.id === id && each.error)) return this.resend(id!);
    await this.ask("command", this.generateId(), { trigger: "regenerate-message", messageId: id }, options);
  };

  override stop = async () => {
    const path = `/conversations/${encodeURIComponent(this.options.id)}/cancel`;
    await this.enqueue({ kind: "command", id: this.generateId(), path, body: {} });
  };

  override addToolApprovalResponse = async (
    response: { id: string; approved: boolean; reason?: string; options?: RequestOptions },
  ) => {
    const path = `/approvals/${encodeURIComponent(response.id)}`;
    const body = { approved: response.approved, answer: response.reason };
    await this.enqueue({ kind: "command", id: this.generateId(), path, body, headers: response.options?.headers });
  };

  override addToolOutput: Base["addToolOutput"] = async ({ toolCallId, state, output, errorText }) => {
    const result: Result = state === "output-error" ? { state, errorText } : { state: "output-available", output };
    for (const [answer, part] of this.openCalls()) {
      if (part.toolCallId === toolCallId) this.giveResult(answer, part, result);
    }
    await this.posting;
  };

  override resumeStream = async () => this.round.abort();

  override clearError = () => {
    this.faults.refusal = undefined;
    this.clearedFailure = this.stored.at(-1)?.id;
    this.publish();
  };

  /** Post a message that is "unsent" again. */
  resend = async (id: string) => {
    const unsent = this.outbox.find((each) => each.id === id && each.error);
    if (!unsent) return;
    this.discard(id);
    await this.enqueue({ ...unsent, error: undefined });
  };

  /** Give up a message that is "sending" or "unsent". If the server has got it after all, it comes back. */
  discard = (id: string) => {
    this.outbox = this.outbox.filter((each) => each.id !== id);
    this.faults.refusal = undefined;
    this.save();
    this.publish();
  };

  // The outbox

  private ask(kind: Outgoing["kind"], id: string, body: Outgoing["body"], options?: RequestOptions) {
    const { agent, id: chat, tools } = this.options;
    const whole = { ...options?.body, ...body, id: chat, tools: kind === "result" ? undefined : tools, stream: false };
    return this.enqueue({ kind, id, path: `/ai-sdk/${encodeURIComponent(agent)}`, body: whole, headers: options?.headers });
  }

  private enqueue(outgoing: Outgoing): Promise<void> {
    this.outbox.push(outgoing);
    if (outgoing.kind !== "result") this.faults.refusal = undefined;
    this.save();
    this.publish();
    return this.flush();
  }

  /** One at a time, so that they arrive in order. It stops with the page: the next user's sign-in must not carry them. */
  private flush(): Promise<void> {
    this.posting = this.posting.then(async () => {
      let failures = 0;
      while (this.life) {
        const next = this.outbox.find((each) => !each.error && !each.isDelivered);
        if (!next) break;
        const isSettled = await this.post(next);
        this.save();
        this.publish();
        failures = isSettled ? 0 : failures + 1;
        if (failures) await pause(backoff(failures), this.life?.signal);
      }
      this.faults.post = undefined;
      this.publish();
    });
    return this.posting;
  }

  /** False if it is to be posted again. */
  private async post(outgoing: Outgoing): Promise<boolean> {
    try {
      const init = { method: "POST", body: JSON.stringify(outgoing.body), signal: AbortSignal.timeout(LONGEST_POST) };
      const response = await this.request(outgoing.path, init, outgoing.headers);
      const answer: string | undefined = response.status === 202 ? (await response.json()).answer : undefined;
      if (answer && outgoing.kind !== "result") this.askedHere = [...this.askedHere, answer].slice(-REMEMBERED);
      outgoing.isDelivered = true;
    } catch (thrown) {
      const error = asError(thrown);
      const status = error instanceof Refusal ? error.status : 0;
      const mayPass = status === 0 || status === 408 || status === 429 || status >= 500;
      if (mayPass && (outgoing.kind === "message" || outgoing.kind === "result")) {
        this.faults.post = error;
        return false;
      }
      const [result] = outgoing.kind === "result" ? (outgoing.body.message!.parts as ToolPart[]) : [];
      if (status === 413 && result?.state === "output-available") {
        Object.assign(result, { state: "output-error", output: undefined, errorText: "the result is too large" });
        return false;
      }
      const isOvertaken = status === 404 && !isTyped(outgoing) && !outgoing.body.trigger; // as by another tab's answer
      if (!isOvertaken) this.faults.refusal = error;
      outgoing.error = error.message;
      this.outbox = this.outbox.filter((each) => each !== outgoing || isTyped(each));
    }
    this.faults.post = undefined;
    this.round.abort();
    return true;
  }

  private save() {
    if (!this.life) return; // a later chat with this key has taken over
    const kept = this.outbox.filter((each) => each.kind !== "command" && !each.isDelivered);
    const outbox = kept.map((each) => ({ ...each, headers: undefined }));
    for (const each of [outbox, outbox.map(withoutFiles)]) {
      try {
        const saved = { outbox: each, askedHere: this.askedHere, started: this.started };
        return sessionStorage.setItem(this.storageKey, JSON.stringify(saved));
      } catch {
        // The storage is full or forbidden. All is still in memory.
      }
    }
  }

  private restore() {
    if (this.outbox.length) return; // React opens a chat twice in its strict mode
    try {
      const saved = JSON.parse(sessionStorage.getItem(this.storageKey) ?? "{}");
      this.askedHere = saved.askedHere ?? [];
      this.started = saved.started ?? [];
      this.outbox = saved.outbox ?? [];
    } catch {
      return;
    }
    for (const each of this.outbox) {
      if (each.kind === "edit") each.error ??= "The page was closed before this edit was confirmed.";
    }
  }

  // Tools that run here

  private openCalls(): [StoredMessage, ToolPart][] {
    return this.stored.filter(isUnfinished).flatMap((answer) =>
      answer.parts.filter(waitsForClient).map((part): [StoredMessage, ToolPart] => [answer, part]));
  }

  private runTools() {
    for (const [answer, part] of this.openCalls()) {
      const key = callKey(answer, part);
      const execute = this.options.tools?.[part.type.slice("tool-".length)]?.execute;
      const isDue = answer.metadata?.status === "waiting" && this.askedHere.includes(answer.id);
      if (!execute || !isDue || this.handled.has(key) || this.outbox.some((each) => each.id === key)) continue;
      this.handled.add(key);
      const wasInterrupted = this.started.includes(key);
      this.started = [...this.started, key].slice(-REMEMBERED);
      this.save();
      const run = async () => {
        if (wasInterrupted) throw new Error("the page was closed while this ran, so its outcome is unknown");
        return JSON.parse(JSON.stringify(await execute(part.input)) ?? "null");
      };
      run().then(
        (output) => this.giveResult(answer, part, { state: "output-available", output }),
        (error) => this.giveResult(answer, part, { state: "output-error", errorText: asError(error).message }),
      );
    }
  }

  private giveResult(answer: StoredMessage, { type, toolCallId }: ToolPart, result: Result) {
    const key = callKey(answer, { toolCallId });
    const message = { id: answer.id, role: "assistant", parts: [{ type, toolCallId, ...result }] } as StoredMessage;
    this.handled.add(key);
    void this.ask("result", key, { message });
  }

  // Syncing

  private async keepInSync(life: AbortSignal) {
    let failures = 0;
    while (!life.aborted) {
      const round = new AbortController();
      this.round = round;
      try {
        await this.sync(round);
        failures = 0;
      } catch (error) {
        if (round.signal.aborted) continue;
        failures += 1;
        this.faults.sync = asError(error);
        this.publish();
      }
      await pause(failures ? backoff(failures) : (this.options.pollInterval ?? 2000), round.signal);
      while (document.hidden && !failures && !round.signal.aborted && !this.stored.some(isUnfinished)) {
        await pause(LONGEST_PAUSE, round.signal);
      }
    }
  }

  private async sync(round: AbortController) {
    const query = new URLSearchParams();
    const after = lastFinal(this.stored);
    if (after) query.set("after", after);
    if (this.version) query.set("version", this.version);
    const delivered = this.outbox.filter((each) => each.isDelivered); // so the reply has their outcome
    const confirm = () => {
      this.outbox = this.outbox.filter((each) => !delivered.includes(each));
      this.faults.sync = undefined;
      this.isLoaded = true;
      this.publish();
    };
    let silence = setTimeout(() => round.abort(), LONGEST_SILENCE);
    try {
      const path = `/ai-sdk/${encodeURIComponent(this.options.agent)}/${encodeURIComponent(this.options.id)}/sync`;
      const response = await this.request(`${path}?${query}`, { signal: round.signal });
      round.signal.throwIfAborted();
      if (response.status === 204) return confirm();
      this.version = undefined;
      for await (const events of eventsOf(response)) {
        round.signal.throwIfAborted();
        clearTimeout(silence);
        silence = setTimeout(() => round.abort(), LONGEST_SILENCE);
        for (const event of events) this.apply(event);
        if (events.length) confirm();
      }
      if (!this.version) throw new Error("The connection was lost.");
    } finally {
      clearTimeout(silence);
    }
  }

  private apply(event: SyncEvent) {
    if (event.type === "error") throw new Error(event.errorText);
    if (event.type === "rest") this.version = event.version;
    else if (event.type === "messages") this.stored = replacedAfter(this.stored, event.after, event.messages);
    else this.stored = this.stored.map((each) => (each.id === event.id ? grown(each, event) : each));
  }

  private async request(path: string, init: RequestInit, more?: HeadersInit): Promise<Response> {
    const { api, headers: given, credentials } = this.options;
    const headers = new Headers(typeof given === "function" ? await given() : given);
    new Headers(more).forEach((value, name) => headers.set(name, value));
    if (init.body) headers.set("content-type", "application/json");
    const response = await fetch(api.replace(/\/$/, "") + path, { ...init, headers, credentials, cache: "no-store" });
    if (response.ok) return response;
    const said = await response.json().catch(() => null);
    throw new Refusal(said?.error ?? `The server answered ${response.status}.`, response.status);
  }

  // What useChat shows

  private publish() {
    if (!this.life) return;
    const messages = withOutbox(this.stored, this.outbox);
    const isSame = messages.length === this.messages.length && messages.every((each, at) => each === this.messages[at]);
    if (!isSame) this.messages = messages;
    const error = this.faults.post ?? this.faults.sync ?? this.faults.refusal ?? this.failure();
    if (error?.message !== this.error?.message) this.state.error = error;
    const status = error ? "error" : this.activity();
    if (status !== this.status) this.state.status = status;
    this.runTools();
  }

  private failure(): Error | undefined {
    const last = this.messages.at(-1);
    const hasFailed = last?.metadata?.status === "failed" && last.id !== this.clearedFailure;
    return hasFailed ? new Error(last.metadata?.error) : undefined;
  }

  private activity(): "submitted" | "streaming" | "ready" {
    const answer = this.stored.find(isUnfinished);
    const needsUser = (part: Part) =>
      "toolCallId" in part &&
      (part.state === "approval-requested" || (waitsForClient(part) && !this.handled.has(callKey(answer!, part))));
    if (answer && !answer.parts.some(needsUser)) return answer.parts.length ? "streaming" : "submitted";
    return this.isLoaded && this.outbox.every((each) => each.error) ? "ready" : "submitted";
  }
}

class Refusal extends Error {
  readonly status: number;

  constructor(message: string, status: number) {
    super(message);
    this.status = status;
  }
}

function isTyped(outgoing: Outgoing): boolean {
  return outgoing.kind === "message" || outgoing.kind === "edit";
}

function isUnfinished(message: StoredMessage): boolean {
  return ["queued", "running", "waiting"].includes(message.metadata?.status ?? "");
}

function waitsForClient(part: Part): part is ToolPart {
  return "toolCallId" in part && part.state === "input-available" && part.providerExecuted === false;
}

function callKey(answer: StoredMessage, part: { toolCallId: string }): string {
  return `${answer.id} ${part.toolCallId}`;
}

/** The server need not send again what comes before this answer. */
function lastFinal(stored: StoredMessage[]): string | undefined {
  const end = stored.findIndex(isUnfinished);
  const ended = end < 0 ? stored : stored.slice(0, end);
  return ended.filter((each) => each.metadata?.status === "committed").at(-1)?.id;
}

function replacedAfter(stored: StoredMessage[], after: string | null, tail: StoredMessage[]): StoredMessage[] {
  const isRunning = (message: StoredMessage) => message.metadata?.status === "running";
  const ids = new Set(tail.map((each) => each.id));
  const head = stored.slice(0, stored.findIndex((each) => each.id === after) + 1).filter((each) => !ids.has(each.id));
  // The store lacks a running answer's latest words. They follow, so until then the page keeps those that it has.
  const running = stored.find(isRunning);
  return [...head, ...tail.map((each) => (isRunning(each) && running?.id === each.id ? running : each))];
}

function grown(answer: StoredMessage, event: Extract<SyncEvent, { id: string }>): StoredMessage {
  if (event.type === "parts") {
    return { ...answer, metadata: event.metadata, parts: [...answer.parts.slice(0, event.from), ...event.parts] };
  }
  const last = answer.parts.at(-1) as Extract<Part, { text: string }>;
  return { ...answer, parts: [...answer.parts.slice(0, -1), { ...last, text: last.text + event.delta }] };
}

function withOutbox(stored: StoredMessage[], outbox: Outgoing[]): StoredMessage[] {
  let messages = stored;
  for (const { id, body, error } of outbox.filter(isTyped)) {
    if (stored.some((each) => each.id === id)) continue;
    const edited = error ? -1 : messages.findIndex((each) => each.id === body.messageId);
    const metadata: Metadata = error ? { status: "unsent", error } : { status: "sending" };
    messages = [...(edited < 0 ? messages : messages.slice(0, edited)), { ...body.message!, id, metadata }];
  }
  return messages;
}

function withoutFiles(outgoing: Outgoing): Outgoing {
  const message = outgoing.body.message;
  const parts = message?.parts.filter((part) => part.type !== "file");
  if (!message || !parts || parts.length === message.parts.length) return outgoing;
  const error = "The page was closed before this was confirmed, and its files were too large to keep.";
  return { ...outgoing, error, body: { ...outgoing.body, message: { ...message, parts } } };
}

function textParts(text: string | false | undefined): Part[] {
  return text ? [{ type: "text", text }] : [];
}

async function fileParts(files: FileList | Part[] | undefined): Promise<Part[]> {
  if (!files || Array.isArray(files)) return files ?? [];
  const read = (file: File) =>
    new Promise<Part>((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve({ type: "file", mediaType: file.type, filename: file.name, url: `${reader.result}` });
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  return Promise.all(Array.from(files, read));
}

/** The events of each piece that arrives. */
async function* eventsOf(response: Response): AsyncGenerator<SyncEvent[]> {
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = piece.value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop()!;
      yield lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice("data: ".length)));
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

function asError(thrown: unknown): Error {
  return thrown instanceof Error ? thrown : new Error(String(thrown));
}

function backoff(failures: number): number {
  return Math.min(125 * 2 ** failures, LONGEST_PAUSE);
}

function pause(milliseconds: number, signal: AbortSignal | undefined): Promise<void> {
  return new Promise((resolve) => {
    if (!signal || signal.aborted) return resolve();
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, milliseconds);
    signal.addEventListener("abort", end);
  });
}
