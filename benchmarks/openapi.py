"""Measures how much ten operations from GitHub's OpenAPI file add to a start, as JSON and YAML."""

import argparse
import json
import os
import re
import secrets
import statistics
import subprocess
import time
from pathlib import Path
from urllib.request import Request, urlopen

import yaml  # type: ignore[import-untyped]
from harness import ROOT, Project, figure, hardware, print_table, progress, require, work_folder

FILE = ROOT / "target/real/openapi/api.github.com.json"
OPERATIONS = [
    "issues/create",
    "issues/create-comment",
    "issues/get",
    "issues/list-for-repo",
    "issues/update",
    "pulls/create",
    "pulls/merge",
    "repos/get-content",
    "repos/update",
    "search/code",
]
# No tool is called.
REQUEST = 'url = "http://127.0.0.1:9/"'


def manifest(file: Path | None) -> str:
    """With no file it has ten tools of the same names, so that only the file's cost differs."""
    if file:
        only = json.dumps(OPERATIONS)
        return f'[[tools]]\nopenapi = "{file}"\nrequest = {{ {REQUEST} }}\nonly = {only}\n'
    return "".join(
        f'[[tools]]\nname = "{name.replace("/", "_")}"\ndescription = "A tool."\n'
        f'request = {{ method = "GET", {REQUEST} }}\n'
        for name in OPERATIONS
    )


def start(project: Project) -> tuple[float, float]:
    """The milliseconds until `serve` listens, and its peak memory in MB."""
    words = [str(word) for word in project.command("serve", "--port", 0)]
    begun = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            ms = (time.perf_counter() - begun) * 1000
            require(line, "`serve` did not start")
            url = json.loads(line)["url"].rstrip("/")
            headers = {"Authorization": f"Bearer {os.environ['BULKHEAD_TOKEN']}"}
            with urlopen(Request(f"{url}/v1/tools", headers=headers)) as response:
                names = {tool["name"] for tool in json.load(response)["tools"]}
            require(names >= {it.replace("/", "_") for it in OPERATIONS}, "a tool is missing")
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            assert peak
            return ms, int(peak[1]) / 1024
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    repeats = 1 if parser.parse_args().quick else 11
    os.environ["BULKHEAD_TOKEN"] = secrets.token_hex(16)

    as_yaml = FILE.with_suffix(".yaml")
    if not as_yaml.exists() or as_yaml.stat().st_mtime < FILE.stat().st_ctime:
        progress(f"Writing {as_yaml}")
        document = json.loads(FILE.read_bytes())
        as_yaml.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False))

    rows, medians = [], []
    with work_folder() as work:
        project = Project(work / "store", work / "bulkhead.toml")
        for name, file in (("The manifest", None), ("JSON", FILE), ("YAML", as_yaml)):
            project.manifest.write_text(manifest(file))
            start(project)  # It fills the caches.
            times, peaks = zip(*(start(project) for _ in range(repeats)), strict=True)
            medians.append(statistics.median(times))
            size = figure(file.stat().st_size / 2**20) if file else ""
            added = figure(medians[-1] - medians[0]) if file else ""
            rows.append([name, size, figure(medians[-1]), added, figure(max(peaks))])
    head = ["Ten tools from", "File (MB)", "Start (ms)", "Added (ms)", "Peak memory (MB)"]
    print_table(head, rows)
    print(f"Medians of {repeats} starts of `serve`. {hardware()}")


if __name__ == "__main__":
    main()
