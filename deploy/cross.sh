# shellcheck shell=bash disable=SC2034,SC2154  # The sourcing script shares these variables.
# Configures build_kerf and image.sh for another architecture.

# select_architecture amd64|arm64
select_architecture() {
  local cpu
  case $1 in
    amd64) cpu=x86_64 ;;
    arm64) cpu=aarch64 ;;
    *) die "KERF_ARCHITECTURE must be amd64 or arm64, not '$1'" ;;
  esac
  [[ $1 != "$architecture" ]] || return 0
  architecture=$1
  compiler=$cpu-linux-gnu-gcc
  local target=$cpu-unknown-linux-gnu
  require_cross_toolchain "$target" "gcc-${cpu/_/-}-linux-gnu"

  local target_key=${target//-/_}
  export CARGO_BUILD_TARGET=$target "CARGO_TARGET_${target_key^^}_LINKER=$compiler" "CC_$target_key=$compiler"
  # Cargo puts a target's files one directory deeper.
  local target_directory=${binaries%/*}
  binaries=$target_directory/$target/${binaries#"$target_directory"/}
  limiter=$target_directory/$target/${limiter#"$target_directory"/}
  hook=$target_directory/$target/${hook#"$target_directory"/}
}

# require_cross_toolchain RUST_TARGET COMPILER_PACKAGE exits with a list of all missing components.
require_cross_toolchain() {
  local missing=()
  command -v "$compiler" >/dev/null || missing+=("$compiler: apt-get install $2")
  # gcc prints the bare name of a file that it does not find.
  [[ $("$compiler" -print-file-name=libc.a 2>/dev/null) == /* ]] ||
    missing+=("the C library: apt-get install libc6-dev-$architecture-cross")
  compgen -G "$("${RUSTC:-rustc}" --print target-libdir --target "$1")/libcore-*.rlib" >/dev/null ||
    missing+=("Rust's standard library: rustup target add $1")
  ((${#missing[@]} == 0)) || die "a build for $architecture needs: $(printf '\n  %s' "${missing[@]}")"
}
