// One chat: its messages, and the box to write in.

import { useEffect, useLayoutEffect, useRef, useState } from "react";
import { Message, TextBox } from "./message";
import { API, signedIn, useKept } from "./session";
import { type ClientTool, type StoredMessage, useStoredChat } from "./use-stored-chat";

export type ChatHandle = ReturnType<typeof useStoredChat>;

const TOOLS: Record<string, ClientTool> = {
  set_theme: {
    description: "Make the customer's page dark or light.",
    parameters: { type: "object", properties: { theme: { enum: ["dark", "light"] } }, required: ["theme"] },
    execute: ({ theme }) => {
      if (theme !== "dark" && theme !== "light") throw new Error("the theme must be dark or light");
      document.documentElement.style.colorScheme = theme;
      return `The page is ${theme} now.`;
    },
  },
};

export function Conversation({ user, id, onChange }: { user: string; id: string; onChange: () => void }) {
  const chat = useStoredChat({ api: API, agent: "support", id, user, headers: signedIn(user), tools: TOOLS });
  const { messages, error, status } = chat;
  const answers = messages.filter((each) => each.role === "assistant");
  const isUnderWay = answers.some((each) => ["queued", "running", "waiting"].includes(each.metadata!.status));
  useEffect(onChange, [answers.at(-1)?.id, Boolean(error)]);

  // The edit is kept here, since another tab may drop the message that it is of.
  const [keptEdit, keepEdit] = useKept(`edit ${user} ${id}`);
  const edit: Edit | null = keptEdit ? JSON.parse(keptEdit) : null;
  const setEdit = (next: Edit | null) => keepEdit(next ? JSON.stringify(next) : "");
  const editor = edit && <Editor key="editor" chat={chat} edit={edit} setEdit={setEdit} />;
  const shown = messages.map((message) => {
    const onEdit = edit ? undefined : () => setEdit({ id: message.id, text: textOf(message) });
    if (message.id === edit?.id) return editor;
    return <Message key={message.id} message={message} chat={chat} user={user} onEdit={onEdit} />;
  });
  if (editor && !shown.includes(editor)) shown.push(editor);

  // It follows the end only while the reader is there.
  const scroller = useRef<HTMLDivElement>(null);
  const isAtEnd = useRef(true);
  const lastTop = useRef(0);
  const noteScroll = () => {
    const { scrollHeight, scrollTop, clientHeight } = scroller.current!;
    if (scrollHeight - scrollTop - clientHeight < 40) isAtEnd.current = true;
    else if (scrollTop < lastTop.current) isAtEnd.current = false;
    lastTop.current = scrollTop;
  };
  useLayoutEffect(() => {
    noteScroll();
    if (isAtEnd.current) scroller.current!.scrollTop = scroller.current!.scrollHeight;
    lastTop.current = scroller.current!.scrollTop;
  }, [messages, error]);

  const isShownBesideAMessage = messages.some((each) => each.metadata?.error === error?.message);
  return (
    <main data-status={status}>
      <div className="messages" role="log" ref={scroller} onScroll={noteScroll}>
        {!messages.length && status === "ready" && (
          <p className="hint">Try “Where is order 7?”, “Refund order 7”, “What are your terms?” or “Make it dark”.</p>
        )}
        {shown}
      </div>
      {error && !isShownBesideAMessage && (
        <p className="problem" role="alert">
          {error instanceof TypeError ? "No connection. Trying again…" : error.message}
        </p>
      )}
      <Composer chat={chat} user={user} isUnderWay={isUnderWay} onSend={() => (isAtEnd.current = true)} />
    </main>
  );
}

type Edit = { id: string; text: string };

function Editor({ chat, edit, setEdit }: { chat: ChatHandle; edit: Edit; setEdit: (edit: Edit | null) => void }) {
  const save = (event: { preventDefault(): void }) => {
    event.preventDefault();
    const files = chat.messages.find((each) => each.id === edit.id)?.parts.filter((part) => part.type === "file");
    void chat.sendMessage({ messageId: edit.id, text: edit.text, files });
    setEdit(null);
  };
  return (
    <form className="message editing" onSubmit={save}>
      <TextBox label="Edited message" value={edit.text} onChange={(text) => setEdit({ ...edit, text })} />
      <button type="button" onClick={() => setEdit(null)}>Cancel</button>
      <button className="primary">Save</button>
    </form>
  );
}

function textOf(message: StoredMessage): string {
  return message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
}

type ComposerProps = { chat: ChatHandle; user: string; isUnderWay: boolean; onSend: () => void };

function Composer({ chat, user, isUnderWay, onSend }: ComposerProps) {
  const [text, setText] = useKept(`draft ${user} ${chat.id}`);
  const [files, setFiles] = useState<File[]>([]);
  const send = (event: { preventDefault(): void }) => {
    event.preventDefault();
    if (!text.trim() && !files.length) return;
    const attached = new DataTransfer();
    for (const file of files) attached.items.add(file);
    onSend();
    setText("");
    setFiles([]);
    // From here on the hook keeps the message until it is stored. This fails only if a file cannot be read.
    chat.sendMessage({ text, files: attached.files }).catch((error) => {
      setText(text);
      alert(error.message);
    });
  };
  return (
    <form className="composer" onSubmit={send}>
      {files.length > 0 && (
        <p className="note">
          {files.map((file) => file.name).join(", ")}
          <button type="button" className="quiet" onClick={() => setFiles([])}>Remove</button>
        </p>
      )}
      <TextBox label="Message" value={text} onChange={setText} />
      <label className="button">
        Attach
        <input type="file" multiple aria-label="Attachment" onChange={(event) => {
          setFiles([...files, ...event.target.files!]);
          event.target.value = "";
        }} />
      </label>
      {isUnderWay && <button type="button" onClick={chat.stop}>Stop</button>}
      <button className="primary">Send</button>
    </form>
  );
}
