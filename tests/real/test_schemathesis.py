"""Schemathesis makes requests from `openapi.json`, good and bad, and checks what `serve` answers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import HERE, REPO, Project, call, say
from shop import TOKEN, Api, Handler, Server, in_background

DESCRIPTION = REPO / "host/src/frontend/web/api/openapi.json"
SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")
MANIFEST = """
[[tools]]
name = "refund"
description = "Refund an order."
request = { method = "POST", url = "URL/refunds" }
parameters = { type = "object", properties = { amount = { type = "number" } } }
"""
# Made-up ids would only ever give 404, so most come from what the test has set up.
CONFIG = """
seed = 20
continue-on-failure = true
hooks = "HOOKS"

[generation]
max-examples = 25
database = "none"
no-shrink = true

[dictionaries]
runs.values = RUNS
calls.values = CALLS
threads.values = THREADS
tools.values = ["refund", "memory_search"]
users.values = ["ana"]

[parameters]
"path.name" = { dictionary = "tools", probability = 0.8 }
"path.runId" = { dictionary = "calls", probability = 0.8 }
"query.user" = { dictionary = "users", probability = 0.8 }

[[operations]]
include-path-regex = "^/v1/runs/"
parameters."path.id" = { dictionary = "runs", probability = 0.8 }

[[operations]]
include-path-regex = "^/v1/(threads|ui/chat)/"
parameters."path.id" = { dictionary = "threads", probability = 0.8 }

# Or it would learn Ana's name from a response, and erase all of that.
[[operations]]
include-operation-id = "forgetUser"
parameters."path.user" = "bob"

[[operations]]
include-path = "/mcp"
headers.Accept = "application/json, text/event-stream"
# MCP says which messages are valid, and the description does not repeat it.
checks.positive_data_acceptance.enabled = false
"""


class Refunds(Handler):
    def do_POST(self) -> None:
        self.read_body()
        self.send_json(200, {"status": "refunded"})


@pytest.mark.parametrize("caller", ["backend", "user"])
def test_it_finds_nothing(project: Project, caller: str) -> None:
    refunds = Server(0, Refunds)
    project.script(MANIFEST.replace("URL", refunds.url), call("refund", amount=5), say("Done."))
    serve = project.start("serve", "--port", "0", env={"BULKHEAD_TOKEN": TOKEN})
    with in_background(refunds), serve as server:
        api = Api(server.wait_for_output(r"listening on (\S+)\n")[1], server)
        threads = [f"t{n}" for n in range(20)]
        runs = [api.turn("ana", "Refund it.", thread) for thread in threads]
        api.json("POST", f"/v1/runs/{runs[0]['runId']}/approve")
        held = api.json("POST", "/v1/tools/refund/calls", {"user": "ana"}, status=202)
        read = api.json("POST", "/v1/tools/memory_search/calls", {"user": "ana"})
        config = (
            CONFIG.replace("HOOKS", str(HERE / "schemathesis_hooks.py"))
            .replace("RUNS", json.dumps([run["runId"] for run in runs]))
            .replace("CALLS", json.dumps([held["runId"], read["runId"]]))
            .replace("THREADS", json.dumps(threads))
        )
        project.write("schemathesis.toml", config)
        token = TOKEN
        if caller == "user":
            token = api.json("POST", "/v1/tokens", {"user": "ana"})["token"]

        header = f"Authorization: Bearer {token}"
        done = subprocess.run(
            [SCHEMATHESIS, "run", DESCRIPTION, "--url", api.url, "--header", header],
            cwd=project.path,
            env={**os.environ, "CALLER": caller},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert api.json("GET", f"/v1/runs/{runs[0]['runId']}")["answer"] == "Done."
        assert "panicked" not in server.output()
