//! Endpoints on an RDMA device. `device` owns the libraries' objects, `rdm` is the engine's transport,
//! and `connector` and `directory` find the peers of message and datagram endpoints.

pub mod cache;
mod cm_driver;
pub mod directory;
pub mod connector;
pub mod rdm;
pub mod rdma;
#[allow(unsafe_code)]
pub mod device;

use crate::base::Settings;
use device::ConnectOptions;

impl From<&Settings> for ConnectOptions {
    fn from(settings: &Settings) -> Self {
        Self {
            external_queue_pair: settings.external_qp,
            retry_count: settings.retry_count.min(7),
            ack_timeout: settings.ack_timeout.min(31),
            traffic_class: settings.traffic_class,
        }
    }
}
