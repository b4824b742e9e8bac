//! Scalable endpoints with their contexts, and shared transmit and receive contexts.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address,
    domain::DomainObject,
    endpoint,
    guard::guard,
    info, native,
    object::{self, Foreign, Object, table, unsupported},
    opening::{Opening, queue_size, setup},
    options::NO_CALLS,
};
use crate::{
    base::{Error, Flags, Result, limits, refuse},
    domain::Side,
    endpoint::{Endpoint, Scalable, SharedContext, TransmitContext},
    info::{EndpointKind, Info},
    sys::{self, fi_info, fi_ops_cm, fi_ops_ep, fi_rx_attr, fi_tx_attr, fid, fid_domain, fid_ep, fid_stx},
};

struct ScalableObject {
    scalable: Arc<Scalable>,
    /// What each context is opened with.
    opening: Opening,
    info: Info,
}

impl Object for ScalableObject {
    type Fid = fid_ep;
    const CLASS: u32 = sys::FI_CLASS_SEP;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.scalable) > 1).then_some("its transmit and receive contexts")
    }

    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        self.scalable.bind(&endpoint::binding(other)?, flags)
    }

    /// Each context starts when it is enabled itself.
    unsafe fn control(&self, _: *mut fid, command: u32, _: *mut c_void) -> Result {
        if command == sys::FI_ENABLE { Ok(()) } else { Err(Error::NOT_IMPLEMENTED) }
    }
}

/// A table in which every slot gives `-FI_ENOSYS`, for the calls that only a context takes.
#[repr(C)]
struct Refusals(usize, [Option<unsafe extern "C" fn() -> isize>; Self::SLOTS]);

impl Refusals {
    /// More than any table has.
    const SLOTS: usize = 16;
    const TABLE: &Self = &Self(size_of::<Self>(), [unsupported(); Self::SLOTS]);
}

pub unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    static OPS: fi_ops_ep = fi_ops_ep { tx_ctx: Some(transmit_context), rx_ctx: Some(receive_context), ..NO_CALLS };
    static CM: fi_ops_cm = fi_ops_cm {
        size: size_of::<fi_ops_cm>(),
        getname: Some(getname),
        setname: unsupported(),
        getpeer: unsupported(),
        connect: unsupported(),
        listen: unsupported(),
        accept: unsupported(),
        reject: unsupported(),
        shutdown: unsupported(),
        join: unsupported(),
    };
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let (domain, info) = (object::get::<DomainObject>(domain), info::read(info)?);
        if info.endpoint.kind != EndpointKind::Rdm {
            return Err(refuse!(NOT_IMPLEMENTED, "a scalable endpoint has the type FI_EP_RDM"));
        }
        let (opening, none) = (Opening::new(domain, &info, out, context)?, table(Refusals::TABLE));
        let (msg, rma, tagged, atomic, collective) = (none.cast(), none.cast(), none.cast(), none.cast(), none.cast());
        let fid =
            fid_ep { fid: fid::default(), ops: table(&OPS), cm: table(&CM), msg, rma, tagged, atomic, collective };
        let counts = [info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt].map(|count| count.max(1));
        object::open(out, context, || {
            let scalable = Scalable::open(&domain.domain, &setup(domain, &info, &opening.offer)?, counts)?;
            Ok((fid, ScalableObject { scalable: Arc::new(scalable), opening, info }))
        })
    })
}

unsafe extern "C" fn getname(sep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let ScalableObject { scalable, opening, .. } = object::get(sep);
        let bytes = address::encode(opening.format, &scalable.endpoints[0].name(), opening.settings.flavor);
        address::copy_out(&bytes, to, len).map(|()| 0)
    })
}

/// Of a context's own attributes, given as `op_flags` and `size`, only the first can differ from the endpoint's.
///
/// # Safety
/// The table's contract.
unsafe fn open_context(
    (sep, side, index): (*mut fid_ep, Side, c_int),
    attributes: Option<(u64, &mut usize)>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let ScalableObject { scalable, opening, info } = object::get(sep);
        let mut opening = opening.clone();
        (opening.out, opening.context) = (out, context);
        if let Some((op_flags, size)) = attributes {
            let given = Some(side.of(info.transmit.size, info.receive.size)).filter(|&given| given > 0);
            let given = given.unwrap_or(limits::DEFAULT_QUEUE_SIZE);
            if *size > given {
                return Err(refuse!(INVALID, "a context of {size} operations is larger than its endpoint's {given}"));
            }
            opening.set_defaults(side, op_flags)?;
            *size = given;
        }
        let own = scalable.context(side, index as usize)?;
        opening.finish_context(own.endpoint().clone(), Some(own))?;
        (**out).fid.fclass = side.of(sys::FI_CLASS_TX_CTX, sys::FI_CLASS_RX_CTX) as usize;
        Ok(0)
    })
}

macro_rules! context_call {
    ($name:ident, $attributes:ty, $side:expr) => {
        unsafe extern "C" fn $name(
            sep: *mut fid_ep,
            index: c_int,
            attr: *mut $attributes,
            out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int {
            // SAFETY: the table's contract.
            unsafe {
                open_context((sep, $side, index), attr.as_mut().map(|it| (it.op_flags, &mut it.size)), out, context)
            }
        }
    };
}

context_call!(transmit_context, fi_tx_attr, Side::Transmit);
context_call!(receive_context, fi_rx_attr, Side::Receive);

pub struct SharedTransmits(pub Arc<TransmitContext>);

impl Object for SharedTransmits {
    type Fid = fid_stx;
    const CLASS: u32 = sys::FI_CLASS_STX_CTX;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.0) > 1).then_some("the endpoints that are bound to it")
    }
}

pub unsafe extern "C" fn open_shared_transmits(
    domain: *mut fid_domain,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        queue_size(attr.as_ref().map_or(0, |attr| attr.size), limits::TRANSMIT_QUEUE_SIZE)?;
        let object = SharedTransmits(Arc::new(TransmitContext(object::get::<DomainObject>(domain).domain.clone())));
        object::open(out, context, || Ok((fid_stx { ops: table(&NO_CALLS), ..fid_stx::default() }, object)))
    })
}

pub unsafe extern "C" fn open_shared_receives(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let domain = object::get::<DomainObject>(domain);
        let (caps, op_flags, size) = attr.as_ref().map_or((0, 0, 0), |attr| (attr.caps, attr.op_flags, attr.size));
        if domain.protection.is_some() {
            let receive =
                crate::info::Context { size, op_flags: Flags::from_bits_retain(op_flags), ..domain.info.receive };
            let info = Info { receive, ..domain.info.clone() };
            return native::open_shared_receives(domain, &info, Opening::new(domain, &info, out, context)?);
        }
        let caps = if caps == 0 { domain.info.caps } else { Flags::from_bits_retain(caps) };
        let size = queue_size(size, limits::RECEIVE_QUEUE_SIZE)?;
        let shared = SharedContext::new(domain.domain.clone(), size, caps.contains(Flags::DIRECTED_RECV));
        let mut opening = Opening::new(domain, &Info::default(), out, context)?;
        opening.set_defaults(Side::Receive, op_flags)?;
        opening.finish(shared)?;
        (**out).fid.fclass = sys::FI_CLASS_SRX_CTX as usize;
        Ok(0)
    })
}
