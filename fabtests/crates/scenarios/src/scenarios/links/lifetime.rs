//! When links begin and end.

use std::thread::sleep;
use std::time::Duration;

use super::{crowd, inject, open_crowd};
use crate::fabric::*;
use crate::harness::*;

const BEAT: Duration = Duration::from_millis(100);

pub fn a_heartbeat_notices_a_death() {
    let (node, peer) = connected_pair(Config::default());
    node.hold();
    peer.kill();
    let fails = |_: &u32| {
        sleep(BEAT);
        node.try_post(with(peer.at), Transfer::Send(&[Buffer::blank(8)])).is_err()
            || node.queue.read().err() == Some(FI_EAVAIL)
    };
    let beats = if SETTINGS.uses_shared_memory() { 10 } else { 50 * SETTINGS.slowness };
    assert!((0..beats).find(fails).is_some(), "{beats} heartbeats to a dead peer succeeded");
}

/// Each of its reads is filled with an old peer's messages.
pub fn a_busy_endpoint_that_seldom_reads_notices_a_newcomer() {
    const BATCH: usize = 8;
    let (node, old) = connected_pair(Config::default());
    let new = Peer::of(&node, Config::default());
    let (old_home, new_home) = (old.home, new.home);
    node.hold();
    let greeting = new.run(move |peer| peer.send(with(new_home).tag(1).flags(FI_DELIVERY_COMPLETE), 8, 1));
    node.receive(with(ANYONE).tag(1), 8);
    let is_heard = |&number: &u64| {
        old.run(move |peer| (0..BATCH).for_each(|_| _ = inject(peer, old_home, 8, number).unwrap()));
        (0..BATCH).for_each(|_| _ = node.receive(with(ANYONE), 8));
        assert!(node.record(node.queue.read()));
        sleep(BEAT);
        new.run(move |peer| peer.has_ended(greeting))
    };
    assert!((0..5).find(is_heard).is_some(), "the newcomer was not heard within five reads");
}

const SERVERS: usize = 101;

/// Inserts, uses and removes more servers than there could be links to. They stay open throughout.
fn use_servers_in_turn(they_read: bool) {
    let (node, hosts) = (Node::open(Config::default()), [(); 5].map(|()| Peer::spawn()));
    let names = hosts.each_ref().map(|host| host.run_bare(open_crowd::<SERVERS>));
    let hear = |index: usize| _ = crowd()[index].expect(with(ANYONE), 8, index as u64);
    let usage = host::Usage::now();
    host::limit(nix::sys::resource::Resource::RLIMIT_NOFILE, 256);
    for (host, names) in hosts.iter().zip(names) {
        for (index, name) in names.into_iter().enumerate() {
            let at = node.insert(name);
            node.finish(node.send(with(at), 8, index as u64));
            if they_read {
                host.run_bare(move || hear(index));
            }
            node.remove(at);
        }
    }
    usage.assert_level(MIB);
    hosts.iter().filter(|_| !they_read).for_each(|host| host.run_bare(move || (0..SERVERS).for_each(hear)));
}

pub fn removed_servers_give_their_descriptors_back() {
    use_servers_in_turn(true);
}

pub fn servers_that_never_read_give_their_descriptors_back() {
    use_servers_in_turn(false);
}

/// The peer sends at moments that fall all around those at which the node lets the link go.
pub fn links_that_retire_under_traffic_lose_nothing() {
    const COUNT: u64 = 600;
    let (node, peer) = connected_pair(Config::default());
    let (name, home) = (peer.name(), peer.home);
    node.remove(peer.at);
    let sending = peer.start(move |peer| {
        for number in 0..COUNT {
            peer.finish(peer.send(with(home), mixed_size(number, 17), number));
            sleep(Duration::from_micros(fastrand::u64(..4000)));
        }
    });
    for number in 0..COUNT {
        node.expect(with(ANYONE), mixed_size(number, 17), number);
        let at = node.insert(name);
        node.finish(node.send(with(at), 8, number));
        node.remove(at);
    }
    sending.join();
    peer.run(|peer| (0..COUNT).for_each(|number| _ = peer.expect(with(ANYONE), 8, number)));
}

pub fn a_stopped_peer_delays_no_close_of_another_region() {
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    let (name, window) = (node.name(), node.expose(Buffer::blank(MIB)));
    let job = move || {
        let peer = Node::open(Config::default());
        let at = peer.insert(name);
        peer.finish(peer.send(with(at).flags(FI_DELIVERY_COMPLETE), 8, 1));
        peer.finish(peer.write(with(at), window, 2));
    };
    node.receive(with(ANYONE), 8);
    let mut closes = 0;
    // The peer stands still for as long as this runs.
    let at_each_call = |call| {
        if call == libc::SYS_process_vm_writev {
            nix::unistd::alarm::set(5 * SETTINGS.slowness);
            node.withdraw(node.expose(Buffer::blank(8)));
            nix::unistd::alarm::cancel();
            closes += 1;
        }
        node.poll();
        true
    };
    peer.trace(job, at_each_call).unwrap();
    assert!(closes > 0);
    node.exposed(window).assert_holds(2);
}
