# Builds the wheel and the archive, and keeps them with the workflow's run. It publishes nothing.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  build:
    # The wheel needs the glibc that it was built on, so this is the oldest runner.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: packaging/build.sh
      - uses: actions/upload-artifact@v4
        with: { name: dist, path: target/dist }
