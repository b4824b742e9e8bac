//! The resource limits, and the RDMA devices as the kernel lists them.

use std::{
    fs::OpenOptions,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::read;
use crate::{
    Subject,
    report::Finding,
    sys::{library::try_loading, process},
};

const USUAL_DESCRIPTORS: u64 = 1024;
const DESCRIPTORS_PER_PEER: u64 = 2;
/// Below this, a few large transfers at once cannot be registered.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;

pub fn check(subject: &Subject) -> Vec<Finding> {
    let uses_verbs = !subject.provider.ends_with("shm");
    let devices = if uses_verbs { entries(Path::new("/sys/class/infiniband")) } else { Vec::new() };
    let mut findings = vec![descriptors(), locked_memory(!devices.is_empty())];
    findings.extend(devices.iter().flat_map(|device| entries(&device.join("ports"))).map(|path| port(&path)));
    if !devices.is_empty() {
        findings.extend(device_access());
    } else if subject.provider.ends_with("verbs") {
        findings.push(Finding::failed("rdma", "there is no device", "load the card's driver, or use weft"));
    } else if uses_verbs {
        findings.push(Finding::ok("rdma", "no device, so other hosts are reached by TCP"));
    }
    findings
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn descriptors() -> Finding {
    let [soft, hard] = process::limits(libc::RLIMIT_NOFILE).map(|limit| limit.unwrap_or(u64::MAX));
    let summary = format!("{soft} (hard limit {hard}), which is room for under {} peers", soft / DESCRIPTORS_PER_PEER);
    let finding = if soft < USUAL_DESCRIPTORS {
        Finding::warning("descriptors", summary, "raise ulimit -n")
    } else {
        Finding::ok("descriptors", summary)
    };
    finding.with(json!({"soft": soft, "hard": hard}))
}

fn locked_memory(is_needed: bool) -> Finding {
    let [soft, hard] = process::limits(libc::RLIMIT_MEMLOCK);
    let summary = soft.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
    let finding = match soft {
        Some(..AMPLE_LOCKED_MEMORY) if is_needed => Finding::warning(
            "memlock",
            summary + ", which limits the memory that an RDMA device may use",
            "ulimit -l unlimited (limits.conf: memlock; systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1)",
        ),
        Some(_) if !is_needed => Finding::ok("memlock", summary + "; shared memory locks none"),
        _ => Finding::ok("memlock", summary),
    };
    finding.with(json!({"soft": soft, "hard": hard}))
}

/// `path` is `DEVICE/ports/NUMBER`.
fn port(path: &Path) -> Finding {
    let part = |from_end| path.iter().nth_back(from_end).unwrap_or_default().to_string_lossy();
    let [state, link, rate] = ["state", "link_layer", "rate"].map(|file| read(path.join(file)));
    let (device, number, state) = (part(2), part(0), state.rsplit(' ').next().unwrap_or_default());
    let summary = format!("{device} port {number} is {state}: {link}, {rate}");
    let finding = match state {
        "ACTIVE" => Finding::ok("rdma", summary),
        "INIT" => Finding::warning("rdma", summary, "start a subnet manager, such as opensm"),
        _ => Finding::warning("rdma", summary, "if it is to be used, check its cable and bring its interface up"),
    };
    finding.with(json!({"device": device, "port": number, "state": state, "link": link, "rate": rate}))
}

/// What else an active port needs before Weft can use it.
fn device_access() -> Option<Finding> {
    const MANAGER: &str = "/dev/infiniband/rdma_cm";
    if let Err(error) = try_loading(Path::new("librdmacm.so.1"), "rdma_connect") {
        return Some(Finding::warning("rdma", error, "install rdma-core (Debian: librdmacm1 ibverbs-providers)"));
    }
    let error = OpenOptions::new().read(true).write(true).open(MANAGER).err()?;
    let cure = "modprobe rdma_ucm; in a container, pass /dev/infiniband in";
    Some(Finding::warning("rdma", format!("{MANAGER}: {error}"), cure))
}
