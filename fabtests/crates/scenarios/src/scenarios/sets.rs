//! Wait sets and poll sets.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![a_wait_set_sleeps_until_any_member_has_news, a_poll_set_names_the_members_that_have_news]
}

const SET: sys::fi_wait_obj = sys::fi_wait_obj_FI_WAIT_SET;

fn assert_in_use<T>(object: &Fid<T>) {
    // SAFETY: the close is refused, so the object stays open.
    assert_eq!(status(unsafe { sys::fi_close(object.fid()) }), Err(FI_EBUSY));
}

fn open_counter(domain: &Arc<Domain>, mut attributes: sys::fi_cntr_attr, context: usize) -> Result<Fid<sys::fid_cntr>> {
    // SAFETY: the domain is open.
    Fid::open(|out| unsafe { sys::fi_cntr_open(domain.object.raw(), &mut attributes, out, context as _) })
}

fn a_wait_set_sleeps_until_any_member_has_news() {
    let domain = Config::default().domain().unwrap();
    let mut attributes = sys::fi_wait_attr { wait_obj: sys::fi_wait_obj_FI_WAIT_FD, flags: 0 };
    // SAFETY: the fabric is open.
    let set = Fid::open(|out| unsafe { sys::fi_wait_open(domain.fabric.raw(), &mut attributes, out) }).unwrap();
    // SAFETY: the set is open.
    let wait = |timeout| status(unsafe { sys::fi_wait(set.raw(), timeout) });
    let in_set = |wait_set| sys::fi_cntr_attr { wait_obj: SET, wait_set, ..Default::default() };
    assert_eq!(open_counter(&domain, in_set(null_mut()), 0).err(), Some(FI_EINVAL));
    let counter = open_counter(&domain, in_set(set.raw()), 0).unwrap();
    let node = Node::open_in(&domain, Config { wait: SET, wait_set: set.raw() as usize, ..Config::default() });
    let peer = Peer::of(&node, Config::default());
    let (home, before) = (peer.home, host::processor_time());
    node.hold();
    assert_eq!(wait(300), Err(FI_ETIMEDOUT));
    assert!(host::processor_time() - before < Duration::from_millis(30) * SETTINGS.slowness);
    // As the manual has it, a wait may end with no news.
    let await_end = |op| {
        while !node.has_ended(op) {
            wait(30_000).unwrap();
            node.poll();
        }
    };

    let receive = node.receive(with(ANYONE), 8);
    let sender = peer.start(move |peer| (linger(50), peer.finish(peer.send(with(home), 8, 1)).len));
    await_end(receive);
    node.release();
    sender.join();

    until("quiet", || domain.try_wait(&set).ok());
    // SAFETY: the counter is open.
    status(unsafe { sys::fi_cntr_add(counter.raw(), 1) }).unwrap();
    let mut descriptor = libc::pollfd { fd: set.wait_descriptor().unwrap(), events: libc::POLLIN, revents: 0 };
    // SAFETY: one entry.
    assert_eq!((unsafe { libc::poll(&mut descriptor, 1, 0) }, wait(0)), (1, Ok(())));

    let send = node.send(with(peer.at), 4 * MIB, 1);
    until("quiet", || domain.try_wait(&set).ok());
    node.hold();
    peer.kill();
    await_end(send);
    assert!(node.wait(send).error.is_some());
    assert_in_use(&set);
}

fn a_poll_set_names_the_members_that_have_news() {
    let (node, peer) = connected_pair(Config::default());
    let (counter, home) = (open_counter(&node.domain, Default::default(), 7).unwrap(), peer.home);
    // SAFETY: the domain is open.
    let set = Fid::open(|out| unsafe { sys::fi_poll_open(node.domain.object.raw(), &mut Default::default(), out) });
    let (set, members) = (set.unwrap(), [node.queue.object.fid(), counter.fid()]);
    // SAFETY: the set and its members are open.
    let change =
        |call: unsafe extern "C" fn(_, _, _) -> i32| members.map(|it| status(unsafe { call(set.raw(), it, 0) }));
    let poll = |room: usize| {
        let mut contexts = [null_mut(); 2];
        // SAFETY: the array has that room.
        let count = check(unsafe { sys::fi_poll(set.raw(), contexts.as_mut_ptr(), room as i32) }).unwrap();
        contexts[..count].iter().map(|context| context.addr()).collect::<Vec<_>>()
    };
    assert_eq!([change(sys::fi_poll_add), change(sys::fi_poll_add)], [[Ok(()); 2], [Err(FI_EINVAL); 2]]);
    node.settle();
    node.hold();
    assert_eq!(poll(2), []);

    let receive = node.receive(with(ANYONE), 8);
    peer.run(move |peer| peer.send(with(home), 8, 1));
    until("the queue's context", || (poll(2) == [0]).then_some(()));
    // SAFETY: the counter is open.
    status(unsafe { sys::fi_cntr_adderr(counter.raw(), 1) }).unwrap();
    // A queue that always has news does not hide the counter, which has it once.
    assert_eq!([poll(1), poll(1), poll(2)], [[0], [7], [0]]);
    node.wait(receive).holds(8, 1);

    let send = node.send(with(peer.at), 4 * MIB, 1);
    peer.kill();
    until("the failure", || (poll(2) == [0]).then_some(()));
    assert!(node.wait(send).error.is_some());
    assert_in_use(&set);
    assert_in_use(&counter);
    assert_eq!([change(sys::fi_poll_del), change(sys::fi_poll_del)], [[Ok(()); 2], [Err(FI_EINVAL); 2]]);
}
