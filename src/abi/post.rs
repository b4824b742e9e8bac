//! What all the data calls share: the flags that each form of call gets, and the two ways into the endpoint.
//!
//! A call is first a [`QuickCall`], compiled for each [`QuickTier`]. That reports no bad argument: whatever is not plain
//! it declines, and the call starts again as a [`GeneralCall`], which is compiled once and checks everything.

use std::{ffi::c_void, marker::PhantomData};

use super::{
    arguments::{self, rma_iovs, rma_iovs_for, vectors},
    endpoint::EndpointObject,
    guard::guard,
    object, trigger,
};
use crate::{
    base::{
        Flags, Result, RmaIov,
        limits::{INJECT_SIZE, MESSAGE_SIZE},
        quirks::IGNORED_CALL_FLAGS,
        refuse,
    },
    domain::Side,
    endpoint::{Declined, Descriptors, Envelope, Lent, Post, QuickTier, Receive, Rma, ShortAtomic, Transmit, Tried},
    mem::{Buffer, Descriptor, Iovs, SourceBuffer, TargetBuffer},
    sys::{fi_addr_t, fi_rma_iov, fid_ep, iovec},
};

const TRANSMIT_FLAGS: Flags = Flags::TRANSMIT_DEFAULTS
    .union(Flags::MORE)
    .union(Flags::FENCE)
    .union(Flags::REMOTE_CQ_DATA)
    .union(IGNORED_CALL_FLAGS);
const IGNORED_RECEIVE_FLAGS: Flags = IGNORED_CALL_FLAGS.union(Flags::REMOTE_CQ_DATA);
const RECEIVE_FLAGS: Flags = Flags::RECEIVE_DEFAULTS.union(Flags::MORE).union(IGNORED_RECEIVE_FLAGS);
const SEARCH_FLAGS: Flags = Flags::PEEK.union(Flags::CLAIM).union(Flags::DISCARD);

/// The forms of a call, by where their flags come from.
#[derive(Clone, Copy)]
pub enum Form {
    /// From the endpoint's defaults.
    Plain,
    /// From the defaults too, but with no completion.
    Inject,
    /// From the argument of a `*msg` call.
    Flags(u64),
}

impl Form {
    /// The flags that the application has passed.
    #[inline(always)]
    fn given(self) -> Flags {
        if let Self::Flags(bits) = self { Flags::from_bits_retain(bits) } else { Flags::empty() }
    }

    /// Adds the call's flags to those that name the operation's kind.
    #[inline(always)]
    fn seal(self, object: &EndpointObject, envelope: Envelope) -> Envelope {
        let flags = match self {
            Self::Plain => object.defaults(Side::Transmit) | Flags::REPORTABLE,
            Self::Inject => (object.defaults(Side::Transmit) - Flags::COMPLETION - Flags::TRIGGER) | Flags::INJECT,
            Self::Flags(_) => (self.given() - IGNORED_CALL_FLAGS) | Flags::REPORTABLE,
        };
        Envelope { flags: envelope.flags | flags, ..envelope }
    }

    #[inline(always)]
    fn receive(self, object: &EndpointObject, wanted: Wanted, buffer: TargetBuffer) -> Receive {
        let (Wanted { kind, source, tag, ignore, context }, tagged) = (wanted, wanted.kind == Flags::TAGGED);
        let flags = match self {
            Self::Flags(_) => self.given() - IGNORED_RECEIVE_FLAGS,
            _ if tagged => object.tagged_defaults(),
            _ => object.defaults(Side::Receive),
        };
        let (source, flags) = (source | object.ignored_source(tagged), kind | flags | Flags::REPORTABLE);
        Receive { source, context: context as u64, flags, tag, ignore, buffer }
    }
}

/// A memory descriptor.
pub type Desc = *mut c_void;

/// A call's own memory as C has passed it, not yet checked.
#[derive(Clone, Copy)]
pub enum LocalMemory {
    /// A start, a length and a descriptor.
    One(*const c_void, usize, Desc),
    /// Vectors, their descriptors and their number.
    Vectors(*const iovec, *mut Desc, usize),
}

/// The remote vectors of an RMA as C has passed them, and their number.
pub type RemoteVectors = (*const fi_rma_iov, usize);

/// The arguments of a receive but its memory.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// `FI_MSG` or `FI_TAGGED`.
    pub kind: Flags,
    pub source: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub context: *mut c_void,
}

/// Defines functions of a table that take only the general path.
macro_rules! general_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) as $form:expr => |$call:ident| $body:expr;)*) => {$(
        #[inline(never)]
        unsafe extern "C" fn $name(ep: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: only an endpoint's own table leads here. The manual has each pointer valid during the call, and
            // the buffers until the operation ends.
            unsafe { $crate::abi::post::GeneralCall::run(ep, $form, |$call| $body) }
        }
    )*};
}
pub(super) use general_calls;

