//! What a killed process leaves behind: nothing.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_process_can_be_killed_at_every_step_of_set_up: shm,
        a_live_owner_keeps_its_name: local,
        a_dead_owners_socket_file_is_replaced: shm,
    ]
}

/// The steps are system calls. Each victim gets one more than the last, until one gets through.
fn a_process_can_be_killed_at_every_step_of_set_up() {
    let (node, config) = (Node::open(Config::default()), Config::named());
    let (server, usage) = (node.name(), host::Usage::now());
    for steps in 0.. {
        let (victim, mut left) = (Peer::spawn(), steps);
        victim.run_bare(move || drop(config.info()));
        let job = move || {
            let victim = Node::open(config);
            victim.finish(victim.send(with(victim.insert(server)).tag(1).flags(FI_DELIVERY_COMPLETE), 5000, 1));
        };
        let step = |_| {
            node.poll();
            node.peek(with(ANYONE).tag(2));
            left -= 1;
            left >= 0
        };
        let survived = victim.trace(job, step).is_some();
        drop(victim);
        while node.peek(with(ANYONE).tag(1)).is_some() {
            node.expect(with(ANYONE).tag(1), 5000, 1);
        }
        let heir = Peer::local(Node::open(config)).meet(&node);
        converse(&node, &heir, 8);
        node.remove(heir.at);
        drop(heir);
        usage.assert_level(256 * KIB);
        if survived {
            return assert!(steps > 30, "only {steps} steps were traced");
        }
    }
}

fn assert_name_is_kept() -> Config {
    let (config, owner) = (Config::named(), Peer::spawn());
    owner.open(config);
    assert_eq!(Node::try_open(config).err(), Some(FI_EADDRINUSE));
    let client = Node::open(Config::default());
    let owner = owner.meet(&client);
    converse(&client, &owner, 8);
    owner.kill();
    config
}

fn a_live_owner_keeps_its_name() {
    Node::open(assert_name_is_kept());
}

fn a_dead_owners_socket_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    set_parameter("socket_dir", folder.path().display());
    Node::open(assert_name_is_kept());
    assert_eq!(host::entries(folder.path()), [""; 0]);
}
