// One message, with what can be done to it.

import { Fragment } from "react";
import type { ChatHandle } from "./conversation";
import { signedIn } from "./session";
import type { StoredMessage } from "./use-stored-chat";

type Part = StoredMessage["parts"][number];
type Props = { message: StoredMessage; chat: ChatHandle; user: string; onEdit?: () => void };

const MARKS: Record<string, string> = {
  sending: "Sending…",
  unsent: "Not sent",
  queued: "Waiting its turn",
  running: "Writing…",
  cancelled: "Stopped",
  failed: "Failed",
};
const DEEDS: Record<string, string> = {
  find_order: "Look up the order",
  refund: "Refund",
  set_theme: "Change the theme",
  transfer_to_billing: "Pass to billing",
  transfer_to_support: "Pass to support",
};
const OUTCOMES: Record<string, string> = {
  "output-available": "done",
  "output-error": "not done",
  "output-denied": "denied",
};

export function Message({ message, chat, user, onEdit }: Props) {
  const { id, role, parts, metadata } = message;
  const status = metadata?.status;
  return (
    <article className={`message ${role}`} data-id={id} data-status={status}>
      <div className="body">
        {parts.map((part, at) => <PartView key={at} part={part} chat={chat} user={user} />)}
      </div>
      <footer>
        {metadata?.agent && <span>{metadata.agent}</span>}
        {status && MARKS[status] && (
          <span className={metadata.error ? "problem" : "mark"} role={metadata.error ? "alert" : undefined}>
            {[MARKS[status], metadata.error].filter(Boolean).join(": ")}
          </span>
        )}
        {role === "user" && status !== "sending" && onEdit && <button className="quiet" onClick={onEdit}>Edit</button>}
        {role === "assistant" && (
          <button className="quiet" onClick={() => chat.regenerate({ messageId: id })}>Regenerate</button>
        )}
        {status === "unsent" && <button className="quiet" onClick={() => chat.resend(id)}>Try again</button>}
        {(status === "unsent" || status === "sending") && (
          <button className="quiet" onClick={() => chat.discard(id)}>Discard</button>
        )}
      </footer>
    </article>
  );
}

function PartView({ part, chat, user }: { part: Part; chat: ChatHandle; user: string }) {
  if (part.type === "text") return <p className="text">{part.text}</p>;
  if (part.type === "file") return <p className="note">Attached: {part.filename ?? "a file"}</p>;
  if (!("toolCallId" in part)) return null;
  const name = part.type.slice("tool-".length);
  if (part.state !== "approval-requested") {
    return <p className="note">{DEEDS[name] ?? name}: {OUTCOMES[part.state] ?? "under way"}</p>;
  }
  // The call in question may be one further down, such as a child's.
  const { id, descriptor } = part.approval as { id: string; descriptor?: unknown };
  const { tool, args } = descriptor as { tool: string; args: object };
  // A customer may not approve. In a real app, staff have a page of their own.
  const options = { headers: signedIn(`staff-for-${user}`) };
  return (
    <section className="approval" aria-label="Approval">
      <h2>{DEEDS[tool] ?? tool}: waiting for approval</h2>
      <dl>
        {fieldsOf(args).map(([label, value], at) => <Fragment key={at}><dt>{label}</dt><dd>{value}</dd></Fragment>)}
      </dl>
      <span className="note">As staff:</span>
      <button className="primary" onClick={() => chat.addToolApprovalResponse({ id, approved: true, options })}>Approve</button>
      <button onClick={() => chat.addToolApprovalResponse({ id, approved: false, options })}>Deny</button>
    </section>
  );
}

function fieldsOf(args: object): [string, string][] {
  return Object.entries(args).flatMap(([name, value]): [string, string][] => {
    if (value?.constructor === Object) return fieldsOf(value);
    return [[name.replaceAll("_", " "), typeof value === "string" ? value : JSON.stringify(value)]];
  });
}

/** Enter submits its form, and Shift+Enter begins a line. */
export function TextBox({ label, value, onChange }: { label: string; value: string; onChange: (text: string) => void }) {
  return (
    <textarea aria-label={label} placeholder={label} rows={1} autoFocus value={value}
      onChange={(event) => onChange(event.target.value)}
      onKeyDown={(event) => {
        if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
        event.preventDefault();
        event.currentTarget.form!.requestSubmit();
      }} />
  );
}
