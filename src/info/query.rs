//! Answers a query: each offer in each domain that suits the addresses, narrowed to the hints.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{
    EndpointKind, Info, Refusal,
    address::{here, look_up},
    matching::narrow,
    offer::{describe, ports},
};
use crate::{
    base::{Address, Flags, Format, Profile, Settings, TcpPort},
    os::{host, interfaces::Wish},
    sys::compat,
    transport::{tcp, verbs::device::Port},
};

pub struct Hints {
    pub info: Box<Info>,
    /// The endpoint type was left open, so `info.endpoint.kind` means nothing.
    pub any_kind: bool,
    /// The same for the format, which is then a guess.
    pub any_format: bool,
}

/// The arguments of `fi_getinfo`.
pub struct Query<'a> {
    pub version: u32,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: Flags,
    pub hints: Option<Hints>,
}

/// Whether a list of providers, as in `FI_PROVIDER` or `prov_name`, asks for this one.
pub fn is_named(profile: &Profile, list: &str) -> bool {
    !list.starts_with('^') && list.split([',', ';']).any(|name| name.eq_ignore_ascii_case(profile.name))
}

impl Query<'_> {
    /// The answers, best first. Each offer that is left out gets a line in the log.
    pub fn answer(&self, settings: &Settings) -> Result<Vec<Info>, Refusal> {
        self.check_flags(settings)?;
        let ends = self.ends(settings)?;
        let mut ports =
            ports(settings).inspect_err(|none| log::info!("no RDMA domain: {}", none.reason)).unwrap_or_default();
        if let Some(peer) = ends.destination.and_then(|peer| peer.socket).filter(|_| ports.len() > 1) {
            let route = host::route_to(peer);
            ports.sort_by_key(|port| Some(port.address.ip()) != route);
        }
        let domains = ports.iter().map(Some).chain([None]);

        let hints = self.hints.as_ref().map(|hints| &*hints.info);
        let wanted = self.hints.as_ref().filter(|hints| !hints.any_kind).map(|hints| hints.info.endpoint.kind);
        let wants_remote = hints.is_some_and(|hints| (hints.caps | hints.domain.caps).contains(Flags::REMOTE_COMM));
        let mut answers = Vec::<Info>::new();
        for kind in EndpointKind::ALL.into_iter().filter(|&kind| wanted.is_none_or(|wanted| wanted == kind)) {
            for (port, offer) in domains.clone().filter_map(|port| Some((port, describe(kind, settings, port)?))) {
                // Open MPI deals its ranks out among the domains, and some would get TCP.
                let has_device_answer = answers.last().is_some_and(|last| last.endpoint.kind == kind);
                if port.is_none() && wants_remote && has_device_answer && !settings.claim_remote_comm {
                    continue;
                }
                let name = offer.domain.name.clone();
                let narrowed = narrow(offer, hints, self.version, settings);
                match narrowed.and_then(|info| ends.fit(info, port.map(|port| &**port), settings)) {
                    Ok(info) => answers.push(*info),
                    Err(refusal) => log::info!("{kind:?} endpoints of domain {name} do not match: {refusal}"),
                }
            }
        }
        if answers.is_empty() { Err("no domain matches".into()) } else { Ok(answers) }
    }

    fn check_flags(&self, settings: &Settings) -> Result<(), Refusal> {
        let known = Flags::SOURCE | Flags::NUMERICHOST | Flags::PROV_ATTR_ONLY;
        let unknown = (self.flags - known).bits() & !(compat::LAYERING_QUERY | compat::IDLE_QUERY_FLAGS);
        if unknown != 0 {
            return Err(format!("flags: asked for {unknown:#x}, offered {known:?}"));
        }
        let may_layer = settings.allow_layering || settings.profile.allows_layering;
        if self.flags.bits() & compat::LAYERING_QUERY != 0 && !may_layer {
            return Err(format!("a utility provider asks, and {} is off", settings.profile.variable("allow_layering")));
        }
        Ok(())
    }

    fn ends(&self, settings: &Settings) -> Result<Ends, Refusal> {
        let mut ends = match &self.hints {
            &Some(Hints { ref info, any_format, .. }) => {
                Ends { format: info.format, any_format, source: info.source, destination: info.destination }
            }
            None => Ends { format: Format::preferred(settings), any_format: true, source: None, destination: None },
        };
        // The utility providers know only socket addresses.
        if ends.any_format && self.flags.bits() & compat::LAYERING_QUERY != 0 {
            ends.format = Format::Socket;
        }
        if self.node.is_some() || self.service.is_some() {
            let numeric = self.flags.contains(Flags::NUMERICHOST);
            let end = look_up(self.node, self.service, ends.format, numeric, settings)?;
            match self.flags.contains(Flags::SOURCE) {
                true => ends.source = Some(end),
                false => ends.destination = Some(end.fixed()),
            }
        }
        match ends.source.and_then(|source| source.socket) {
            Some(socket) if !host::is_own(socket).map_err(|error| error.to_string())? => {
                Err(format!("src_addr: {socket} is not an address of this host"))
            }
            _ => Ok(ends),
        }
    }
}

