"""What the server answers with. Fields that a newer server adds are ignored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A tool as a model should see it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Json
    side_effect: str


@dataclass(frozen=True)
class Call:
    """A tool call as it stands. It is `pending` while it is held, in doubt or going on."""

    run_id: str
    status: Literal["ok", "error", "refused", "pending"]
    content: str
    """The outcome, for a model to read. It is empty while the call is pending."""
    call_id: str | None

    @property
    def pending(self) -> bool:
        return self.status == "pending"


@dataclass(frozen=True)
class Token:
    """A token for one user. Its `repr` leaves the secret out."""

    token: str = field(repr=False)
    expires_at: datetime


@dataclass(frozen=True)
class Waiting:
    """Something that a run needs a person for."""

    run_id: str
    call_id: str
    kind: str
    """`approval`, `question` or `in_doubt`."""
    why: str | None
    tool: str | None
    arguments: Any
    question: str | None
    expires_at: datetime | None
    editable: list[str]
    totals: list[Json]
    hold: int | None
    """Pass this to `approve`, so that the approval covers only the reasons that were shown."""


@dataclass(frozen=True)
class Citation:
    """An entry that an answer cites as `[^id]`, and that the host knows was read."""

    id: str
    title: str | None
    url: str | None


@dataclass(frozen=True)
class Run:
    """A run. One from a list has no `answer` or `output`."""

    run_id: str
    stop_reason: str | None
    """Such as `success` or `blocked`, or None while the run goes on."""
    answer: str | None
    output: Any
    """The answer as parsed JSON, if the run has an output schema and succeeded. Otherwise None."""
    citations: list[Citation]
    parent_run_id: str | None
    """The run that delegated to this one. Approve, answer and cancel a tree's first run."""
    waiting: list[Waiting]
    goal: str
    tenant: str
    user: str | None
    thread: str | None
    started_at: datetime
    raw: Json = field(repr=False)
    """All that the server sent, with `events` and `usage` if the token may see them."""


@dataclass(frozen=True)
class Page:
    """Some runs, the newest first. Pass `next` as `before` to get older ones."""

    runs: list[Run]
    next: str | None


@dataclass(frozen=True)
class Started:
    """The streamed run is stored."""

    run_id: str


@dataclass(frozen=True)
class Text:
    """The next piece of the model's text. `reply` counts the model's replies."""

    reply: int
    text: str


@dataclass(frozen=True)
class Drop:
    """That reply was broken off or was wrong, so discard its `Text`."""

    reply: int


@dataclass(frozen=True)
class Event:
    """An event of the run's trace, masked."""

    seq: int
    type: str
    data: Json
    raw: Json = field(repr=False)


@dataclass(frozen=True)
class Done:
    """The streamed run has stopped. This is a stream's last item."""

    run: Run


StreamItem: TypeAlias = Started | Text | Drop | Event | Done


@dataclass(frozen=True)
class Notice:
    """A webhook's message. Its text is masked, so fetch the run before you act."""

    id: str
    """The same each time that this notice is delivered."""
    type: str
    """`waiting` or `finished`."""
    timestamp: datetime
    run_id: str
    tenant: str
    user: str | None
    thread: str | None
    stop_reason: str
    waiting: list[Waiting]
    resumable: bool


def read_time(text: str) -> datetime:
    # Python 3.10 reads no `Z`, and no fraction but one of three or six digits.
    whole, _, fraction = text.removesuffix("Z").partition(".")
    return datetime.fromisoformat(f"{whole}.{fraction[:6]:0<6}+00:00")


def read_tools(body: Json) -> list[Tool]:
    return [
        Tool(tool["name"], tool["description"], tool["parameters"], tool["sideEffect"])
        for tool in body["tools"]
    ]


def read_call(body: Json) -> Call:
    return Call(body["runId"], body["status"], body.get("content") or "", body.get("callId"))


def read_token(body: Json) -> Token:
    return Token(body["token"], read_time(body["expiresAt"]))


def read_waiting(run: Json) -> list[Waiting]:
    return [
        Waiting(
            run_id=run["runId"],
            call_id=item["callId"],
            kind=item["kind"],
            why=item.get("why"),
            tool=item.get("tool"),
            arguments=item.get("arguments"),
            question=item.get("question"),
            expires_at=read_time(item["expiresAt"]) if item.get("expiresAt") else None,
            editable=item.get("editable", []),
            totals=item.get("totals", []),
            hold=item.get("hold"),
        )
        for item in run.get("waiting", [])
    ]


def read_run(body: Json) -> Run:
    return Run(
        run_id=body["runId"],
        stop_reason=body["stopReason"],
        answer=body.get("answer"),
        output=body.get("output"),
        citations=[Citation(it["id"], it["title"], it["url"]) for it in body.get("citations", [])],
        parent_run_id=body.get("parentRunId"),
        waiting=read_waiting(body),
        goal=body["goal"],
        tenant=body["tenant"],
        user=body.get("user"),
        thread=body.get("thread"),
        started_at=read_time(body["startedAt"]),
        raw=body,
    )


def read_page(body: Json) -> Page:
    return Page([read_run(run) for run in body["runs"]], body["next"])


def read_notice(notice_id: str, body: Json) -> Notice:
    data = body["data"]
    return Notice(
        id=notice_id,
        type=body["type"],
        timestamp=read_time(body["timestamp"]),
        run_id=data["runId"],
        tenant=data["tenant"],
        user=data["user"],
        thread=data["thread"],
        stop_reason=data["stopReason"],
        waiting=read_waiting(data),
        resumable=data.get("resumable", False),
    )
