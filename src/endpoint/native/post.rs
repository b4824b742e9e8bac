//! Operations as work requests: one each, with no copy and no header.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    DeviceQueue, NativeState, OperationLimits,
    shared::{DeviceReceives, RECEIVE, SrqReceive},
    work::{NativeQueuePair, SINK_LEN, WorkQueues, fail_receive},
};
use crate::{
    base::{Error, Flags, Path, Result, RmaIovs, limits::VECTORS, refuse, refuse_if},
    domain::Side,
    endpoint::{Declined, Envelope, Operands, Receive, Transmit, Tried, base::wake_all},
    engine::Reporter,
    mem::{
        Descriptor, Iov, SourceBuffer,
        atomic::{Atomic, Op},
    },
    transport::verbs::device::{
        AccessFlags, LinkLayer, PostFlags, ProtectionDomain, ROUTING_HEADER, RegisteredBuffer, RemoteMemory,
        SendOpcode, Sge, WorkRequest, warned,
    },
};

/// The descriptors of a call, one for each span of its buffer.
#[derive(Clone, Copy)]
pub struct Descriptors(pub [usize; VECTORS]);

impl Descriptors {
    pub const NONE: Self = Self([0; VECTORS]);

    #[inline(always)]
    fn key(&self, index: usize) -> Option<u32> {
        Descriptor(self.0[index]).device_key()
    }

    fn cover(&self, buffer: &SourceBuffer) -> bool {
        (0..buffer.iovs().iter().count()).all(|index| self.key(index).is_some())
    }

    /// An inline request needs no keys.
    fn elements<'a>(&self, buffer: &'a SourceBuffer, inline: bool) -> Result<SmallVec<[Sge<'a>; VECTORS + 2]>> {
        let mut offset = 0;
        let element = |(index, span): (usize, Iov)| {
            let key = self.key(index).or(inline.then_some(0)).ok_or_else(|| {
                refuse!(FI_EINVAL, "a buffer needs the descriptor of its region in this domain (FI_MR_LOCAL)")
            })?;
            offset += span.len;
            Ok(Sge::lent_part(buffer, offset - span.len, span.len, key))
        };
        buffer.iovs().iter().enumerate().map(element).collect()
    }
}

/// Whether devices have an atomic. They work on one 64-bit integer.
pub fn has_atomic(atomic: Atomic) -> bool {
    atomic.is_word() && matches!(atomic.op, Op::Sum | Op::Read | Op::SwapEqual)
}

fn word(buffer: &SourceBuffer) -> u64 {
    let mut bytes = [0; 8];
    buffer.payload().copy_to(bytes.as_mut_slice().into());
    u64::from_ne_bytes(bytes)
}

fn atomic_operation(operands: &Operands, target: RemoteMemory) -> SendOpcode {
    match operands.atomic.op {
        Op::SwapEqual => {
            SendOpcode::CompareSwap { target, compare: word(&operands.compare), swap: word(&operands.values) }
        }
        _ => SendOpcode::FetchAdd { target, add: word(&operands.values) },
    }
}

#[inline(always)]
fn immediate(envelope: &Envelope) -> Option<u32> {
    if envelope.flags.contains(Flags::REMOTE_CQ_DATA) { Some(envelope.data as u32) } else { None }
}

#[inline(always)]
fn post_flags(report: &Reporter, flags: Flags, inline: bool) -> PostFlags {
    let when = |holds: bool, flag: PostFlags| if holds { flag } else { PostFlags::empty() };
    when(report.is_observed(flags), PostFlags::SIGNALED)
        | when(inline, PostFlags::INLINE)
        | when(flags.contains(Flags::FENCE), PostFlags::FENCE)
}

impl NativeQueuePair {
    /// None for a datagram whose route is not known yet.
    #[inline(always)]
    fn message(&self, envelope: &Envelope) -> Option<WorkRequest<'_>> {
        let immediate = immediate(envelope);
        let Self::Datagram(directory) = self else { return self.connected(SendOpcode::Send { immediate }) };
        let route = directory.route(envelope.destination)?;
        Some(WorkRequest::Datagram {
            from: &directory.queue_pair,
            to: &route.handle,
            queue_pair: route.queue_pair,
            immediate,
        })
    }
}

#[inline(always)]
fn posted(request: &Receive) -> SrqReceive {
    let Receive { context, flags, ref buffer, .. } = *request;
    SrqReceive { context, flags, address: buffer.address(), len: buffer.len() }
}

impl OperationLimits {
    fn check(&self, flags: Flags, buffer: &SourceBuffer) -> Result {
        let (kind, vectors) =
            (flags & (Flags::MSG | Flags::TAGGED | Flags::RMA | Flags::ATOMIC), buffer.iovs().iter().count());
        if !self.caps.contains(kind) {
            Err(refuse!(FI_EOPNOTSUPP, "an endpoint of this type and device has no {kind:?} operations"))
        } else if flags.contains(Flags::MULTI_RECV) || flags.contains(Flags::REMOTE_CQ_DATA) && !self.has_data {
            Err(refuse!(
                FI_EBADFLAGS,
                "the device has no FI_MULTI_RECV, and FI_REMOTE_CQ_DATA only with a cq_data_size"
            ))
        } else if vectors > self.vectors {
            Err(refuse!(FI_EINVAL, "an operation has {vectors} vectors, and the limit is {}", self.vectors))
        } else {
            Ok(())
        }
    }

