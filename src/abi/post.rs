//! What all the data calls share: the flags that each form of call gets, and the way into the endpoint.

use std::ffi::c_void;

use super::{arguments, endpoint::EndpointObject, guard::guard, object, trigger};
use crate::{
    base::{Error, Flags, Result, RmaIov, RmaIovs, limits::INJECT_SIZE, refuse},
    domain::Side,
    endpoint::{Descriptors, Endpoint, Envelope, Post, Receive, Shortcut, Transmit},
    mem::{Buffer, Payload},
    sys::{fid_ep, iovec},
};

const TRANSMIT_FLAGS: Flags =
    Flags::TRANSMIT_DEFAULTS.union(Flags::MORE).union(Flags::FENCE).union(Flags::REMOTE_CQ_DATA);
const RECEIVE_FLAGS: Flags = Flags::RECEIVE_DEFAULTS.union(Flags::MORE);
const SEARCH_FLAGS: Flags = Flags::PEEK.union(Flags::CLAIM).union(Flags::DISCARD);
const ONE_SIDED: Flags = Flags::RMA.union(Flags::ATOMIC);
/// Programs pass these to calls on which they mean nothing, and other providers let them.
const HARMLESS_FLAGS: Flags = Flags::MSG.union(Flags::TAGGED).union(Flags::SEND).union(Flags::RECV);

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

/// A memory descriptor.
pub type Desc = *mut c_void;

/// One data call on an endpoint.
pub struct Call<'a, E: Endpoint> {
    object: &'a EndpointObject<E>,
    form: Form,
    /// The one small-message path that is tried, with `Error::FI_EAGAIN` if it does not apply. `Any` is the call in full.
    shortcut: Shortcut,
    descriptors: Descriptors,
}

/// Runs a data call inside the guard.
///
/// # Safety
/// The table's contract.
#[inline(always)]
pub unsafe fn attempt<E: Endpoint>(
    ep: *mut fid_ep,
    form: Form,
    shortcut: Shortcut,
    body: impl FnOnce(Call<E>) -> Result,
) -> isize {
    // SAFETY: the caller's promise.
    let object = unsafe { object::get(ep) };
    guard(
        #[inline(always)]
        || body(Call { object, form, shortcut, descriptors: Descriptors::NONE }).map(|()| 0),
    )
}

/// Defines functions of a table that have no small-message path.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) as $form:expr => |$call:ident| $body:expr;)*) => {$(
        #[inline(never)]
        unsafe extern "C" fn $name<E: Endpoint>(ep: *mut fid_ep, $($argument: $type),*) -> isize {
            use $crate::{abi::post::attempt, endpoint::Shortcut};
            // SAFETY: the table's contract.
            unsafe { attempt::<E>(ep, $form, Shortcut::Any, #[inline(always)] |$call| $body) }
        }
    )*};
}
pub(super) use calls;

/// Defines the functions of a table, each compiled twice: for the small-message path alone, and in full. The first
/// passes its own arguments to the second, so it never builds the structures that only the second needs.
macro_rules! data_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) as $form:expr => |$call:ident| $body:expr;)*) => {$(
        unsafe extern "C" fn $name<E: Endpoint, const HAS_SHM: bool>(ep: *mut fid_ep, $($argument: $type),*) -> isize {
            use $crate::{abi::post::{AGAIN, attempt}, endpoint::Shortcut};
            $crate::abi::post::calls! { fn in_full($($argument: $type),*) as $form => |$call| $body; }
            let shortcut = if HAS_SHM { Shortcut::Ring } else { Shortcut::Device };
            // SAFETY: the table's contract.
            unsafe {
                match attempt::<E>(ep, $form, shortcut, #[inline(always)] |$call| $body) {
                    AGAIN => in_full::<E>(ep, $($argument),*),
                    status => status,
                }
            }
        }
    )*};
}
pub(super) use data_calls;

pub const AGAIN: isize = -(Error::FI_EAGAIN.0 as isize);

