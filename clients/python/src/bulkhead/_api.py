"""Each operation, once for both clients: a generator that yields requests and is sent responses."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import httpx

from ._attachments import Attachment, encode
from ._models import (
    Call,
    Json,
    Page,
    Run,
    Token,
    Tool,
    Waiting,
    read_call,
    read_page,
    read_run,
    read_token,
    read_tools,
)
from ._wire import Request, read

T = TypeVar("T")
Operation: TypeAlias = Generator[Request, httpx.Response, T]

# Short enough for most proxies. A longer wait takes several requests.
LONGEST_POLL_S = 30


def run(
    goal: str,
    *,
    attachments: Sequence[Attachment] = (),
    output_schema: Mapping[str, object] | None = None,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    plan: Mapping[str, object] | None = None,
    context: Mapping[str, str | float | bool] | None = None,
    credentials: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    traceparent: str | None = None,
) -> Operation[Run]:
    """Runs the server's own agent until it stops. Look at `stop_reason`: no stop is an error.

    `attachments` are PNG, JPEG, GIF, WebP or PDF files, each as its bytes or as a path that is read
    here. With `output_schema`, a JSON Schema, the answer must fit it, and is parsed as `output`.

    `plan` is what the verdict `planned` holds its writes to. With none, the server's model makes
    one. `context` has values for `bind` and the instructions, and `credentials` has the user's own
    tokens, for `bearer_run`. A user's token can give none of these three.
    """
    body = _origin(tenant, user, thread, task, labels) | _brief(goal, plan)
    body |= {"context": _entries(context), "credentials": _entries(credentials)}
    body |= {"attachments": encode(attachments), "outputSchema": _object(output_schema)}
    headers = _headers(idempotency_key, traceparent)
    return _ask(Request("POST", "/v1/runs", body, headers=headers), read_run)


def start(
    goal: str,
    *,
    attachments: Sequence[Attachment] = (),
    output_schema: Mapping[str, object] | None = None,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    plan: Mapping[str, object] | None = None,
    context: Mapping[str, str | float | bool] | None = None,
    credentials: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    traceparent: str | None = None,
) -> Operation[str]:
    """As `run`, but returns the run's id as soon as the run is stored."""
    body = _origin(tenant, user, thread, task, labels) | _brief(goal, plan)
    body |= {"context": _entries(context), "credentials": _entries(credentials)}
    body |= {"attachments": encode(attachments), "outputSchema": _object(output_schema)}
    headers = _headers(idempotency_key, traceparent) | {"Prefer": "respond-async"}
    return _ask(Request("POST", "/v1/runs", body, headers=headers), lambda run: str(run["runId"]))


def stream(
    goal: str,
    *,
    attachments: Sequence[Attachment] = (),
    output_schema: Mapping[str, object] | None = None,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    plan: Mapping[str, object] | None = None,
    context: Mapping[str, str | float | bool] | None = None,
    credentials: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    traceparent: str | None = None,
) -> Request:
    """As `run`, but yields `Started`, each `Text`, `Drop` and `Event`, and then `Done`.

    Nothing is sent until you iterate. Leaving the loop does not stop the run.
    """
    body = _origin(tenant, user, thread, task, labels) | _brief(goal, plan)
    body |= {"context": _entries(context), "credentials": _entries(credentials)}
    body |= {"attachments": encode(attachments), "outputSchema": _object(output_schema)}
    headers = _headers(idempotency_key, traceparent) | {"Accept": "text/event-stream"}
    return Request("POST", "/v1/runs", body, headers=headers)


def follow(run_id: str, *, after: int | None = None) -> Request:
    """Yields each `Event` of a run whose `seq` is past `after`, and `Done` at its next stop."""
    headers = {
        "Accept": "text/event-stream",
        "Last-Event-ID": None if after is None else str(after),
    }
    return Request("GET", f"/v1/runs/{_segment(run_id)}/events", headers=headers)


def get_run(run_id: str) -> Operation[Run]:
    """The run as it stands."""
    return _ask(Request("GET", f"/v1/runs/{_segment(run_id)}"), read_run)


