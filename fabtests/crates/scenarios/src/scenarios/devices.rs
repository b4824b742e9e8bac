//! What a program is told of an RDMA device, the traffic class of its packets, and the ends of its connections.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::sys::socket::{MsgFlags, recv};

use super::datagrams::insert;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        the_nic_is_described_and_outlives_its_original: verbs,
        a_traffic_class_is_given_back_or_refused: verbs,
        a_receiver_that_leaves_at_once_fails_no_send: verbs local,
        rdm_packets_have_the_traffic_class: verbs apart,
        msg_and_dgram_packets_have_the_traffic_class: verbs apart,
    ]
}

const DSCP: u32 = 0x100;

fn the_nic_is_described_and_outlives_its_original() {
    for original in [Config::default().info().unwrap(), CONNECTED.info()] {
        let answer = Query::new(&original).first().unwrap();
        // SAFETY: the copy is a new info, whose NIC is checked before it is followed.
        unsafe {
            let copy = Info::adopt(sys::fi_dupinfo(answer.raw()));
            assert!(!copy.nic.is_null() && copy.nic != answer.nic);
            drop((original, answer));
            let (device, link) = (*(*copy.nic).device_attr, *(*copy.nic).link_attr);
            let name = text(device.name);
            assert_eq!(name, text(copy.domain().name));
            let rate = std::fs::read_to_string(format!("/sys/class/infiniband/{name}/ports/1/rate")).unwrap();
            assert!(rate.starts_with(&format!("{} Gb/sec", link.speed as f64 / 1e9)), "{} for {rate}", link.speed);
            assert!(link.mtu >= 256 && link.state == sys::fi_link_state_FI_LINK_UP);
            let printed = text(sys::fi_tostr(copy.raw().cast(), sys::fi_type_FI_TYPE_INFO));
            assert!(printed.starts_with("fi_info:") && printed.contains(&format!("speed: {}\n", link.speed)));
            assert!(printed.ends_with(&format!("network_type: {}\n", text(link.network_type))), "{printed}");
        }
    }
}

fn a_traffic_class_is_given_back_or_refused() {
    let mut hints = Config::default().hints();
    (hints.domain_mut().tclass, hints.tx_mut().tclass) = (DSCP | 26, DSCP | 46);
    let mut info = Query::new(&hints).first().unwrap();
    assert_eq!((info.domain().tclass, info.tx().tclass), (DSCP | 26, DSCP | 46));
    (hints.tx_mut().tclass, info.tx_mut().tclass) = (DSCP | 64, DSCP | 64);
    assert_eq!(Query::new(&hints).first().err(), Some(FI_ENODATA));
    assert_eq!(Endpoint::open(&Config::default().domain().unwrap(), &info).err(), Some(FI_EINVAL));
}

fn a_receiver_that_leaves_at_once_fails_no_send() {
    let (listener, peer) = (Listener::open(CONNECTED), Peer::spawn());
    let name = listener.passive.name();
    for round in 0..6 {
        let receiving = peer.start_bare(move || {
            let party = Party::calling(CONNECTED, name, &[]);
            party.receive(1000);
            party.expect_event(Ok(sys::FI_CONNECTED), &[]);
            while party.queue.read().err() == Some(FI_EAGAIN) {}
            if round % 2 == 0 {
                party.endpoint.shutdown(0).unwrap();
            }
        });
        let party = Party::accepting(listener.request(&[]), &[]);
        party.expect_event(Ok(sys::FI_CONNECTED), &[]);
        party.send(ANYONE, 1000, 1);
        receiving.join();
    }
}

/// The DSCPs of the RoCE packets that this host sends during the action, but for those of the connection manager.
fn code_points(action: impl FnOnce()) -> Vec<u8> {
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    // SAFETY: the descriptor is new, and is checked.
    let socket = unsafe {
        let raw = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM, (libc::ETH_P_ALL as u16).to_be().into());
        assert!(raw >= 0, "a packet socket");
        OwnedFd::from_raw_fd(raw)
    };
    action();
    let own = SETTINGS.host().parse::<std::net::Ipv4Addr>().unwrap().octets();
    let (mut packet, mut seen) = ([0; 40], BTreeSet::new());
    while recv(socket.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT).is_ok() {
        let is_roce = packet[0] == 0x45 && packet[9] == libc::IPPROTO_UDP as u8 && packet[22..24] == ROCE_PORT;
        if is_roce && packet[12..16] == own && packet[33..36] != [0, 0, 1] {
            seen.insert(packet[1] >> 2);
        }
    }
    seen.into_iter().collect()
}

fn rdm_packets_have_the_traffic_class() {
    let peers = [(); 3].map(|()| Peer::spawn());
    set_parameter("traffic_class", 4 * 10);
    for (peer, (of_domain, of_endpoint, expected)) in peers.into_iter().zip([(0, 0, 10), (26, 0, 26), (26, 46, 46)]) {
        let mut info = Config::default().info().unwrap();
        [info.domain_mut().tclass, info.tx_mut().tclass] =
            [of_domain, of_endpoint].map(|point| if point == 0 { 0 } else { DSCP | point });
        let node = Node::open_in(&Domain::open(info).unwrap(), Config::default());
        let peer = peer.join(&node, Config::default());
        // Either side may dial.
        let talk = || if expected == 26 { deliver_back(&node, &peer, 100) } else { deliver(&node, &peer, 100) };
        assert_eq!(code_points(talk), [expected]);
    }
}

fn msg_and_dgram_packets_have_the_traffic_class() {
    let marked = |mut info: Info| (info.tx_mut().tclass = DSCP | 26, info).1;
    let [caller, receiver] = [CONNECTED, DATAGRAM].map(|kind| Peer::with_party(kind, move || Party::open(kind.info())));

    let listener = Listener::open(CONNECTED);
    let name = listener.passive.name();
    let calling = caller.start_bare(move || {
        own_party().receive(8);
        own_party().endpoint.connect(name, &[]).unwrap();
        own_party().expect_event(Ok(sys::FI_CONNECTED), &[]);
    });
    let party = Party::accepting(marked(listener.request(&[])), &[]);
    party.expect_event(Ok(sys::FI_CONNECTED), &[]);
    calling.join();
    assert_eq!(code_points(|| party.send(ANYONE, 8, 1)), [26]);
    drop(party);

    let (party, name) = (Party::open(marked(DATAGRAM.info())), receiver.act(|peer| peer.endpoint.name()));
    let receive = receiver.act(|peer| peer.receive(8));
    let talk = || {
        party.send(insert(&party, name), 8, 1);
        receiver.act(move |peer| _ = peer.expect(receive, 1));
    };
    assert_eq!(code_points(talk), [26]);
}
