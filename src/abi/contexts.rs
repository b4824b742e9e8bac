//! Scalable endpoints with their contexts, and shared transmit and receive contexts.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    connection::getname,
    domain::DomainObject,
    endpoint::{self, EndpointAttributes, Endpoints, NO_CALLS, NO_CM, OpenEndpoint, TransmitContextObject},
    guard::guard,
    info,
    object::{self, Foreign, Object, table},
    opening::{self, unsupported_attributes},
    options::{getopt, setopt},
};
use crate::{
    base::{EndpointKind, Error, Flags, Order, Result, refuse_if},
    domain::Side,
    endpoint::{Endpoint, ScalableEndpoint, TransmitContext},
    info::{ContextAttr, check_context},
    sys::{self, fi_info, fi_ops_cm, fi_ops_ep, fi_rx_attr, fi_tx_attr, fid, fid_domain, fid_ep, fid_stx},
};

struct ScalableObject {
    scalable: Arc<ScalableEndpoint>,
    /// One for each index, for the calls that concern them all.
    endpoints: Vec<Endpoint>,
    /// What each context is opened with.
    attributes: EndpointAttributes,
    /// The `fi_tx_attr` and the `fi_rx_attr` that contexts inherit.
    inherited: Box<[ContextAttr; 2]>,
}

impl Endpoints for ScalableObject {
    fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    fn attributes(&self) -> &EndpointAttributes {
        &self.attributes
    }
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
        if command == sys::FI_ENABLE { Ok(()) } else { Err(Error::FI_ENOSYS) }
    }
}

pub unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    static OPS: fi_ops_ep = fi_ops_ep {
        getopt: Some(getopt::<ScalableObject>),
        setopt: Some(setopt::<ScalableObject>),
        tx_ctx: Some(transmit_context),
        rx_ctx: Some(receive_context),
        ..NO_CALLS
    };
    static CM: fi_ops_cm = fi_ops_cm { getname: Some(getname::<ScalableObject>), ..NO_CM };
    // SAFETY: only a domain's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let (domain, info) = (object::get::<DomainObject>(domain), info::read_boxed(info)?);
        refuse_if!(info.endpoint.kind != EndpointKind::Rdm, FI_ENOSYS, "a scalable endpoint has the type FI_EP_RDM");
        let attributes = opening::attributes(domain, &info, out)?;
        let scalable = Arc::new(domain.endpoints().open_scalable(&info, &attributes.offer)?);
        let config = scalable.config();
        let inherited = |own: &ContextAttr, offer: &ContextAttr, size| {
            let caps = if own.caps.is_empty() { info.caps & offer.caps } else { own.caps };
            ContextAttr { caps, order: config.order, size, ..*offer }
        };
        let inherited = Box::new([
            inherited(&info.transmit, &attributes.offer.transmit, config.transmit_size),
            inherited(&info.receive, &attributes.offer.receive, config.receive_size),
        ]);
        let object = ScalableObject { endpoints: Endpoint::all_of(&scalable), scalable, attributes, inherited };
        object::open(out, context, || Ok((endpoint::without_data_calls(&OPS, &CM), object)))
    })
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
/// `sep` is an open [`ScalableObject`], and `out` is null or writable.
unsafe fn open_context(
    (sep, side, index): (*mut fid_ep, Side, c_int),
    asked: Option<ContextAttr>,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> Result<ContextAttr> {
    // SAFETY: the caller vouches for the object's type.
    let ScalableObject { scalable, attributes, inherited, .. } = unsafe { object::get(sep) };
    let (mut attributes, mut given) = (attributes.clone(), inherited[side as usize]);
    if let Some(asked) = asked {
        let offer = side.of(&attributes.offer.transmit, &attributes.offer.receive);
        check_context(offer, attributes.caps, &asked).map_err(unsupported_attributes)?;
        attributes.set_defaults(side, asked.op_flags.bits())?;
        if !asked.caps.is_empty() {
            (attributes.caps, given.caps) = (asked.caps, asked.caps);
        }
        (given.order, given.size) = (given.order | asked.order, given.size.max(asked.size));
    }
    let endpoint = Endpoint::context_of(scalable, side, index as usize, given.order, given.size)?;
    let class = side.of(sys::FI_CLASS_TX_CTX, sys::FI_CLASS_RX_CTX);
    // SAFETY: `publish` asks the same of `out`.
    unsafe { OpenEndpoint { endpoint, attributes, request: None }.publish(class, out, context) }?;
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
            // SAFETY: only a scalable endpoint's table leads here, and the manual has the other pointers null or valid.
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

pub unsafe extern "C" fn open_shared_transmits(
    domain: *mut fid_domain,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a domain's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let domain = object::get::<DomainObject>(domain);
        let asked = attr.as_ref().map_or_else(ContextAttr::default, |attr| read_attributes!(attr));
        let offer = domain.endpoints().offer(domain.info.endpoint.kind)?;
        check_context(&offer.transmit, offer.caps, &asked).map_err(unsupported_attributes)?;
        let shared = TransmitContext { domain: domain.domain.clone(), order: asked.order, size: asked.size };
        let fid = fid_stx { ops: table(&NO_CALLS), ..fid_stx::default() };
        object::open(out, context, || Ok((fid, TransmitContextObject(Arc::new(shared)))))
    })
}

pub unsafe extern "C" fn open_shared_receives(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a domain's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let domain = object::get::<DomainObject>(domain);
        let receive = attr.as_ref().map_or_else(ContextAttr::default, |attr| read_attributes!(attr));
        let info = domain.endpoints().receive_context_info(receive);
        let attributes = opening::attributes(domain, &info, out)?;
        let endpoint = domain.endpoints().open_receive_context(&info, &attributes.offer)?;
        OpenEndpoint { endpoint, attributes, request: None }.publish(sys::FI_CLASS_SRX_CTX, out, context)
    })
}
