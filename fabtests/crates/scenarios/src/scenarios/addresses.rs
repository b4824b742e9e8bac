//! Address vectors and endpoint names.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_table_numbers_its_entries_in_order,
        a_map_reaches_its_peers,
        lookup_gives_back_the_name_or_its_beginning,
        a_name_has_a_text_form_that_is_cut_to_fit,
        getname_says_how_much_room_it_needs,
        setname_takes_over_a_name,
        a_removed_address_is_refused,
        a_bad_name_fails_alone,
        a_thousand_reinsertions_lose_nothing,
        a_freed_slot_inherits_nothing,
    ]
}

fn neighbours(count: usize) -> (Vec<std::sync::Arc<Node>>, Vec<Name>) {
    let domain = Config::default().domain().unwrap();
    (0..count).map(|_| Node::open_in(&domain, Config::default())).map(|node| (node.clone(), node.name())).unzip()
}

fn a_table_numbers_its_entries_in_order() {
    let (node, (others, names)) = (Node::open(Config::default()), neighbours(5));
    assert_eq!(node.addresses.insert_all(&names[..3]), Ok((3, vec![0, 1, 2])));
    assert_eq!(node.addresses.insert_all(&names[3..]), Ok((2, vec![3, 4])));
    for (address, other) in (0..).zip(&others) {
        node.finish(node.send(with(address), 20, address));
        other.expect(with(ANYONE), 20, address);
    }
}

fn a_map_reaches_its_peers() {
    let (node, peer) = pair(Config { av_type: sys::fi_av_type_FI_AV_MAP, ..Config::default() });
    converse(&node, &peer, 100);
}

fn lookup_gives_back_the_name_or_its_beginning() {
    let (node, peer) = pair(Config::default());
    let name = peer.name();
    assert_eq!(node.addresses.lookup(peer.at, 128), Ok(name));
    let short = node.addresses.lookup(peer.at, 4).unwrap();
    assert_eq!((short.len, &short.bytes[..4]), (name.len, &name.bytes[..4]));
    assert!(node.addresses.lookup(peer.at + 1, 128).is_err());
}

fn a_name_has_a_text_form_that_is_cut_to_fit() {
    let (nodes, names) = neighbours(2);
    let (whole, needed) = nodes[0].addresses.describe(names[0], 256);
    assert_eq!(whole.iter().position(|&byte| byte == 0), Some(needed - 1));
    assert_ne!(nodes[0].addresses.describe(names[1], 256).0, whole);
    assert_eq!(nodes[0].addresses.describe(names[0], 6), ([&whole[..5], &[0]].concat(), needed));
}

fn getname_says_how_much_room_it_needs() {
    let node = Node::open(Config::default());
    let len = node.name().len;
    for room in [0, 1, len - 1] {
        let (result, name) = node.endpoint.name_within(room);
        assert_eq!((result, name.len), (Err(FI_ETOOSMALL), len));
    }
    assert_eq!(node.endpoint.name_within(len), (Ok(()), node.name()));
}

fn setname_takes_over_a_name() {
    let (config, name) = (Config::default(), Node::open(Config::named()).name());
    let heir = Node::prepare(&config.domain().unwrap(), config).unwrap();
    heir.endpoint.set_name(name).unwrap();
    let (heir, sender) = (heir.enable().unwrap(), Node::open(config));
    assert_eq!(heir.name(), name);
    sender.finish(sender.send(with(sender.insert(name)), 10, 1));
    heir.expect(with(ANYONE), 10, 1);
}

fn a_removed_address_is_refused() {
    let (node, peer) = connected_pair(Config::default());
    node.remove(peer.at);
    assert_eq!(node.try_post(with(peer.at), Transfer::Send(&[Buffer::blank(1)])), Err(FI_EINVAL));
    assert!(node.addresses.lookup(peer.at, 128).is_err());
}

fn a_bad_name_fails_alone() {
    let (node, (others, mut names)) = (Node::open(Config::default()), neighbours(3));
    names[1].bytes.fill(0xA5);
    let ((count, addresses), warnings) = host::warnings(|| node.addresses.insert_all(&names).unwrap());
    assert_eq!((count, addresses[1]), (2, ANYONE));
    assert!(warnings.iter().any(|warning| warning.contains("address")), "{warnings:?}");
    node.finish(node.send(with(addresses[2]), 10, 1));
    others[2].expect(with(ANYONE), 10, 1);
}

fn a_thousand_reinsertions_lose_nothing() {
    let (node, peer) = pair(Config::default());
    let (name, home, mut at) = (peer.name(), peer.home, peer.at);
    let receiver = peer.start(move |peer| peer.expect_stream(home, 0..1000, 17));
    let mut usage = None;
    for number in 0..1000 {
        node.send_stream(at, number..number + 1, 17);
        // The link may be down at any one moment, and it is up at the end.
        let now = (200..300).contains(&number).then(host::Usage::now);
        usage = usage.into_iter().chain(now).max_by_key(|usage| (usage.mappings, usage.descriptors));
        node.remove(at);
        at = node.insert(name);
    }
    receiver.join();
    node.send_stream(at, 0..1, 0);
    usage.unwrap().assert_level(MIB);
}

fn a_freed_slot_inherits_nothing() {
    let (node, first) = connected_pair(Config::default());
    first.run(move |peer| drop(peer.finish(peer.send(with(first.home).tag(7), 10, 1))));
    node.await_arrival(with(first.at).tag(7));
    node.remove(first.at);

    let second = Peer::of(&node, Config::default());
    assert_eq!(second.at, first.at, "a table reuses its lowest free index");
    let receive = node.receive(with(second.at).tag(7), 10);
    let stray = first.run(|peer| peer.receive(with(ANYONE).any_tag(), 100));
    deliver(&node, &second, 100);
    assert!(!node.has_ended(receive), "the first peer's message was credited to the second");
    second.run(move |peer| drop(peer.finish(peer.send(with(second.home).tag(7), 10, 2))));
    node.wait(receive).holds(10, 2);
    assert!(!first.run(move |peer| peer.has_ended(stray)));
}
