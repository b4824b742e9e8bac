//! `fi_ops_msg`.

use std::{ffi::c_void, ptr::null_mut};

use super::{
    arguments::{buffer, buffers, required},
    post::{Desc, Form, data_calls},
};
use crate::{
    base::Flags,
    endpoint::{Endpoint, Envelope, Receive},
    mem::Buffer,
    sys::{fi_addr_t, fi_msg, fi_ops_msg, fid_ep, iovec},
};

pub fn ops<E: Endpoint, const HAS_SHM: bool>() -> &'static fi_ops_msg {
    const {
        &fi_ops_msg {
            size: size_of::<fi_ops_msg>(),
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
fn envelope(destination: fi_addr_t, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::MSG | Flags::SEND, tag: 0, data: 0 }
}

#[inline(always)]
fn request(buffer: Buffer, source: fi_addr_t, context: *mut c_void) -> Receive {
    Receive { source, context: context as u64, flags: Flags::MSG, tag: 0, ignore: 0, buffer }
}

data_calls! {
    fn recv(
        start: *mut c_void, len: usize, desc: Desc, from: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        let len = if E::TAKES_NULL && start.is_null() { 0 } else { len };
        call.with(desc).receive(request(buffer(start, len)?, from, context))
    };

    fn recvv(
        iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with_each(desc, iov, count)?.receive(request(buffers(iov, count)?, from, context))
    };

    fn recvmsg(message: *const fi_msg, flags: u64) as Form::Flags(flags) => |call| {
        let message = required(message, "the message")?;
        let buffer = buffers(message.msg_iov, message.iov_count)?;
        let call = call.with_each(message.desc, message.msg_iov, message.iov_count)?;
        call.receive(request(buffer, message.addr, message.context))
    };

    fn send(
        start: *const c_void, len: usize, desc: Desc, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with(desc).send(envelope(to, context), buffer(start, len)?)
    };

    fn sendv(
        iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with_each(desc, iov, count)?.send(envelope(to, context), buffers(iov, count)?)
    };

    fn sendmsg(message: *const fi_msg, flags: u64) as Form::Flags(flags) => |call| {
        let message = required(message, "the message")?;
        let envelope = Envelope { data: message.data, ..envelope(message.addr, message.context) };
        let call = call.with_each(message.desc, message.msg_iov, message.iov_count)?;
        call.send(envelope, buffers(message.msg_iov, message.iov_count)?)
    };

    fn inject(start: *const c_void, len: usize, to: fi_addr_t) as Form::Inject => |call| {
        call.send(envelope(to, null_mut()), buffer(start, len)?)
    };

    fn senddata(
        start: *const c_void, len: usize, desc: Desc, data: u64, to: fi_addr_t, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with(desc).send(envelope(to, context).with_data(data), buffer(start, len)?)
    };

    fn injectdata(start: *const c_void, len: usize, data: u64, to: fi_addr_t) as Form::Inject => |call| {
        call.send(envelope(to, null_mut()).with_data(data), buffer(start, len)?)
    };
}