def runs(
    *,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    tool: str | None = None,
    labels: Mapping[str, str] | None = None,
    stop_reason: str | None = None,
    waiting: bool = False,
    since: str | None = None,
    until: str | None = None,
    limit: int | None = None,
    before: str | None = None,
) -> Operation[Page]:
    """One page of runs, masked. `since` and `until` are dates, or ages such as `2 days`."""
    query = {
        "tenant": tenant,
        "user": user,
        "thread": thread,
        "tool": tool,
        "label": [f"{name}={value}" for name, value in (labels or {}).items()],
        "stopReason": stop_reason,
        "waiting": waiting or None,
        "since": since,
        "until": until,
        "limit": limit,
        "before": before,
    }
    return _ask(Request("GET", "/v1/runs", query=query), read_page)


def waiting(
    *,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    tool: str | None = None,
) -> Operation[list[Waiting]]:
    """Every held call, question and write in doubt of the runs that match, the newest first."""
    found: list[Waiting] = []
    before = None
    while True:
        page = yield from runs(
            tenant=tenant, user=user, thread=thread, tool=tool, waiting=True, before=before
        )
        found += (item for run in page.runs for item in run.waiting)
        if (before := page.next) is None:
            return found


def tools() -> Operation[list[Tool]]:
    """The tools that this token may call, without their bound arguments."""
    return _ask(Request("GET", "/v1/tools"), read_tools)


def call(
    tool: str,
    arguments: Mapping[str, object] | None = None,
    *,
    tenant: str | None = None,
    user: str | None = None,
    thread: str | None = None,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    goal: str | None = None,
    plan: Mapping[str, object] | None = None,
    context: Mapping[str, str | float | bool] | None = None,
    credentials: Mapping[str, str] | None = None,
    idempotency_key: str | None = None,
    traceparent: str | None = None,
    wait: float = 0,
) -> Operation[Call]:
    """Calls a tool. Look at `status`: a call that fails or is refused raises nothing.

    If the call is pending, this waits up to `wait` seconds for its outcome. With the same
    `idempotency_key` again, it gives the first call as that stands now.

    `goal` is what the user asked for, in their own words. The verdict `planned` goes by that, or
    by `plan`. A user's token can give neither, and takes them from `create_token`. The same goes
    for `context` and `credentials`, which are as in `run`.
    """
    path = f"/v1/tools/{_segment(tool)}/calls"
    body = _origin(tenant, user, thread, task, labels) | _brief(goal, plan)
    body |= {"context": _entries(context), "credentials": _entries(credentials)}
    body["arguments"] = dict(arguments or {})
    headers = _headers(idempotency_key, traceparent)
    made = yield from _ask(Request("POST", path, body, headers=headers), read_call)
    if made.pending and wait > 0:
        return (yield from get_call(made.run_id, wait=wait))
    return made


def get_call(run_id: str, *, wait: float = 0) -> Operation[Call]:
    """The call once it has an outcome, or as it stands after `wait` seconds.

    `wait` is rounded up to whole seconds, and may be `math.inf`.
    """
    path = f"/v1/calls/{_segment(run_id)}"
    while True:
        poll = math.ceil(min(max(wait, 0), LONGEST_POLL_S))
        headers = {"Prefer": f"wait={poll}" if poll else None}
        found = yield from _ask(Request("GET", path, headers=headers, wait=poll), read_call)
        wait -= poll
        if not found.pending or wait <= 0:
            return found


def create_token(
    user: str,
    *,
    tenant: str | None = None,
    thread: str | None = None,
    tools: Sequence[str] | None = None,
    expires_in: int | None = None,
    goal: str | None = None,
    plan: Mapping[str, object] | None = None,
    context: Mapping[str, str | float | bool] | None = None,
    credentials: Mapping[str, str] | None = None,
) -> Operation[Token]:
    """Makes a token that acts only as this user, and can approve nothing.

    `thread` and `tools` narrow it further. `expires_in` is in seconds.

    `goal` is what the user asked for, in their own words. The verdict `planned` goes by that, or
    by `plan`. The plan's entries are used up once, so make a token for each request of the user's.

    `context` and `credentials` are as in `run`, and go to all that is done with the token.
    """
    body = {
        "tenant": tenant,
        "user": user,
        "thread": thread,
        "tools": tools,
        "expiresIn": expires_in,
        **_brief(goal, plan),
        "context": _entries(context),
        "credentials": _entries(credentials),
    }
    return _ask(Request("POST", "/v1/tokens", body), read_token)


