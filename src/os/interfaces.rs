//! The host's network interfaces, and which of them TCP listens on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};

use super::host::route_to;

/// How the names of interfaces begin that lead only to this host's containers and virtual machines.
const INWARD: [&str; 14] = [
    "docker", "br-", "virbr", "podman", "cni", "lxcbr", "lxdbr", "incusbr", "flannel", "cali", "cilium", "kube-",
    "vboxnet", "vmnet",
];
/// Addresses that are kept for documentation, so that only a default route leads to them.
const NOWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1))];

/// One address of an interface that is up. The port is 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub name: String,
    pub address: SocketAddr,
    pub has_carrier: bool,
}

/// What a choice among the interfaces goes by.
#[derive(Clone, Copy, Default)]
pub struct Wish<'a> {
    /// How the name has to begin.
    pub prefix: Option<&'a str>,
    pub is_ipv6: Option<bool>,
    /// The interface that leads to this peer comes before that of the default route.
    pub peer: Option<SocketAddr>,
}

fn all() -> nix::Result<Vec<Interface>> {
    let up = getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let interfaces = up.filter_map(|entry| {
        let (address, has_carrier) = (entry.address?, entry.flags.contains(InterfaceFlags::IFF_LOWER_UP));
        let ipv6 = || address.as_sockaddr_in6().map(|&ipv6| ipv6.into());
        let address = address.as_sockaddr_in().map(|&ipv4| ipv4.into()).or_else(ipv6)?;
        Some(Interface { name: entry.interface_name, address, has_carrier })
    });
    Ok(interfaces.collect())
}

/// `routed` has the sources that the routing table picks, best first.
fn pick(interfaces: Vec<Interface>, wish: Wish, routed: &[IpAddr]) -> Option<Interface> {
    let is_allowed = |it: &Interface| {
        wish.prefix.is_none_or(|prefix| it.name.starts_with(prefix))
            && wish.is_ipv6.is_none_or(|is_ipv6| it.address.is_ipv6() == is_ipv6)
    };
    interfaces.into_iter().filter(is_allowed).min_by_key(|it| {
        let ip = it.address.ip();
        let route = routed.iter().position(|&source| source == ip).unwrap_or(usize::MAX);
        let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let is_inward = INWARD.iter().any(|start| it.name.starts_with(start));
        (
            wish.prefix != Some(&it.name),
            route,
            is_inward,
            ip.is_loopback(),
            !it.has_carrier,
            is_link_local,
            ip.is_ipv6(),
        )
    })
}

/// The interface of the default route. With no such route it is the first that leads to other hosts, or else loopback.
pub fn choose(wish: Wish) -> nix::Result<Option<Interface>> {
    let targets = wish.peer.into_iter().chain(NOWHERE.map(|ip| (ip, 0).into()));
    let routed: Vec<_> = targets.filter_map(route_to).collect();
    Ok(pick(all()?, wish, &routed))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(names: &[&str], wish: Wish, routed: &[&str]) -> Option<String> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth10", "10.0.10.1"),
            ("eth1", "fe80::1"),
            ("eth1", "fd00::1"),
            ("eth1", "10.0.1.1"),
            ("br-lan", "10.0.2.1"),
        ];
        let present = all.into_iter().filter(|(name, _)| names.contains(name));
        let interfaces = present.map(|(name, ip)| Interface {
            name: name.into(),
            address: (ip.parse::<IpAddr>().unwrap(), 0).into(),
            has_carrier: true,
        });
        let routed: Vec<_> = routed.iter().map(|ip| ip.parse().unwrap()).collect();
        pick(interfaces.collect(), wish, &routed).map(|it| it.address.ip().to_string())
    }

    #[test]
    fn a_bridge_is_taken_only_by_its_route_or_its_name() {
        let (any, host) = (Wish::default(), ["lo", "docker0", "eth1", "br-lan"]);
        assert_eq!(picked(&host, any, &[]).unwrap(), "10.0.1.1");
        assert_eq!(picked(&host[..2], any, &[]).unwrap(), "127.0.0.1");
        assert_eq!(picked(&host, any, &["10.0.2.1"]).unwrap(), "10.0.2.1");
        assert_eq!(picked(&host, Wish { prefix: Some("docker"), ..any }, &["10.0.1.1"]).unwrap(), "172.17.0.1");
    }

    #[test]
    fn a_whole_name_and_a_routable_address_come_first() {
        let (named, host) = (Wish { prefix: Some("eth1"), ..Wish::default() }, ["lo", "eth10", "eth1"]);
        assert_eq!(picked(&host, named, &["10.0.10.1"]).unwrap(), "10.0.1.1");
        assert_eq!(picked(&host, Wish { is_ipv6: Some(true), ..named }, &[]).unwrap(), "fd00::1");
        assert_eq!(picked(&host[..1], named, &[]), None);
    }
}
