# shellcheck shell=bash
# Installs and caches what the scripts need. Source it; each function does nothing when its result is there.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${WEFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/weft}
# shellcheck disable=SC2034 # for the scripts that source this file
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
LIBFABRIC_ARCHIVE=pool/main/libf/libfabric/libfabric_2.1.0.orig.tar.xz
LIBFABRIC_SHA256=1a66369772d5bb151737214af1c478993e969cf298e8f9ed369e7a2ab8d8c6df

say() { printf '== %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Runs a command with its output in a log, and shows the log's end if it fails.
logged() {
    local log=$CACHE/$1.log
    shift
    mkdir -p "$CACHE"
    "$@" >"$log" 2>&1 || { tail -n 40 "$log" >&2; die "'$*' failed; the whole output is in $log"; }
}

need_packages() {
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    has_command apt-get || die "the tests install Debian's packages, and there is no apt-get for ${missing[*]}"
    say "installing ${missing[*]}"
    logged apt as_root apt-get update
    logged apt as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

has_command() {
    command -v "$1" >/dev/null
}

# bindgen looks in the system's folders by itself, and not in conda's.
has_libclang() {
    local folder
    for folder in "${LIBCLANG_PATH:-}" "${CONDA_PREFIX:-}/lib" /usr/lib{64,,/*-linux-gnu,/llvm*/lib} /usr/local/lib; do
        compgen -G "$folder/libclang*.so*" | grep -qv libclang-cpp || continue
        [ "$folder" != "${CONDA_PREFIX:-none}/lib" ] || export LIBCLANG_PATH=$folder
        return 0
    done
    return 1
}

# Sets MISSING to what a build lacks, and to those of the given programs that are not there.
find_missing() {
    local program
    MISSING=()
    has_command "${CC:-cc}" || MISSING+=("a C compiler")
    has_libclang || MISSING+=(libclang)
    for program in pkg-config "$@"; do has_command "$program" || MISSING+=("$program"); done
    pkg-config --atleast-version 1.17 libfabric 2>/dev/null || MISSING+=("the headers of libfabric 1.17 or later")
    pkg-config libibverbs librdmacm 2>/dev/null || MISSING+=("the headers of rdma-core")
}

# check_build_tools PROGRAM...: ends the script if anything is missing.
check_build_tools() {
    find_missing "$@"
    has_command cargo || MISSING+=("cargo, of Rust 1.88 or later")
    [ ${#MISSING[@]} = 0 ] || die "these are missing; docs/install.md names their packages:$(printf '\n  %s' "${MISSING[@]}")"
}

need_build_tools() {
    find_missing fi_info fi_pingpong
    if [ ${#MISSING[@]} -gt 0 ] && has_command apt-get; then
        need_packages build-essential pkg-config libclang-dev libfabric-dev libfabric-bin libibverbs-dev librdmacm-dev
    fi
    check_build_tools fi_info fi_pingpong
}

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field, not the shell
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# download_from_debian PATH SHA256 FILE
download_from_debian() {
    [ -n "$(debian_mirror)" ] || logged apt as_root apt-get update
    logged download /usr/lib/apt/apt-helper download-file "$(debian_mirror)$1" "$3" "SHA256:$2"
}

build_upstream() {
    local source=$1 prefix=$2
    cd "$source" && ./autogen.sh &&
        ./configure --prefix="$prefix" --disable-static --disable-{efa,psm2,psm3,opx,usnic,ucx,lpp,cxi} &&
        make -j"$(nproc)" install &&
        cd fabtests && ./autogen.sh &&
        ./configure --prefix="$prefix" --with-libfabric="$prefix" --disable-{efa,lpp} \
            LDFLAGS="-Wl,--enable-new-dtags" &&
        make -j"$(nproc)" install
}

# unpack_libfabric FOLDER: the source of 2.1.0, in place of what is there.
unpack_libfabric() {
    local archive=$CACHE/libfabric-2.1.0.tar.xz
    download_from_debian "$LIBFABRIC_ARCHIVE" "$LIBFABRIC_SHA256" "$archive"
    rm -rf "$1" && mkdir -p "$1"
    tar -xf "$archive" -C "$1" --strip-components=1
}

# Upstream's libfabric 2.1.0 and its fabtests, unmodified. No binary package has fabtests.
need_upstream() {
    UPSTREAM=$CACHE/libfabric-2.1
    [ ! -e "$UPSTREAM/.complete" ] || return 0
    need_packages autoconf automake libtool xz-utils
    say "building libfabric 2.1.0 and fabtests in $UPSTREAM (about three minutes, once)"
    unpack_libfabric "$CACHE/libfabric-2.1-source"
    (logged upstream build_upstream "$CACHE/libfabric-2.1-source" "$UPSTREAM")
    touch "$UPSTREAM/.complete"
}

# need_conda NAME SPEC...: a conda-forge prefix at $CACHE/NAME.
need_conda() {
    local prefix=$CACHE/$1
    shift
    [ ! -e "$prefix/.complete" ] || return 0
    has_command micromamba || die "micromamba is needed for $*; see https://mamba.readthedocs.io"
    say "installing $* from conda-forge in $prefix"
    rm -rf "$prefix"
    logged conda micromamba create -y -p "$prefix" --override-channels -c conda-forge "$@"
    touch "$prefix/.complete"
}

# install_venv PREFIX ARGUMENT...: a new Python environment, with what `pip install` takes those arguments for.
install_venv() {
    need_packages python3-venv
    say "installing ${*:2} in $1"
    logged pip python3 -m venv --clear "$1"
    logged pip "$1/bin/pip" install "${@:2}"
}
