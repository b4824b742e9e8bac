//! A report as text, and as JSON.

use std::{
    fmt::Write,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    Report,
    layout::{self, Class, Kept, Name, Peer, Wanted},
    process::Endpoint,
};

const CLASSES: [&str; 2] = ["untagged", "tagged"];

pub fn word(list: &[&'static str], number: u64) -> &'static str {
    list.get(number as usize).copied().unwrap_or("unknown")
}

pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        seconds @ ..600 => format!("{seconds} s"),
        seconds => format!("{} min", seconds / 60),
    }
}

pub fn address(name: &Name) -> String {
    let ip = Ipv6Addr::from(u128::from(name.ip[0]) << 64 | u128::from(name.ip[1])).to_canonical();
    let main = if name.port == 0 {
        format!("shm:{:x}", name.local)
    } else {
        SocketAddr::new(ip, name.port as u16).to_string()
    };
    if name.context == 0 { main } else { format!("{main} context {}", name.context) }
}

/// By its process if that is known.
pub fn peer_name(endpoint: &Endpoint, peer: &Peer) -> String {
    match peer.process {
        0 => address(&peer.name),
        pid if peer.name.host == endpoint.summary.name.host => pid.to_string(),
        pid => format!("{pid} at {}", address(&peer.name)),
    }
}

pub fn source(endpoint: &Endpoint, number: u64) -> String {
    match endpoint.peer(number) {
        Some(peer) => peer_name(endpoint, peer),
        None if number == layout::ANY => "anyone".into(),
        None => "a peer that is not shown".into(),
    }
}

pub fn error_text(peer: &Peer) -> &'static str {
    nix::Error::from_raw(peer.error as i32).desc()
}

impl Class {
    pub fn wanted(&self) -> &[Wanted] {
        &self.oldest_posted[..layout::OLDEST.min(self.posted as usize)]
    }

    pub fn kept(&self) -> &[Kept] {
        &self.oldest_unexpected[..layout::OLDEST.min(self.unexpected as usize)]
    }
}

pub fn limits(endpoint: &Endpoint) -> Vec<&'static str> {
    (0..).zip(layout::LIMITS).filter(|(bit, _)| endpoint.summary.limits >> bit & 1 != 0).map(|(_, name)| name).collect()
}

fn paths(endpoint: &Endpoint) -> impl Iterator<Item = (&str, u64, u64)> {
    let counts = endpoint.summary.messages.into_iter().zip(endpoint.summary.bytes);
    layout::PATHS.into_iter().zip(counts).map(|(path, (messages, bytes))| (path, messages, bytes))
}

fn peer_line(endpoint: &Endpoint, peer: &Peer) -> String {
    let link = match (word(&layout::TRANSPORTS, peer.transport), word(&layout::LINK_STATES, peer.link)) {
        (_, "none") => "no link".into(),
        (transport, "failed") => format!("{transport}, failed ({})", error_text(peer)),
        (transport, state) => format!("{transport}, {state}"),
    };
    let (kind, wait) = (word(&layout::OPERATIONS, peer.oldest.kind), word(&layout::WAITS, peer.oldest.waits_for));
    let tag = if kind == "send" { format!(" with tag {:#x}", peer.oldest.tag) } else { String::new() };
    let facts = [
        (
            peer.open > 0,
            format!(
                "{} open, of which the first {kind}, of {} bytes{tag}, waits for {wait}",
                peer.open, peer.oldest.len
            ),
        ),
        (peer.unmatched > 1, format!("{} sends unmatched", peer.unmatched)),
        (peer.incoming > 0, format!("{} incoming", peer.incoming)),
        (peer.unexpected_bytes > 0, format!("{} bytes kept for its unexpected messages", peer.unexpected_bytes)),
        (peer.is_held_by_us != 0, "told to hold its data".into()),
        (peer.holds_us != 0, "has told us to hold ours".into()),
    ];
    let entry = if peer.fi_addr == layout::ANY { String::new() } else { format!(" (fi_addr {})", peer.fi_addr) };
    let facts: String = facts.into_iter().filter(|fact| fact.0).map(|fact| format!("; {}", fact.1)).collect();
    format!("peer {}{entry}: {link}{facts}", peer_name(endpoint, peer))
}

