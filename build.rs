//! Generates bindings from the installed headers, and compiles the `long double` arithmetic.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let libfabric = pkg_config::Config::new()
        .atleast_version("1.17")
        .probe("libfabric")
        .map_err(|error| format!("libfabric's headers are missing (Debian: libfabric-dev): {error}"))?;

    let builder = || {
        bindgen::Builder::default()
            .clang_args(libfabric.include_paths.iter().map(|path| format!("-I{}", path.display())))
            .prepend_enum_name(false)
            .derive_default(true)
            .generate_comments(false)
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
    };
    builder()
        .header("include/fabric.h")
        .allowlist_item("(fi|fid|FI)(_.*)?")
        .generate()?
        .write_to_file(out.join("fabric.rs"))?;

    println!("cargo::rerun-if-changed=src/mem/atomic/long_double.c");
    cc::Build::new().file("src/mem/atomic/long_double.c").flag("-fvisibility=hidden").compile("long_double");

    // libfabric unloads providers while thread-local destructors may still point into them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
