//! The links between endpoints: what they hold for a peer that does not read, when they begin and end, and what they
//! take and cost.

mod costs;
mod injects;
mod lifetime;
mod resources;

use std::cell::RefCell;
use std::sync::Arc;

use costs::*;
use injects::*;
use lifetime::*;
use resources::*;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_computing_peer_takes_a_queue_of_injects,
        injects_outlive_a_sender_that_is_killed: shm,
        injects_reach_another_pid_namespace_from_a_sender_that_is_killed: shm,
        an_answer_is_not_lost_behind_a_full_ring_at_close: shm,
        a_heartbeat_notices_a_death: local,
        a_busy_endpoint_that_seldom_reads_notices_a_newcomer: shm,
        removed_servers_give_their_descriptors_back: shm,
        servers_that_never_read_give_their_descriptors_back: shm,
        links_that_retire_under_traffic_lose_nothing: shm,
        a_stopped_peer_delays_no_close_of_another_region: shm,
        unread_greetings_take_no_descriptors_in_flight: shm,
        unread_greetings_of_hidden_processes_leave_room_for_others: shm,
        two_processes_with_22_endpoints_each_all_talk: shm,
        all_of_256_ranks_talk_while_half_compute: shm heavy,
        a_target_with_no_descriptors_gives_its_callers_an_error: shm,
        a_receiver_with_no_room_for_staging_gets_its_data: shm,
        a_process_that_hides_its_descriptors_is_reached: shm,
        a_limit_on_file_sizes_does_not_matter: shm,
        an_old_kernel_is_enough: shm,
        a_refused_system_call_is_named: shm,
        a_burst_on_first_contact_leaves_only_its_ring_in_memory: shm,
        idle_peers_do_not_slow_trywait: shm,
        idle_peers_do_not_slow_the_close_of_a_region: shm,
    ]
}

thread_local! {
    /// The endpoints of a process that stands for many peers.
    static CROWD: RefCell<Vec<Arc<Node>>> = RefCell::default();
}

/// Opens more of them. They make progress only when they are called.
fn open_crowd<const COUNT: usize>() -> [Name; COUNT] {
    let domain = Config::default().domain().unwrap();
    std::array::from_fn(|_| {
        let node = Node::open_in(&domain, Config::default());
        node.hold();
        CROWD.with_borrow_mut(|crowd| crowd.push(node.clone()));
        node.name()
    })
}

fn crowd() -> Vec<Arc<Node>> {
    CROWD.with_borrow(Clone::clone)
}

pub fn inject(node: &Node, to: Address, len: usize, seed: u64) -> Result<Op> {
    node.try_post(with(to).call(Call::Inject), Transfer::Send(&[Buffer::payload(len, seed)]))
}

/// Root is exempt from some limits, and may look into any process. The provider is loaded first.
fn become_ordinary() {
    Config::default().info().unwrap();
    if nix::unistd::geteuid().is_root() {
        nix::unistd::setgid(65534.into()).unwrap();
        nix::unistd::setuid(65534.into()).unwrap();
        // The change of user has cleared both.
        nix::sys::prctl::set_dumpable(true).unwrap();
        nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).unwrap();
    }
}

fn ordinary_peers(count: usize) -> Vec<Peer> {
    let peers: Vec<_> = (0..count).map(|_| Peer::spawn()).collect();
    peers.iter().for_each(|peer| peer.run_bare(become_ordinary));
    peers
}
