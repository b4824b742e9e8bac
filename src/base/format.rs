//! The forms in which an application may hold addresses.

use super::Settings;
use crate::sys;

/// `addr_format`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[repr(u32)]
pub enum Format {
    #[default]
    Native = sys::FI_WEFT_ADDR_FORMAT,
    Text = sys::FI_ADDR_STR,
    /// Either family. `fi_getinfo` answers with one of the next two.
    Socket = sys::FI_SOCKADDR,
    SocketV4 = sys::FI_SOCKADDR_IN,
    SocketV6 = sys::FI_SOCKADDR_IN6,
    /// Only for datagram endpoints of an RDMA device.
    QueuePair = sys::FI_ADDR_IB_UD,
}

impl Format {
    pub const ALL: [Self; 6] =
        [Self::Native, Self::Text, Self::Socket, Self::SocketV4, Self::SocketV6, Self::QueuePair];

    /// What an application gets if it does not choose.
    pub fn preferred(settings: &Settings) -> Self {
        if settings.socket_addresses { Self::Socket } else { settings.profile.format }
    }

    /// Whether an IP address and a port have to say all about an endpoint.
    pub fn is_socket(self) -> bool {
        !matches!(self, Self::Native | Self::Text | Self::QueuePair)
    }
}
