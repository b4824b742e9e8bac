//! `fi_ops_msg`.

use std::{ffi::c_void, ptr::null_mut};

use super::post::{
    Desc, Form,
    LocalMemory::{One, Vectors},
    Wanted, data_calls,
};
use crate::{
    base::Flags,
    endpoint::{Envelope, QuickTier},
    sys::{fi_addr_t, fi_msg, fi_ops_msg, fid_ep, iovec},
};

#[inline(always)]
fn envelope(destination: fi_addr_t, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::MSG | Flags::SEND, tag: 0, data: 0 }
}

#[inline(always)]
fn wanted(source: fi_addr_t, context: *mut c_void) -> Wanted {
    Wanted { source, context, kind: Flags::MSG, tag: 0, ignore: 0 }
}

data_calls! {
    fi_ops_msg:

    fn recv(
        start: *mut c_void, len: usize, desc: Desc, from: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(wanted(from, context), One(start, len, desc))
    };

    fn recvv(
        iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(wanted(from, context), Vectors(iov, desc, count))
    };

    fn recvmsg(message: *const fi_msg, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        call.receive(wanted(message.addr, message.context), Vectors(message.msg_iov, message.desc, message.iov_count))
    };

    fn send(
        start: *const c_void, len: usize, desc: Desc, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, context), One(start, len, desc))
    };

    fn sendv(
        iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, context), Vectors(iov, desc, count))
    };

    fn sendmsg(message: *const fi_msg, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let envelope = Envelope { data: message.data, ..envelope(message.addr, message.context) };
        call.send(envelope, Vectors(message.msg_iov, message.desc, message.iov_count))
    };

    fn inject(start: *const c_void, len: usize, to: fi_addr_t) as Form::Inject => |call| {
        call.send(envelope(to, null_mut()), One(start, len, null_mut()))
    };

    fn senddata(
        start: *const c_void, len: usize, desc: Desc, data: u64, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, context).with_data(data), One(start, len, desc))
    };

    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t) as Form::Inject => |call| {
        call.send(envelope(to, null_mut()).with_data(data), One(start, len, null_mut()))
    };
}
