//! The other side of a scenario. It runs the closures that it is handed, and between them makes progress.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use weft_process::Guard;

use super::link::{Link, Plain};
use super::wait::poll_for;
use super::{Config, Node, SETTINGS};
use crate::fabric::{ANYONE, Address, Name};

pub const PEER_ARGUMENT: &str = "--serve-as-peer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The endpoint is its own peer.
    Itself,
    /// Another endpoint of this thread.
    Neighbour,
    Process,
}

enum Body {
    Local(Arc<Node>),
    /// There is no guard if an agent started the process.
    Remote(Link, Option<Guard>),
}

pub struct Peer {
    /// The peer in the address vector of the node that it joined.
    pub at: Address,
    /// That node in the peer's address vector.
    pub home: Address,
    body: Body,
    killed: Cell<bool>,
}

thread_local! {
    /// The node of a peer process.
    static NODE: RefCell<Option<Arc<Node>>> = const { RefCell::new(None) };
}

/// The result of a closure that a peer is running. Results have to be collected in order.
pub struct Running<'a, R>(&'a Link, PhantomData<R>);

impl<R: Plain> Running<'_, R> {
    pub fn is_done(&self) -> bool {
        self.0.is_readable()
    }

    /// The closure's own waits have limits, so this one needs none.
    pub fn join(self) -> R {
        poll_for(Duration::MAX, || self.is_done());
        // SAFETY: `run_job` answers with an `R`.
        unsafe { self.0.receive() }.expect("the peer has gone")
    }
}

fn run_job<R: Plain, F: FnOnce() -> R + Plain>(link: &Link) {
    // SAFETY: `start_bare` sends this function and then an `F`.
    link.send(unsafe { link.receive::<F>() }.expect("a job")());
}

fn start_process(channel: impl Into<OwnedFd>) -> Guard {
    let mut command = Command::new("/proc/self/exe");
    Guard::spawn(command.arg(PEER_ARGUMENT).stdin(channel.into())).expect("starting a peer")
}

/// The life of a peer process. Its standard input is the control channel.
pub fn serve() {
    let link = Link::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    link.send(serve as *const () as usize);
    loop {
        if NODE.with_borrow(Option::is_some) {
            poll_for(Duration::MAX, || link.is_readable());
        }
        // SAFETY: each job starts with its `run_job`.
        let Some(job) = (unsafe { link.receive::<fn(&Link)>() }) else { return };
        job(&link);
    }
}

/// Starts a peer for each connection, for scenarios on another host. It runs whatever it is sent, so it
/// belongs only on a network that was made for the test.
pub fn act_as_agent(address: &str) {
    let mut peers = Vec::new();
    for stream in TcpListener::bind(address).expect("listening").incoming() {
        let stream = stream.expect("accepting");
        stream.set_nodelay(true).unwrap();
        peers.retain_mut(|peer: &mut Guard| peer.status().is_none());
        peers.push(start_process(stream));
    }
}

impl Peer {
    fn new(body: Body) -> Self {
        Self { at: ANYONE, home: ANYONE, body, killed: Cell::new(false) }
    }

    /// An endpoint of this thread.
    pub fn local(node: Arc<Node>) -> Self {
        Self::new(Body::Local(node))
    }

    /// A process that has not opened anything yet.
    pub fn spawn() -> Self {
        Self::spawn_by(SETTINGS.agent.as_deref())
    }

    /// The same on this host, even if there is an agent.
    pub fn spawn_here() -> Self {
        Self::spawn_by(None)
    }

    fn spawn_by(agent: Option<&str>) -> Self {
        let (link, guard) = if let Some(agent) = agent {
            let stream = TcpStream::connect(agent).expect("reaching the agent");
            stream.set_nodelay(true).unwrap();
            (Link::new(stream), None)
        } else {
            let (ours, theirs) = UnixStream::pair().unwrap();
            (Link::new(ours), Some(start_process(theirs)))
        };
        // SAFETY: `serve` starts with an address.
        assert_eq!(unsafe { link.receive() }, Some(serve as *const () as usize), "the peer is not this program");
        Self::new(Body::Remote(link, guard))
    }

    /// A peer with an endpoint. It and `node` are in each other's address vector.
    pub fn at(place: Place, node: &Arc<Node>, config: Config) -> Self {
        match place {
            Place::Itself => Self::local(node.clone()).meet(node),
            Place::Neighbour => Self::local(Node::open(config)).meet(node),
            Place::Process => Self::spawn().join(node, config),
        }
    }

    pub fn of(node: &Arc<Node>, config: Config) -> Self {
        Self::at(Place::Process, node, config)
    }

    pub fn join(self, node: &Node, config: Config) -> Self {
        self.open(config);
        self.meet(node)
    }

