fn main() {
    // Processes hand each other closures, so code and constants need the same address in all of them.
    println!("cargo:rustc-link-arg-bins=-no-pie");
}
