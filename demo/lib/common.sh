# shellcheck shell=bash disable=SC2034  # The variables are for the scripts that source this.
# Paths and helpers shared by the local cluster's scripts.

set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export KERF_CACHE=${KERF_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kerf}
export KERF_CLUSTER=${KERF_CLUSTER:-demo}

tools=$KERF_CACHE/tools
# The cluster's build directory, which the user owns, and its state directory, which root owns.
build=$KERF_CACHE/build/$KERF_CLUSTER
state=$KERF_CACHE/clusters/$KERF_CLUSTER
# The tests set KERF_PROFILE=dev, so that the cluster reuses their build.
profile=${KERF_PROFILE:-release}
binaries=${CARGO_TARGET_DIR:-$repo/target}/${profile/dev/debug}
limiter=${binaries%/*}/preload/libkerf.so
hook=${binaries%/*}/preload/kerf-cdi-hook

PATH=$tools/bin:$PATH:/usr/sbin:/sbin

log_info() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# require_commands COMMAND:PACKAGE... exits with a list of all missing commands.
require_commands() {
  local requirement missing=()
  for requirement; do
    command -v "${requirement%%:*}" >/dev/null || missing+=("${requirement%%:*} (from ${requirement#*:})")
  done
  ((${#missing[@]} == 0)) || die "please install: $(printf '\n  %s' "${missing[@]}")"
}

build_kerf() (
  cd "$repo"
  cargo build --profile "$profile" --locked --workspace
  cargo limiter
  cargo hook
)

# retry TIMEOUT_SECONDS COMMAND... repeats COMMAND until it succeeds, and fails after the timeout.
retry() {
  local deadline=$((SECONDS + $1)) interval=0.1
  shift
  # Each kubectl call costs 0.1 s of CPU time, so poll less often.
  if [[ $1 == kubectl ]]; then interval=0.5; fi
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || return 1
    sleep $interval
  done
}

[[ $KERF_CLUSTER =~ ^[a-z0-9][a-z0-9-]*$ ]] ||
  die "KERF_CLUSTER must be lower-case letters, digits and dashes, not '$KERF_CLUSTER'"
[[ $KERF_CACHE == /* ]] || die "KERF_CACHE must be an absolute path, not '$KERF_CACHE'"
