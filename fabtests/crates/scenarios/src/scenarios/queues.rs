//! Completion queues and event queues.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        each_format_has_its_fields,
        the_source_is_given_if_it_is_known,
        selective_completion_reports_only_what_asks_and_errors,
        a_full_queue_loses_nothing,
        an_error_entry_keeps_its_place,
        an_error_entry_with_no_buffer_gets_no_garbage,
        an_event_queue_gives_back_what_is_written,
        an_object_in_use_does_not_close,
    ]
}

fn each_format_has_its_fields() {
    for format in sys::fi_cq_format_FI_CQ_FORMAT_CONTEXT..=sys::fi_cq_format_FI_CQ_FORMAT_TAGGED {
        let node = Node::open(Config { format, ..Config::default() });
        let peer = Peer::of(&node, Config::default());
        let receives: Vec<Op> = (0..20).map(|_| node.receive(with(ANYONE).any_tag(), 100)).collect();
        let home = peer.home;
        // They pile up, so that one read returns several entries.
        node.hold();
        let sender = peer.start(move |peer| {
            for number in 0..20 {
                peer.send(with(home).tag(number).data(!number), number as usize, number);
            }
        });
        linger(20);
        node.release();
        sender.join();
        for (number, receive) in (0..).zip(receives) {
            let done = node.finish(receive);
            done.memory().part(0, number as usize).assert_holds(number);
            if format >= sys::fi_cq_format_FI_CQ_FORMAT_MSG {
                assert_eq!((done.flags, done.len as u64), (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, number));
            }
            assert!(format < sys::fi_cq_format_FI_CQ_FORMAT_DATA || done.data == !number);
            assert!(format < sys::fi_cq_format_FI_CQ_FORMAT_TAGGED || done.tag == number);
        }
    }
}

fn the_source_is_given_if_it_is_known() {
    let (node, first) = pair(Config::default());
    let (second, stranger) = (Peer::of(&node, Config::default()), Node::open(Config::default()));
    for len in SAMPLE_SIZES {
        for peer in [&first, &second] {
            let home = peer.home;
            peer.run(move |peer| peer.send(with(home), len, 1));
            assert_eq!(node.expect(with(ANYONE), len, 1).source, peer.at);
        }
    }
    stranger.send(with(stranger.insert(node.name())), 10, 2);
    assert_eq!(node.expect(with(ANYONE), 10, 2).source, ANYONE);
}

fn selective_completion_reports_only_what_asks_and_errors() {
    let node = Node::open(Config { selective: true, ..Config::default() });
    let peer = Peer::of(&node, Config::default());
    let (at, home) = (peer.at, peer.home);
    let mut silent = Vec::new();
    for len in SAMPLE_SIZES {
        silent.extend([node.send(with(at), len, 1), node.send(with(at).flags(0), len, 2)]);
        let reported = node.send(with(at).flags(FI_COMPLETION), len, 3);
        peer.run(move |peer| (1..=3).for_each(|seed| _ = peer.expect(with(ANYONE), len, seed)));
        node.finish(reported);

        let quiet = node.receive(with(ANYONE), len);
        let reported = node.receive(with(ANYONE).flags(FI_COMPLETION), len);
        peer.run(move |peer| (4..=5).for_each(|seed| drop(peer.finish(peer.send(with(home), len, seed)))));
        node.wait(reported).holds(len, 5);
        node.memory_of(quiet).expect("no entry").assert_holds(4);
        silent.push(quiet);
    }
    let short = node.receive(with(ANYONE), 1);
    peer.run(move |peer| peer.send(with(home), 2, 0));
    assert_eq!(node.wait(short).error, Some(FI_ETRUNC));
    assert!(!silent.iter().any(|&op| node.has_ended(op)));

    let node =
        Node::open(Config { selective: true, tx_flags: FI_COMPLETION, rx_flags: FI_COMPLETION, ..Config::default() });
    converse(&node, &Peer::of(&node, Config::default()), 10);
}

