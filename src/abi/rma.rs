//! `fi_ops_rma`.

use std::{ffi::c_void, ptr::null_mut};

use super::{
    arguments::{buffer, buffers, pieces, required, vectors},
    post::{Form, call},
};
use crate::{
    base::{Flags, Piece},
    endpoint::{Endpoint, Envelope},
    sys::{fi_addr_t, fi_msg_rma, fi_ops_rma, fid_ep, iovec},
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_rma {
    const {
        &fi_ops_rma {
            size: size_of::<fi_ops_rma>(),
            read: Some(read::<E>),
            readv: Some(vectored::<E, true>),
            readmsg: Some(described::<E, true>),
            write: Some(write::<E>),
            writev: Some(vectored::<E, false>),
            writemsg: Some(described::<E, false>),
            inject: Some(inject::<E>),
            writedata: Some(writedata::<E>),
            injectdata: Some(injectdata::<E>),
        }
    }
}

#[inline(always)]
fn envelope(reads: bool, destination: fi_addr_t, context: *mut c_void) -> Envelope {
    let flags = Flags::RMA | if reads { Flags::READ } else { Flags::WRITE };
    Envelope { destination, context: context as u64, flags, tag: 0, data: 0 }
}

unsafe extern "C" fn read<E: Endpoint>(
    ep: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    _: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.access(envelope(true, peer, context), buffer(start, len)?, address, key),
        )
    }
}

unsafe extern "C" fn write<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    _: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.access(envelope(false, peer, context), buffer(start, len)?, address, key),
        )
    }
}

unsafe extern "C" fn vectored<E: Endpoint, const READS: bool>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.access(envelope(READS, peer, context), buffers(iov, count)?, address, key),
        )
    }
}

unsafe extern "C" fn described<E: Endpoint, const READS: bool>(
    ep: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Flags(flags),
            #[inline(always)]
            |call| {
                let message = required(message, "the message")?;
                let envelope = Envelope { data: message.data, ..envelope(READS, message.addr, message.context) };
                let buffer = buffers(message.msg_iov, message.iov_count)?;
                match vectors(message.rma_iov, message.rma_iov_count)? {
                    [one] if one.len == buffer.len() => call.access(envelope, buffer, one.addr, one.key),
                    all => {
                        let remote = pieces(all.iter().map(|iov| Piece {
                            address: iov.addr,
                            len: iov.len as u64,
                            key: iov.key,
                        }))?;
                        call.access_all(call.seal(envelope)?, buffer, remote)
                    }
                }
            },
        )
    }
}

unsafe extern "C" fn inject<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Inject,
            #[inline(always)]
            |call| call.access(envelope(false, peer, null_mut()), buffer(start, len)?, address, key),
        )
    }
}

unsafe extern "C" fn writedata<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    _: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Plain,
            #[inline(always)]
            |call| call.access(envelope(false, peer, context).with_data(data), buffer(start, len)?, address, key),
        )
    }
}

unsafe extern "C" fn injectdata<E: Endpoint>(
    ep: *mut fid_ep,
    start: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(
            ep,
            Form::Inject,
            #[inline(always)]
            |call| call.access(envelope(false, peer, null_mut()).with_data(data), buffer(start, len)?, address, key),
        )
    }
}
