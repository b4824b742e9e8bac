//! `fi_ops_tagged`.

use std::{ffi::c_void, ptr::null_mut};

use super::post::{
    Desc, Form,
    LocalMemory::{One, Vectors},
    Wanted, data_calls,
};
use crate::{
    base::Flags,
    endpoint::{Envelope, QuickTier},
    sys::{fi_addr_t, fi_msg_tagged, fi_ops_tagged, fid_ep, iovec},
};

#[inline(always)]
fn envelope(destination: fi_addr_t, tag: u64, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::TAGGED | Flags::SEND, tag, data: 0 }
}

#[inline(always)]
fn wanted(source: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> Wanted {
    Wanted { source, context, kind: Flags::TAGGED, tag, ignore }
}

data_calls! {
    fi_ops_tagged:

    fn recv(
        start: *mut c_void, len: usize, desc: Desc, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(wanted(from, tag, ignore, context), One(start, len, desc))
    };

    fn recvv(
        iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(wanted(from, tag, ignore, context), Vectors(iov, desc, count))
    };

    fn recvmsg(message: *const fi_msg_tagged, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        // The manual has the vectors of a discard ignored, so they may be anything.
        let count = if flags & Flags::DISCARD.bits() == 0 { message.iov_count } else { 0 };
        let memory = Vectors(message.msg_iov, message.desc, count);
        call.receive(wanted(message.addr, message.tag, message.ignore, message.context), memory)
    };

    fn send(
        start: *const c_void, len: usize, desc: Desc, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context), One(start, len, desc))
    };

    fn sendv(
        iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context), Vectors(iov, desc, count))
    };

    fn sendmsg(message: *const fi_msg_tagged, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let envelope = Envelope { data: message.data, ..envelope(message.addr, message.tag, message.context) };
        call.send(envelope, Vectors(message.msg_iov, message.desc, message.iov_count))
    };

    fn inject(start: *const c_void, len: usize, to: fi_addr_t, tag: u64) as Form::Inject => |call| {
        call.send(envelope(to, tag, null_mut()), One(start, len, null_mut()))
    };

    fn senddata(
        start: *const c_void, len: usize, desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context).with_data(data), One(start, len, desc))
    };

    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) as Form::Inject => |call| {
        call.send(envelope(to, tag, null_mut()).with_data(data), One(start, len, null_mut()))
    };
}
