//! `fi_ops_rma`.

use std::{ffi::c_void, ptr::null_mut};

use super::post::{
    Desc, Form,
    LocalMemory::{One, Vectors},
    data_calls,
};
use crate::{
    base::Flags,
    endpoint::{Envelope, QuickTier},
    sys::{fi_addr_t, fi_msg_rma, fi_ops_rma, fi_rma_iov, fid_ep, iovec},
};

#[inline(always)]
fn envelope(direction: Flags, destination: fi_addr_t, context: *mut c_void) -> Envelope {
    Envelope { destination, context: context as u64, flags: Flags::RMA | direction, tag: 0, data: 0 }
}

/// The remote vector of a call that names no length for it.
#[inline(always)]
fn region(addr: u64, key: u64) -> fi_rma_iov {
    fi_rma_iov { addr, len: usize::MAX, key }
}

data_calls! {
    fi_ops_rma:

    fn read(
        start: *mut c_void, len: usize, desc: Desc, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.rma(envelope(Flags::READ, peer, context), One(start, len, desc), (&region(address, key), 1))
    };

    fn readv(
        iov: *const iovec, desc: *mut Desc, count: usize, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.rma(envelope(Flags::READ, peer, context), Vectors(iov, desc, count), (&region(address, key), 1))
    };

    fn readmsg(message: *const fi_msg_rma, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let envelope = Envelope { data: message.data, ..envelope(Flags::READ, message.addr, message.context) };
        let memory = Vectors(message.msg_iov, message.desc, message.iov_count);
        call.rma(envelope, memory, (message.rma_iov, message.rma_iov_count))
    };

    fn write(
        start: *const c_void, len: usize, desc: Desc, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.rma(envelope(Flags::WRITE, peer, context), One(start, len, desc), (&region(address, key), 1))
    };

    fn writev(
        iov: *const iovec, desc: *mut Desc, count: usize, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.rma(envelope(Flags::WRITE, peer, context), Vectors(iov, desc, count), (&region(address, key), 1))
    };

    fn writemsg(message: *const fi_msg_rma, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let envelope = Envelope { data: message.data, ..envelope(Flags::WRITE, message.addr, message.context) };
        let memory = Vectors(message.msg_iov, message.desc, message.iov_count);
        call.rma(envelope, memory, (message.rma_iov, message.rma_iov_count))
    };

    fn inject(start: *const c_void, len: usize, peer: fi_addr_t, address: u64, key: u64) as Form::Inject => |call| {
        call.rma(envelope(Flags::WRITE, peer, null_mut()), One(start, len, null_mut()), (&region(address, key), 1))
    };

    fn writedata(
        start: *const c_void, len: usize, desc: Desc, data: u64, peer: fi_addr_t, address: u64, key: u64, context: *mut c_void
    ) as Form::Plain => |call| {
        call.rma(envelope(Flags::WRITE, peer, context).with_data(data), One(start, len, desc), (&region(address, key), 1))
    };

    fn injectdata(
        start: *const c_void, len: usize, data: u64, peer: fi_addr_t, address: u64, key: u64
    ) as Form::Inject => |call| {
        call.rma(envelope(Flags::WRITE, peer, null_mut()).with_data(data), One(start, len, null_mut()), (&region(address, key), 1))
    };
}
