"""Both kinds of `cargo install` give a command that works away from the checkout."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import REPO, Project

pytestmark = pytest.mark.slow

# Shared by both installs, so that the dependencies are built once.
TARGET = REPO / "target/install"
TEMPLATES = REPO / "host/templates"


def cargo(*arguments: str | Path) -> None:
    # From the checkout, so that rustup picks the pinned toolchain.
    subprocess.run(["cargo", *arguments, "--locked", "--target-dir", TARGET], cwd=REPO, check=True)


def install(root: Path, *source: str | Path) -> Path:
    cargo("install", "--debug", "--root", root, *source)
    assert [file.name for file in (root / "bin").iterdir()] == ["bulkhead"]
    return root / "bin/bulkhead"


def files(folder: Path) -> dict[str, bytes]:
    """Every file by its path, through any link."""
    found = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def check(binary: Path, folder: Path) -> None:
    outside = Project(binary, folder)
    assert outside.run("--version").stdout.startswith("bulkhead ")

    outside.run("init", "demo")
    demo = Project(binary, folder / "demo")
    assert "30 days" in demo.run().stdout
    assert demo.json("replay", "last")["identical"]
    demo.run("eval", "evals")

    # Packaging can drop a hidden or a linked file without a word.
    for language in ["rust", "python", "js"]:
        for kind, flags in [("agent", []), ("tool", ["--tool"])]:
            name = f"{language}-{kind}"
            outside.run("init", "--lang", language, *flags, name)
            template = files(TEMPLATES / name)
            assert files(folder / name) == {
                path.removesuffix(".in"): content for path, content in template.items()
            }
            assert os.access(folder / name / "build.sh", os.X_OK)


def test_from_a_git_url(tmp_path: Path) -> None:
    """This installs the last commit, and not the working tree."""
    check(install(tmp_path / "root", "--git", REPO.as_uri(), "host"), tmp_path)


def test_from_a_package(tmp_path: Path) -> None:
    packages, unpacked = TARGET / "package", tmp_path / "unpacked"
    shutil.rmtree(packages, ignore_errors=True)
    cargo("package", "--package", "host", "--allow-dirty", "--no-verify")
    (crate,) = packages.glob("host-*.crate")
    with tarfile.open(crate) as archive:
        archive.extractall(unpacked, filter="data")
    # A package's files all have one old date, so cargo would reuse an earlier package's build.
    for file in unpacked.rglob("*"):
        file.touch()

    binary = install(tmp_path / "root", "--path", unpacked / crate.stem)
    shutil.rmtree(unpacked)
    check(binary, tmp_path)
