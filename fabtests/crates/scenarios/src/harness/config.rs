//! What a scenario asks of an endpoint.

use std::sync::Arc;

use super::SETTINGS;
use crate::fabric::*;

#[derive(Clone, Copy)]
pub struct Config {
    pub caps: u64,
    pub order: u64,
    pub threading: sys::fi_threading,
    pub progress: sys::fi_progress,
    /// The registration modes to use. They are set in the answer too, in case the provider needs none.
    pub mr_mode: u32,
    pub av_type: sys::fi_av_type,
    pub format: sys::fi_cq_format,
    pub wait: sys::fi_wait_obj,
    /// With `FI_WAIT_SET`, the address of the queue's set.
    pub wait_set: usize,
    pub queue_size: usize,
    /// The size of the transmit queue, if not the default.
    pub depth: usize,
    pub selective: bool,
    pub tx_flags: u64,
    pub rx_flags: u64,
    /// The kinds of operation that get a counter each.
    pub counted: u64,
    pub port: Option<u16>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            caps: FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_DIRECTED_RECV | FI_SOURCE,
            order: FI_ORDER_SAS,
            threading: sys::fi_threading_FI_THREAD_DOMAIN,
            progress: sys::fi_progress_FI_PROGRESS_MANUAL,
            mr_mode: 0,
            av_type: sys::fi_av_type_FI_AV_TABLE,
            format: sys::fi_cq_format_FI_CQ_FORMAT_TAGGED,
            wait: sys::fi_wait_obj_FI_WAIT_NONE,
            wait_set: 0,
            queue_size: 0,
            depth: 0,
            selective: false,
            tx_flags: 0,
            rx_flags: 0,
            counted: 0,
            port: None,
        }
    }
}

impl Config {
    pub fn thread_safe() -> Self {
        Self { threading: sys::fi_threading_FI_THREAD_SAFE, ..Self::default() }
    }

    pub fn automatic() -> Self {
        Self { progress: sys::fi_progress_FI_PROGRESS_AUTO, ..Self::thread_safe() }
    }

    /// A name for the endpoint that others can know beforehand.
    pub fn named() -> Self {
        Self { port: Some(SETTINGS.port), ..Self::default() }
    }

    pub fn and_caps(self, caps: u64) -> Self {
        Self { caps: self.caps | caps, ..self }
    }

    pub fn hints(&self) -> Info {
        let mut hints = Info::empty();
        hints.caps = self.caps;
        hints.fabric_mut().prov_name = owned_string(&SETTINGS.provider);
        hints.endpoint_mut().type_ = sys::fi_ep_type_FI_EP_RDM;
        (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (self.order, self.order);
        (hints.tx_mut().op_flags, hints.rx_mut().op_flags) = (self.tx_flags, self.rx_flags);
        let domain = hints.domain_mut();
        domain.threading = self.threading;
        domain.__bindgen_anon_1.data_progress = self.progress;
        domain.mr_mode = self.mr_mode as i32;
        domain.av_type = self.av_type;
        hints
    }

    pub fn info(&self) -> Result<Info> {
        let (hints, service) = (self.hints(), self.port.map(|port| port.to_string()));
        let mut query = Query::new(&hints);
        if service.is_some() || SETTINGS.address.is_some() {
            query = Query { node: Some(SETTINGS.host()), service: service.as_deref(), flags: FI_SOURCE, ..query };
        }
        let mut info = query.first()?;
        info.domain_mut().mr_mode |= self.mr_mode as i32;
        if self.depth > 0 {
            info.tx_mut().size = self.depth;
        }
        Ok(info)
    }

    pub fn domain(&self) -> Result<Arc<Domain>> {
        Domain::open(self.info()?)
    }

    /// The address of the endpoint that has, or will have, this configuration's port.
    pub fn resolve(&self) -> Name {
        let (hints, service) = (self.hints(), self.port.unwrap().to_string());
        let query = Query { node: Some(SETTINGS.host()), service: Some(&service), ..Query::new(&hints) };
        Name::destination(&query.first().expect("fi_getinfo"))
    }
}
