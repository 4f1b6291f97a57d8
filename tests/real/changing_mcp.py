"""An MCP server on stdio whose tools are those of `tools.json`, in its working folder.

It reads that file when it starts, and at each call of `reload`. All else is as mock_mcp.py has it.
With `--ttl`, it says that its list may be kept for an hour.
"""

import json
import sys
from pathlib import Path

from mock_mcp import answer, send

TOOLS = Path("tools.json")


def main() -> None:
    tools = json.loads(TOOLS.read_bytes())
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        params = request.get("params") or {}
        reply = answer(request["method"], params)
        match request["method"]:
            case "initialize":
                reply["result"]["capabilities"]["tools"]["listChanged"] = True
            case "tools/list":
                reply = {"result": {"tools": tools}}
                if "--ttl" in sys.argv:
                    reply["result"] |= {"ttlMs": 3_600_000, "cacheScope": "public"}
            case "tools/call" if params["name"] == "reload":
                tools = json.loads(TOOLS.read_bytes())
                if params["arguments"]["notify"]:
                    changed = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
                    send(json.dumps(changed))
        send(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}))


if __name__ == "__main__":
    main()