/// Defines `ops::<Q>()`, a table for the tier `Q`, and its functions, which are named after their slots. A body is
/// compiled for both kinds of call. The quick one passes its own arguments to the general one, so it never builds the
/// structures that only that needs. The slots that are not data calls come in braces.
macro_rules! data_calls {
    ($table:ident $({$($slot:ident: $value:expr,)*})?: $(fn $name:ident($($argument:ident: $type:ty),*) as $form:expr => |$call:ident| $body:expr;)*) => {
        pub fn ops<Q: QuickTier>() -> &'static $table {
            const { &$table { size: size_of::<$table>(), $($($slot: $value,)*)? $($name: Some($name::<Q>)),* } }
        }
    $(
        unsafe extern "C" fn $name<Q: QuickTier>(ep: *mut fid_ep, $($argument: $type),*) -> isize {
            $crate::abi::post::general_calls! { fn general($($argument: $type),*) as $form => |$call| $body; }
            // SAFETY: as for the general call, and an endpoint gets this table only if the tier serves it.
            unsafe {
                let general = move || general(ep, $($argument),*);
                $crate::abi::post::QuickCall::<Q>::run(ep, $form, #[inline(always)] |$call| $body, general)
            }
        }
    )*};
}
pub(super) use data_calls;

/// One data call, as the quick tier tries it.
///
/// # Safety
/// For each method: the pointers are null or valid during the call, and the buffers are lent until the operation ends.
pub struct QuickCall<'a, Q> {
    object: &'a EndpointObject,
    form: Form,
    tier: PhantomData<Q>,
}

impl<Q: QuickTier> QuickCall<'_, Q> {
    /// # Safety
    /// `ep` is an open [`EndpointObject`] that `Q` serves.
    #[inline(always)]
    pub unsafe fn run(
        ep: *mut fid_ep,
        form: Form,
        body: impl FnOnce(QuickCall<Q>) -> Tried,
        general: impl FnOnce() -> isize,
    ) -> isize {
        if !Q::EXISTS {
            return general();
        }
        // SAFETY: the caller vouches for the object's type.
        let object = unsafe { object::get::<EndpointObject>(ep) };
        guard(
            #[inline(always)]
            move || {
                // SAFETY: the caller vouches for the tier, and an endpoint's kind never changes.
                unsafe { std::hint::assert_unchecked(Q::serves(&object.endpoint)) };
                match body(QuickCall { object, form, tier: PhantomData }) {
                    Ok(outcome) => outcome.map(|()| 0),
                    Err(Declined) => Ok(general()),
                }
            },
        )
    }

    #[inline(always)]
    pub unsafe fn message<'m, T>(&self, message: *const T) -> Tried<&'m T> {
        // SAFETY: it is null or valid.
        unsafe { message.as_ref() }.ok_or(Declined)
    }

    /// The one buffer of a call that has no flags but `allowed`.
    #[inline(always)]
    unsafe fn iovs(&self, memory: LocalMemory, allowed: Flags) -> Tried<(Iovs, Descriptors)> {
        let mut descriptors = Descriptors::NONE;
        let (start, len, descriptor) = match memory {
            LocalMemory::One(start, len, descriptor) => (start, len, Some(descriptor)),
            // SAFETY: each array is null or has one element. The descriptors may be stale unless they are needed.
            LocalMemory::Vectors(iov, desc, 1) => unsafe {
                let one = iov.as_ref().ok_or(Declined)?;
                let is_wanted = Q::NEEDS_DESCRIPTORS
                    || one.iov_len > INJECT_SIZE
                        && self.object.endpoint.takes_descriptors()
                        && !Descriptor::is_one(desc.addr());
                let descriptor = if is_wanted { desc.as_ref().copied() } else { None };
                (one.iov_base.cast_const(), one.iov_len, descriptor)
            },
            LocalMemory::Vectors(..) => return Err(Declined),
        };
        // One comparison turns away a null buffer that is not empty, along with a few that the general path will take.
        if len > start.addr() || !allowed.contains(self.form.given()) {
            return Err(Declined);
        }
        descriptors.0[0] = descriptor.map_or(0, Desc::addr);
        Ok((Iovs::one(start as usize, len), descriptors))
    }

    #[inline(always)]
    pub unsafe fn send(&self, envelope: Envelope, memory: LocalMemory) -> Tried {
        // SAFETY: the memory is as the type asks.
        let (iovs, descriptors) = unsafe { self.iovs(memory, TRANSMIT_FLAGS) }?;
        // SAFETY: the application lends the memory until the send ends.
        let buffer = Lent::new(unsafe { SourceBuffer::new(iovs) });
        Q::send(&self.object.endpoint, self.form.seal(self.object, envelope), buffer, &descriptors)
    }

    #[inline(always)]
    pub unsafe fn rma(&self, envelope: Envelope, memory: LocalMemory, (remote, count): RemoteVectors) -> Tried {
        // SAFETY: the memory is as the type asks.
        let (iovs, _) = unsafe { self.iovs(memory, TRANSMIT_FLAGS - Flags::TAGGED) }?;
        // SAFETY: the array is null or has `count` elements.
        let region = if count == 1 { unsafe { remote.as_ref() } } else { None };
        let region = region.filter(|region| region.len >= iovs.len()).ok_or(Declined)?;
        let (endpoint, sealed) = (&self.object.endpoint, self.form.seal(self.object, envelope));
        if envelope.flags.contains(Flags::READ) {
            // SAFETY: the application lends the memory for the read to fill.
            Q::read(endpoint, sealed, Lent::new(unsafe { TargetBuffer::new(iovs) }), region.addr, region.key)
        } else if sealed.flags.contains(Flags::REMOTE_CQ_DATA) {
            Err(Declined)
        } else {
            // SAFETY: the application lends the memory until the write ends.
            Q::write(endpoint, sealed, Lent::new(unsafe { SourceBuffer::new(iovs) }), region.addr, region.key)
        }
    }

    #[inline(always)]
    pub fn short_atomic(&self, envelope: Envelope, request: &ShortAtomic, results: Lent<TargetBuffer>) -> Tried {
        if !(TRANSMIT_FLAGS - Flags::TAGGED).contains(self.form.given()) {
            return Err(Declined);
        }
        Q::atomic(&self.object.endpoint, self.form.seal(self.object, envelope), request, results)
    }

    #[inline(always)]
    pub unsafe fn receive(&self, wanted: Wanted, memory: LocalMemory) -> Tried {
        // SAFETY: the memory is as the type asks.
        let (iovs, descriptors) = unsafe { self.iovs(memory, RECEIVE_FLAGS) }?;
        // Each quick transmit has a lower limit of its own.
        if iovs.len() > MESSAGE_SIZE {
            return Err(Declined);
        }
        // SAFETY: the application lends the memory for the receive to fill.
        let request = self.form.receive(
            self.object,
            wanted,
            unsafe { TargetBuffer::new(iovs) }.described(Descriptor(descriptors.0[0])),
        );
        Q::receive(&self.object.endpoint, Lent::new(request), &descriptors)
    }
}

