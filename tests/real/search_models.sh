#!/usr/bin/env bash
# Sets up llama.cpp, an embedding model and a reranker under target/real, and serves them until
# interrupted: embeddings at http://127.0.0.1:8081/v1, and reranking at http://127.0.0.1:8082/v1.
# Needs python3, and either llama-server or micromamba on the PATH. The models are 90 MB each.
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

install_model() {
  local name="$1" repository="$2"
  [[ ! -f "$work/$name.gguf" ]] || return 0
  python3 -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet --requirement tests/real/requirements.txt
  "$work/venv/bin/hf" download "$repository" --local-dir "$work/$name" \
    config.json tokenizer.json tokenizer_config.json model.safetensors
  "$work/venv/bin/python" tests/real/to_gguf.py "$work/$name" "$work/$name.partial"
  mv "$work/$name.partial" "$work/$name.gguf"
}
install_model minilm sentence-transformers/all-MiniLM-L6-v2
install_model rerank cross-encoder/ms-marco-MiniLM-L6-v2

pids=()
trap 'kill "${pids[@]}" 2>/dev/null || true' EXIT

serve() {
  local name="$1" port="$2" mode="$3"
  # An input must fit in one batch, and these models read 512 tokens.
  "$server" --model "$work/$name.gguf" "$mode" --host 127.0.0.1 --port "$port" \
    --ctx-size 512 --batch-size 512 --ubatch-size 512 --parallel 1 --threads 1 \
    >"$work/$name.log" 2>&1 &
  pids+=($!)
  for _ in $(seq 120); do
    sleep 1
    kill -0 $! 2>/dev/null || break
    if curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health" >/dev/null; then
      echo "Serving $name at http://127.0.0.1:$port/v1"
      return
    fi
  done
  echo "llama-server did not start. See $work/$name.log" >&2
  exit 1
}
serve minilm 8081 --embeddings
serve rerank 8082 --reranking

wait
