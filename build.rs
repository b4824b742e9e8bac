//! Generates bindings from the installed headers, and compiles the `long double` arithmetic.

use std::{env, error::Error, path::PathBuf};

/// Loading fails if one is missing, so only those in use are listed. rdma-core has had them all since version 32.
const VERBS_FUNCTIONS: [&str; 6] = [
    "ibv_(create|destroy)_(ah|comp_channel|cq|qp|srq)|ibv_(de)?alloc_pd|ibv_reg_mr_iova|ibv_dereg_mr",
    "ibv_(query_device|query_port|modify_qp|get_cq_event|ack_cq_events|wc_status_str|get_pkey_index|fork_init)",
    "ibv_(get|ack)_async_event",
    "rdma_(create|destroy)_(event_channel|id|qp)|rdma_(get|ack)_cm_event",
    "rdma_(bind_addr|listen|resolve_addr|resolve_route|migrate_id|set_option|init_qp_attr)",
    "rdma_(connect|accept|reject|establish|disconnect)",
];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let libfabric = pkg_config::Config::new()
        .atleast_version("1.17")
        .probe("libfabric")
        .map_err(|error| format!("libfabric's headers are missing (Debian: libfabric-dev): {error}"))?;

    // rdma-core is loaded at run time, so only its headers are wanted.
    let rdma = pkg_config::Config::new().cargo_metadata(false).probe("librdmacm").map(|found| found.include_paths);

    let builder = || {
        bindgen::Builder::default()
            .clang_args(
                libfabric.include_paths.iter().chain(rdma.iter().flatten()).map(|path| format!("-I{}", path.display())),
            )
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
    builder()
        .header("include/verbs.h")
        .allowlist_type("ibv_(access_flags|qp_attr_mask|send_flags|wc_flags|port_attr|gid_entry)")
        .allowlist_var("IBV_LINK_LAYER_.*|RDMA_OPTION_.*")
        .allowlist_function(VERBS_FUNCTIONS.join("|"))
        .dynamic_library_name("Rdma")
        .dynamic_link_require_all(true)
        .generate()
        .map_err(|error| format!("rdma-core's headers are needed (Debian: libibverbs-dev librdmacm-dev): {error}"))?
        .write_to_file(out.join("verbs.rs"))?;

    println!("cargo::rerun-if-changed=src/mem/atomic/long_double.c");
    cc::Build::new().file("src/mem/atomic/long_double.c").flag("-fvisibility=hidden").compile("long_double");

    // libfabric unloads providers while thread-local destructors may still point into them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
