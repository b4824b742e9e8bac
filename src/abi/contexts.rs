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
    opening::{Opening, Role, queue_size, setup, unsupported_attributes},
    options::{NO_CALLS, Options},
};
use crate::{
    base::{Error, Flags, Order, Result, limits, refuse},
    domain::Side,
    endpoint::{Endpoint, EngineEndpoint, Require, Scalable, Setup, SharedContext, TransmitContext},
    info::{ContextAttr, EndpointKind, Info, address::open_at, check_context},
    sys::{self, fi_info, fi_ops_cm, fi_ops_ep, fi_rx_attr, fi_tx_attr, fid, fid_domain, fid_ep, fid_stx},
};

struct ScalableObject {
    scalable: Arc<Scalable>,
    /// What each context is opened with.
    opening: Opening,
    /// The attributes that a context of each side inherits.
    attributes: Box<[ContextAttr; 2]>,
}

impl ScalableObject {
    fn new(domain: &DomainObject, info: &Info, opening: Opening) -> Result<Self> {
        let counts = [info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt].map(|count| count.max(1));
        let setup = setup(domain, info, &opening.offer)?;
        let open = |source| Scalable::open(&domain.domain, &Setup { source, ..setup.clone() }, counts);
        let (scalable, config) = (Arc::new(open_at(setup.source, open)?), &setup.config);
        let inherited = |own: &ContextAttr, offer: &ContextAttr, size| {
            let caps = if own.caps.is_empty() { info.caps & offer.caps } else { own.caps };
            ContextAttr { caps, order: config.order, size, ..*offer }
        };
        let attributes = Box::new([
            inherited(&info.transmit, &opening.offer.transmit, config.transmit_size),
            inherited(&info.receive, &opening.offer.receive, config.receive_size),
        ]);
        Ok(Self { scalable, opening, attributes })
    }

    fn options(&self) -> Options<'_, EngineEndpoint> {
        let Opening { offer, sizes, settings, .. } = &self.opening;
        Options { endpoints: &self.scalable.endpoints, offer, sizes, settings }
    }
}

// SAFETY: the two pointers in `opening` are never followed again: each context is opened with its own in their place.
unsafe impl Send for ScalableObject {}
// SAFETY: as above.
unsafe impl Sync for ScalableObject {}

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
        if command == sys::FI_ENABLE { Ok(()) } else { Err(Error::FI_ENOSYS) }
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
    static OPS: fi_ops_ep = fi_ops_ep {
        getopt: Some(getopt),
        setopt: Some(setopt),
        tx_ctx: Some(transmit_context),
        rx_ctx: Some(receive_context),
        ..NO_CALLS
    };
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
        let (domain, info) = (object::get::<DomainObject>(domain), info::read_boxed(info)?);
        if info.endpoint.kind != EndpointKind::Rdm {
            return Err(refuse!(FI_ENOSYS, "a scalable endpoint has the type FI_EP_RDM"));
        }
        let (opening, none) = (Opening::new(domain, &info, out, context)?, table(Refusals::TABLE));
        let (msg, rma, tagged, atomic, collective) = (none.cast(), none.cast(), none.cast(), none.cast(), none.cast());
        let fid =
            fid_ep { fid: fid::default(), ops: table(&OPS), cm: table(&CM), msg, rma, tagged, atomic, collective };
        let object = ScalableObject::new(domain, &info, opening)?;
        object::open(out, context, || Ok((fid, object)))
    })
}

unsafe extern "C" fn getname(sep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let ScalableObject { scalable, opening, .. } = object::get(sep);
        let bytes = address::encode(opening.format, &scalable.endpoints[0].name(), opening.settings.profile);
        address::copy_out(&bytes, to, len).map(|()| 0)
    })
}

unsafe extern "C" fn getopt(sep: *mut fid, level: c_int, option: c_int, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { object::get::<ScalableObject>(sep).options().get(level, option, to, len) })
}

unsafe extern "C" fn setopt(sep: *mut fid, level: c_int, option: c_int, from: *const c_void, len: usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { object::get::<ScalableObject>(sep).options().set(level, option, from, len) })
}

/// Reads what `fi_tx_attr` and `fi_rx_attr` have in common.
macro_rules! read_attributes {
    ($attr:expr) => {
        ContextAttr {
            caps: Flags::from_bits_retain($attr.caps),
            op_flags: Flags::from_bits_retain($attr.op_flags),
            order: Order::from_bits_retain($attr.msg_order),
            comp_order: $attr.comp_order,
            size: $attr.size,
            ..ContextAttr::default()
        }
    };
}

