//! `fi_ops_rma`.

use std::{ffi::c_void, ptr::null_mut};

use super::{
    arguments::{buffer, buffers, pieces_for, required, vectors},
    post::{Call, Desc, Form, data_calls},
};
use crate::{
    base::{Flags, Result, RmaIov},
    endpoint::{Endpoint, Envelope},
    sys::{fi_addr_t, fi_msg_rma, fi_ops_rma, fid_ep, iovec},
};

pub fn ops<E: Endpoint, const HAS_SHM: bool>() -> &'static fi_ops_rma {
    const {
        &fi_ops_rma {
            size: size_of::<fi_ops_rma>(),
            read: Some(read::<E, HAS_SHM>),
            readv: Some(readv::<E, HAS_SHM>),
            readmsg: Some(readmsg::<E, HAS_SHM>),
            write: Some(write::<E, HAS_SHM>),
            writev: Some(writev::<E, HAS_SHM>),
            writemsg: Some(writemsg::<E, HAS_SHM>),
            inject: Some(inject::<E, HAS_SHM>),
            writedata: Some(writedata::<E, HAS_SHM>),
            injectdata: Some(injectdata::<E, HAS_SHM>),
        }
    }
}

#[inline(always)]
fn envelope(direction: Flags, destination: fi_addr_t, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::RMA | direction, tag: 0, data: 0 }
}

/// # Safety
/// The table's contract.
#[inline(always)]
unsafe fn described<E: Endpoint>(call: Call<E>, direction: Flags, message: *const fi_msg_rma) -> Result {
    // SAFETY: the caller's promise.
    let (message, buffer, remote) = unsafe {
        let message = required(message, "the message")?;
        (message, buffers(message.msg_iov, message.iov_count)?, vectors(message.rma_iov, message.rma_iov_count)?)
    };
    // SAFETY: the caller's promise.
    let call = unsafe { call.with_each(message.desc, message.msg_iov, message.iov_count) }?;
    let envelope = Envelope { data: message.data, ..envelope(direction, message.addr, message.context) };
    match remote {
        [one] if one.len >= buffer.len() => call.access(envelope, buffer, one.addr, one.key),
        all => {
            let remote = all.iter().map(|iov| RmaIov { address: iov.addr, len: iov.len as u64, key: iov.key });
            call.access_all(call.seal(envelope)?, buffer, pieces_for(buffer.len(), remote)?)
        }
    }
}

data_calls! {
    fn read(
        start: *mut c_void, len: usize, desc: Desc, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with(desc).access(envelope(Flags::READ, peer, context), buffer(start, len)?, address, key)
    };

    fn readv(
        iov: *const iovec, desc: *mut Desc, count: usize, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with_each(desc, iov, count)?.access(envelope(Flags::READ, peer, context), buffers(iov, count)?, address, key)
    };

    fn readmsg(message: *const fi_msg_rma, flags: u64) as Form::Flags(flags) => |call| {
        described(call, Flags::READ, message)
    };

    fn write(
        start: *const c_void, len: usize, desc: Desc, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with(desc).access(envelope(Flags::WRITE, peer, context), buffer(start, len)?, address, key)
    };

    fn writev(
        iov: *const iovec, desc: *mut Desc, count: usize, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with_each(desc, iov, count)?.access(envelope(Flags::WRITE, peer, context), buffers(iov, count)?, address, key)
    };

    fn writemsg(message: *const fi_msg_rma, flags: u64) as Form::Flags(flags) => |call| {
        described(call, Flags::WRITE, message)
    };

    fn inject(start: *const c_void, len: usize, peer: fi_addr_t, address: u64, key: u64) as Form::Inject => |call| {
        call.access(envelope(Flags::WRITE, peer, null_mut()), buffer(start, len)?, address, key)
    };

    fn writedata(
        start: *const c_void, len: usize, desc: Desc, data: u64, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.with(desc).access(envelope(Flags::WRITE, peer, context).with_data(data), buffer(start, len)?, address, key)
    };

    fn injectdata(
        start: *const c_void, len: usize, data: u64, peer: fi_addr_t, address: u64, key: u64
    ) as Form::Inject => |call| {
        call.access(envelope(Flags::WRITE, peer, null_mut()).with_data(data), buffer(start, len)?, address, key)
    };
}
