//! Telling a cut link from a peer that is stopped or computing. Only the peer's kernel is asked.
//!
//! `TCP_USER_TIMEOUT` would not do, since it also ends a link whose peer is alive and has not read for a while. A link
//! that nothing waits on is left alone, and so outlasts an outage.

use std::{net::SocketAddr, time::Duration};

use nix::errno::Errno;

use crate::os::tcp::{Stream, Tuning};

pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Keepalives are answered more often than this. So it is a cut, or the peer's buffer is full, when the kernel sends
/// none, and asks for room only at intervals that grow to minutes.
const UNUSUAL_SILENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Liveness {
    /// When something began to wait on the link, or when the host last answered a probe.
    heard: Option<Duration>,
    /// A connection to the peer's listener that sends nothing, so that only its kernel sees it.
    probe: Option<Stream>,
    /// If none has ever been answered, a firewall may be in their way.
    can_probe: bool,
    suspect_since: Option<Duration>,
}

impl Liveness {
    pub fn rest(&mut self, socket: &Stream) {
        if std::mem::take(self).heard.is_some() {
            socket.set_keepalive(false);
        }
    }

    /// For a link that something waits on. Says whether the peer's host has been silent for `limit`.
    pub fn is_cut(&mut self, socket: &Stream, listener: Option<SocketAddr>, limit: Duration, now: Duration) -> bool {
        let heard = self.heard.get_or_insert_with(|| {
            socket.set_keepalive(true);
            now
        });
        let mut is_probe_lost = false;
        match self.probe.take().map(|probe| probe.is_connected()) {
            Some(Ok(true) | Err(Errno::ECONNREFUSED)) => (*heard, self.can_probe) = (now, true),
            probed => is_probe_lost = probed.is_some() && self.can_probe,
        }
        let kernel = socket.silence();
        let silence = kernel.length.min(now - *heard);
        if silence >= UNUSUAL_SILENCE.min(limit / 2) {
            let untuned = Tuning { traffic_class: None, keeps_bbr: true };
            let probe = listener.map(|listener| Stream::connect(listener, untuned));
            is_probe_lost |= self.can_probe && matches!(probe, Some(Err(Errno::ENETUNREACH | Errno::EHOSTUNREACH)));
            self.probe = probe.and_then(Result::ok).inspect(Stream::reset_at_close);
        }
        // One look is not enough, since the application may have been away and the packet lost only just now.
        self.suspect_since.take_if(|since| now - *since > silence);
        if kernel.unanswered >= 2 || is_probe_lost {
            return now - *self.suspect_since.get_or_insert(now) >= limit / 4 && silence >= limit;
        }
        false
    }
}
