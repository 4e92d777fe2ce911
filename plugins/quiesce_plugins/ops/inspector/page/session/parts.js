// A turn's log and its live output, as one list of parts. So a turn looks the same and stays open as it ends.
import { plural } from "../format.js";

const isSpeech = (part) => part?.kind === "text" || part?.kind === "thinking";

function retract(parts, reason) {
  const reply = parts.slice(parts.findLastIndex((part) => !isSpeech(part) || part.isOver) + 1);
  for (const part of reply) Object.assign(part, { retracted: true, isOver: true });
  parts.push({ kind: "note", tone: "bad", text: `Retracted: ${reason}` });
}

function addBlock(parts, role, block) {
  if (block.type === "tool_result") {
    const call = parts.findLast((part) => part.call?.id === block.call_id && !part.result);
    if (call) call.result = block;
    else parts.push({ kind: "call", result: block });
  } else if (block.type === "tool_call") parts.push({ kind: "call", call: block });
  else if (block.type === "image") parts.push({ kind: "image", role, block });
  else if (block.type === "text" && role === "assistant" && parts.at(-1)?.kind === "text" && !parts.at(-1).isOver)
    parts.at(-1).text += block.text;
  else if (["text", "thinking"].includes(block.type))
    parts.push({ kind: role === "user" ? "user" : block.type, text: block.text });
  else parts.push({ kind: "data", label: block.block?.type ?? block.type, value: block.block ?? block });
}

export function addMessage(parts, { role, content, aside }) {
  if (aside === "retract") return retract(parts, content.map((block) => block.text).join(" "));
  if (parts.length) parts.at(-1).isOver = true;
  for (const block of content) addBlock(parts, role, block);
}

const note = (text, tone) => ({ kind: "note", text, tone });

function forkedFrom({ session, turn, step, corrected }) {
  const corrections = corrected ? `, with ${plural(corrected.length, "result")} corrected` : "";
  return `It goes on live from here: step ${step} of turn ${turn} of ${session}${corrections}.`;
}

export function partsOfLog(log) {
  const parts = [];
  for (const { kind, data } of log) {
    if (kind === "message" && Array.isArray(data?.content)) addMessage(parts, data);
    else if (kind === "failover")
      parts.push(note(`The model “${data.model}” failed, and “${data.next}” took over: ${data.error}`, "bad"));
    else if (kind === "handoff") parts.push(note(`Handed to ${data}`));
    else if (kind === "forked" && data?.step) parts.push(note(forkedFrom(data)));
    else if (kind === "from_record")
      Object.assign(parts.findLast((part) => part.call?.id === data) ?? {}, { isFromRecord: true });
    else if (kind === "compaction") parts.push({ kind: "data", label: "compacted", value: data });
  }
  return parts;
}

const isBlock = (item) =>
  (item?.type === "text" && typeof item.text === "string") ||
  (item?.type === "image" && typeof (item.data ?? item.url) === "string");

export function partsOfEvent(event) {
  const { subject, data } = event;
  if (subject === "message" && typeof data === "string") return [{ kind: "user", text: data }];
  if (subject === "message" && Array.isArray(data) && data.length && data.every(isBlock)) {
    const parts = [];
    addMessage(parts, { role: "user", content: data });
    return parts;
  }
  return subject === "message" && data == null ? [] : [{ kind: "data", label: subject, value: data ?? null }];
}

export function addOutput(parts, { kind, data }) {
  const last = parts.at(-1);
  if (isSpeech({ kind }) && typeof data === "string") {
    if (last?.kind === kind && !last.isOver) last.text += data;
    else parts.push({ kind, text: data });
  } else if (kind === "retract") retract(parts, data);
  else if (kind === "step") Object.assign(last ?? {}, { isOver: true });
  else if (kind === "handoff") parts.push(note(`Handed to ${data}`));
  else if (kind === "joined") parts.push({ kind: "user", text: data });
  else if (data?.type === kind) addBlock(parts, "assistant", data);
  else parts.push({ kind: "data", label: kind, value: data });
}
