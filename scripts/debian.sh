# shellcheck shell=bash
# Download packages of any Debian suite, checked against Debian's keys, without touching this machine's apt state.

mirror_labelled() {
  # shellcheck disable=SC2016
  apt-get indextargets --format '$(REPO_URI)' "Label: $1" | sed -n 1p
}

debian_mirror() {
  local mirror=${PKTRACE_MIRROR:-$(mirror_labelled Debian)}
  # Labels are known only after the first `apt-get update`.
  # shellcheck disable=SC2016
  [ -n "$mirror" ] || mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
    grep -E '^[a-z]+://[^/]+/debian/$' | sed -n 1p)
  [ -n "$mirror" ] || die "apt's settings name no Debian mirror, and the guests' kernels are Debian's." \
    "Set PKTRACE_MIRROR to the address of one, such as http://HOST/debian."
  echo "${mirror%/}"
}

security_mirror() {
  local mirror=${PKTRACE_SECURITY_MIRROR:-}
  [ -n "$mirror${PKTRACE_MIRROR:-}" ] || mirror=$(mirror_labelled Debian-Security)
  [ -n "$mirror" ] || mirror=$(debian_mirror)-security || exit
  echo "$mirror"
}

# open_suite SUITE FOLDER [ARCHITECTURE]: keep the suite's index in FOLDER, for suite_apt.
open_suite() {
  local suite=$1 state=$2 architecture=${3:-amd64} mirror keyring=${PKTRACE_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}
  case $suite in
    *-security) mirror=$(security_mirror) ;;
    *) mirror=$(debian_mirror) ;;
  esac
  mkdir -p "$state"/{lists/partial,cache/archives/partial}
  echo "deb [arch=$architecture target=Packages signed-by=$keyring] $mirror $suite main" > "$state/sources.list"
  : > "$state/status"
  SUITE_OPTIONS=(-o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$state/lists" -o Dir::State::status="$state/status" -o Dir::Cache="$state/cache"
    -o Dir::Cache::pkgcache=pkgcache.bin -o APT::Architecture="$architecture" -o APT::Architectures="$architecture"
    -o APT::Sandbox::User="$(id -un)"
    -o Acquire::Retries=3 -c "$state/apt.conf")
  echo '#clear APT::Update::Post-Invoke; #clear APT::Update::Post-Invoke-Success;' > "$state/apt.conf"
  suite_apt get update -qq --error-on=any || die "cannot read $suite from $mirror." \
    "PKTRACE_MIRROR and PKTRACE_SECURITY_MIRROR choose other mirrors, PKTRACE_KEYRING a newer Debian keyring."
}

# suite_apt get|cache ARGUMENT...
suite_apt() { "apt-$1" "${SUITE_OPTIONS[@]}" "${@:2}"; }

# download_with_dependencies PACKAGE...: from the open suite, into the working folder.
download_with_dependencies() {
  suite_apt get install -qq -y --download-only --no-install-recommends -o Debug::NoLocking=1 \
    -o Dir::Cache::Archives="$PWD" -o Dir::State::extended_states=/dev/null "$@" > /dev/null
}

# unpack_packages FOLDER [TAR-OPTION...]: those of the working folder, with /usr merged. None of their scripts runs.
unpack_packages() {
  local deb folder
  for folder in bin sbin lib; do
    mkdir -p "$1/usr/$folder"
    ln -sfn "usr/$folder" "$1/$folder"
  done
  for deb in ./*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$1" --keep-directory-symlink --no-same-owner "${@:2}"
  done
}

# unpack_source SERIES [TAR-ARGUMENT...]: Debian's source of Linux 6.1 or 6.12, into the working folder.
unpack_source() {
  local package=linux-source-$1
  open_suite bookworm-security "$PWD/apt"
  suite_apt get download -qq "$package"
  dpkg-deb --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" | tar -xJ --no-same-owner "${@:2}"
}