impl<E: Endpoint> Call<'_, E> {
    #[inline(always)]
    fn is_quick(&self) -> bool {
        self.shortcut != Shortcut::Any
    }

    /// Gives the call the descriptor of its one buffer.
    #[inline(always)]
    pub fn with(mut self, descriptor: Desc) -> Self {
        self.descriptors.0[0] = descriptor.addr();
        self
    }

    /// The same for vectors. Programs pass stale arrays to endpoints that need none, so only a native one reads it.
    ///
    /// # Safety
    /// The table's contract.
    #[inline(always)]
    pub unsafe fn with_each(mut self, descriptors: *mut Desc, iov: *const iovec, count: usize) -> Result<Self> {
        if E::IS_NATIVE && !descriptors.is_null() {
            // SAFETY: the caller's promise.
            let (iov, descriptors) =
                unsafe { (arguments::vectors(iov, count)?, arguments::vectors(descriptors, count)?) };
            let used = iov.iter().zip(descriptors).filter(|(part, _)| part.iov_len > 0);
            self.descriptors.0.iter_mut().zip(used).for_each(|(place, (_, descriptor))| *place = descriptor.addr());
        }
        Ok(self)
    }

    /// The same for an atomic's results. A device's atomic has one.
    ///
    /// # Safety
    /// The table's contract.
    pub unsafe fn with_first(self, descriptors: *mut Desc, count: usize) -> Self {
        // SAFETY: the caller's promise.
        if E::IS_NATIVE && count > 0 && !descriptors.is_null() { self.with(unsafe { *descriptors }) } else { self }
    }

    /// Adds the call's flags to those that name the operation's kind.
    #[inline(always)]
    pub fn seal(&self, envelope: Envelope) -> Result<Envelope> {
        let flags = match self.form {
            Form::Plain => self.object.defaults(Side::Transmit) | Flags::REPORTABLE,
            Form::Inject => (self.object.defaults(Side::Transmit) - Flags::COMPLETION - Flags::TRIGGER) | Flags::INJECT,
            Form::Flags(bits) if envelope.flags.intersects(ONE_SIDED) && bits & Flags::TAGGED.bits() != 0 => {
                return Err(refuse!(FI_EOPNOTSUPP, "an RMA or atomic cannot target a tagged receive (FI_TAGGED)"));
            }
            Form::Flags(bits) => {
                let flags = arguments::flags(bits, TRANSMIT_FLAGS | HARMLESS_FLAGS | E::TRIGGER, "a transmit call")?;
                (flags - HARMLESS_FLAGS) | Flags::REPORTABLE
            }
        };
        Ok(Envelope { flags: envelope.flags | flags, ..envelope })
    }

    #[inline(always)]
    pub fn send(&self, envelope: Envelope, buffer: Buffer) -> Result {
        let envelope = self.seal(envelope)?;
        match buffer.payload() {
            Payload::Whole(data) if self.object.endpoint.send_quickly(&envelope, data, self.shortcut) => Ok(()),
            _ => self.transmit(&Transmit { envelope, buffer, remote: RmaIovs::NONE, operands: None }),
        }
    }

    /// A read or a write of one region.
    #[inline(always)]
    pub fn access(&self, envelope: Envelope, buffer: Buffer, address: u64, key: u64) -> Result {
        let envelope = self.seal(envelope)?;
        let plain_write = envelope.flags & (Flags::WRITE | Flags::REMOTE_CQ_DATA) == Flags::WRITE;
        let may_be_short = plain_write && self.shortcut == Shortcut::Ring;
        match buffer.payload() {
            Payload::Whole(data)
                if may_be_short && self.object.endpoint.write_quickly(&envelope, data, address, key) =>
            {
                Ok(())
            }
            _ if self.is_quick()
                && envelope.flags.contains(Flags::READ)
                && self.object.endpoint.read_quickly(&envelope, &buffer, address, key) =>
            {
                Ok(())
            }
            _ => self.access_all(
                envelope,
                buffer,
                arguments::pieces([RmaIov { address, len: buffer.len() as u64, key }])?,
            ),
        }
    }

    /// The same with a sealed envelope, for any number of regions.
    #[inline(always)]
    pub fn access_all(&self, mut envelope: Envelope, buffer: Buffer, remote: RmaIovs) -> Result {
        let (here, there) = (buffer.len(), remote.len());
        if here != there {
            return Err(refuse!(FI_EINVAL, "an RMA has {here} bytes, and its remote vectors have room for {there}"));
        }
        if envelope.flags.contains(Flags::READ) {
            envelope.flags -= Flags::INJECT | Flags::REMOTE_CQ_DATA;
        }
        self.transmit(&Transmit { envelope, buffer, remote, operands: None })
    }

    /// Takes a sealed envelope.
    #[inline(always)]
    pub fn transmit(&self, request: &Transmit) -> Result {
        let len = request.len();
        if E::IS_NATIVE {
            return self.object.endpoint.transmit_described(request, &self.descriptors, self.is_quick());
        } else if self.is_quick() {
            return Err(Error::FI_EAGAIN);
        } else if len > INJECT_SIZE && request.envelope.flags.contains(Flags::INJECT) {
            return Err(refuse!(FI_EMSGSIZE, "an inject of {len} bytes is over inject_size, {INJECT_SIZE}"));
        } else if request.envelope.flags.contains(Flags::TRIGGER) {
            return self.defer(Post::Transmit(Box::new(*request)), request.envelope.context);
        }
        self.object.endpoint.transmit(request)
    }

    #[cold]
    fn defer(&self, post: Post, context: u64) -> Result {
        // SAFETY: with FI_TRIGGER, the table's contract covers the context.
        self.object.endpoint.defer(post, unsafe { trigger::read(context) }?)
    }

    /// The request's flags name its kind.
    #[inline(always)]
    pub fn receive(&self, mut request: Receive) -> Result {
        let tagged = request.flags.contains(Flags::TAGGED);
        request.source |= self.object.ignored_source(tagged);
        request.flags |= Flags::REPORTABLE;
        request.flags |= match self.form {
            Form::Flags(bits) => receive_flags(bits, tagged, E::TRIGGER)?,
            _ if tagged => self.object.tagged_defaults(),
            _ => self.object.defaults(Side::Receive),
        };
        match self.is_quick() {
            quick if E::IS_NATIVE => self.object.endpoint.receive_described(&request, &self.descriptors, quick),
            true if self.object.endpoint.receive_quickly(&request) => Ok(()),
            true => Err(Error::FI_EAGAIN),
            false if request.flags.contains(Flags::TRIGGER) => self.defer(Post::Receive(request), request.context),
            false => self.object.endpoint.receive(&request),
        }
    }
}

#[inline(always)]
fn receive_flags(bits: u64, tagged: bool, trigger: Flags) -> Result<Flags> {
    let allowed = RECEIVE_FLAGS | trigger | if tagged { SEARCH_FLAGS } else { Flags::empty() };
    let flags = arguments::flags(bits, allowed | HARMLESS_FLAGS | Flags::REMOTE_CQ_DATA, "a receive call")? & allowed;
    if flags & SEARCH_FLAGS == Flags::DISCARD {
        return Err(refuse!(FI_EBADFLAGS, "FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
    }
    Ok(flags)
}
