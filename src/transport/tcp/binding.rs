//! Whether an endpoint gets a TCP port, and at which address.

use std::net::SocketAddr;

use nix::errno::Errno;

use crate::{
    base::{Address, Error, Result, Secret, Settings, TcpPort, is_scarcity, refuse},
    os::{
        interfaces::{self, Interface, Wish},
        process,
        tcp::{Listener, Tuning},
    },
    transport::Resources,
};

/// Above the range from which Linux picks the ports of outgoing connections.
const HIGH_PORTS: std::ops::Range<u64> = 61000..65280;

/// The address of the interface that the settings choose.
pub fn interface(settings: &Settings, wish: Wish) -> Result<Option<SocketAddr>> {
    let prefix = Some(settings.iface.as_str()).filter(|&name| name != "any");
    Ok(interfaces::choose(Wish { prefix, ..wish })?.map(|Interface { address, .. }| address))
}

/// Whether peers could prove anything to an endpoint with this secret. If not, it opens no port.
pub fn has_port_for(secret: Secret, has_key: bool) -> bool {
    has_key || secret != Secret::NONE
}

/// Where an endpoint, or a context of it, listens. A link-local scope means something only on its own host.
pub fn listener_of(address: &Address, own: SocketAddr) -> Option<SocketAddr> {
    let socket = address.tcp_socket()?;
    let port = socket.port().checked_add(address.context.into())?;
    match (SocketAddr::new(socket.ip().to_canonical(), port), own) {
        (SocketAddr::V6(mut socket), SocketAddr::V6(own)) if socket.ip().is_unicast_link_local() => {
            socket.set_scope_id(own.scope_id());
            Some(socket.into())
        }
        (socket, _) => Some(socket),
    }
}

/// The socket to listen at, and whether it is apart from the address's own. An `Err` inside says why there is none.
fn choose(resources: &Resources, address: &Address) -> Result<Result<(SocketAddr, bool), String>> {
    let (settings, port) = (resources.settings, address.port());
    let chosen =
        |is_ipv6, prefix| interfaces::choose(Wish { prefix, is_ipv6, peer: None }).map(|it| it.map(|it| it.address));
    let mut socket = match (resources.device, address.tcp) {
        (Some(_), TcpPort::Apart(socket)) if port != 0 && !resources.wants_port => {
            return Ok(Ok((socket.into(), true)));
        }
        (Some(device), _) => {
            let device = device.protection().port();
            // Peers with no device may have no way to the device's network.
            if port == 0 && !resources.wants_port && device.address.is_ipv4() {
                // The parameter may name a device, and no interface.
                let socket = interface(settings, Wish { is_ipv6: Some(false), ..Wish::default() })?;
                let socket = socket.or(chosen(Some(false), None)?).filter(|socket| !socket.ip().is_loopback());
                return Ok(Ok((socket.unwrap_or(device.address), true)));
            } else if device.shares_tcp_ports() {
                return Ok(Err("this endpoint's address has room for one port, which iWARP has taken".into()));
            }
            device.address
        }
        (None, _) => match address.socket.filter(|socket| !socket.ip().is_unspecified()) {
            // `fi_getinfo` gives loopback for want of anything else, which must not hide a misspelt name.
            Some(socket)
                if !socket.ip().is_loopback()
                    || settings.iface == "any"
                    || interface(settings, Wish::default())?.is_some() =>
            {
                socket
            }
            _ => match interface(settings, Wish::default())? {
                Some(socket) => socket,
                None => {
                    return Ok(Err(format!("no interface is up that {} allows", settings.profile.variable("iface"))));
                }
            },
        },
    };
    socket.set_port(port);
    Ok(Ok((socket, false)))
}

/// Listens, and notes that in `address`. An `Err` inside says why the endpoint goes without TCP.
pub fn bind(resources: &Resources, address: &mut Address) -> Result<Result<Listener, String>> {
    let settings = resources.settings;
    if !resources.is_remote {
        return Ok(Err("this endpoint's hints ask only for FI_LOCAL_COMM".into()));
    } else if !has_port_for(address.secret, resources.auth_key.is_some()) {
        let variable = settings.profile.variable("auth_key");
        return Ok(Err(format!("this endpoint has a well-known port or a socket address, and {variable} is not set")));
    } else if address.context > 0 && address.tcp == TcpPort::None {
        return Ok(Err("the endpoint's first context has no TCP port".into()));
    }
    let (mut socket, is_apart) = match choose(resources, address) {
        Ok(Ok(choice)) => choice,
        Ok(Err(absence)) => return Ok(Err(absence)),
        Err(error) if is_scarcity(error) => return Err(error),
        Err(error) => return Ok(Err(format!("the host's interfaces cannot be listed: {error}"))),
    };
    let (first, listen) = (socket.port(), |socket| Listener::open(socket, tuning(settings)));
    let port = first.checked_add(address.context.into());
    socket.set_port(port.ok_or_else(|| refuse!(FI_EADDRINUSE, "port {first} leaves no room for the contexts"))?);
    // The contexts of a scalable endpoint need ports in a row, which are rare among those that connections use. Every
    // other attempt is left to the kernel, in case many such endpoints have filled the high ones.
    let bits = process::random()?;
    let high = (HIGH_PORTS.start + bits / 2 % (HIGH_PORTS.end - HIGH_PORTS.start)) as u16;
    let early = (first == 0 && resources.is_context && bits.is_multiple_of(2)).then(|| {
        let mut socket = socket;
        socket.set_port(high);
        listen(socket)
    });
    let listener = match early.and_then(Result::ok).map_or_else(|| listen(socket), Ok) {
        Ok(listener) => listener,
        Err(Errno::EADDRINUSE) if address.context > 0 => return Err(Error::FI_EADDRINUSE),
        Err(Errno::EADDRINUSE) if first != 0 => {
            return Err(refuse!(FI_EADDRINUSE, "another socket already has {socket}"));
        }
        Err(error) if is_scarcity(error) => {
            log::warn!("cannot listen at {socket}: {}", Error::from(error));
            return Err(error.into());
        }
        // A sandbox may have no network, and shared memory still serves.
        Err(error) => return Ok(Err(format!("this endpoint cannot listen at {socket}: {}", error.desc()))),
    };
    socket.set_port(if first == 0 { listener.address()?.port() } else { first });
    match socket {
        SocketAddr::V4(socket) if is_apart => address.tcp = TcpPort::Apart(socket),
        _ => (address.socket, address.tcp) = (Some(socket), TcpPort::AtSocket),
    }
    Ok(Ok(listener))
}

pub fn tuning(settings: &Settings) -> Tuning {
    Tuning { traffic_class: settings.traffic_class, keeps_bbr: settings.keep_bbr }
}
