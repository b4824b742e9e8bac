//! Message endpoints on a device: cut links, and the probes that notice them.

use std::time::{Duration, Instant};

use super::busy_connections::while_served;
use super::connections::NOTICE;
use super::rdma_faults::with_the_link_cut;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        probes_of_a_stopped_peer_show_nowhere: verbs local,
        a_cut_link_ends_the_connection: apart,
        a_cut_link_ends_an_idle_connection: apart,
        a_send_behind_a_probe_learns_of_the_cut: apart,
        without_keepalive_an_idle_connection_outlasts_a_cut: apart,
    ]
}

fn a_cut_link_ends_the_connection() {
    let (party, _peer) = connection(CONNECTED);
    with_the_link_cut(|| {
        let (since, send) = (Instant::now(), party.post(Transfer::Send(&[party.payload(1000, 0)])));
        assert_eq!(party.wait(send).error, Some(FI_ETIMEDOUT));
        party.expect_end();
        assert!(since.elapsed() < NOTICE);
    });
}

/// Reads the event queue, which lets probes go out, and finds nothing in it or in the completion queue.
pub fn stay_idle(party: &Party, time: Duration) {
    assert_eq!(party.events.read(time.as_millis() as i32, 0).err(), Some(FI_EAGAIN));
    assert_eq!(party.queue.read().err(), Some(FI_EAGAIN));
}

fn probes_of_a_stopped_peer_show_nowhere() {
    set_parameter("keepalive", 1);
    let (party, peer) = connection(CONNECTED);
    let receive = peer.act(|peer| peer.receive(8));
    peer.pause();
    stay_idle(&party, Duration::from_secs(2));
    peer.resume();
    party.send(ANYONE, 8, 1);
    peer.act(move |peer| _ = peer.expect(receive, 1));
    party.endpoint.shutdown(0).unwrap();
    party.expect_end();
}

fn a_cut_link_ends_an_idle_connection() {
    let (party, _peer) = connection(CONNECTED);
    let (receive, _) = party.receive(8);
    with_the_link_cut(|| {
        let since = Instant::now();
        party.expect_event(Ok(sys::FI_SHUTDOWN), &[]);
        assert!(since.elapsed() < NOTICE);
        assert_eq!(party.wait(receive).error, Some(FI_ECANCELED));
    });
}

fn a_send_behind_a_probe_learns_of_the_cut() {
    set_parameter("keepalive", 50);
    let (party, _peer) = connection(CONNECTED);
    with_the_link_cut(|| {
        stay_idle(&party, Duration::from_millis(500));
        assert_eq!(party.wait(party.post(Transfer::Send(&[party.payload(8, 0)]))).error, Some(FI_ETIMEDOUT));
        party.expect_end();
    });
}

fn without_keepalive_an_idle_connection_outlasts_a_cut() {
    set_parameter("keepalive", 0);
    let (party, peer) = connection(CONNECTED);
    with_the_link_cut(|| stay_idle(&party, NOTICE));
    while_served(&party, &peer, || {});
}
