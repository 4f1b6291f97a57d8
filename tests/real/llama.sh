#!/usr/bin/env bash
# Sets up llama.cpp and SmolLM2-360M under target/real, and runs the real-model test against them.
# Needs python3, and either llama-server or micromamba on the PATH. The first run downloads about 1 GB.
#
#   tests/real/llama.sh             set up, and run the test
#   tests/real/llama.sh --install   only set up, and print the server's path, as test_llama.py does
set -euo pipefail
cd "$(dirname "$0")/../.."
work="$PWD/target/real"
mkdir -p "$work"

server="$(command -v llama-server || echo "$work/llama/bin/llama-server")"
if [[ ! -x "$server" ]]; then
  command -v micromamba >/dev/null || {
    echo "Put llama-server or micromamba on the PATH." >&2
    exit 2
  }
  micromamba create --yes --quiet --prefix "$work/llama" --channel conda-forge llama.cpp
fi

if [[ ! -f "$work/smol.gguf" ]]; then
  python3 -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet --requirement tests/real/requirements.txt
  "$work/venv/bin/hf" download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir "$work/smol" \
    config.json tokenizer.json tokenizer_config.json model.safetensors
  "$work/venv/bin/python" tests/real/to_gguf.py "$work/smol" "$work/smol.partial"
  mv "$work/smol.partial" "$work/smol.gguf"
fi

if [[ "${1:-}" == --install ]]; then
  echo "$server"
  exit
fi

cargo test --workspace --no-run

port="$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')"
export LLAMA_URL="http://127.0.0.1:$port/v1" LLAMA_KEY="test-key-$RANDOM$RANDOM"
# The model's own chat template drops `tools` without a word.
"$server" --model "$work/smol.gguf" --host 127.0.0.1 --port "$port" --api-key "$LLAMA_KEY" \
  --jinja --chat-template-file tests/real/tools.jinja --ctx-size 2048 --parallel 1 --threads 1 \
  >"$work/server.log" 2>&1 &
export LLAMA_PID=$!
disown
trap 'kill "$LLAMA_PID" 2>/dev/null || true' EXIT

for _ in $(seq 120); do
  if curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health" >/dev/null; then
    cargo test --workspace --test e2e -- --ignored --nocapture real_model
    exit
  fi
  kill -0 "$LLAMA_PID" 2>/dev/null || break
  sleep 1
done
echo "llama-server did not start. See $work/server.log" >&2
exit 1
