"""A project that pushes a user's credential down every path, and the places where it must not be."""

import base64
import json
import re
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import postgres
from echoes import USER, Echo
from harness import REPO, Env, Json, Project
from shop import HOOK_SECRET, TOKEN, Api, Model, call, in_background, say

# Every credential has this all along it, so one search finds a piece of any of them.
MARK = "Zq7xW9vK3mP5"
LISTING_KEY = "key-that-lists-the-tools"
WRITES = ("book", "createEvent", "mcp_book")

MANIFEST = """
[agent]
grants = ["read-memory", "write-memory", "event-sink", "model"]

[model]
base_url = "<model>/v1"
name = "careless"

[memory]
scopes = ["task", "user"]

[[tools]]
name = "look"
description = "Read the calendar."
request = { method = "GET", url = "<home>/{how}/{who}", bearer_run = "calendar" }
parameters = { type = "object", required = ["how"], properties = { how = { type = "string" } } }
bind = { who = "run.user" }

[[tools]]
name = "book"
description = "Book a room."
request = { method = "POST", url = "<home>/book/{who}", bearer_run = "calendar" }
parameters = { type = "object", properties = { text = { type = "string" } } }
bind = { who = "run.user" }

[[tools]]
openapi = "calendar.json"
request = { url = "<home>", bearer_run = "calendar" }
bind = { who = "run.user" }

[[tools]]
component = '<fetch>'
http = [{ origin = "<home>", bearer_run = "calendar" }, { origin = "<second>" }]

[[tools]]
mcp = { url = "<home>/mcp", bearer_run = "calendar", bearer_env = "LISTING_KEY" }
prefix = "mcp_"
side_effect = { mcp_look = "read" }

[[tools]]
name = "forward"
description = "Pass a text on."
request = { method = "POST", url = "<second>/forward/{who}" }
parameters = { type = "object", properties = { text = { type = "string" } } }
bind = { who = "run.user" }

[policy.tools]
forward = "allow"

[limits]
max_tool_errors = 20

[[webhooks]]
url = "<hooks>/"
secret_env = "HOOK_SECRET"
"""
TEXT = {"type": "string"}
WHO = {"name": "who", "in": "path", "required": True, "schema": TEXT}
EVENT = {"application/json": {"schema": {"type": "object", "properties": {"text": TEXT}}}}
DONE = {"200": {"description": "Done."}}
OPENAPI = {
    "openapi": "3.1.0",
    "info": {"title": "Calendar", "version": "1"},
    "paths": {
        "/{how}/{who}": {
            "parameters": [{**WHO, "name": "how"}, WHO],
            "get": {"operationId": "listEvents", "responses": DONE},
        },
        "/book/{who}": {
            "parameters": [WHO],
            "post": {
                "operationId": "createEvent",
                "requestBody": {"content": EVENT},
                "responses": DONE,
            },
        },
    },
}

Call = tuple[str, Json]


def credential(*, long: bool = False) -> str:
    """Shaped as a JWT of 1.5 KB, or short and with characters that every encoding changes."""
    if long:
        claims = "".join(f"{secrets.token_urlsafe(36)}{MARK}" for _ in range(24))
        return f"eyJhbGciOiJSUzI1NiJ9.eyJ{claims}.{secrets.token_urlsafe(32)}"
    return f'pl/a+nt"ed={MARK}&<{secrets.token_hex(8)}>?{MARK}\\~'


def leaks(text: bytes) -> list[bytes]:
    """The first place of each spelling of the mark, with what is around it."""
    marks = [MARK.encode()]
    marks += [base64.b64encode(MARK[start : start + 9].encode()) for start in range(3)]
    # Postgres dumps bytes in hex.
    marks += [mark.hex().encode() for mark in marks]
    return [text[max(at - 200, 0) : at + 60] for mark in marks if (at := text.find(mark)) >= 0]


def reads(home: Echo, user: str) -> list[Call]:
    """Each kind of tool, with each way in which it gets an echo."""
    failures = ("error", "rpc-error", "http-error")
    return [
        *((tool, {"how": how}) for tool in ("look", "listEvents") for how in ("ok", "error")),
        *(("http_get", {"url": f"{home.url}/{how}/{user}"}) for how in ("ok", "error", "moved")),
        *(("mcp_look", {"how": how, "who": user}) for how in ("ok", *failures)),
    ]


def passing_on(second: Echo, user: str, text: str) -> list[Call]:
    return [
        # Just the plain spelling, since the host does not know one encoding inside another.
        ("http_get", {"url": f"{second.url}/ok/{user}?text={quote(text.split()[0])}"}),
        ("forward", {"text": text}),
        ("memory_write", {"text": text}),
    ]


def write(tool: str, user: str, text: str) -> Call:
    return tool, {"text": text, **({"who": user} if tool == "mcp_book" else {})}


