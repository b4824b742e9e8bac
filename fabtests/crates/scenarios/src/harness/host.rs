//! What scenarios see of their own process, and do to it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::socket::{UnixAddr, getsockname};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::time::ClockId;
use nix::unistd::{ForkResult, Pid, alarm};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::wait::forget_watched;
use super::{KIB, SETTINGS, until};

pub fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned());
    names.collect()
}

/// A field of `/proc/self/status`.
pub fn status(field: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().into()
}

/// A size from there, in bytes.
pub fn memory(field: &str) -> usize {
    status(field).trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() * KIB
}

pub fn is_asleep(thread: Pid) -> bool {
    fs::read_to_string(format!("/proc/self/task/{thread}/status")).expect("a thread that lives").contains("(sleeping)")
}

/// The socket on which this process's one endpoint listens.
pub fn own_listener() -> UnixAddr {
    let names = entries("/proc/self/fd").into_iter().filter_map(|name| getsockname(name.parse().unwrap()).ok());
    names.into_iter().find(|name: &UnixAddr| name.as_abstract().is_some_and(|name| name.starts_with(b"weft"))).unwrap()
}

/// The `RLIMIT_NOFILE` under which this many more descriptors can be opened.
pub fn descriptor_limit_leaving(spare: u64) -> u64 {
    // SAFETY: the call only reads a descriptor's flags.
    (0..).filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0).nth(spare as usize).unwrap() as u64
}

/// Gives the heap room that it keeps, so that a limit on address space stops only mappings.
pub fn reserve_heap() {
    for option in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it takes two numbers.
        assert_eq!(unsafe { libc::mallopt(option, 16 << 20) }, 1);
    }
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}

/// Marks a line of a scenario's output that is shown even if it passes.
pub const REPORT: &str = "report: ";

pub struct Mapping {
    pub start: usize,
    pub len: usize,
    pub writable: bool,
}

/// The provider's shared memory in this process.
pub fn shared_mappings() -> Vec<Mapping> {
    let parse = |line: &str| {
        let columns: Vec<&str> = line.split(['-', ' ']).take(2).collect();
        let [start, end] = [0, 1].map(|column| usize::from_str_radix(columns[column], 16).unwrap());
        Mapping { start, len: end - start, writable: line.contains(" rw-s ") }
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:weft") && !line.contains("weft-status")).map(parse).collect()
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub descriptors: usize,
    pub mappings: usize,
    pub threads: usize,
    pub heap: usize,
}

impl Usage {
    pub fn now() -> Self {
        // SAFETY: no arguments.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            descriptors: entries("/proc/self/fd").len(),
            mappings: shared_mappings().len(),
            threads: entries("/proc/self/task").len(),
            heap: heap.uordblks + heap.hblkhd,
        }
    }

    /// Waits for this process to use no more than it did then, but for `heap` bytes.
    pub fn assert_level(self, heap: usize) {
        let is_level = |now: Self| {
            now.descriptors <= self.descriptors
                && now.mappings <= self.mappings
                && now.threads <= self.threads
                && now.heap <= self.heap + heap
        };
        super::wait::poll_for(Duration::from_secs(2) * SETTINGS.slowness, || is_level(Self::now()));
        let now = Self::now();
        assert!(is_level(now), "usage grew from {self:?} to {now:?}");
    }
}

pub fn processor_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap().into()
}

/// Sets a soft limit and returns the one from before.
pub fn limit(resource: Resource, soft: u64) -> u64 {
    let (before, hard) = getrlimit(resource).unwrap();
    setrlimit(resource, soft, hard)
        .unwrap_or_else(|_| panic!("{resource:?} cannot be {soft}: its hard limit is {hard}"));
    before
}

/// Runs `action`, and returns the provider's warnings from that time, those of peers on this host included.
pub fn warnings<T>(action: impl FnOnce() -> T) -> (T, Vec<String>) {
    // Standard error is the scenario's log. Reading it needs no new descriptor.
    let read_from = |start: usize| {
        let (mut log, mut block) = (Vec::new(), [0; 4096]);
        while let count @ 1.. = nix::sys::uio::pread(std::io::stderr(), &mut block, (start + log.len()) as i64).unwrap()
        {
            log.extend(&block[..count]);
        }
        log
    };
    let start = read_from(0).len();
    let result = action();
    let (log, ours) = (read_from(start), format!(":{}:", SETTINGS.provider));
    let lines = String::from_utf8_lossy(&log);
    let texts = lines.lines().filter(|line| line.contains(&ours)).filter_map(|line| line.split_once("<warn>"));
    (result, texts.map(|(_, text)| text.to_lowercase()).collect())
}

/// Makes `process_vm_readv` and `process_vm_writev` fail in this process, as a container's profile does.
pub fn refuse_cma(errno: i32) {
    let calls = BTreeMap::from([(libc::SYS_process_vm_readv, vec![]), (libc::SYS_process_vm_writev, vec![])]);
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, SeccompAction::Errno(errno as u32), machine);
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Gives up root in all but access to files, so that the libraries can still be loaded. Call it before the first
/// use of libfabric: the kernel refuses RDMA descriptors that were opened with other credentials.
pub fn act_as_nobody() {
    nix::unistd::seteuid(65534.into()).unwrap();
    nix::unistd::setfsuid(0.into());
}

pub fn exit(status: i32) -> ! {
    // SAFETY: it ends the process.
    unsafe { libc::_exit(status) }
}

/// Ends this process as a kill from outside would.
pub fn die() {
    nix::sys::signal::raise(Signal::SIGKILL).unwrap();
}

/// Runs `child` in a forked process, which ends within a minute whatever happens to this one.
pub fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: scenarios fork only while they have one thread.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            alarm::set(60 * SETTINGS.slowness);
            forget_watched();
            child();
            exit(0)
        }
    }
}

pub fn reap(child: Pid) -> WaitStatus {
    until("a child to end", || Some(waitpid(child, Some(WaitPidFlag::WNOHANG)).unwrap()).filter(|s| s.pid().is_some()))
}

/// Returns in a child, while this process waits for it. That is how to get into a new PID namespace.
pub fn continue_in_child() {
    // SAFETY: as for `fork`.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }.unwrap() {
        exit(i32::from(waitpid(child, None) != Ok(WaitStatus::Exited(child, 0))));
    }
    set_pdeathsig(Signal::SIGKILL).unwrap();
}
