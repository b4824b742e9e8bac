//! Generates bindings that open libfabric at run time, so that the tool starts where it is missing.

use std::{env, error::Error, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let libfabric = pkg_config::Config::new().cargo_metadata(false).probe("libfabric")?;
    bindgen::Builder::default()
        .clang_args(libfabric.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .header("../../include/fabric.h")
        .allowlist_function("fi_(version|getinfo|dupinfo|fabric|getparams|strerror)")
        .allowlist_type("fi_(weft_.*|ops_cm|ops_msg|cq_msg_entry)")
        .allowlist_var("FI_.*")
        .dynamic_library_name("Fabric")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(Path::new(&env::var("OUT_DIR")?).join("fabric.rs"))?;
    Ok(())
}