    pub fn meet(mut self, node: &Node) -> Self {
        let name = node.name();
        self.at = node.insert(self.name());
        self.home = if self.is(node) { self.at } else { self.run(move |peer| peer.insert(name)) };
        self
    }

    /// Undoes `meet`.
    pub fn part(self, node: &Node) -> Self {
        let home = self.home;
        node.remove(self.at);
        if !self.is(node) {
            self.run(move |peer| peer.remove(home));
        }
        self
    }

    fn is(&self, node: &Node) -> bool {
        matches!(&self.body, Body::Local(own) if std::ptr::eq(&**own, node))
    }

    pub fn open(&self, config: Config) {
        self.open_with(move || Node::open(config));
    }

    pub fn open_with(&self, open: impl FnOnce() -> Arc<Node> + Plain) {
        self.run_bare(move || NODE.set(Some(open())));
    }

    /// Closes the endpoint. The process lives on.
    pub fn close(&self) {
        self.start_closing().join();
    }

    pub fn start_closing(&self) -> Running<'_, ()> {
        self.start_bare(|| NODE.set(None))
    }

    pub fn name(&self) -> Name {
        self.run(|peer| peer.name())
    }

    pub fn start_bare<R: Plain, F: FnOnce() -> R + Plain>(&self, job: F) -> Running<'_, R> {
        let Body::Remote(link, _) = &self.body else { panic!("the peer has no process of its own") };
        link.send::<fn(&Link)>(run_job::<R, F>);
        link.send(job);
        Running(link, PhantomData)
    }

    /// Runs a closure in the peer's process, whether that has an endpoint or not.
    pub fn run_bare<R: Plain>(&self, job: impl FnOnce() -> R + Plain) -> R {
        self.start_bare(job).join()
    }

    pub fn start<R: Plain>(&self, job: impl FnOnce(&Arc<Node>) -> R + Plain) -> Running<'_, R> {
        self.start_bare(move || job(&NODE.with_borrow(Clone::clone).expect("an open endpoint")))
    }

    pub fn run<R: Plain>(&self, job: impl FnOnce(&Arc<Node>) -> R + Plain) -> R {
        match &self.body {
            Body::Local(node) => job(node),
            Body::Remote(..) => self.start(job).join(),
        }
    }

    fn pid(&self) -> Pid {
        let Body::Remote(_, Some(guard)) = &self.body else { panic!("the peer is not a process on this host") };
        guard.pid()
    }

    fn signal(&self, signal: Signal, effect: WaitPidFlag) {
        kill(self.pid(), signal).unwrap();
        waitid(Id::Pid(self.pid()), effect | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
    }

    /// Kills the process, and not its children.
    pub fn kill(&self) {
        self.killed.set(true);
        if matches!(self.body, Body::Remote(_, None)) {
            // The channel ends with the process.
            let dying = self.start_bare(super::host::die);
            super::until("the peer's death", || dying.is_done().then_some(()));
        } else {
            self.signal(Signal::SIGKILL, WaitPidFlag::WEXITED);
        }
    }

    /// Runs a closure in a peer that has no endpoint, and shows `visit` each system call before it is made. The
    /// peer is killed, and there is no result, if `visit` gives `false`.
    pub fn trace<R: Plain>(&self, job: impl FnOnce() -> R + Plain, mut visit: impl FnMut(i64) -> bool) -> Option<R> {
        let pid = self.pid();
        ptrace::seize(pid, ptrace::Options::PTRACE_O_TRACESYSGOOD).unwrap();
        ptrace::interrupt(pid).unwrap();
        waitpid(pid, None).unwrap();
        let running = self.start_bare(job);
        while !running.is_done() {
            ptrace::syscall(pid, None).unwrap();
            assert_eq!(waitpid(pid, None), Ok(WaitStatus::PtraceSyscall(pid)));
            // SAFETY: all zeroes is a valid description, the kernel writes at most its size, and `op` names the member.
            let call = unsafe {
                let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
                assert!(libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, pid.as_raw(), size_of_val(&info), &mut info) > 0);
                (info.op == libc::PTRACE_SYSCALL_INFO_ENTRY).then_some(info.u.entry.nr as i64)
            };
            if call.is_some_and(|call| !visit(call)) {
                self.kill();
                return None;
            }
        }
        ptrace::detach(pid, None).unwrap();
        Some(running.join())
    }

    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP, WaitPidFlag::WSTOPPED);
    }

    pub fn resume(&self) {
        kill(self.pid(), Signal::SIGCONT).unwrap();
    }
}

impl Drop for Peer {
    /// So that every scenario also checks that its peers are alive and can close.
    fn drop(&mut self) {
        if matches!(self.body, Body::Remote(..)) && !self.killed.get() {
            self.close();
        }
    }
}
