//! Child processes that never outlive a test, and a private network for them.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getegid, geteuid};

/// A child in a process group of its own. The group is killed when the guard goes, and the child also
/// when the thread that started it does.
pub struct Guard {
    child: Child,
    status: Option<ExitStatus>,
}

impl Guard {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // SAFETY: the closure makes one system call and touches no memory.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(Self { child: command.process_group(0).spawn()?, status: None })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// How the child ended, if it has. What is left of its group then ends too.
    pub fn status(&mut self) -> Option<ExitStatus> {
        // The child stays a zombie until its group is killed, so that the id cannot be somebody else's.
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        if self.status.is_none() && waitid(Id::Pid(self.pid()), peek) != Ok(WaitStatus::StillAlive) {
            self.kill();
        }
        self.status
    }

    pub fn wait_until(&mut self, deadline: Instant) -> Option<ExitStatus> {
        while self.status().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.status
    }

    pub fn kill(&mut self) {
        if self.status.is_none() {
            // It fails only if nobody is left in the group.
            let _ = killpg(self.pid(), Signal::SIGKILL);
            self.status = self.child.wait().ok();
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Moves this process into new namespaces, by way of a user namespace if it lacks the privilege. It keeps
/// its user id. Call it before starting a thread.
pub fn enter_namespaces(kinds: CloneFlags) -> io::Result<()> {
    if !kinds.contains(CloneFlags::CLONE_NEWUSER) && unshare(kinds).is_ok() {
        return Ok(());
    }
    let (user, group) = (geteuid(), getegid());
    unshare(kinds | CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Gives this process and its children a network with only loopback, so that no port is contested.
pub fn enter_private_network() -> io::Result<()> {
    use std::os::fd::AsRawFd;

    enter_namespaces(CloneFlags::CLONE_NEWNET)?;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: all zeroes is a valid `ifreq`, and the call reads one.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The environment variable behind one of a provider's parameters.
pub fn parameter(provider: &str, name: &str) -> String {
    format!("FI_{provider}_{name}").to_uppercase()
}

/// A way to steer large transfers onto one data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Default,
    NoCma,
    Sar,
    Mmap,
    /// Over TCP: all that is not copied waits for its receive.
    Rendezvous,
}

impl Variant {
    pub const ALL: [Self; 5] = [Self::Default, Self::NoCma, Self::Sar, Self::Mmap, Self::Rendezvous];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::NoCma => "no-cma",
            Self::Sar => "sar",
            Self::Mmap => "mmap",
            Self::Rendezvous => "rendezvous",
        }
    }

    pub fn parameters(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Default => &[],
            Self::NoCma => &[("disable_cma", "1")],
            Self::Sar => &[("disable_cma", "1"), ("sar_threshold", "1099511627776")],
            Self::Mmap => &[("disable_cma", "1"), ("sar_threshold", "1")],
            Self::Rendezvous => &[("tcp_threshold", "16K")],
        }
    }
}

impl std::str::FromStr for Variant {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = || format!("expected one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(|variant| variant.name() == name).ok_or_else(known)
    }
}
