//! The one sentence that says what the processes are waiting for. The first rule that fits any endpoint gives it.

use std::time::Duration;

use super::{
    layout::{self, Name, Peer, Wanted},
    process::{Endpoint, Process},
    show::{duration, error_text, peer_name, source, word},
};

/// An endpoint that has made no progress for this long, and does not sleep in a wait, has been left alone.
const SILENCE: Duration = Duration::from_secs(1);

/// One endpoint, among all the processes that could be read.
#[derive(Clone, Copy)]
struct Subject<'a> {
    process: &'a Process,
    endpoint: &'a Endpoint,
    all: &'a [&'a Process],
}

fn is_same(one: &Name, other: &Name) -> bool {
    let is_near = one.local != 0 && (one.host, one.local) == (other.host, other.local);
    one.context == other.context && (is_near || one.port != 0 && (one.ip, one.port) == (other.ip, other.port))
}

fn subjects<'a>(processes: &'a [&'a Process], all: &'a [&'a Process]) -> impl Iterator<Item = Subject<'a>> {
    processes
        .iter()
        .flat_map(move |&process| process.endpoints.iter().map(move |endpoint| Subject { process, endpoint, all }))
}

impl<'a> Subject<'a> {
    fn find(self, peer: &Peer) -> Option<Self> {
        subjects(self.all, self.all).find(|other| is_same(&other.endpoint.summary.name, &peer.name))
    }

    fn name(self, peer: &Peer) -> String {
        self.find(peer).map_or_else(|| peer_name(self.endpoint, peer), |other| other.process.pid.to_string())
    }

    fn sender(self, number: u64) -> String {
        self.endpoint.peer(number).map_or_else(|| source(self.endpoint, number), |peer| self.name(peer))
    }

    /// Why it serves nobody, if it does not.
    fn absence(self) -> Option<String> {
        let since = duration(self.endpoint.since_progress);
        match () {
            _ if self.process.is_stopped => Some(format!("is stopped and has made no call for {since}")),
            _ if self.endpoint.since_progress < SILENCE || self.endpoint.is_asleep => None,
            _ => Some(format!("has made no call for {since}")),
        }
    }

    fn is_stuck(self) -> bool {
        self.absence().is_none() && !self.process.has_traffic
    }

    /// The receives that it may be waiting on. Libraries keep untagged ones posted all the time, beside their tagged ones.
    fn receives(self) -> &'a [Wanted] {
        let [untagged, tagged] = &self.endpoint.summary.classes;
        if tagged.posted > 0 || self.endpoint.summary.open > 0 { tagged.wanted() } else { untagged.wanted() }
    }

    /// The peers that it has operations open with, and those that its receives name.
    fn awaited(self) -> impl Iterator<Item = &'a Peer> {
        let open = self.endpoint.known_peers().filter(|peer| peer.open + peer.incoming > 0);
        open.chain(self.receives().iter().filter_map(move |wanted| self.endpoint.peer(wanted.peer)))
    }

    fn describe(self, wanted: &Wanted) -> String {
        let is_tagged = self.endpoint.summary.classes[1].posted > 0;
        let what = if is_tagged { format!("tag {:#x}", wanted.tag) } else { "a message".into() };
        format!("{} waits for {what} from {}", self.process.pid, self.sender(wanted.peer))
    }
}

fn absent_peer(it: Subject) -> Option<String> {
    let absent = |peer| Some((it.name(peer), it.find(peer)?.absence()?));
    let (peer, absence) = it.awaited().filter(|_| it.is_stuck()).find_map(absent)?;
    Some(format!("{} waits for {peer}, which {absence}", it.process.pid))
}

fn broken_link(it: Subject) -> Option<String> {
    it.awaited().filter(|_| it.is_stuck()).find_map(|peer| {
        let state = match word(&layout::LINK_STATES, peer.link) {
            "failed" => format!("whose link has failed ({})", error_text(peer)),
            "connecting" => "which has not answered the request for a link".into(),
            _ => return None,
        };
        Some(format!("{} waits for {}, {state}", it.process.pid, it.name(peer)))
    })
}

