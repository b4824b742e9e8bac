//! Where an endpoint listens for TCP, and the way to the doctor of another host.

use std::{env, net::SocketAddr};

use serde_json::{Value, json};

use super::{read, transfer};
use crate::{
    Subject,
    peer::Peer,
    report::Finding,
    sys::{Result, process},
};

const LISTENING_SECONDS: u32 = 300;

/// A name ends in `@SOCKET+tcp`, in `@SOCKET+both` beside a device, or in `@SOCKET+SOCKET` if TCP has its own.
fn tcp_socket(name: &str) -> Option<SocketAddr> {
    let (first, second) = name.split_once('@')?.1.split_once('+')?;
    second.parse().or_else(|_| first.parse()).ok()
}

pub fn port(subject: &Subject) -> Finding {
    let name = Peer::start(subject).and_then(|mut peer| peer.ask(json!({"do": "open"})));
    let Some(socket) = name.ok().and_then(|name| tcp_socket(name.as_str()?)) else {
        return match env::var("FI_WEFT_TRANSPORTS") {
            Ok(list) if !list.to_lowercase().contains("tcp") => Finding::ok("tcp", "FI_WEFT_TRANSPORTS leaves it out"),
            _ => {
                Finding::warning("tcp", "an endpoint gets no port", "check FI_WEFT_IFACE; FI_LOG_LEVEL=info tells why")
            }
        };
    };
    let (ip, port, interface) = (socket.ip(), socket.port(), process::interface_of(socket.ip()).unwrap_or_default());
    let range = Vec::from_iter(read("/proc/sys/net/ipv4/ip_local_port_range").split_whitespace().map(String::from));
    let summary = match ip.is_loopback() {
        true => format!("only {interface} {ip}, port {port}, so no other host can reach this one"),
        false => format!("{interface} {ip}, port {port}; each endpoint gets its own, from {}", range.join(" to ")),
    };
    Finding::ok("tcp", summary).with(json!({"interface": interface, "ip": ip.to_string(), "port": port}))
}

pub fn other_host(subject: &Subject) -> Vec<Finding> {
    if !subject.listens && subject.remote.is_none() {
        return Vec::new();
    }
    let mut warnings = Vec::new();
    let outcome = Peer::start(subject).and_then(|mut peer| {
        let outcome = meet(subject, &mut peer);
        warnings = peer.finish();
        outcome
    });
    let cure =
        "let each host reach the other's port; FI_WEFT_IFACE picks the network, and FI_WEFT_AUTH_KEY has to agree";
    let finding = match outcome {
        Ok(facts) if subject.listens => {
            Finding::ok("other host", "its doctor has called, and has the figures").with(facts)
        }
        Ok(facts) => transfer::describe("other host", facts),
        Err(error) => Finding::failed("other host", error, cure),
    };
    warnings.dedup();
    warnings.into_iter().map(|warning| Finding::warning("log", warning, "see fi_weft(7)")).chain([finding]).collect()
}

fn meet(subject: &Subject, peer: &mut Peer) -> Result<Value> {
    let name = peer.ask(json!({"do": "open"}))?;
    if let Some(remote) = &subject.remote {
        return peer.ask(json!({"do": "lead", "peer": remote}));
    }
    // The findings come later, and may be JSON.
    let (provider, name) = (&subject.provider, name.as_str().unwrap_or_default());
    eprintln!("On the other host, run: weft doctor --provider {provider} --connect '{name}'");
    peer.ask(json!({"do": "echo", "seconds": LISTENING_SECONDS}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_is_found_in_each_form_of_a_name() {
        let forms = ["a@10.0.0.1:5+tcp", "a@[fd00::1]:5+both", "a@10.0.0.1:4+10.0.1.1:5", "a@10.0.0.1:5", "a"];
        assert_eq!(
            forms.map(|name| tcp_socket(name).map(|socket| socket.port())),
            [Some(5), Some(5), Some(5), None, None]
        );
    }
}
