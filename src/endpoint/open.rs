//! From an `fi_info` to an endpoint of the right kind.
//!
//! | Type | In a domain with an RDMA device | Without one |
//! |---|---|---|
//! | `FI_EP_RDM` | an engine | an engine |
//! | `FI_EP_MSG` | native, connected by rdma_cm | an engine, connected by a handshake |
//! | `FI_EP_DGRAM` | native | an engine |
//!
//! Each kind is opened out of line, so that a small stack has to hold only one.

use std::sync::Arc;

use super::{
    base::Setup,
    dispatch::{Backend, Endpoint, atomic_limit},
    engine_endpoint::EngineEndpoint,
    native::{self, DeviceReceives, NativeEndpoint, OperationLimits},
    scalable::ScalableEndpoint,
    shared::{ReceiveContext, SharedQueue},
    shm_msg,
};
use crate::{
    base::{Address, EndpointKind, Flags, Result, limits, refuse},
    domain::Domain,
    engine::{Config, SharedReceives},
    info::{ContextAttr, Info, address::open_at},
    mem::atomic::Atomic,
    os::host,
    transport::connector::Request,
};

/// A domain, as the maker of endpoints. In its methods, `info` is what is asked for and `offer` is that type's limits.
pub struct EndpointFactory<'a> {
    pub domain: &'a Arc<Domain>,
    /// What the domain was opened with.
    pub info: &'a Info,
}

/// The size of a queue for which `asked` was given, or 0.
fn queue_size(asked: usize, limit: usize) -> Result<usize> {
    match asked {
        0 => Ok(limits::DEFAULT_QUEUE_SIZE.min(limit)),
        size if size <= limit => Ok(size),
        size => Err(refuse!(FI_EINVAL, "a queue of {size} operations was asked for, and the limit is {limit}")),
    }
}

