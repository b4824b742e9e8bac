# shellcheck shell=bash
# Unpacks QEMU and Debian's kernels under the cache, for scripts/vm. Source it after setup.sh.
# QEMU is unpacked and not installed, because its package conflicts with some that hosts rely on.

VM_CACHE=$CACHE/vm
VM_TOOLS=$VM_CACHE/tools

# unpack DIRECTORY PACKAGE...
unpack() {
    local directory=$1 downloads package
    shift
    downloads=$(mktemp -d "$VM_CACHE/debs.XXXXXX")
    local download=(env -C "$downloads" apt-get -o APT::Sandbox::User="$(id -un)" download "$@")
    if ! "${download[@]}" >/dev/null 2>&1; then
        logged apt as_root apt-get update
        logged download "${download[@]}"
    fi
    mkdir -p "$directory"
    for package in "$downloads"/*.deb; do dpkg-deb -x "$package" "$directory"; done
    rm -r "$downloads"
}

need_vm_tools() {
    need_packages libibverbs1 librdmacm1 ibverbs-providers iproute2 xz-utils zstd
    [ ! -e "$VM_TOOLS/.complete" ] || return 0
    say "unpacking QEMU in $VM_TOOLS"
    local packages=(qemu-system-x86 qemu-system-common qemu-system-data seabios busybox-static ibverbs-utils rdmacm-utils)
    apt-cache show "${packages[0]}" >/dev/null 2>&1 || logged apt as_root apt-get update
    mapfile -t packages < <({
        printf '%s\n' "${packages[@]}"
        apt-get -s install --no-install-recommends "${packages[@]}" | awk '/^Inst/ { print $2 }'
    } | sort -u)
    unpack "$VM_TOOLS" "${packages[@]}"
    touch "$VM_TOOLS/.complete"
}

# need_kernel DIRECTORY METAPACKAGE
need_kernel() {
    local kernel=$1 images start length
    [ ! -e "$kernel/.complete" ] || return 0
    say "unpacking $2 in $kernel"
    rm -rf "$kernel"
    unpack "$kernel" "$(apt-cache depends "$2" | awk '/Depends: linux-image/ && !seen++ { print $2 }')"
    find "$kernel" -name '*.ko' -o -name '*.ko.xz' >"$kernel/modules.list"
    # Decompress the kernel here rather than under emulation; QEMU boots the ELF through PVH.
    images=("$kernel"/boot/vmlinuz-*)
    start=$((($(od -An -tu1 -j497 -N1 "${images[0]}") + 1) * 512 + $(od -An -tu4 -j584 -N4 "${images[0]}")))
    length=$(($(od -An -tu4 -j588 -N4 "${images[0]}") - 4))
    dd if="${images[0]}" of="$kernel/payload" iflag=skip_bytes,count_bytes skip=$start count=$length bs=1M status=none
    xz -dc <"$kernel/payload" >"$kernel/vmlinux" 2>/dev/null || zstd -qdc <"$kernel/payload" >"$kernel/vmlinux"
    touch "$kernel/.complete"
}

# Debian's kernels are built without soft-iWARP, so the module is built from Debian's source for 6.12.
need_siw() {
    local kernel=$1 release abi build headers
    [ ! -e "$kernel/siw.ko" ] || return 0
    need_packages build-essential libelf1
    say "building the siw module (about a minute, once)"
    release=$(basename "$kernel"/lib/modules/*)
    abi=${release%-amd64}
    build=$VM_CACHE/siw-build
    headers=$build/usr/src/linux-headers-$release
    rm -rf "$build"
    unpack "$build" "linux-headers-$release" "linux-headers-$abi-common" "linux-kbuild-$abi" linux-source-6.12
    tar -xf "$build/usr/src/linux-source-6.12.tar.xz" -C "$build" --strip-components=4 \
        linux-source-6.12/drivers/infiniband/sw/siw
    sed -i "s| /usr/src/| $build/usr/src/|" "$headers/Makefile" # it names the common headers by absolute path
    logged siw make -j"$(nproc)" -C "$headers" M="$build/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
    echo "$kernel/siw.ko" >>"$kernel/modules.list"
    strip -g -o "$kernel/siw.ko" "$build/siw/siw.ko"
    rm -rf "$build"
}

# add_module KERNEL NAME: copies a module into the initramfs, after those that it depends on.
add_module() {
    local modules=$1/initramfs/mod name=$2 source dependency
    [ ! -e "$modules/$name.ko" ] || return 0
    source=$(grep -Em1 "/${name//[-_]/[-_]}\.ko(\.xz)?$" "$1/modules.list") || return 0 # built in
    xz -dcf "$source" >"$modules/$name.ko"
    for dependency in $(tr '\0' '\n' <"$modules/$name.ko" | sed -n 's/^depends=//p' | tr ,- ' _'); do
        add_module "$1" "$dependency"
    done
    echo "$name" >>"$modules/order"
}

need_initrd() {
    local kernel=$1 tree=$1/initramfs init=$ROOT/scripts/lib/vm-init.sh module
    if [ "$kernel/initrd" -nt "$kernel/modules.list" ] && cmp -s "$init" "$tree/init"; then return 0; fi
    rm -rf "$tree" "$kernel/initrd"
    mkdir -p "$tree"/{bin,mod,lower,rw,new}
    cp "$VM_TOOLS/bin/busybox" "$tree/bin/"
    install -m 755 "$init" "$tree/init"
    # Nothing can be loaded on demand in the guest. rxe asks the crypto API for crc32, siw for crc32c.
    for module in virtio_pci 9pnet_virtio 9p overlay virtio_net dummy veth sch_netem crc32_generic crc32c_generic \
        ib_uverbs rdma_ucm rdma_rxe siw; do
        add_module "$kernel" $module
    done
    (cd "$tree" && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$kernel/initrd.new"
    mv "$kernel/initrd.new" "$kernel/initrd"
}

# need_guest DEVICE: prepares what a guest with that device boots, and sets KERNEL to its directory.
# rxe runs on 6.1, because rxe in 6.12 refuses the regions over 1 GiB that fabtests registers.
need_guest() {
    local metapackage=linux-image-amd64
    KERNEL=$VM_CACHE/linux-6.1
    if [ "$1" = siw ]; then metapackage=linux-image-6.12-amd64 KERNEL=$VM_CACHE/linux-6.12; fi
    mkdir -p "$VM_CACHE"
    {
        flock 9
        need_vm_tools
    } 9>"$VM_CACHE/lock"
    {
        flock 9
        need_kernel "$KERNEL" $metapackage
        [ "$1" != siw ] || need_siw "$KERNEL"
        need_initrd "$KERNEL"
    } 9>"$KERNEL.lock"
}
