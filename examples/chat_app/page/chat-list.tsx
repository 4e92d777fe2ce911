// A customer's chats, a page at a time.

import { useEffect, useState } from "react";
import { newChatId, request } from "./session";

type Listed = { id: string; title: string };
type Props = { user: string; current: string; changes: number; onPick: () => void };

export function ChatList({ user, current, changes, onPick }: Props) {
  const [pages, setPages] = useState(1);
  const [edits, setEdits] = useState(0);
  const [list, setList] = useState({ chats: [] as Listed[], hasMore: false });
  const [problem, setProblem] = useState("");

  useEffect(() => {
    let isCurrent = true;
    readPages(user, pages).then(
      (found) => {
        if (!isCurrent) return;
        setList(found);
        setProblem("");
      },
      () => isCurrent && setProblem("The list could not be loaded."),
    );
    return () => void (isCurrent = false);
  }, [user, pages, changes, edits]);

  async function change(method: string, chat: Listed, body?: object): Promise<boolean> {
    try {
      await request(user, method, `/conversations/${encodeURIComponent(chat.id)}`, body);
    } catch (error) {
      setProblem((error as Error).message);
      return false;
    }
    setEdits((count) => count + 1);
    return true;
  }

  async function remove(chat: Listed) {
    if (!confirm(`Delete "${chat.title}"?`)) return;
    if ((await change("DELETE", chat)) && chat.id === current) location.hash = newChatId();
  }

  return (
    <nav aria-label="Chats">
      <button className="primary" onClick={() => (location.hash = newChatId())}>New chat</button>
      {problem && <p className="problem" role="alert">{problem}</p>}
      <ul>
        {list.chats.map((chat) => (
          <Row key={chat.id} chat={chat} isCurrent={chat.id === current} onPick={onPick}
            rename={(title) => change("PATCH", chat, { title })} remove={() => remove(chat)} />
        ))}
      </ul>
      {list.hasMore && <button onClick={() => setPages(pages + 1)}>Older chats</button>}
    </nav>
  );
}

type RowProps = {
  chat: Listed;
  isCurrent: boolean;
  onPick: () => void;
  rename: (title: string) => Promise<boolean>;
  remove: () => void;
};

function Row({ chat, isCurrent, onPick, rename, remove }: RowProps) {
  const [title, setTitle] = useState<string | null>(null);
  if (title !== null) {
    const submit = async (event: { preventDefault(): void }) => {
      event.preventDefault();
      if (await rename(title)) setTitle(null);
    };
    return (
      <li>
        <form onSubmit={submit}>
          <input aria-label="Title" autoFocus required maxLength={200} value={title}
            onChange={(event) => setTitle(event.target.value)}
            onKeyDown={(event) => event.key === "Escape" && setTitle(null)} />
          <button className="quiet">Save</button>
        </form>
      </li>
    );
  }
  return (
    <li className={isCurrent ? "current" : ""}>
      <a href={`#${encodeURIComponent(chat.id)}`} aria-current={isCurrent} onClick={onPick}>{chat.title || "Untitled"}</a>
      <button className="quiet" aria-label={`Rename ${chat.title}`} onClick={() => setTitle(chat.title)}>Rename</button>
      <button className="quiet" aria-label={`Delete ${chat.title}`} onClick={remove}>Delete</button>
    </li>
  );
}

async function readPages(user: string, pages: number) {
  const chats = new Map<string, Listed>();
  let after = "";
  for (let count = 0; count < pages; count++) {
    const page = await request(user, "GET", `/conversations?after=${encodeURIComponent(after)}`);
    for (const chat of page.conversations) chats.set(chat.id, chat);
    after = page.next;
    if (!after) break;
  }
  return { chats: [...chats.values()], hasMore: Boolean(after) };
}