fn endpoint_lines(endpoint: &Endpoint) -> Vec<String> {
    let (summary, mut lines) = (&endpoint.summary, Vec::new());
    for (name, class) in CLASSES.into_iter().zip(&summary.classes).filter(|(_, it)| it.posted + it.unexpected > 0) {
        let tag = |tag: u64, ignore: u64| match ignore {
            _ if name == CLASSES[0] => String::new(),
            0 => format!(" tag {tag:#x}"),
            _ => format!(" tag {tag:#x} ignoring {ignore:#x}"),
        };
        lines.push(format!("{name}: {} posted, {} unexpected", class.posted, class.unexpected));
        lines.extend(
            class
                .wanted()
                .iter()
                .map(|it| format!("  posted:{} from {}", tag(it.tag, it.ignore), source(endpoint, it.peer))),
        );
        let kept =
            |it: &Kept| format!("  unexpected:{} from {}, {} bytes", tag(it.tag, 0), source(endpoint, it.peer), it.len);
        lines.extend(class.kept().iter().map(kept));
    }
    lines.extend(endpoint.known_peers().map(|peer| peer_line(endpoint, peer)));
    let (hidden, unread) = (summary.peers.saturating_sub(layout::MOST_PEERS as u64), summary.unread_completions);
    let sent =
        paths(endpoint).filter(|path| path.1 > 0).map(|(path, count, bytes)| format!("{path} {count} ({bytes} bytes)"));
    let (sent, limits) = (Vec::from_iter(sent), limits(endpoint));
    lines.extend((hidden > 0).then(|| format!("{hidden} more peers are not shown")));
    lines.extend((unread > 0).then(|| format!("{unread} completions are unread")));
    lines.extend((!limits.is_empty()).then(|| format!("limits reached: {}", limits.join(", "))));
    lines.push(format!("sent: {}", if sent.is_empty() { "nothing".into() } else { sent.join(", ") }));
    lines
}

pub fn text(report: &Report) -> String {
    let mut text = String::new();
    for process in &report.processes {
        _ = writeln!(
            text,
            "process {} ({}){}",
            process.pid,
            process.command,
            if process.is_stopped { ", stopped" } else { "" }
        );
        for endpoint in &process.endpoints {
            let (kind, name) = (word(&layout::ENDPOINT_KINDS, endpoint.summary.kind), address(&endpoint.summary.name));
            let (since, sleep) =
                (duration(endpoint.since_progress), if endpoint.is_asleep { ", asleep in a wait" } else { "" });
            _ = writeln!(text, "  {kind} endpoint {name}: last progress {since} ago{sleep}");
            endpoint_lines(endpoint).into_iter().for_each(|line| _ = writeln!(text, "    {line}"));
        }
    }
    report.failures.iter().for_each(|(pid, reason)| _ = writeln!(text, "process {pid} cannot be shown: {reason}"));
    text + "\n" + &report.finding + "\n"
}

/// Tags are text, since JSON's numbers may not have 64 bits.
fn endpoint_json(endpoint: &Endpoint) -> Value {
    let (summary, hex) = (&endpoint.summary, |number: u64| format!("{number:#x}"));
    let from = |number| endpoint.peer(number).map(|peer| address(&peer.name));
    let class = |class: &Class| {
        let wanted = class
            .wanted()
            .iter()
            .map(|it| json!({"tag": hex(it.tag), "ignore": hex(it.ignore), "source": from(it.peer)}));
        let kept = class.kept().iter().map(|it| json!({"tag": hex(it.tag), "bytes": it.len, "source": from(it.peer)}));
        json!({"posted": class.posted, "unexpected": class.unexpected,
               "oldest_posted": Value::from_iter(wanted), "oldest_unexpected": Value::from_iter(kept)})
    };
    let peers = endpoint.known_peers().map(|peer| {
        let oldest = (peer.open > 0).then(|| {
            json!({"kind": word(&layout::OPERATIONS, peer.oldest.kind), "waits_for": word(&layout::WAITS, peer.oldest.waits_for),
                   "tag": hex(peer.oldest.tag), "bytes": peer.oldest.len})
        });
        json!({
            "address": address(&peer.name), "fi_addr": (peer.fi_addr != layout::ANY).then_some(peer.fi_addr),
            "pid": (peer.process != 0).then_some(peer.process), "transport": word(&layout::TRANSPORTS, peer.transport),
            "link": word(&layout::LINK_STATES, peer.link), "error": (peer.error != 0).then(|| error_text(peer)),
            "open": peer.open, "unmatched": peer.unmatched, "oldest_open": oldest, "incoming": peer.incoming,
            "unexpected_bytes": peer.unexpected_bytes, "held_by_us": peer.is_held_by_us != 0, "holds_us": peer.holds_us != 0,
        })
    });
    let paths = paths(endpoint).map(|(path, messages, bytes)| (path, json!({"messages": messages, "bytes": bytes})));
    json!({
        "type": word(&layout::ENDPOINT_KINDS, summary.kind), "address": address(&summary.name),
        "seconds_since_progress": endpoint.since_progress.as_secs_f64(), "asleep": endpoint.is_asleep,
        "untagged": class(&summary.classes[0]), "tagged": class(&summary.classes[1]), "open": summary.open,
        "unread_completions": summary.unread_completions, "limits_reached": limits(endpoint),
        "peers": Value::from_iter(peers), "paths": Value::from_iter(paths),
    })
}

pub fn json(report: &Report) -> Value {
    let shown = report.processes.iter().map(|process| {
        let endpoints = Value::from_iter(process.endpoints.iter().map(endpoint_json));
        json!({"pid": process.pid, "command": process.command, "stopped": process.is_stopped, "endpoints": endpoints})
    });
    let failures = report.failures.iter().map(|(pid, reason)| json!({"pid": pid, "error": reason}));
    json!({"processes": Value::from_iter(shown.chain(failures)), "finding": report.finding})
}
