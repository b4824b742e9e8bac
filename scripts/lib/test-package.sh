# shellcheck shell=bash
# Builds a fresh clone of HEAD, and tries its install script and its Debian package on a scratch copy of the system.

# shellcheck source=scripts/lib/expect.sh
. "$ROOT/scripts/lib/expect.sh"

test_package() {
    local route=(as_root fabtests/install/scratch-system fabtests/install/system-route)
    need_packages man-db iproute2
    need_upstream
    need_scratch
    unset CARGO_TARGET_DIR
    git clone --quiet "file://$ROOT" "$SCRATCH/clone"
    # This spares building the dependencies. The clone's own files are newer, so cargo builds them again.
    mkdir "$SCRATCH/clone/target"
    [ ! -d "$TARGET/release" ] || cp -a "$TARGET/release" "$SCRATCH/clone/target"
    "$SCRATCH/clone/scripts/package" --fast --output "$SCRATCH/weft.deb"
    say "scripts/install, from the clone"
    "${route[@]}" "$UPSTREAM" script "$SCRATCH/clone"
    rm -rf "$SCRATCH/clone"
    say "the package"
    ends 0 dpkg-deb --field "$SCRATCH/weft.deb" Depends
    printed libfabric1
    "${route[@]}" "$UPSTREAM" deb "$SCRATCH/weft.deb"
}
