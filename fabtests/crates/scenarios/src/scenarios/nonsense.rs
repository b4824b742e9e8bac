//! A peer with a wild pointer: it damages the memory that it shares with us.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_peer_that_writes_nonsense_is_cut_off_with_one_warning: shm,
        damaged_records_harm_only_their_own_link: each_path shm,
        a_greeting_that_makes_no_sense_is_refused: shm,
    ]
}

/// Every word that this process shares and can write.
fn shared_words() -> impl Iterator<Item = &'static AtomicU64> {
    let words = |mapping: host::Mapping| {
        // SAFETY: the mapping stays until the endpoint is next called, and these processes are killed before that.
        unsafe { std::slice::from_raw_parts(mapping.start as *const AtomicU64, mapping.len.min(64 * KIB) / 8) }
    };
    host::shared_mappings().into_iter().filter(|mapping| mapping.writable).flat_map(words)
}

fn a_peer_that_writes_nonsense_is_cut_off_with_one_warning() {
    let (node, other) = connected_pair(Config::default());
    let bad = Peer::of(&node, Config::default());
    converse(&node, &bad, 8);
    bad.run(|peer| peer.hold());
    let open = node.send(with(bad.at).flags(FI_DELIVERY_COMPLETE), 8, 1);
    let (error, warnings) = host::warnings(|| {
        // One of these has the low byte that makes a record look new.
        for low in 0..=255 {
            bad.run(move |_| shared_words().for_each(|word| word.store(!0xFF | low, Relaxed)));
            node.peek(with(ANYONE).any_tag());
        }
        node.wait(open).error
    });
    assert_eq!(error, Some(FI_EIO));
    // The other warning is for the operation that has failed.
    assert!(matches!(&warnings[..], [first, _] if first.contains("cut off")), "{warnings:?}");
    exercise(&node, &other);
    bad.kill();
}

/// Real records of every kind, with a few bytes changed, get further into the provider than random ones.
fn damaged_records_harm_only_their_own_link() {
    const LEN: usize = 300_000;
    let (node, other) = connected_pair(Config::default());
    let (open, private) = (node.expose(Buffer::blank(LEN)), node.expose_for(Buffer::blank(LEN), FI_REMOTE_READ));
    for round in 0..100 {
        let bad = Peer::of(&node, Config::default());
        converse(&node, &bad, 8);
        let home = bad.home;
        node.hold();
        let window = bad.run(|peer| (peer.expose(Buffer::blank(LEN)), peer.hold()).0);
        let receives = [8, 8, 5000, 20_000, LEN].map(|len| node.receive(with(bad.at).any_tag(), len));
        node.send(with(bad.at).flags(FI_DELIVERY_COMPLETE), LEN, 1);
        [8, 20_000].into_iter().for_each(|len| _ = node.read(with(bad.at), window.part(0, len)));
        node.offer_add(with(bad.at), window, 1, true).unwrap();
        for pass in 0..2 {
            bad.run(move |peer| {
                fastrand::seed(SETTINGS.seed << 32 | round << 1 | pass);
                let before: Vec<u64> = shared_words().map(|word| word.load(Relaxed)).collect();
                if pass == 0 {
                    peer.receive(with(ANYONE), LEN);
                    for len in [8, 5000, 20_000, LEN] {
                        peer.send(with(home).tag(1), len, 1);
                        peer.write(with(home), open.part(0, len), 1);
                        peer.read(with(home), private.part(0, len));
                    }
                    peer.offer_add(with(home), open, 1, true).unwrap();
                }
                // In the second pass the peer may itself meet what it has damaged.
                (0..3).for_each(|_| drop(peer.queue.read()));
                let is_new = |(word, old): &(&AtomicU64, u64)| word.load(Relaxed) != *old;
                let fresh: Vec<_> = shared_words().zip(before).filter(is_new).map(|(word, _)| word).collect();
                // Payloads are most of it, and their words have high bits set.
                let fresh: Vec<_> = fresh.into_iter().filter(|word| word.load(Relaxed) >> 48 == 0).collect();
                for word in (0..3).filter_map(|_| fastrand::choice(&fresh)) {
                    word.fetch_xor(u64::from(fastrand::u8(1..)) << (8 * fastrand::u32(..8)), Relaxed);
                }
            });
            (0..5).for_each(|_| node.poll());
        }
        bad.kill();
        node.release();
        node.await_refusal(bad.at);
        receives.into_iter().for_each(|receive| node.cancel(receive));
        node.settle();
        node.remove(bad.at);
        assert!(node.exposed(private).is_blank(), "a region was written without the right");
        converse(&node, &other, mixed_size(round, 18));
    }
}

fn a_greeting_that_makes_no_sense_is_refused() {
    let (node, other) = connected_pair(Config::default());
    let (name, usage) = (host::own_listener(), host::Usage::now());
    for packet in [&b"%s%n"[..], b"Weft\xFF", &[0xFF; 5000]] {
        let flags = SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).unwrap();
        socket::connect(socket.as_raw_fd(), &name).unwrap();
        socket::send(socket.as_raw_fd(), packet, MsgFlags::empty()).unwrap();
        let is_closed = || socket::recv(socket.as_raw_fd(), &mut [0; 256], MsgFlags::empty()) == Ok(0);
        let ((), warnings) = host::warnings(|| until("the socket to close", || is_closed().then_some(())));
        assert_eq!(warnings.len(), 1, "{warnings:?}");
    }
    usage.assert_level(64 * KIB);
    converse(&node, &other, 8);
}
