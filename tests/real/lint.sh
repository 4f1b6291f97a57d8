#!/usr/bin/env bash
# Lints and type-checks this folder, the support chat, the templates' builds and the dashboard's
# script. The linters go under target/real.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/real/install.sh

linters=(oxlint@1.99.0 prettier@3.10.3 "$typescript")
install_linters() { install_npm "$1" "${linters[@]}"; }
once linters "${linters[*]}" install_linters
need shellcheck
PATH="$work/py/bin:$work/linters/node_modules/.bin:$PATH"

shellcheck tests/real/*.sh host/templates/shared/*/build.sh

python=(tests/real examples/support-chat)
ruff check --no-cache --line-length 100 "${python[@]}"
ruff format --no-cache --line-length 100 --check "${python[@]}"
mypy --strict --cache-dir "$work/mypy" "${python[@]}"

oxlint --deny-warnings tests/real/*.mts
prettier --print-width 100 --check tests/real/*.mts
build_ts_client

oxlint --deny-warnings --react-plugin --jsx-a11y-plugin "$chat_page/chat.tsx"
prettier --print-width 100 --check "$chat_page"/*.{tsx,html,css} examples/support-chat/*.yaml
build_chat_page

assets=host/src/frontend/web/dashboard/assets
oxlint --deny-warnings "$assets"/*.js
prettier --print-width 100 --check "$assets"/*.js
tsc --allowJs --checkJs --strict --noEmit --target es2023 --types "" "$assets"/*.js