fn flood(it: Subject) -> Option<String> {
    let (pid, count) =
        (it.process.pid, |it: Subject| it.endpoint.summary.classes.iter().map(|class| class.unexpected).sum::<u64>());
    let (sender, receiver, count) = it.endpoint.known_peers().find_map(|peer| match () {
        _ if peer.is_held_by_us != 0 => Some((it.name(peer), pid.to_string(), count(it))),
        _ => {
            (peer.holds_us != 0).then(|| (pid.to_string(), it.name(peer), it.find(peer).map_or(peer.unmatched, count)))
        }
    })?;
    Some(format!(
        "{sender} floods {receiver}, which has {count} messages with no receive and has used up its unexpected_budget"
    ))
}

fn other_tag(it: Subject) -> Option<String> {
    let tagged = Some(&it.endpoint.summary.classes[1]).filter(|_| it.is_stuck())?;
    tagged.wanted().iter().find_map(|wanted| {
        let kept = tagged.kept().iter().find(|kept| [layout::ANY, kept.peer].contains(&wanted.peer))?;
        Some(format!(
            "{}, but {} has sent tag {:#x}, which no receive matches",
            it.describe(wanted),
            it.sender(kept.peer),
            kept.tag
        ))
    })
}

/// A receive from anyone could be waiting for it.
fn absent_neighbour(it: Subject) -> Option<String> {
    let wanted = it.receives().iter().find(|wanted| wanted.peer == layout::ANY && it.is_stuck())?;
    let (peer, absence) =
        it.endpoint.known_peers().find_map(|peer| Some((it.name(peer), it.find(peer)?.absence()?)))?;
    Some(format!("{}, and its peer {peer} {absence}", it.describe(wanted)))
}

fn open_operation(it: Subject) -> Option<String> {
    let peer = it.endpoint.known_peers().find(|peer| peer.open > 0 && it.is_stuck())?;
    let (pid, name, first) = (it.process.pid, it.name(peer), peer.oldest);
    Some(match word(&layout::WAITS, first.waits_for) {
        "a receive" => format!("{pid} waits for {name} to post a receive for tag {:#x}", first.tag),
        wait => format!("{pid} waits for {name}: the first {} needs {wait}", word(&layout::OPERATIONS, first.kind)),
    })
}

fn open_receive(it: Subject) -> Option<String> {
    let wanted = it.receives().first().filter(|_| it.is_stuck())?;
    let other = it.endpoint.peer(wanted.peer).and_then(|peer| it.find(peer)).filter(|other| other.is_stuck());
    Some(match other.and_then(|other| Some(other.describe(other.receives().first()?))) {
        Some(theirs) => format!("{}, while {theirs}", it.describe(wanted)),
        None => format!("{}, and none has come", it.describe(wanted)),
    })
}

fn flowing(it: Subject) -> Option<String> {
    it.process.has_traffic.then(|| format!("{} is not stuck: its messages are flowing", it.process.pid))
}

fn absent(it: Subject) -> Option<String> {
    let latest = subjects(it.all, it.all).filter(|other| other.process.pid == it.process.pid);
    let absence = latest.min_by_key(|other| (other.absence().is_some(), other.endpoint.since_progress))?.absence()?;
    Some(format!("{} {absence}, so it is not waiting in Weft", it.process.pid))
}

/// `others` are peers of the processes that have been asked for.
pub fn sentence(asked: &[Process], others: &[Process]) -> String {
    let all: Vec<_> = asked.iter().chain(others).collect();
    let (asked, others) = all.split_at(asked.len());
    let causes = [absent_peer, broken_link, flood, other_tag];
    let first = |rules: &[fn(Subject) -> Option<String>], among| {
        rules.iter().find_map(|rule| subjects(among, &all).find_map(rule))
    };
    // Only one look has been taken at the others, which cannot tell whether they are stuck.
    let is_waiting = subjects(asked, &all).any(|it| it.is_stuck() && it.awaited().next().is_some());
    let found = first(&causes, asked)
        .or_else(|| first(&causes, others).filter(|_| is_waiting))
        .or_else(|| first(&[absent_neighbour, open_operation, open_receive, flowing, absent], asked));
    let idle = if asked.is_empty() {
        "No process could be looked into"
    } else {
        "Nothing is posted or open, so nothing waits on a peer"
    };
    found.unwrap_or(idle.into()) + "."
}
