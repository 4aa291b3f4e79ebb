# shellcheck shell=bash disable=SC2034
# What the project's shell scripts share: folders, messages and installing what is missing.

ROOT=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
LAB=$(realpath -m "${PKTRACE_LAB:-/var/tmp/pktrace-lab}")
VENV=$(realpath -m "${PKTRACE_VENV:-$ROOT/.venv}")
KERNELS=(7.3 6.12 6.1)
FETCH_PACKAGES=(cpio zstd xz-utils kmod python3 debian-archive-keyring)
GUEST_PACKAGES=("${FETCH_PACKAGES[@]}" qemu-system-x86)
KMOD_PACKAGES=(gcc gcc-12 libc6-dev libelf1 make)
PATH=$PATH:/usr/sbin:/sbin

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 2; }

as_root() {
  if [ "$EUID" = 0 ]; then
    "$@"
  else
    command -v sudo >/dev/null || die "'$*' needs root, and there is no sudo. Run this as root."
    sudo "$@"
  fi
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]; }

# One unreachable third-party source fails the update, but need not fail an installation.
update_apt() {
  [ -n "${apt_is_updated:-}" ] || as_root apt-get update -qq >&2 || true
  apt_is_updated=yes
}

# Ubuntu 24.04 and Debian 13 renamed some libraries with the suffix t64.
install_packages() {
  command -v apt-get >/dev/null || die "this script needs Debian or Ubuntu. It would install: $*"
  local package missing=()
  for package; do is_installed "$package" || is_installed "${package}t64" || missing+=("$package"); done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "installing ${missing[*]}"
  update_apt
  as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get install -y -qq \
    --no-install-recommends --no-remove -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# What is in the lab runs as root, and its default place is one where any user can create a folder.
make_lab() {
  mkdir -p "$LAB"
  [ -O "$LAB" ] || die "$LAB belongs to another user. Set PKTRACE_LAB to a folder of your own."
}

# make_venv plain|dev: an editable install in $VENV. It is made from Debian's Python, which starts quickly in a
# guest, and is byte-compiled here, because a guest would do that slowly and then forget it.
make_venv() {
  local extra=${1#plain} stamp stamp_file=$VENV/stamp-$1 inputs=("$ROOT"/{pyproject.toml,setup.py})
  # Without the dev tools there is no compiler in the venv: only installing again follows changes in bpf/.
  [ -n "$extra" ] || inputs+=("$ROOT"/bpf/*.[ch])
  stamp="$ROOT $(cat "${inputs[@]}" | cksum)"
  if [ "$(cat "$stamp_file" 2>/dev/null)" != "$stamp" ]; then
    install_packages python3 python3-venv
    say "installing pktrace in $VENV"
    [ -x "$VENV/bin/pip" ] || /usr/bin/python3 -m venv "$VENV"
    "$VENV/bin/pip" install -q --disable-pip-version-check --config-settings editable_mode=compat \
      -e "$ROOT${extra:+[$extra]}" >&2
    echo "$stamp" > "$stamp_file"
  fi
  [ -z "$extra" ] || "$VENV/bin/python" "$ROOT/scripts/build_bpf.py"
  "$VENV/bin/python" -m compileall -q "$ROOT"/{pktrace,bench} >&2
  PATH=$VENV/bin:$PATH
}

# copy_source FOLDER: to build from, because setuptools ships whatever an earlier build has left in the checkout.
copy_source() {
  mkdir "$1"
  cp -r "$ROOT"/{LICENSE,MANIFEST.in,README.md,pyproject.toml,setup.py,bpf,kmod,pktrace,scripts} "$1"
}

# build_kmod SERIES FOLDER: build the module for a guest's kernel, and print its path. A warning is a failure.
build_kmod() {
  local log
  if ! log=$(KCFLAGS=-Werror pktrace kmod build --headers "$LAB/$1/build" --output "$2" 2>&1) ||
    grep -qi 'warning:' <<< "$log"; then
    echo "$log" >&2
    say "the module does not build cleanly for $1"
    return 1
  fi
  find "$2" -name '*.ko' -print -quit | grep .
}