    fn check_transmit(&self, request: &Transmit) -> Result {
        let (flags, len) = (request.envelope.flags, request.len());
        self.check(flags, request.buffer)?;
        let (limit, name) = match operands(request) {
            Some(operands) if !has_atomic(operands.atomic) || flags.contains(Flags::REMOTE_CQ_DATA) => {
                return Err(refuse!(FI_EOPNOTSUPP, "the device's atomics are sum, read and swap-if-equal on 64 bits"));
            }
            Some(_) if len != 8 => return Err(refuse!(FI_EMSGSIZE, "the device's atomics take one element")),
            Some(_) => (len, "one element"),
            None if flags.contains(Flags::INJECT) => (self.inject_size, "inject_size"),
            None => (self.largest, "max_msg_size"),
        };
        refuse_if!(len > limit, FI_EMSGSIZE, "a transfer of {len} bytes is over {name}, {limit}");
        Ok(())
    }
}

fn operands<'a>(request: &'a Transmit) -> Option<&'a Operands> {
    request.rma.as_ref()?.operands.as_ref()
}

/// The one region of an RMA or an atomic. A transfer of no bytes may name none.
fn remote(request: &Transmit) -> Result<RemoteMemory> {
    let iovs = request.rma.as_ref().map_or(&RmaIovs::NONE, |rma| &rma.iovs);
    let (count, piece) = (iovs.count(), iovs.iter().next().unwrap_or_default());
    match u32::try_from(piece.key) {
        _ if count > 1 => Err(refuse!(FI_EINVAL, "an operation has {count} remote vectors, and the limit is 1")),
        Ok(key) => Ok(RemoteMemory { address: piece.address, key }),
        Err(_) => Err(refuse!(FI_EINVAL, "the key {:#x} is not one of an RDMA device", piece.key)),
    }
}

fn sink<'a>(
    sink: &'a mut Option<RegisteredBuffer<SINK_LEN>>,
    domain: &Arc<ProtectionDomain>,
) -> Result<&'a RegisteredBuffer<SINK_LEN>> {
    if sink.is_none() {
        *sink = Some(RegisteredBuffer::new(domain, AccessFlags::LOCAL_WRITE).map_err(warned)?);
    }
    sink.as_ref().ok_or(Error::FI_ENOMEM)
}

fn receive_elements<'a>(
    buffer: &'a SourceBuffer,
    descriptors: &Descriptors,
    protection: &ProtectionDomain,
) -> Result<SmallVec<[Sge<'a>; VECTORS + 2]>> {
    let mut elements = descriptors.elements(buffer, false)?;
    if elements.is_empty() && protection.port().link == LinkLayer::Iwarp {
        // Soft-iWARP refuses a receive with no element.
        elements.push(Sge::default());
    }
    Ok(elements)
}

impl DeviceReceives {
    pub fn receive(&self, request: &mut Receive, descriptors: &Descriptors) -> Result {
        self.limits.check(request.flags, &request.buffer)?;
        request.buffer.truncate(self.limits.largest);
        self.post(posted(request), &receive_elements(&request.buffer, descriptors, &self.protection)?)
    }
}

impl NativeState {
    /// The quick tier's send: a contiguous message that is not empty.
    #[inline(always)]
    pub fn send_quickly(&mut self, envelope: &Envelope, buffer: &SourceBuffer, descriptors: &Descriptors) -> Tried {
        let (flags, len, work) = (envelope.flags, buffer.len(), self.work.as_mut().ok_or(Declined)?);
        let inline = len <= self.limits.inject_size;
        let unusual = flags & (Flags::MSG | Flags::FENCE) != Flags::MSG
            || !buffer.iovs().is_contiguous()
            || flags.contains(Flags::REMOTE_CQ_DATA) && !self.limits.has_data
            || !inline && (flags.contains(Flags::INJECT) || len > self.limits.largest);
        if unusual || len == 0 || !self.ready[Side::Transmit as usize] || work.sends.room() == 0 {
            return Err(Declined);
        }
        let elements = [Sge::lent(buffer, if inline { 0 } else { descriptors.key(0).ok_or(Declined)? })];
        let (what, how) = (work.pair.message(envelope).ok_or(Declined)?, post_flags(&self.report, flags, inline));
        let posted = work.sends.post((envelope.context, flags), (what, &elements), how).map_err(warned);
        Ok(posted.map(|()| self.stats.note(Path::VerbsSend, len)))
    }

