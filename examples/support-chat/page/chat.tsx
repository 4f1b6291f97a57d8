import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  validateUIMessages,
  type DynamicToolUIPart,
  type SourceUrlUIPart,
  type ToolUIPart,
  type UIMessage,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

type Session = { api: string; thread: string; token: string };
type Message = UIMessage<{ runId: string; stopReason?: string | null }>;
type Call = ToolUIPart | DynamicToolUIPart;

const POLL_MS = 2000;
// The model's own marks. The sources that the host has checked follow as parts.
const MARK = / ?\[\^\w+\]/g;
const STATES: Record<Call["state"], string> = {
  "input-streaming": "Running",
  "input-available": "Running",
  "approval-requested": "Waits for approval",
  "approval-responded": "Decided",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Not allowed",
};

const bearer = (session: Session) => ({ Authorization: `Bearer ${session.token}` });

async function json<Body>(response: Response): Promise<Body> {
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function loadThread(session: Session): Promise<Message[]> {
  const url = `${session.api}/v1/threads/${encodeURIComponent(session.thread)}`;
  const response = await fetch(url, { headers: bearer(session) });
  // A thread exists from its first turn.
  if (response.status === 404) return [];
  const { messages } = await json<{ messages: unknown }>(response);
  return validateUIMessages<Message>({ messages });
}

/** A reply that waits for a person, or has gone on since one decided. */
function isOpen({ role, metadata }: Message) {
  return role === "assistant" && (!metadata?.stopReason || metadata.stopReason === "blocked");
}

function ToolCall({ call }: { call: Call }) {
  const result = call.errorText ?? call.output;
  return (
    <details className={call.state}>
      <summary>
        <code>{getToolName(call)}</code> <span>{STATES[call.state]}</span>
      </summary>
      <pre>{JSON.stringify(call.input)}</pre>
      {result != null && <pre>{typeof result === "string" ? result : JSON.stringify(result)}</pre>}
    </details>
  );
}

function Source({ source }: { source: SourceUrlUIPart }) {
  return (
    <p>
      Source: <a href={source.url}>{source.title}</a>
    </p>
  );
}

function Problem({ error }: { error: unknown }) {
  return <p role="alert">Something went wrong. Try a reload. {String(error)}</p>;
}

function Chat({ session, earlier }: { session: Session; earlier: Message[] }) {
  const { messages, setMessages, sendMessage, status, error } = useChat<Message>({
    id: session.thread,
    messages: earlier,
    resume: true,
    transport: new DefaultChatTransport({
      api: `${session.api}/v1/ui/chat`,
      headers: bearer(session),
    }),
  });
  const [draft, setDraft] = useState("");
  const [pollError, setPollError] = useState<unknown>();
  const busy = status === "submitted" || status === "streaming";
  const polls = !busy && messages.some(isOpen);
  const problem = error ?? pollError;

  // A held call ends the stream, so only the thread shows what a person decided.
  useEffect(() => {
    if (!polls) return;
    let stopped = false;
    async function poll() {
      try {
        const latest = await loadThread(session);
        // It would overwrite a message that was sent meanwhile.
        if (stopped) return;
        setMessages(latest);
        setPollError(undefined);
      } catch (failure) {
        if (!stopped) setPollError(failure);
      }
      if (!stopped) timer = setTimeout(poll, POLL_MS);
    }
    let timer = setTimeout(poll, POLL_MS);
    return () => {
      stopped = true;
      clearTimeout(timer);
    };
  }, [polls, session, setMessages]);

  return (
    <>
      <div className="scroller">
        <div role="log" aria-busy={busy}>
          {messages.length === 0 && <p className="hint">Try “Where is order A-1001?”</p>}
          {messages.map(({ id, role, parts }) => (
            <article key={id} className={role} aria-label={role === "user" ? "You" : "Support"}>
              {parts.map((part, index) => {
                if (part.type === "text") return <p key={index}>{part.text.replace(MARK, "")}</p>;
                if (part.type === "source-url") return <Source key={index} source={part} />;
                return isToolUIPart(part) && <ToolCall key={index} call={part} />;
              })}
            </article>
          ))}
          {busy && <p className="hint">Writing…</p>}
        </div>
      </div>
      {problem != null && <Problem error={problem} />}
      <form
        onSubmit={(event) => {
          event.preventDefault();
          void sendMessage({ text: draft });
          setDraft("");
        }}
      >
        <input
          aria-label="Message"
          placeholder="Ask about an order"
          value={draft}
          onChange={(event) => setDraft(event.target.value)}
        />
        <button disabled={busy || !draft.trim()}>Send</button>
      </form>
    </>
  );
}

const root = createRoot(document.getElementById("chat")!);
try {
  const session = await json<Session>(await fetch("/session", { method: "POST" }));
  root.render(<Chat session={session} earlier={await loadThread(session)} />);
} catch (error) {
  root.render(<Problem error={error} />);
}
