//! A peer that writes whatever a fuzzer likes into its segments and its socket.

use std::sync::atomic::Ordering::Relaxed;

use arbitrary::{Result, Unstructured};

use super::{
    channel::{MAILBOX, Ring},
    handshake,
    hello::LinkPacket,
    ring::{Geometry, LINE},
    tests::{End, Event},
};
use crate::{base::PeerId, mem::Words, transport::Progress};

fn misbehave(input: &mut Unstructured, (liar, victim): (&mut End, PeerId)) -> Result<()> {
    let Some(link) = liar.shm.links.get(victim) else { return Ok(()) };
    let Some(remote) = &link.remote else { return Ok(()) };
    let channel = if input.ratio(1, 4)? { &remote.channel } else { &link.channel };
    match input.int_in_range(0..=5)? {
        0 => channel.store(8 * input.int_in_range(0..=Ring::FIRST_LINE / 8)?, input.arbitrary()?, Relaxed),
        1 => {
            let (offset, word) = (8 * input.int_in_range(0..=15)?, input.arbitrary()?);
            remote.segments.iter().for_each(|segments| segments.bell.store(offset, word, Relaxed));
        }
        2 => {
            let packet = input.arbitrary()?;
            link.handles.socket.iter().for_each(|socket| _ = socket.send(packet, &[]));
        }
        3 => _ = liar.send(victim, input.int_in_range(1..=4096)?, 1, 0),
        _ => {
            let line = Ring::FIRST_LINE + LINE * input.int_in_range(0..=Ring::LINES - 1)?;
            let start = if input.ratio(1, 4)? { MAILBOX } else { line };
            for index in 0..input.int_in_range(1..=8)? {
                channel.store(start + 8 * index, input.arbitrary()?, Relaxed);
            }
        }
    }
    Ok(())
}

/// Every byte of every record has to be readable, and another peer has to get through afterwards.
pub fn frames(input: &[u8]) {
    let (mut victim, mut liar, mut honest) = (End::open(), End::open(), End::open());
    let (mut input, to_victim) = (Unstructured::new(input), liar.connect(&victim));
    victim.hear();
    liar.hear();
    while !input.is_empty() && misbehave(&mut input, (&mut liar, to_victim)).is_ok() {
        victim.hear();
        victim.send(PeerId(0), input.len() % 4096, 1, 0);
        victim.shm.arm();
    }
    let to_victim = honest.connect(&victim);
    honest.send(to_victim, 2000, 7, 2000).unwrap();
    assert!(victim.hear().contains(&Event::Record(vec![7; 2000])));
}

/// The first packets of a link and of a connection.
pub fn greetings(input: &[u8]) {
    if let LinkPacket::Hello(hello) = LinkPacket::decode(input) {
        assert_eq!(LinkPacket::decode(&hello.encode()), LinkPacket::Hello(hello));
    }
    if let Ok(packet) = handshake::CmPacket::decode(input) {
        assert_eq!(handshake::CmPacket::decode(&packet.encode()), Ok(packet));
    }
}