fn a_full_queue_loses_nothing() {
    let node = Node::open(Config { queue_size: 8, counted: FI_RECV, ..Config::default() });
    let peer = Peer::of(&node, Config::default());
    node.hold();
    let receives: Vec<Op> = (0..500)
        .map(|_| node.try_post(with(ANYONE).any_tag(), Transfer::Receive(&[Buffer::blank(64)])).unwrap())
        .collect();
    let sender = peer.start(move |node| node.send_stream(peer.home, 0..500, 6));
    // Reading the counter makes progress without emptying the queue.
    until("all messages", || (node.counter(FI_RECV).value() == 500).then_some(()));
    for (number, receive) in (0..).zip(receives) {
        node.wait(receive).holds(mixed_size(number, 6), number);
    }
    node.release();
    sender.join();
}

fn an_error_entry_keeps_its_place() {
    let node = Node::open(Config::default());
    assert_eq!((node.queue.read().err(), node.queue.read_error().err()), (Some(FI_EAGAIN), Some(FI_EAGAIN)));
    let receives = [1, 2].map(|tag| node.receive(with(ANYONE).tag(tag), 8));
    receives.iter().for_each(|&receive| node.cancel(receive));
    for receive in receives {
        assert_eq!([node.queue.read().err(), node.queue.read().err()], [Some(FI_EAVAIL); 2]);
        let entry = node.queue.read_error().unwrap();
        assert_eq!((entry.context, entry.error, entry.flags), (receive.0, Some(FI_ECANCELED), FI_TAGGED | FI_RECV));
    }
    assert_eq!(node.queue.read().err(), Some(FI_EAGAIN));
}

fn an_event_queue_gives_back_what_is_written() {
    let events = EventQueue::open(&Config::default().domain().unwrap()).unwrap();
    assert!(matches!(events.read(10, 0), Err(FI_EAGAIN | FI_ETIMEDOUT)));
    (1..=3).for_each(|data| events.notify(data).unwrap());
    assert_eq!([FI_PEEK, 0, 0, 0].map(|flags| events.read(0, flags)), [1, 1, 2, 3].map(Ok));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| events.read(-1, 0));
        linger(20);
        events.notify(4).unwrap();
        assert_eq!(reader.join().unwrap(), Ok(4));
    });
}

fn an_object_in_use_does_not_close() {
    let (node, peer) = pair(Config { counted: FI_SEND, ..Config::default() });
    let (queue, counter, domain) = (&node.queue.object, &node.counter(FI_SEND).object, &node.domain);
    for object in [queue.fid(), counter.fid(), node.addresses.object.fid(), domain.object.fid(), domain.fabric.fid()] {
        // SAFETY: the object is open, and has to stay so.
        assert_eq!(status(unsafe { sys::fi_close(object) }), Err(FI_EBUSY));
    }
    converse(&node, &peer, 10);
}

fn an_error_entry_with_no_buffer_gets_no_garbage() {
    let (node, mut own) = (Node::open(Config::default()), [0_u8; 64]);
    let (garbage, own) = (std::ptr::dangling_mut(), own.as_mut_ptr().cast());
    for (err_data, err_data_size, expected) in [(garbage, 0, std::ptr::null_mut()), (own, 64, own)] {
        let buffer = [Buffer::blank(8)];
        // SAFETY: the buffer outlives the receive.
        unsafe { node.endpoint.post(with(ANYONE), Transfer::Receive(&buffer), 1) }
            .and(node.endpoint.cancel(1))
            .unwrap();
        let mut entry = sys::fi_cq_err_entry { err_data, err_data_size, ..Default::default() };
        // SAFETY: the entry has a buffer of the size that it gives.
        assert_eq!(unsafe { sys::fi_cq_readerr(node.queue.object.raw(), &mut entry, 0) }, 1);
        assert_eq!((entry.err_data, entry.err_data_size), (expected, 0));
    }
}
