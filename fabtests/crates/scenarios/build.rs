fn main() {
    // Processes hand each other closures, so code and constants need the same address in all of them.
    println!("cargo:rustc-link-arg-bins=-no-pie");
    // The provider's allocations are counted too.
    for name in ["malloc", "calloc", "realloc", "posix_memalign"] {
        println!("cargo:rustc-link-arg-bins=-Wl,--export-dynamic-symbol={name}");
    }
}