/// One data call on the general path.
///
/// # Safety
/// As for [`QuickCall`]. With `FI_TRIGGER`, the call's context is an `fi_triggered_context`.
pub struct GeneralCall<'a> {
    object: &'a EndpointObject,
    form: Form,
}

impl GeneralCall<'_> {
    /// # Safety
    /// `ep` is an open [`EndpointObject`].
    #[inline(always)]
    pub unsafe fn run(ep: *mut fid_ep, form: Form, body: impl FnOnce(&GeneralCall) -> Result) -> isize {
        // SAFETY: the caller vouches for the object's type.
        guard(|| body(&GeneralCall { object: unsafe { object::get(ep) }, form }).map(|()| 0))
    }

    #[inline(always)]
    pub unsafe fn message<'m, T>(&self, message: *const T) -> Result<&'m T> {
        // SAFETY: it is null or valid.
        unsafe { arguments::required(message, "the message") }
    }

    /// An array of descriptors may be stale unless the endpoint has a use for them (`base::quirks`), so it is read only then.
    #[inline]
    pub unsafe fn descriptors<'d>(&self, desc: *const Desc, count: usize) -> Result<&'d [Desc]> {
        if self.object.endpoint.takes_descriptors() && !desc.is_null() && !Descriptor::is_one(desc.addr()) {
            // SAFETY: such an endpoint is given null, or one descriptor for each vector.
            unsafe { vectors(desc, count) }
        } else {
            Ok(&[])
        }
    }

    #[inline(always)]
    unsafe fn iovs(&self, memory: LocalMemory, descriptors: &mut Descriptors) -> Result<Iovs> {
        // SAFETY: the arrays are null or have `count` elements.
        unsafe {
            match memory {
                LocalMemory::One(start, len, descriptor) => {
                    descriptors.0[0] = descriptor.addr();
                    arguments::iov(start, len)
                }
                LocalMemory::Vectors(iov, desc, count) => {
                    let used =
                        vectors(iov, count)?.iter().zip(self.descriptors(desc, count)?).filter(|it| it.0.iov_len > 0);
                    descriptors.0.iter_mut().zip(used).for_each(|(place, (_, descriptor))| *place = descriptor.addr());
                    arguments::iovs(vectors(iov, count)?)
                }
            }
        }
    }

    /// Posts an operation whose envelope has only the flags that name its kind.
    #[inline(always)]
    pub unsafe fn transmit(&self, request: &mut Transmit, descriptors: &Descriptors) -> Result {
        let (endpoint, kind) = (&self.object.endpoint, request.envelope.flags);
        if let Form::Flags(bits) = self.form {
            if kind.intersects(Flags::RMA | Flags::ATOMIC) && self.form.given().contains(Flags::TAGGED) {
                return Err(refuse!(FI_EOPNOTSUPP, "an RMA or atomic cannot target a tagged receive (FI_TAGGED)"));
            }
            arguments::flags(bits, TRANSMIT_FLAGS | endpoint.trigger_flag(), "a transmit call")?;
        }
        request.buffer.describe(Descriptor(descriptors.0[0]));
        request.envelope = self.form.seal(self.object, request.envelope);
        if kind.contains(Flags::RMA | Flags::READ) {
            request.envelope.flags -= Flags::INJECT | Flags::REMOTE_CQ_DATA;
        }
        if request.envelope.flags.contains(Flags::TRIGGER) {
            // SAFETY: the call has FI_TRIGGER.
            return unsafe { self.defer(Post::transmit(request), request.envelope.context) };
        }
        endpoint.transmit(request, descriptors)
    }

    #[cold]
    unsafe fn defer(&self, post: Post, context: u64) -> Result {
        // SAFETY: with FI_TRIGGER, the context is an `fi_triggered_context`, or that of our deferred work.
        self.object.endpoint.defer(post, unsafe { trigger::read(context) }?)
    }

    #[inline(never)]
    pub unsafe fn send(&self, envelope: Envelope, memory: LocalMemory) -> Result {
        let mut descriptors = Descriptors::NONE;
        // SAFETY: the memory and the context are as the type asks.
        unsafe {
            let buffer = &mut Buffer::Source(SourceBuffer::new(self.iovs(memory, &mut descriptors)?));
            self.transmit(&mut Transmit { envelope, buffer, rma: None }, &descriptors)
        }
    }

    /// A read or a write. The remote vectors may have room for more than the local ones.
    #[inline(never)]
    pub unsafe fn rma(&self, envelope: Envelope, memory: LocalMemory, (remote, count): RemoteVectors) -> Result {
        let mut descriptors = Descriptors::NONE;
        // SAFETY: the memory is as the type asks, and the array is null or has `count` elements.
        let (local, remote) = unsafe { (self.iovs(memory, &mut descriptors)?, vectors(remote, count)?) };
        let iov = |given: &fi_rma_iov| RmaIov { address: given.addr, len: given.len as u64, key: given.key };
        let remote = match remote {
            [one] => rma_iovs([RmaIov { len: one.len.min(local.len()) as u64, ..iov(one) }]),
            all => rma_iovs_for(local.len(), all.iter().map(iov)),
        }?;
        let (here, there) = (local.len(), remote.len());
        if here != there {
            return Err(refuse!(FI_EINVAL, "an RMA has {here} bytes, and its remote vectors have room for {there}"));
        }
        // SAFETY: the application lends the memory, which only a read fills, and the context is as the type asks.
        unsafe {
            let buffer = &mut match envelope.flags.contains(Flags::READ) {
                true => Buffer::Target(TargetBuffer::new(local)),
                false => Buffer::Source(SourceBuffer::new(local)),
            };
            let rma = &mut Rma { iovs: remote, operands: None };
            self.transmit(&mut Transmit { envelope, buffer, rma: Some(rma) }, &descriptors)
        }
    }

    #[inline(never)]
    pub unsafe fn receive(&self, wanted: Wanted, mut memory: LocalMemory) -> Result {
        let (endpoint, mut descriptors) = (&self.object.endpoint, Descriptors::NONE);
        if let Form::Flags(bits) = self.form {
            let searches = if wanted.kind == Flags::TAGGED { SEARCH_FLAGS } else { Flags::empty() };
            let flags = arguments::flags(bits, RECEIVE_FLAGS | searches | endpoint.trigger_flag(), "a receive call")?;
            if flags & SEARCH_FLAGS == Flags::DISCARD {
                return Err(refuse!(FI_EBADFLAGS, "FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
            }
        } else if let LocalMemory::One(start, len, _) = &mut memory
            && start.is_null()
            && wanted.kind == Flags::MSG
        {
            *len = endpoint.null_receive_len(*len);
        }
        // SAFETY: the application lends the memory for the receive to fill.
        let buffer = unsafe { TargetBuffer::new(self.iovs(memory, &mut descriptors)?) };
        let mut request = self.form.receive(self.object, wanted, buffer.described(Descriptor(descriptors.0[0])));
        if request.flags.contains(Flags::TRIGGER) {
            // SAFETY: the call has FI_TRIGGER.
            return unsafe { self.defer(Post::Receive(request), wanted.context as u64) };
        }
        endpoint.receive(&mut request, &descriptors)
    }
}
