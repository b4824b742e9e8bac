//! Requests as the model keeps them. Unlike the engine's, they can be read again after they have been posted.

use super::network::Port;
use crate::{
    base::{Flags, Result, RmaIov, RmaIovs},
    engine::{Engine, Envelope, Operands, Receive, Rma, ShortAtomic, Transmit},
    mem::{
        Buffer, Loan, Payload, TargetBuffer,
        atomic::{Atomic, Family},
    },
};

#[derive(Clone)]
pub struct SimOperands {
    pub atomic: Atomic,
    pub family: Family,
    pub values: Loan,
    pub compare: Loan,
}

#[derive(Clone, Default)]
pub struct SimTransmit {
    pub envelope: Envelope,
    pub buffer: Loan,
    pub remote: RmaIovs,
    pub operands: Option<SimOperands>,
}

impl SimTransmit {
    pub fn len(&self) -> usize {
        if self.operands.is_some() { self.remote.len() } else { self.buffer.len() }
    }

    /// Tries the quick tier first, as the C tables do.
    pub fn post(&self, engine: &mut Engine<Port>) -> Result {
        let Self { envelope, buffer, remote, operands } = self.clone();
        let is_plain_write = envelope.flags & (Flags::WRITE | Flags::ATOMIC | Flags::REMOTE_CQ_DATA) == Flags::WRITE;
        let is_done = match (buffer.payload(), remote.words()) {
            (Payload::Whole(data), []) => engine.send_quickly(&envelope, data),
            (Payload::Whole(data), &[address, _, key]) if is_plain_write => {
                engine.write_quickly(&envelope, data, address, key)
            }
            _ => false,
        };
        if is_done {
            return Ok(());
        }
        let buffer = &mut match envelope.flags.contains(Flags::READ) {
            true => Buffer::Target(buffer.into_target().unwrap()),
            false => Buffer::Source(buffer.into_source()),
        };
        let operands = operands.map(|SimOperands { atomic, family, values, compare }| Operands {
            atomic,
            family,
            values: values.into_source(),
            compare: compare.into_source(),
        });
        if let (Some(Operands { atomic, family, values, compare }), &[address, len, key]) = (&operands, remote.words())
            && let (Payload::Whole(values), Payload::Whole(compare)) = (values.payload(), compare.payload())
        {
            let results = if let Buffer::Target(results) = buffer { results } else { &mut TargetBuffer::default() };
            let iov = RmaIov { address, len, key };
            if engine.atomic_quickly(
                &envelope,
                &ShortAtomic { atomic: *atomic, family: *family, iov, values, compare },
                results,
            ) {
                return Ok(());
            }
        }
        let mut rma = (!envelope.flags.contains(Flags::SEND)).then_some(Rma { iovs: remote, operands });
        engine.transmit(&mut Transmit { envelope, buffer, rma: rma.as_mut() })
    }
}

#[derive(Clone)]
pub struct SimReceive {
    pub source: u64,
    pub context: u64,
    pub flags: Flags,
    pub tag: u64,
    pub ignore: u64,
    pub buffer: Loan,
}

impl SimReceive {
    pub fn request(&self) -> Receive {
        let Self { source, context, flags, tag, ignore, buffer } = self.clone();
        Receive { source, context, flags, tag, ignore, buffer: buffer.into_target().unwrap() }
    }
}