def approve(
    run_id: str,
    call_id: str | None = None,
    *,
    hold: int | None = None,
    arguments: Mapping[str, object] | None = None,
    accept_changes: bool = False,
    by: str | None = None,
    reason: str | None = None,
    credentials: Mapping[str, str] | None = None,
) -> Operation[Run]:
    """Lets a held call run, and returns the run at its next stop.

    Args:
        hold: The `Waiting.hold` that the approver saw. If the call has been held again since, for
            a new reason, the approval fails with 409.
        arguments: New values for arguments that are `editable`.
        accept_changes: Approves the call although its tool has changed since it was held.
        credentials: Fresh ones, which replace the run's of the same names. `deny`, `answer`,
            `resolve` and `resume` take them too.
    """
    return _decide(
        run_id,
        "approve",
        callId=call_id,
        hold=hold,
        arguments=_object(arguments),
        acceptChanges=accept_changes or None,
        by=by,
        reason=reason,
        credentials=_entries(credentials),
    )


def deny(
    run_id: str,
    call_id: str | None = None,
    *,
    by: str | None = None,
    reason: str | None = None,
    credentials: Mapping[str, str] | None = None,
) -> Operation[Run]:
    """Turns a held call down. The agent is told the reason."""
    return _decide(
        run_id, "deny", callId=call_id, by=by, reason=reason, credentials=_entries(credentials)
    )


def answer(
    run_id: str,
    call_id: str | None = None,
    *,
    text: str,
    by: str | None = None,
    credentials: Mapping[str, str] | None = None,
) -> Operation[Run]:
    """Answers the agent's question."""
    return _decide(
        run_id, "answer", callId=call_id, text=text, by=by, credentials=_entries(credentials)
    )


def resolve(
    run_id: str,
    call_id: str | None = None,
    *,
    happened: bool,
    by: str | None = None,
    reason: str | None = None,
    credentials: Mapping[str, str] | None = None,
) -> Operation[Run]:
    """Says whether a write in doubt took effect."""
    return _decide(
        run_id,
        "resolve",
        callId=call_id,
        happened=happened,
        by=by,
        reason=reason,
        credentials=_entries(credentials),
    )


def cancel(run_id: str, *, by: str | None = None, reason: str | None = None) -> Operation[Run]:
    """Ends a run for good. Its held calls never run."""
    return _decide(run_id, "cancel", by=by, reason=reason)


def resume(
    run_id: str, *, by: str | None = None, credentials: Mapping[str, str] | None = None
) -> Operation[Run]:
    """Goes on with a run that was interrupted, whose model was down, or whose call has expired."""
    return _decide(run_id, "resume", by=by, credentials=_entries(credentials))


def _ask(request: Request, reader: Callable[[Json], T]) -> Operation[T]:
    return read((yield request), reader)


def _decide(run_id: str, verb: str, **body: object) -> Operation[Run]:
    return _ask(Request("POST", f"/v1/runs/{_segment(run_id)}/{verb}", body), read_run)


def _origin(
    tenant: str | None,
    user: str | None,
    thread: str | None,
    task: str | None,
    labels: Mapping[str, str] | None,
) -> Json:
    labels = _entries(labels)
    return {"tenant": tenant, "user": user, "thread": thread, "task": task, "labels": labels}


def _entries(entries: Mapping[str, T] | None) -> dict[str, T] | None:
    return dict(entries) if entries else None


def _object(entries: Mapping[str, object] | None) -> Json | None:
    """Unlike `_entries`, this keeps an empty one."""
    return None if entries is None else dict(entries)


def _brief(goal: str | None, plan: Mapping[str, object] | None) -> Json:
    return {"goal": goal, "plan": _object(plan)}


def _headers(idempotency_key: str | None, traceparent: str | None) -> dict[str, str | None]:
    return {"Idempotency-Key": idempotency_key, "traceparent": traceparent}


def _segment(name: str) -> str:
    # Quoting can't keep these from leading to another route.
    if name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not a tool's name or a run's id")
    return quote(name, safe="")
