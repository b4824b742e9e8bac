//! Whether a server has begun to listen: on TCP, on a Unix socket, or through rdma_cm.

use std::fs;
use std::process::{Command, Stdio};

pub fn listens(pid: i32) -> bool {
    let links: Vec<String> = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()?.into_os_string().into_string().ok())
        .collect();
    let listed = |table: &str, state_column: usize, listening: &str, inode_column: usize| {
        fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default().lines().any(|line| {
            let columns: Vec<&str> = line.split_whitespace().collect();
            columns.get(state_column) == Some(&listening)
                && columns.get(inode_column).is_some_and(|inode| links.contains(&format!("socket:[{inode}]")))
        })
    };
    listed("tcp", 3, "0A", 9)
        || listed("tcp6", 3, "0A", 9)
        || listed("unix", 3, "00010000", 6)
        || (links.iter().any(|link| link.ends_with("/rdma_cm")) && listens_on_rdma(pid))
}

fn listens_on_rdma(pid: i32) -> bool {
    let Ok(output) = Command::new("rdma").args(["res", "show", "cm_id"]).stderr(Stdio::null()).output() else {
        return false;
    };
    let owner = format!(" pid {pid} ");
    String::from_utf8_lossy(&output.stdout).lines().any(|line| line.contains(" LISTEN ") && line.contains(&owner))
}