/// Gives the attributes that the context has got.
///
/// # Safety
/// The table's contract.
unsafe fn open_context(
    (sep, side, index): (*mut fid_ep, Side, c_int),
    asked: Option<ContextAttr>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result<ContextAttr> {
    // SAFETY: the caller's promise.
    let ScalableObject { scalable, opening, attributes } = unsafe { object::get(sep) };
    let (mut opening, mut given) = (opening.clone(), attributes[side as usize]);
    (opening.out, opening.context) = (out, context);
    if let Some(asked) = asked {
        let offer = side.of(&opening.offer.transmit, &opening.offer.receive);
        check_context(offer, opening.caps, &asked).map_err(unsupported_attributes)?;
        opening.set_defaults(side, asked.op_flags.bits())?;
        if !asked.caps.is_empty() {
            (opening.caps, given.caps) = (asked.caps, asked.caps);
        }
        (given.order, given.size) = (given.order | asked.order, given.size.max(asked.size));
    }
    let own = scalable.context(side, index as usize)?;
    own.endpoint().require(given.order, side.of(given.size, 0));
    // SAFETY: the caller's promise, and `out` has the new object after a success.
    unsafe {
        opening.finish(own.endpoint().clone(), Role::Context(own))?;
        (**out).fid.fclass = side.of(sys::FI_CLASS_TX_CTX, sys::FI_CLASS_RX_CTX) as usize;
    }
    Ok(given)
}

/// The fields are the numbers that are reported back through the attributes.
macro_rules! context_call {
    ($name:ident, $attributes:ty, $side:expr, $($field:ident)*) => {
        unsafe extern "C" fn $name(
            sep: *mut fid_ep,
            index: c_int,
            attr: *mut $attributes,
            out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int {
            // SAFETY: the table's contract.
            guard(|| unsafe {
                let asked = attr.as_ref().map(|attr| read_attributes!(attr));
                let given = open_context((sep, $side, index), asked, out, context)?;
                if let Some(attr) = attr.as_mut() {
                    (attr.caps, attr.msg_order) = (given.caps.bits(), given.order.bits());
                    $(attr.$field = given.$field;)*
                }
                Ok(0)
            })
        }
    };
}

context_call!(transmit_context, fi_tx_attr, Side::Transmit, size iov_limit rma_iov_limit inject_size);
context_call!(receive_context, fi_rx_attr, Side::Receive, size iov_limit);

pub struct SharedTransmits {
    pub context: Arc<TransmitContext>,
    /// What each endpoint that is bound to it has at least.
    pub order: Order,
    pub size: usize,
}

impl Object for SharedTransmits {
    type Fid = fid_stx;
    const CLASS: u32 = sys::FI_CLASS_STX_CTX;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.context) > 1).then_some("the endpoints that are bound to it")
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
        let domain = object::get::<DomainObject>(domain);
        let asked = attr.as_ref().map_or_else(ContextAttr::default, |attr| read_attributes!(attr));
        let offer = crate::info::offer(domain.info.endpoint.kind, &domain.domain.settings, domain.domain.port())?;
        check_context(&offer.transmit, offer.caps, &asked).map_err(unsupported_attributes)?;
        let (shared, order, size) = (Arc::new(TransmitContext(domain.domain.clone())), asked.order, asked.size);
        let fid = fid_stx { ops: table(&NO_CALLS), ..fid_stx::default() };
        object::open(out, context, || Ok((fid, SharedTransmits { context: shared, order, size })))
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
        let receive = attr.as_ref().map_or_else(ContextAttr::default, |attr| read_attributes!(attr));
        if domain.domain.native_protection().is_some() {
            let info = Info { receive, ..domain.info.clone() };
            return native::open_shared_receives(domain, &info, Opening::new(domain, &info, out, context)?);
        }
        let caps = if receive.caps.is_empty() { domain.info.caps } else { receive.caps };
        let opening = Opening::new(domain, &Info { caps, receive, ..Info::default() }, out, context)?;
        let size = queue_size(receive.size, limits::RECEIVE_QUEUE_SIZE)?;
        let shared = SharedContext::new(domain.domain.clone(), size, caps.intersects(Flags::DIRECTED));
        opening.finish(Arc::new(shared), Role::Plain)?;
        (**out).fid.fclass = sys::FI_CLASS_SRX_CTX as usize;
        Ok(0)
    })
}
