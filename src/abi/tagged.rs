//! `fi_ops_tagged`. Descriptors are never read: no transport under the engine needs them.

use std::{ffi::c_void, ptr::null_mut};

use super::{
    arguments::{buffer, buffers, required},
    post::{Desc, Form, data_calls},
};
use crate::{
    base::Flags,
    endpoint::{Endpoint, Envelope, Receive},
    mem::Buffer,
    sys::{fi_addr_t, fi_msg_tagged, fi_ops_tagged, fid_ep, iovec},
};

pub fn ops<E: Endpoint, const HAS_SHM: bool>() -> &'static fi_ops_tagged {
    const {
        &fi_ops_tagged {
            size: size_of::<fi_ops_tagged>(),
            recv: Some(recv::<E, HAS_SHM>),
            recvv: Some(recvv::<E, HAS_SHM>),
            recvmsg: Some(recvmsg::<E, HAS_SHM>),
            send: Some(send::<E, HAS_SHM>),
            sendv: Some(sendv::<E, HAS_SHM>),
            sendmsg: Some(sendmsg::<E, HAS_SHM>),
            inject: Some(inject::<E, HAS_SHM>),
            senddata: Some(senddata::<E, HAS_SHM>),
            injectdata: Some(injectdata::<E, HAS_SHM>),
        }
    }
}

#[inline(always)]
fn envelope(destination: fi_addr_t, tag: u64, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::TAGGED | Flags::SEND, tag, data: 0 }
}

#[inline(always)]
fn request(buffer: Buffer, source: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> Receive {
    Receive { source, context: context as u64, flags: Flags::TAGGED, tag, ignore, buffer }
}

data_calls! {
    fn recv(
        start: *mut c_void, len: usize, _desc: Desc, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(request(buffer(start, len)?, from, tag, ignore, context))
    };

    fn recvv(
        iov: *const iovec, _desc: *mut Desc, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.receive(request(buffers(iov, count)?, from, tag, ignore, context))
    };

    fn recvmsg(message: *const fi_msg_tagged, flags: u64) as Form::Flags(flags) => |call| {
        let message = required(message, "the message")?;
        // The manual has the vectors of a discard ignored, so they may be anything.
        let buffer = buffers(message.msg_iov, if flags & Flags::DISCARD.bits() == 0 { message.iov_count } else { 0 })?;
        call.receive(request(buffer, message.addr, message.tag, message.ignore, message.context))
    };

    fn send(
        start: *const c_void, len: usize, _desc: Desc, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context), buffer(start, len)?)
    };

    fn sendv(
        iov: *const iovec, _desc: *mut Desc, count: usize, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context), buffers(iov, count)?)
    };

    fn sendmsg(message: *const fi_msg_tagged, flags: u64) as Form::Flags(flags) => |call| {
        let message = required(message, "the message")?;
        let envelope = Envelope { data: message.data, ..envelope(message.addr, message.tag, message.context) };
        call.send(envelope, buffers(message.msg_iov, message.iov_count)?)
    };

    fn inject(start: *const c_void, len: usize, to: fi_addr_t, tag: u64) as Form::Inject => |call| {
        call.send(envelope(to, tag, null_mut()), buffer(start, len)?)
    };

    fn senddata(
        start: *const c_void, len: usize, _desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.send(envelope(to, tag, context).with_data(data), buffer(start, len)?)
    };

    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) as Form::Inject => |call| {
        call.send(envelope(to, tag, null_mut()).with_data(data), buffer(start, len)?)
    };
}
