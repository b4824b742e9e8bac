//! `fi_ops_tagged` for an endpoint without shared memory, whose sends skip the try at a ring.

use std::ffi::c_void;

use super::{
    arguments::buffer,
    post::{AGAIN, Desc, Form, attempt},
    tagged::{self, envelope},
};
use crate::{
    endpoint::Endpoint,
    sys::{fi_addr_t, fi_ops_tagged, fid_ep},
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_tagged {
    const {
        &fi_ops_tagged {
            send: Some(send::<E>),
            inject: Some(inject::<E>),
            senddata: Some(senddata::<E>),
            injectdata: Some(injectdata::<E>),
            ..*tagged::ops::<E>()
        }
    }
}

/// Defines calls that try to send one record, and otherwise pass their arguments to the general table.
macro_rules! whole_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) as $form:expr => $envelope:expr;)*) => {$(
        unsafe extern "C" fn $name<E: Endpoint>(
            ep: *mut fid_ep, start: *const c_void, len: usize, $($argument: $type),*
        ) -> isize {
            // SAFETY: the table's contract.
            unsafe {
                let sent = attempt::<E>(ep, $form, true, #[inline(always)] |call| {
                    call.send_whole($envelope, buffer(start, len)?)
                });
                match const { tagged::ops::<E>().$name } {
                    Some(general) if sent == AGAIN => general(ep, start, len, $($argument),*),
                    _ => sent,
                }
            }
        }
    )*};
}

whole_calls! {
    fn send(desc: Desc, to: fi_addr_t, tag: u64, context: *mut c_void) as Form::Plain => envelope(to, tag, context);
    fn senddata(desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: *mut c_void) as Form::Plain
        => envelope(to, tag, context).with_data(data);
    fn inject(to: fi_addr_t, tag: u64) as Form::Inject => envelope(to, tag, std::ptr::null_mut());
    fn injectdata(data: u64, to: fi_addr_t, tag: u64) as Form::Inject
        => envelope(to, tag, std::ptr::null_mut()).with_data(data);
}
