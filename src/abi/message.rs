//! `fi_ops_msg`. Descriptors are never read: no transport under the engine needs them.

use std::{ffi::c_void, ptr::null_mut};

use super::{
    arguments::{buffer, buffers, required},
    post::{Form, call},
};
use crate::{
    base::Flags,
    endpoint::{Endpoint, Envelope, Receive},
    mem::Buffer,
    sys::{fi_addr_t, fi_msg, fi_ops_msg, fid_ep, iovec},
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_msg {
    const {
        &fi_ops_msg {
            size: size_of::<fi_ops_msg>(),
            recv: Some(recv::<E>),
            recvv: Some(recvv::<E>),
            recvmsg: Some(recvmsg::<E>),
            send: Some(send::<E>),
            sendv: Some(sendv::<E>),
            sendmsg: Some(sendmsg::<E>),
            inject: Some(inject::<E>),
            senddata: Some(senddata::<E>),
            injectdata: Some(injectdata::<E>),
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

unsafe extern "C" fn recv<E: Endpoint>(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    _: *mut c_void,
    from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.receive(request(buffer(start, len)?, from, context)),
        )
    }
}

unsafe extern "C" fn recvv<E: Endpoint>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _: *mut *mut c_void,
    count: usize,
    from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.receive(request(buffers(iov, count)?, from, context)),
        )
    }
}

unsafe extern "C" fn recvmsg<E: Endpoint>(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Flags(flags),
            #[inline(always)]
            |call| {
                let message = required(message, "the message")?;
                call.receive(request(buffers(message.msg_iov, message.iov_count)?, message.addr, message.context))
            },
        )
    }
}

unsafe extern "C" fn send<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    _: *mut c_void,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.send(envelope(to, context), buffer(start, len)?),
        )
    }
}

unsafe extern "C" fn sendv<E: Endpoint>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.send(envelope(to, context), buffers(iov, count)?),
        )
    }
}

unsafe extern "C" fn sendmsg<E: Endpoint>(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Flags(flags),
            #[inline(always)]
            |call| {
                let message = required(message, "the message")?;
                let envelope = Envelope { data: message.data, ..envelope(message.addr, message.context) };
                call.send(envelope, buffers(message.msg_iov, message.iov_count)?)
            },
        )
    }
}

unsafe extern "C" fn inject<E: Endpoint>(ep: *mut fid_ep, start: *const c_void, len: usize, to: fi_addr_t) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Inject,
            #[inline(always)]
            |call| call.send(envelope(to, null_mut()), buffer(start, len)?),
        )
    }
}

unsafe extern "C" fn senddata<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    _: *mut c_void,
    data: u64,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.send(envelope(to, context).with_data(data), buffer(start, len)?),
        )
    }
}

unsafe extern "C" fn injectdata<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Inject,
            #[inline(always)]
            |call| call.send(envelope(to, null_mut()).with_data(data), buffer(start, len)?),
        )
    }
}