    #[inline(never)]
    pub fn transmit(&mut self, request: &Transmit, descriptors: &Descriptors) -> Result {
        if let Ok(outcome) = self.send_quickly(&request.envelope, request.buffer, descriptors) {
            return outcome;
        }
        self.check_ready(Side::Transmit)?;
        self.limits.check_transmit(request)?;
        if self.work.as_ref().is_some_and(|work| work.sends.room() == 0) {
            self.progress();
        }
        let (envelope, flags) = (&request.envelope, request.envelope.flags);
        let work = self.work.as_mut().filter(|work| !work.is_stopped());
        let work = work.ok_or_else(|| refuse!(FI_ENOTCONN, "the endpoint's queue pair has failed"))?;
        if let (NativeQueuePair::Datagram(directory), Some(addresses)) = (&mut work.pair, &self.addresses)
            && directory.route(envelope.destination).is_none()
        {
            directory.find(envelope.destination, addresses.get(envelope.destination)?.address)?;
        }
        if work.sends.room() == 0 {
            return Err(DeviceQueue::Sends.full());
        }
        let gives = flags.intersects(Flags::SEND | Flags::WRITE) && operands(request).is_none();
        // Inline data is copied at once, and a fenced operation has to see what earlier reads put into its buffer.
        let waits = flags & (Flags::FENCE | Flags::INJECT) == Flags::FENCE && descriptors.cover(request.buffer);
        let inline = gives && !waits && request.len() <= self.limits.inject_size;
        let mut elements = descriptors.elements(request.buffer, inline)?;
        let connected = |operation| work.pair.connected(operation).ok_or(Error::FI_EOPNOTSUPP);
        let operation = match operands(request) {
            Some(operands) => {
                let target = remote(request)?;
                if target.address % 8 != 0 {
                    return Err(refuse!(FI_EINVAL, "the device's atomics need an address that is aligned to 8 bytes"));
                } else if elements.is_empty() {
                    elements.push(sink(&mut work.sink, &self.protection)?.element(0, 8));
                }
                connected(atomic_operation(operands, target))?
            }
            None if flags.contains(Flags::SEND) => work.pair.message(envelope).ok_or(Error::FI_EAGAIN)?,
            None if gives => connected(SendOpcode::Write { to: remote(request)?, immediate: immediate(envelope) })?,
            None => connected(SendOpcode::Read { from: remote(request)? })?,
        };
        let (what, how) = ((operation, &elements[..]), post_flags(&self.report, flags, inline));
        work.sends.post((envelope.context, flags), what, how).map_err(warned)?;
        self.stats.atomics += u64::from(operands(request).is_some());
        self.stats.note(if flags.contains(Flags::SEND) { Path::VerbsSend } else { Path::VerbsRdma }, request.len());
        Ok(())
    }

    /// The quick tier's receive: a contiguous buffer that is not empty, on a connection.
    #[inline(always)]
    pub fn receive_quickly(&mut self, request: &Receive, descriptors: &Descriptors) -> Tried {
        let Some(WorkQueues { pair: NativeQueuePair::Connected(connected), receives, receive_size, .. }) =
            &mut self.work
        else {
            return Err(Declined);
        };
        let plain = (1..=self.limits.largest).contains(&request.buffer.len())
            && request.buffer.iovs().is_contiguous()
            && request.flags & (Flags::MSG | Flags::MULTI_RECV) == Flags::MSG;
        if !plain || !self.ready[Side::Receive as usize] || receives.len() >= *receive_size {
            return Err(Declined);
        }
        let elements = [Sge::lent(&request.buffer, descriptors.key(0).ok_or(Declined)?)];
        let outcome = connected.connection.receive(RECEIVE, &elements).map_err(warned);
        Ok(outcome.map(|()| receives.push_back(posted(request))))
    }

    #[inline(never)]
    pub fn receive(&mut self, request: &mut Receive, descriptors: &Descriptors) -> Result {
        if let Ok(outcome) = self.receive_quickly(request, descriptors) {
            return outcome;
        }
        self.check_ready(Side::Receive)?;
        if let Some(shared) = &self.shared {
            return shared.receive(request, descriptors);
        }
        self.limits.check(request.flags, &request.buffer)?;
        request.buffer.truncate(self.limits.largest);
        let mut elements = receive_elements(&request.buffer, descriptors, &self.protection)?;
        let Some(work) = self.work.as_mut().filter(|work| !work.is_stopped()) else {
            fail_receive(&mut self.report, posted(request), Error::FI_ECANCELED);
            wake_all(&self.waiters);
            return Ok(());
        };
        if work.receives.len() >= work.receive_size {
            return Err(DeviceQueue::Receives.full());
        } else if let NativeQueuePair::Datagram(_) = work.pair {
            // The sink takes the header, and the excess that would otherwise stop the queue pair.
            let sink = sink(&mut work.sink, &self.protection)?;
            elements.insert(0, sink.element(0, ROUTING_HEADER));
            elements.push(sink.element(ROUTING_HEADER, self.limits.largest));
        }
        work.pair.queue_pair().ok_or(Error::FI_ENOTCONN)?.receive(RECEIVE, &elements).map_err(warned)?;
        work.receives.push_back(posted(request));
        Ok(())
    }
}
