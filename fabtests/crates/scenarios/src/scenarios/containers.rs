//! What containers take away: `/dev/shm`, CMA, and shared namespaces. And processes of other users.

use std::io::Write;
use std::os::fd::AsRawFd;

use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use nix::unistd::Uid;
use weft_process::enter_namespaces;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_full_dev_shm_does_not_matter: each_path shm,
        cma_can_be_refused_from_the_start: shm,
        cma_can_be_refused_between_transfers: shm,
        cma_can_be_refused_in_the_middle_of_a_transfer: shm,
        processes_with_one_pid_in_two_namespaces_are_told_apart: shm,
        a_peer_can_be_in_another_user_namespace: shm,
        network_namespaces_meet_in_a_socket_directory: shm,
        another_network_namespace_is_unreachable_at_once: shm,
        another_user_is_refused_in_both_directions: shm root,
        another_users_connection_gets_no_memory: shm root,
        a_name_that_another_user_took_first_is_not_trusted: shm root,
    ]
}

fn a_full_dev_shm_does_not_matter() {
    enter_namespaces(CloneFlags::CLONE_NEWNS).unwrap();
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    mount(Some("tmpfs"), "/dev/shm", Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
    assert!(std::fs::File::create("/dev/shm/filler").unwrap().write_all(&[1; 128 * KIB]).is_err());
    let (node, peer) = pair(Config::default());
    exercise(&node, &peer);
}

const LARGE: usize = 24 * MIB;

/// Two processes that know each other, each with the other's address. A filter or a namespace cannot be taken off
/// again, so the scenario's own process gets none.
struct Couple([(Peer, Address); 2]);

impl Couple {
    /// `prepare` is given each process, and its number, before it opens anything.
    fn new(prepare: impl Fn(&Peer, usize)) -> Self {
        let peers = [0, 1].map(|side| {
            let peer = Peer::spawn();
            prepare(&peer, side);
            peer.open(Config::default());
            peer
        });
        let mut names = peers.each_ref().map(Peer::name).to_vec();
        assert_ne!(names[0], names[1]);
        Self(peers.map(|peer| {
            let name = names.pop().unwrap();
            let other = peer.run(move |peer| peer.insert(name));
            (peer, other)
        }))
    }

    fn each(&self, job: fn(&Node)) {
        self.0.iter().for_each(|(peer, _)| peer.run(move |peer| job(peer)));
    }

    /// A large send, write and read from each side, with `meanwhile` after some polls of each.
    fn cross(&self, polls: usize, meanwhile: impl FnOnce()) {
        self.each(Node::hold);
        let targets = [0, 1].map(|side| {
            self.0[side].0.run(move |peer| {
                let memory = [Buffer::blank(LARGE), Buffer::payload(LARGE, 4 + side as u64)];
                (peer.receive(with(ANYONE), LARGE), memory.map(|memory| peer.expose(memory)))
            })
        });
        let reads = [0, 1].map(|side| {
            let (at, [written, read], seed) = (self.0[side].1, targets[1 - side].1, 1 - side as u64);
            self.0[side].0.run(move |peer| {
                peer.send(with(at), LARGE, seed);
                peer.write(with(at).flags(FI_DELIVERY_COMPLETE), written, 2 + seed);
                peer.read(with(at), read)
            })
        });
        (0..polls).for_each(|_| self.each(Node::poll));
        meanwhile();
        self.each(Node::release);
        for (side, (peer, _)) in self.0.iter().enumerate() {
            let (receive, read, seed) = (targets[side].0, reads[side], side as u64);
            peer.run(move |peer| {
                peer.wait(receive).holds(LARGE, seed);
                peer.finish(read).memory().assert_holds(5 - seed);
                assert_eq!(peer.finish_all(), 2);
            });
        }
        for (seed, ((peer, _), (_, [written, read]))) in (2..).zip(self.0.iter().zip(targets)) {
            peer.run(move |peer| (peer.withdraw(written).assert_holds(seed), drop(peer.withdraw(read))));
        }
    }

    fn refuse_cma(&self, errors: [i32; 2]) {
        self.0.iter().zip(errors).for_each(|((peer, _), error)| refuse_cma(peer, error));
    }
}

/// The error that each side gets, if any.
const REFUSALS: [[i32; 2]; 3] = [[libc::EPERM, 0], [0, libc::ENOSYS], [libc::ENOSYS, libc::EPERM]];

fn refuse_cma(peer: &Peer, error: i32) {
    if error != 0 {
        peer.run_bare(move || host::refuse_cma(error));
    }
}

fn cma_can_be_refused_from_the_start() {
    for errors in REFUSALS {
        Couple::new(|peer, side| refuse_cma(peer, errors[side])).cross(0, || ());
    }
}

fn cma_can_be_refused_between_transfers() {
    for errors in REFUSALS {
        let couple = Couple::new(|_, _| ());
        couple.cross(0, || ());
        couple.each(|node| assert_eq!(node.endpoint.path_stats("cma").unwrap().messages, 3));
        couple.refuse_cma(errors);
        couple.cross(0, || ());
    }
}

fn cma_can_be_refused_in_the_middle_of_a_transfer() {
    for errors in REFUSALS {
        let couple = Couple::new(|_, _| ());
        couple.cross(0, || ());
        couple.cross(1, || {
            couple.each(|node| assert!(!node.is_settled()));
            couple.refuse_cma(errors);
        });
    }
}

fn enter(peer: &Peer, kinds: CloneFlags) {
    peer.run_bare(move || {
        enter_namespaces(kinds).unwrap();
        if kinds.contains(CloneFlags::CLONE_NEWPID) {
            host::continue_in_child();
        }
    });
}

fn processes_with_one_pid_in_two_namespaces_are_told_apart() {
    // The two are one program with one history, so a read of the wrong process would find mapped memory.
    let couple = Couple::new(|peer, _| enter(peer, CloneFlags::CLONE_NEWPID));
    couple.each(|_| assert_eq!(std::process::id(), 1));
    couple.cross(0, || ());

    // From outside, the peer has a pid; from inside, we have none.
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    enter(&peer, CloneFlags::CLONE_NEWPID);
    let peer = peer.join(&node, Config::default());
    exercise(&node, &peer);
    peer.kill();
    node.await_refusal(peer.at);
}

fn a_peer_can_be_in_another_user_namespace() {
    for inside in [[true, false], [true, true]] {
        let prepare = |peer: &Peer, side: usize| _ = inside[side].then(|| enter(peer, CloneFlags::CLONE_NEWUSER));
        Couple::new(prepare).cross(0, || ());
    }
}

fn network_namespaces_meet_in_a_socket_directory() {
    let folder = tempfile::tempdir().unwrap();
    set_parameter("socket_dir", folder.path().display());
    Couple::new(|peer, _| enter(peer, CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID)).cross(0, || ());
    assert_eq!(host::entries(folder.path()), [""; 0], "sockets are left behind");
}

fn another_network_namespace_is_unreachable_at_once() {
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    enter(&peer, CloneFlags::CLONE_NEWNET);
    peer.open(Config::default());
    let (result, warnings) = host::warnings(|| node.addresses.insert(peer.name()));
    assert_eq!(result, Err(FI_EINVAL));
    assert!(warnings.iter().any(|warning| warning.contains("another network namespace")), "{warnings:?}");
}

fn another_user() -> Peer {
    let peer = Peer::spawn();
    peer.run_bare(|| {
        // That user may not be able to load the provider.
        Config::default().info().unwrap();
        nix::unistd::setuid(Uid::from_raw(65534)).unwrap();
    });
    peer
}

fn assert_refused(node: &Node, at: Address) {
    let mappings = host::shared_mappings().len();
    let (result, warnings) = host::warnings(|| node.try_post(with(at), Transfer::Send(&[Buffer::blank(8)])));
    assert_eq!((result, host::shared_mappings().len()), (Err(FI_EACCES), mappings));
    assert!(warnings.iter().any(|warning| warning.contains("another user")), "{warnings:?}");
}

fn another_user_is_refused_in_both_directions() {
    let (node, friend) = pair(Config::default());
    let stranger = another_user().join(&node, Config::default());
    assert_refused(&node, stranger.at);
    stranger.run(move |node| assert_refused(node, stranger.home));
    converse(&node, &friend, 8);
}

fn another_users_connection_gets_no_memory() {
    let (node, stranger) = (Node::open(Config::default()), another_user());
    let (name, usage) = (host::own_listener(), host::Usage::now());
    let ((), warnings) = host::warnings(|| {
        stranger.run_bare(move || {
            let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::empty(), None).unwrap();
            socket::connect(socket.as_raw_fd(), &name).unwrap();
            assert_eq!(socket::recv(socket.as_raw_fd(), &mut [0; 256], MsgFlags::empty()), Ok(0));
        })
    });
    assert!(warnings.iter().any(|warning| warning.contains("user 65534")), "{warnings:?}");
    usage.assert_level(64 * KIB);
    drop(node);
}

fn a_name_that_another_user_took_first_is_not_trusted() {
    let (config, squatter) = (Config::named(), another_user());
    squatter.open(config);
    assert_eq!(Node::try_open(config).err(), Some(FI_EADDRINUSE));
    let node = Node::open(Config::default());
    assert_refused(&node, node.insert(config.resolve()));
}
