# shellcheck shell=bash disable=SC2034,SC2154  # The sourcing script shares these variables.
# Assembles images from this machine's files, as `docker save` archives, in the scratch directory $root.

# cross.sh overrides these two variables. An image gets the libraries that $compiler links to.
architecture=$(dpkg --print-architecture)
compiler=cc

# read_elf_names FILE LABEL prints the bracketed name that follows each LABEL in the ELF headers.
read_elf_names() { LC_ALL=C readelf --wide --dynamic --program-headers "$1" | sed -n "s/.*$2\(.*\)\]$/\1/p"; }

# add_library NAME [PATH] copies a library, and those that it needs, to PATH or to where the loader looks.
add_library() {
  local source destination
  destination=$root${2:-/usr/lib/$("$compiler" -print-multiarch)/$1}
  [[ ! -e $destination ]] || return 0
  source=$("$compiler" -print-file-name="$1")
  [[ $source == /* ]] || die "$compiler cannot find $1"
  install -D "$source" "$destination"
  add_dependencies "$source"
}

# add_dependencies FILE reads the ELF headers, because ldd cannot load a program of another architecture.
add_dependencies() {
  local name
  for name in $(read_elf_names "$1" 'Shared library: \['); do
    # add_program installs the dynamic loader, at the path that the program names.
    [[ $name == ld-linux* ]] || add_library "$name"
  done
}

# add_program PATH copies a program with its dynamic loader and its shared libraries.
add_program() {
  install -D "$1" "$root/usr/local/bin/$(basename "$1")"
  local loader name
  for loader in $(read_elf_names "$1" 'program interpreter: '); do add_library "${loader##*/}" "$loader"; done
  add_dependencies "$1"
  # NVIDIA's libraries also link to these libraries, most of which glibc 2.34 merged into libc.
  for name in lib{m.so.6,dl.so.2,pthread.so.0,rt.so.1}; do add_library "$name"; done
}

begin_image() {
  rm -rf "$root"
  mkdir -p "$root"/{etc,run,var,tmp,usr/{bin,lib,lib64}}
  chmod 1777 "$root/tmp"
  ln -s usr/{bin,lib,lib64} "$root"
  ln -s ../run "$root/var"
  echo root:x:0:0::/:/bin/sh >"$root/etc/passwd"
}

# finish_image FILE TAG CONFIG
finish_image() {
  local temporary_directory=$root.archive digest
  rm -rf "$temporary_directory" && mkdir "$temporary_directory"
  tar -C "$root" --sort=name --mtime=@0 --owner=0 --group=0 -cf "$temporary_directory/layer.tar" .
  digest=$(sha256sum <"$temporary_directory/layer.tar")
  jq -n --arg layer "sha256:${digest%% *}" --arg architecture "$architecture" --argjson config "$3" \
    '{os: "linux", $architecture, rootfs: {type: "layers", diff_ids: [$layer]},
      config: ($config | .Env += ["PATH=/usr/local/bin:/usr/bin:/bin"])}' >"$temporary_directory/config.json"
  jq -n --arg tag "$2" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$temporary_directory/manifest.json"
  tar -C "$temporary_directory" -cf "$1" manifest.json config.json layer.tar
  rm -rf "$temporary_directory" "$root"
}

# build_kerf_image FILE TAG
build_kerf_image() {
  begin_image
  add_program "$binaries/kerf-driver"
  add_program "$binaries/kerf-controller"
  install -D -t "$root/usr/local/lib" "$limiter"
  install -t "$root/usr/local/bin" "$hook"
  finish_image "$1" "$2" '{"Entrypoint": ["/usr/local/bin/kerf-driver"]}'
}

version=$(sed -n 's/^appVersion: //p' "$repo/deploy/helm/kerf/Chart.yaml")
