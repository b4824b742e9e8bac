//! Whether cross-memory attach works between two processes, and what forbids it if not.

use std::{fs, io};

use serde_json::json;

use super::{prefix, read};
use crate::{
    Subject,
    peer::Peer,
    report::Finding,
    sys::{Result, process},
};

/// What the kernel goes by, as one process looks at another.
#[derive(Clone, Copy, Default)]
struct Circumstances {
    /// Why the process cannot read even its own memory, which only a filter or the kernel's build can forbid.
    own_errno: Option<i32>,
    has_filter: bool,
    other_user_namespace: bool,
    other_user: bool,
    yama_scope: u8,
}

/// A line of `/proc/PID/status`, which everyone may read.
fn status(process: &str, field: &str) -> String {
    let text = read(format!("/proc/{process}/status"));
    text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap_or_default().trim().into()
}

/// Why a process cannot be read. The address is mapped nowhere, and the kernel checks permission first.
fn refusal(pid: i32) -> Option<i32> {
    process::peek(pid, 0).err()?.raw_os_error().filter(|&errno| errno != libc::EFAULT)
}

/// Whether a process is in another namespace of a kind, if we may know.
fn is_apart(pid: &str, kind: &str) -> Option<bool> {
    let [ours, theirs] = ["self", pid].map(|process| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok());
    Some(ours? != theirs?)
}

impl Circumstances {
    fn towards(pid: i32) -> Self {
        let pid = &pid.to_string();
        let other_user = ["Uid", "Gid"].iter().any(|field| status("self", field) != status(pid, field));
        // From inside a user namespace, the namespaces of a process outside it cannot be read.
        let is_contained = !read("/proc/self/uid_map").ends_with(&u32::MAX.to_string());
        Self {
            own_errno: refusal(std::process::id() as i32),
            has_filter: status("self", "Seccomp") == "2",
            other_user_namespace: is_apart(pid, "user").unwrap_or(is_contained && !other_user),
            other_user,
            yama_scope: read("/proc/sys/kernel/yama/ptrace_scope").parse().unwrap_or(0),
        }
    }

    /// The cause's name, what it means, and the cure.
    fn cause(self) -> [&'static str; 3] {
        match self {
            Self { own_errno: Some(_), has_filter: true, .. } => SECCOMP,
            Self { own_errno: Some(_), .. } => {
                ["kernel", "the kernel lacks the call", "use a kernel with CONFIG_CROSS_MEMORY_ATTACH"]
            }
            Self { other_user_namespace: true, .. } => [
                "namespace",
                "the processes are in different user namespaces",
                "start both in one user namespace (Apptainer: run them in one instance; Podman: --userns=container:NAME)",
            ],
            Self { other_user: true, .. } => {
                ["user", "the processes have different user or group ids", "run both with the same ids"]
            }
            Self { yama_scope: 1 | 2, .. } => [
                "yama",
                "Yama's ptrace_scope forbids it between processes that are not parent and child",
                "sysctl kernel.yama.ptrace_scope=0, or give the program CAP_SYS_PTRACE",
            ],
            Self { yama_scope: 3.., .. } => {
                ["yama", "Yama's ptrace_scope is 3, which lasts until a reboot", "boot with kernel.yama.ptrace_scope=0"]
            }
            _ => [
                "unknown",
                "the peer is not dumpable or has more capabilities, or a security module forbids it",
                "look for a setuid program, prctl(PR_SET_DUMPABLE), or a ptrace denial by SELinux or AppArmor",
            ],
        }
    }
}

const SECCOMP: [&str; 3] = [
    "seccomp",
    "a seccomp filter forbids it",
    "allow process_vm_readv and process_vm_writev in the profile (Docker: --cap-add SYS_PTRACE)",
];

fn refused(check: &'static str, error: &str, [name, meaning, cure]: [&str; 3]) -> Finding {
    let summary = format!("CMA is refused: {error}; {meaning}. Large transfers take two copies, not one");
    Finding::warning(check, summary, cure).with(json!({"works": false, "cause": name}))
}

fn verdict(check: &'static str, whom: &str, pid: i32, errno: Option<i32>) -> Finding {
    match errno.map(io::Error::from_raw_os_error) {
        None => Finding::ok(check, format!("CMA works {whom}")).with(json!({"works": true})),
        Some(error) => refused(check, &error.to_string(), Circumstances::towards(pid).cause()),
    }
}

pub fn check(subject: &Subject) -> Vec<Finding> {
    let siblings = between_siblings(subject);
    // A filter forbids it towards every process, and might kill this one for trying.
    let other = subject.pid.filter(|_| siblings.facts["cause"] != SECCOMP[0]);
    [siblings].into_iter().chain(other.into_iter().flat_map(towards)).collect()
}

fn between_siblings(subject: &Subject) -> Finding {
    let examine = || -> Result<Finding> {
        let (mut target, mut reader) = (Peer::start(subject)?, Peer::start(subject)?);
        let at = json!([target.pid(), target.ask(json!({"do": "show"}))?]);
        let errno = match reader.ask(json!({"do": "peek", "at": at})) {
            // A filter may kill, where it could return an error.
            Err(error) if error.contains("SIGSYS") => {
                let cure = format!("set {}DISABLE_CMA=1, or {}", prefix(&subject.provider), SECCOMP[2]);
                return Ok(refused(
                    "cma",
                    &error,
                    [SECCOMP[0], "a seccomp filter kills a process that tries it", &cure],
                ));
            }
            answer => answer?.as_i64().filter(|&errno| errno != 0),
        };
        Ok(verdict("cma", "between two processes", target.pid(), errno.map(|errno| errno as i32)))
    };
    examine().unwrap_or_else(|error| Finding::failed("cma", error, "see ulimit -u and ulimit -n"))
}

/// What stands between this process and a running one.
fn towards(pid: i32) -> Vec<Finding> {
    let (name, join) =
        (&pid.to_string(), "start both in one PID namespace (Docker: --pid=host or --pid=container:NAME)");
    let depth = |process| status(process, "NSpid").split_whitespace().count();
    let mut findings = vec![match refusal(pid) {
        Some(libc::ESRCH) => {
            let meaning = "the process has ended, or is in a PID namespace that this one cannot see";
            refused("peer", &format!("there is no process {pid}"), ["namespace", meaning, join])
        }
        None if depth(name) != depth("self") => {
            let meaning = "it is in a PID namespace of its own";
            refused("peer", &format!("process {pid} cannot name this one"), ["namespace", meaning, join])
        }
        errno => verdict("peer", &format!("towards process {pid}"), pid, errno),
    }];
    if is_apart(name, "net") == Some(true) {
        let cure = "share the network namespace, or give both the same directory in the socket_dir parameter";
        findings.push(Finding::warning("peer", format!("process {pid} is in another network namespace"), cure));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_barrier_that_the_kernel_meets_is_blamed() {
        let yama = Circumstances { yama_scope: 1, has_filter: true, ..Circumstances::default() };
        for (circumstances, cause) in [
            (yama, "yama"),
            (Circumstances { own_errno: Some(libc::EPERM), ..yama }, "seccomp"),
            (Circumstances { own_errno: Some(libc::ENOSYS), has_filter: false, ..yama }, "kernel"),
            (Circumstances { other_user_namespace: true, other_user: true, ..yama }, "namespace"),
            (Circumstances { other_user: true, ..yama }, "user"),
            (Circumstances { yama_scope: 0, ..yama }, "unknown"),
        ] {
            assert_eq!(circumstances.cause()[0], cause);
        }
    }
}
