// Who is signed in, and which chat is open.

import { StrictMode, useCallback, useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { ChatList } from "./chat-list";
import { Conversation } from "./conversation";
import { CUSTOMERS, newChatId, useKept } from "./session";
import "./style.css";

function App() {
  const [user, setUser] = useKept("user", "ann");
  const change = (next: string) => {
    history.replaceState(null, "", `#${newChatId()}`);
    setUser(next);
  };
  // The key drops all that was loaded for one customer, and every request in flight, before the next is drawn.
  return <Customer key={user} user={user} onChange={change} />;
}

function Customer({ user, onChange }: { user: string; onChange: (user: string) => void }) {
  const id = useChatInAddress();
  const [isListOpen, setListOpen] = useState(false);
  const [changes, setChanges] = useState(0);
  const noteChange = useCallback(() => setChanges((count) => count + 1), []);
  useEffect(() => setListOpen(false), [id]);
  return (
    <div className={isListOpen ? "app list-open" : "app"}>
      <header>
        <button className="narrow-only" aria-expanded={isListOpen} onClick={() => setListOpen(!isListOpen)}>Chats</button>
        <h1>Support</h1>
        <select aria-label="Customer" value={user} onChange={(event) => onChange(event.target.value)}>
          {Object.entries(CUSTOMERS).map(([login, name]) => <option key={login} value={login}>{name}</option>)}
        </select>
      </header>
      <ChatList user={user} current={id} changes={changes} onPick={() => setListOpen(false)} />
      <Conversation key={id} user={user} id={id} onChange={noteChange} />
    </div>
  );
}

function useChatInAddress(): string {
  const [id, setId] = useState(chatInAddress);
  useEffect(() => {
    const read = () => setId(chatInAddress());
    addEventListener("hashchange", read);
    return () => removeEventListener("hashchange", read);
  }, []);
  return id;
}

function chatInAddress(): string {
  if (!location.hash) history.replaceState(null, "", `#${newChatId()}`);
  return new URLSearchParams(`id=${location.hash.slice(1)}`).get("id")!;
}

createRoot(document.getElementById("root")!).render(<StrictMode><App /></StrictMode>);