impl EndpointFactory<'_> {
    /// What endpoints of a type can do here at most.
    pub fn offer(&self, kind: EndpointKind) -> Result<Box<Info>> {
        crate::info::offer(kind, &self.domain.settings, self.domain.port())
    }

    /// The most elements in one atomic operation, if the domain's endpoints have that operation.
    pub fn atomic_limit(&self, atomic: Atomic) -> Option<usize> {
        let has_atomics = self.domain.native_protection().is_none_or(|protection| protection.port().limits.atomics);
        atomic_limit(atomic, self.domain.native_protection().is_some()).filter(|_| has_atomics)
    }

    /// For `FI_EP_MSG`, `inherit` gives the request that the endpoint is to answer, or may change its name.
    pub fn open(
        &self,
        info: &Info,
        offer: &Info,
        inherit: impl FnOnce(&mut Address) -> Result<Option<Request>>,
    ) -> Result<Endpoint> {
        let (mut setup, kind) = (self.setup(info, offer)?, info.endpoint.kind);
        let protection = self.domain.native_protection().filter(|_| kind != EndpointKind::Rdm);
        if protection.is_none() && kind != EndpointKind::Rdm && self.domain.port().is_some() {
            let advice = "open the domain from an fi_info of the endpoint's type, so that it pins regions";
            return Err(refuse!(FI_EDOMAIN, "{advice}"));
        }
        let mut request = if kind == EndpointKind::Msg { inherit(&mut setup.source)? } else { None };
        if let Some(protection) = protection {
            let active = NativeEndpoint::open(self.domain, protection, setup, OperationLimits::of(offer))?;
            let connection = (kind == EndpointKind::Msg).then(|| native::connection(&active, protection, request));
            return Ok(Endpoint::new(Backend::Native(active), connection.transpose()?));
        }
        open_at(setup.source, |source| {
            let setup = Setup { source, ..setup.clone() };
            let (active, connection) = match kind {
                EndpointKind::Msg => shm_msg::open(self.domain, setup, request.take()).map(|it| (it.0, Some(it.1)))?,
                _ => (EngineEndpoint::open(self.domain, setup)?, None),
            };
            Ok(Endpoint::new(Backend::Engine(active), connection))
        })
    }

    pub fn open_scalable(&self, info: &Info, offer: &Info) -> Result<ScalableEndpoint> {
        let counts = [info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt].map(|count| count.max(1));
        let setup = self.setup(info, offer)?;
        open_at(setup.source, |source| ScalableEndpoint::open(self.domain, &Setup { source, ..setup.clone() }, counts))
    }

    /// What a shared receive context with these attributes is opened with.
    pub fn receive_context_info(&self, receive: ContextAttr) -> Info {
        let caps = if receive.caps.is_empty() { self.info.caps } else { receive.caps };
        match self.domain.native_protection() {
            Some(_) => Info { receive, ..self.info.clone() },
            None => Info { caps, receive, ..Info::default() },
        }
    }

    #[inline(never)]
    pub fn open_receive_context(&self, info: &Info, offer: &Info) -> Result<Endpoint> {
        let queue = match self.domain.native_protection() {
            Some(_) if offer.domain.max_ep_srx_ctx == 0 => {
                return Err(refuse!(FI_ENOSYS, "endpoints of this type and device cannot share receives"));
            }
            Some(protection) => {
                let size = queue_size(info.receive.size, offer.receive.size)?;
                SharedQueue::Device(DeviceReceives::new(protection, size, OperationLimits::of(offer))?)
            }
            None => {
                let size = queue_size(info.receive.size, limits::RECEIVE_QUEUE_SIZE)?;
                SharedQueue::Engine(Arc::new(SharedReceives::new(size, info.caps.intersects(Flags::DIRECTED))))
            }
        };
        let context = ReceiveContext { queue, domain: self.domain.clone(), order: info.receive.order };
        Ok(Endpoint::new(Backend::ReceiveContext(Arc::new(context)), None))
    }

    #[inline(never)]
    fn setup(&self, info: &Info, offer: &Info) -> Result<Setup> {
        let (settings, caps) = (&self.domain.settings, info.caps | info.receive.caps);
        let config = Config {
            kind: info.endpoint.kind,
            transmit_size: queue_size(info.transmit.size, offer.transmit.size)?,
            receive_size: queue_size(info.receive.size, offer.receive.size)?,
            order: info.transmit.order | info.receive.order,
            directed: caps.intersects(Flags::DIRECTED),
            with_source: caps.contains(Flags::SOURCE),
            source_errors: caps.contains(Flags::SOURCE | Flags::SOURCE_ERR),
            unexpected_budget: settings.unexpected_budget,
        };
        let unnamed = Address { local: 0, ..self.info.source.unwrap_or_default() };
        let unnamed = Address { socket: unnamed.socket.map(|socket| (socket.ip(), 0).into()), ..unnamed };
        let classes = [info.transmit.tclass, info.domain.tclass, self.info.domain.tclass];
        let tclass = classes.into_iter().find(|&tclass| tclass != 0).unwrap_or(0);
        Ok(Setup {
            traffic_class: crate::info::traffic_class(tclass).map_err(|refusal| refuse!(FI_EINVAL, "{refusal}"))?,
            config,
            largest: offer.endpoint.max_msg_size,
            source: Address { place: host::place(settings.socket_dir.as_deref()), ..info.source.unwrap_or(unnamed) },
            wants_port: self.info.format.is_socket(),
            auth_key: [&info.endpoint_key, &self.info.domain_key, &info.domain_key, &settings.auth_key]
                .into_iter()
                .find_map(Clone::clone),
            is_remote: config.kind == EndpointKind::Rdm && !crate::info::is_only_local(caps | info.domain.caps),
            is_context: false,
            has_rma: caps.contains(Flags::RMA),
            has_events: caps.contains(Flags::RMA_EVENT),
        })
    }
}
