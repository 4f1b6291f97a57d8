# shellcheck shell=bash
# Installs the Python packages under target/real. It is sourced, from the top of the checkout.

work="$PWD/target/real"

# once FOLDER VERSIONS INSTALLER: runs INSTALLER, unless it has already put VERSIONS in FOLDER.
once() {
  local folder="$work/$1" versions="$2" installer="$3"
  [[ -f "$folder/.installed" && "$(<"$folder/.installed")" == "$versions" ]] && return
  echo "Installing into $folder" >&2
  mkdir -p "$folder"
  "$installer" "$folder"
  echo "$versions" >"$folder/.installed"
}

install_venv() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

install_python() { install_venv "$1" --requirement tests/real/requirements-suite.txt; }

install_npm() {
  npm install --prefix "$1" --save-exact --ignore-scripts --no-audit --no-fund --loglevel error \
    "${@:2}"
}

typescript=typescript@7.0.2
ts_client=(@modelcontextprotocol/client@2.6.0 @types/node@20.19.43 "$typescript")
install_ts_client() { install_npm "$1" "${ts_client[@]}"; }

# Type-checks ts_client.mts, and compiles it beside its packages, where Node looks for them.
build_ts_client() {
  once ts-client "${ts_client[*]}" install_ts_client
  cp tests/real/ts_client.mts "$work/ts-client"
  (cd "$work/ts-client" && node_modules/.bin/tsc --strict --skipLibCheck --module nodenext \
    --target es2023 --types node ts_client.mts)
}

chat_page=examples/support-chat/page
install_chat_page() { cp "$chat_page/package.json" "$1" && install_npm "$1"; }

# Type-checks and bundles a copy of the support chat's page, so that the checkout stays clean.
build_chat_page() {
  once chat-page "$(<"$chat_page/package.json")" install_chat_page
  cp "$chat_page"/{chat.tsx,index.html,style.css,tsconfig.json} "$work/chat-page"
  npm run --silent --prefix "$work/chat-page" build
}

openapi_files=(@octokit/openapi@23.0.2 @readme/oas-examples@8.2.2 @twilio-alpha/mcp@0.7.0)
# Unpacks only the files that are used, since GitHub's package alone comes to 400 MB.
install_openapi_files() (
  cd "$1" || exit
  npm pack --silent "${openapi_files[@]}" >/dev/null
  tar xzf octokit-*.tgz --strip-components 2 package/generated/api.github.com.json
  tar xzf readme-*.tgz --strip-components 1 package/3.{0,1}/yaml
  tar xzf twilio-*.tgz --strip-components 4 package/twilio-oai/spec/yaml/twilio_api_v2010.yaml
  rm ./*.tgz
)
need_openapi_files() { once openapi "${openapi_files[*]}" install_openapi_files; }

# need PROGRAM [PACKAGE]: installs its Debian package, if the program is missing.
need() {
  command -v "$1" >/dev/null && return
  if [[ "$EUID" != 0 ]] || ! command -v apt-get >/dev/null; then
    echo "Put $1 on the PATH. On Debian: sudo apt-get install ${2:-$1}" >&2
    exit 2
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${2:-$1}" >/dev/null
}

once py "$(cat tests/real/requirements{,-suite}.txt)" install_python