/// The addresses that a query names.
struct Ends {
    format: Format,
    any_format: bool,
    source: Option<Address>,
    destination: Option<Address>,
}

/// The IP address of an end, unless that is left open.
fn chosen_ip(end: Option<Address>) -> Option<IpAddr> {
    Some(end?.socket?.ip().to_canonical()).filter(|ip| !ip.is_unspecified())
}

impl Ends {
    /// The family that the format or the peer calls for.
    fn is_ipv6(&self) -> Option<bool> {
        match self.format {
            Format::SocketV4 | Format::SocketV6 => Some(self.format == Format::SocketV6),
            _ => chosen_ip(self.destination).map(|ip| ip.is_ipv6()),
        }
    }

    /// Where TCP would listen.
    fn interface(&self, settings: &Settings) -> Option<SocketAddr> {
        let peer = self.destination.and_then(|peer| peer.tcp_socket()).filter(|peer| !peer.ip().is_unspecified());
        let found = tcp::interface(settings, Wish { is_ipv6: self.is_ipv6(), peer, prefix: None }).ok()?;
        if found.is_none() && settings.iface != "any" {
            let variable = settings.profile.variable("iface");
            log::info!("no interface that is up matches {variable}={:?}", settings.iface);
        }
        found
    }

    /// Gives an answer its addresses, if its domain can have the one and reach the other.
    fn fit(&self, mut info: Box<Info>, port: Option<&Port>, settings: &Settings) -> Result<Box<Info>, Refusal> {
        let place = here(settings);
        let (own, peer) = (chosen_ip(self.source), chosen_ip(self.destination));
        // Without a key, an endpoint that a socket address names has no TCP port.
        let has_key = settings.auth_key.is_some() || info.endpoint.auth_key_size + info.domain.auth_key_size > 0;
        let has_tcp = settings.has_tcp() && info.endpoint.kind == EndpointKind::Rdm;
        let listens = has_tcp && info.caps.contains(Flags::REMOTE_COMM) && (has_key || !self.format.is_socket());
        let interface = (listens && port.is_none() && own.is_none()).then(|| self.interface(settings)).flatten();
        let home = match (port, own) {
            (Some(port), Some(ip)) if port.address.ip() != ip => {
                return Err(format!("src_addr: asked for {ip}, offered {}", port.address.ip()));
            }
            (Some(port), _) => port.address,
            (None, Some(ip)) => self.source.and_then(|source| source.socket).unwrap_or((ip, 0).into()),
            (None, None) if self.is_ipv6() == Some(true) => interface.unwrap_or((Ipv6Addr::LOCALHOST, 0).into()),
            (None, None) => interface.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()),
        };
        let family = if home.is_ipv4() { Format::SocketV4 } else { Format::SocketV6 };
        let format = if self.format.is_socket() { family } else { self.format };
        if format != self.format && self.format != Format::Socket {
            return Err(format!("addr_format: asked for {:?}, offered {family:?} at {}", self.format, home.ip()));
        }
        let has_queue_pair = port.is_some() && info.endpoint.kind == EndpointKind::Dgram;
        let format = match format {
            _ if has_queue_pair && self.any_format => settings.profile.datagram_format.unwrap_or(format),
            Format::QueuePair if !has_queue_pair => {
                return Err("addr_format: FI_ADDR_IB_UD is for a device's datagrams".into());
            }
            format => format,
        };
        if let Some(destination) = self.destination {
            // Only an RDM endpoint has several transports.
            let has_shm = port.is_none() || info.endpoint.kind == EndpointKind::Rdm || peer.is_none();
            let is_near = settings.has_shm() && has_shm && destination.place == place;
            let has_family = peer.is_none_or(|ip| ip.is_ipv4() == home.is_ipv4());
            let is_far =
                port.is_some() && destination.rdma && has_family || has_tcp && destination.tcp != TcpPort::None;
            if !(is_near || is_far) || format.is_socket() && !has_family {
                let peer = peer.map_or_else(|| destination.to_string(), |ip| ip.to_string());
                return Err(format!("dest_addr: {peer} cannot be reached from {}", home.ip()));
            }
        }
        let at_home = |end: Address| {
            let mut socket: SocketAddr = home;
            socket.set_port(end.socket.map_or(u16::try_from(end.local).unwrap_or(0), |socket| socket.port()));
            let tcp = match end.tcp {
                apart @ TcpPort::Apart(_) if port.is_some() && home.is_ipv4() => apart,
                _ if has_tcp => TcpPort::AtSocket,
                _ => TcpPort::None,
            };
            Address { place, socket: Some(socket), rdma: port.is_some(), tcp, ..end }
        };
        let source = at_home(self.source.unwrap_or_default());
        // A service with no node is on this host.
        let destination =
            self.destination.map(|end| if end.socket.is_some() && peer.is_none() { at_home(end) } else { end });
        if format.is_socket() && [Some(source), destination].iter().flatten().any(|end| end.local > u16::MAX.into()) {
            return Err("addr_format: a socket address needs a port number, and cannot hold a name".into());
        }
        (info.format, info.source, info.destination) = (format, Some(source), destination);
        Ok(info)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(node: Option<&str>, flags: Flags, format: Format) -> Result<Info, Refusal> {
        let hints =
            Some(Hints { info: Box::new(Info { format, ..Info::default() }), any_kind: true, any_format: false });
        let query = Query { version: compat::version(1, 17), node, service: Some("4000"), flags, hints };
        query.answer(&Settings::read(&Profile::SHM, |_| None)).map(|mut answers| answers.remove(0))
    }

    #[test]
    fn a_client_finds_the_name_that_a_server_takes() {
        let server = ask(None, Flags::SOURCE, Format::Socket).unwrap();
        let client = ask(Some("127.0.0.1"), Flags::empty(), Format::Socket).unwrap();
        assert_eq!((server.format, server.destination), (Format::SocketV4, None));
        assert_eq!(client.destination, server.source);
        assert_eq!(client.source.map(|source| source.local), Some(0));
    }

    #[test]
    fn layering_unknown_flags_and_names_for_numbers_are_declined() {
        for (bits, cause) in
            [(compat::LAYERING_QUERY, "ALLOW_LAYERING"), (1, "flags"), (Flags::NUMERICHOST.bits(), "node")]
        {
            assert!(ask(Some("localhost"), Flags::from_bits_retain(bits), Format::Native).unwrap_err().contains(cause));
        }
    }

    #[test]
    fn only_a_whole_name_in_a_list_of_wanted_providers_counts() {
        for (list, named) in [("tcp,WEFT", true), ("weft;ofi_rxm", true), ("weft_shm", false), ("^tcp,weft", false)] {
            assert_eq!(is_named(&Profile::WEFT, list), named);
        }
    }
}