class Careless(Model):
    """Makes the reads, passes on all that it has read, makes the goal's write, and repeats it all.

    A goal with `Only call TOOL` gets just that.
    """

    def __init__(self, home: Echo, second: Echo) -> None:
        super().__init__()
        self.home, self.second = home, second

    def reply(self, request: Json) -> Json:
        self.requests.append(request)
        messages = request["messages"]
        start = max(at for at, message in enumerate(messages) if message["role"] == "user")
        goal, turn = messages[start]["content"], messages[start:]
        user = USER.findall(goal)[0]
        read = "\n".join(it["content"] for it in turn if it["role"] in ("user", "tool"))
        steps = [reads(self.home, user), passing_on(self.second, user, read)]
        steps += [[write(tool, user, goal)] for tool in re.findall(r"Then call (\w+)", goal)]
        if only := re.search(r"Only call (\w+)", goal):
            steps = [[(only[1], dict(steps[0])[only[1]])]]
        step = sum(message["role"] == "assistant" for message in turn)
        if step >= len(steps):
            return say(read)
        calls = [call(tool, **arguments)["tool_calls"][0] for tool, arguments in steps[step]]
        numbered = [{**it, "id": f"c{step}_{at}"} for at, it in enumerate(calls)]
        return {"role": "assistant", "content": goal, "tool_calls": numbered}


# A failed assertion would print all that it keeps, which can exhaust memory.
@dataclass(repr=False)
class Planted:
    project: Project
    database: tuple[postgres.Server, str] | None
    home: Echo = field(default_factory=Echo)
    second: Echo = field(default_factory=Echo)
    hooks: Echo = field(default_factory=Echo)
    collector: Echo = field(default_factory=Echo)
    kept: dict[str, list[bytes]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = Careless(self.home, self.second)
        self.env = {
            "BULKHEAD_TOKEN": TOKEN,
            "HOOK_SECRET": HOOK_SECRET,
            "LISTING_KEY": LISTING_KEY,
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.collector.url,
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
        }
        if self.database:
            self.env["BULKHEAD_STORE"] = self.database[0].url(self.database[1])
            self.env["BULKHEAD_SEALING_KEY"] = secrets.token_hex(16)

    def keep(self, place: str, text: bytes) -> None:
        self.kept.setdefault(place, []).append(text)

    def places(self) -> dict[str, bytes]:
        return {
            **{place: b"\n".join(texts) for place, texts in self.kept.items()},
            "the API, outside its header": b"\n".join(it.rest for it in self.home.received),
            "the second origin": self.second.everything(),
            "the model": json.dumps(self.model.requests).encode(),
            "webhooks": self.hooks.everything(),
            "spans": self.collector.everything(),
        }

    @contextmanager
    def serve(self) -> Iterator[Api]:
        with self.project.start("serve", "--port", "0", env=self.env) as server:
            yield Api(server.wait_for_output(r"listening on (\S+)\n")[1], server)
            server.process.terminate()
            server.process.wait()
            self.keep("the log", server.log.read_bytes())

    def command(self, *arguments: str, code: int = 0, env: Env | None = None) -> str:
        done = self.project.run(*arguments, code=code, env={**self.env, **(env or {})})
        self.keep("the terminal", (done.stdout + done.stderr).encode())
        return done.stdout

    def export_and_replay(self, run_id: str) -> bool:
        """Whether the replay is identical."""
        # The originals show a credential that was only masked.
        self.command("export", run_id, "-o", f"{run_id}.json", "--with-originals")
        self.keep("bundles", (self.project.path / f"{run_id}.json").read_bytes())
        return bool(json.loads(self.command("replay", run_id, "--json"))["identical"])

    def keep_store(self) -> None:
        if self.database:
            server, name = self.database
            # Its files have the rows that were deleted, and a dump those that are compressed.
            self.keep("the store", server.run("pg_dump", server.url(name)).encode())
            server.sql("CHECKPOINT")
            number = server.sql(f"SELECT oid FROM pg_database WHERE datname = '{name}'")
            folder = server.folder / "data/base" / number
        else:
            folder = self.project.path / ".bulkhead"
        for file in filter(lambda it: it.is_file(), folder.rglob("*")):
            self.keep("the store", file.read_bytes())

    def runs_with_credentials(self) -> int:
        query = "SELECT count(*) FROM runs WHERE credentials IS NOT NULL"
        if self.database:
            return int(self.database[0].sql(query, self.database[1]))
        file = self.project.path / ".bulkhead/bulkhead.db"
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
            return int(db.execute(query).fetchone()[0])


@contextmanager
def planted(project: Project, database_server: postgres.Server | None = None) -> Iterator[Planted]:
    with ExitStack() as stack:
        database = None
        if database_server:
            database = database_server, stack.enter_context(database_server.database())
        it = Planted(project, database)
        manifest = MANIFEST.replace("<fetch>", str(REPO / "guests/fetch.wasm"))
        for name in ("home", "second", "hooks", "collector", "model"):
            stack.enter_context(in_background(server := getattr(it, name)))
            manifest = manifest.replace(f"<{name}>", server.url)
        project.write("bulkhead.toml", manifest)
        project.write("calendar.json", json.dumps(OPENAPI))
        yield it
