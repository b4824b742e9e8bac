//! Reading a process's status pages, through `/proc`.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    time::Duration,
};

use nix::time::ClockId;

use super::layout::{self, Class, Fields, Peer, Summary, Wanted};

/// A process that has been stopped in the middle of a write never ends it.
const ATTEMPTS: usize = 100;
/// After this long with no progress, receives may have been posted that the page does not show.
const STALE: Duration = Duration::from_millis(50);

pub struct Endpoint {
    pub summary: Summary,
    /// By their numbers. One that is unused has no name.
    pub peers: Vec<Peer>,
    pub since_progress: Duration,
    /// Whether its last call prepared to sleep, and a thread of the process does sleep.
    pub is_asleep: bool,
}

pub struct Process {
    pub pid: u32,
    pub command: String,
    pub is_stopped: bool,
    pub endpoints: Vec<Endpoint>,
    /// Whether messages have come or gone since the look before.
    pub has_traffic: bool,
}

fn read_at<T: Fields>(file: &File, offset: usize, count: usize) -> io::Result<Vec<T>> {
    let mut bytes = vec![0; 8 * T::WORDS * count];
    file.read_exact_at(&mut bytes, offset as u64)?;
    let mut words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
    Ok((0..count).map(|_| T::read(&mut || words.next().unwrap_or(0))).collect())
}

fn word_at(file: &File, offset: impl TryInto<usize>) -> io::Result<u64> {
    Ok(read_at(file, offset.try_into().map_err(|_| ErrorKind::InvalidData)?, 1)?[0])
}

/// Brings the receives up to date from the process's memory, which needs the permission to trace it.
fn add_latest_receives(class: &mut Class, memory: &File) -> io::Result<()> {
    let ring = class.ring;
    let (head, tail) = (word_at(memory, ring.head_at)?, word_at(memory, ring.tail_at)?);
    if word_at(memory, ring.indexed_at)? != ring.indexed || tail.wrapping_sub(head) > ring.capacity {
        return Ok(());
    }
    let mut oldest = class.oldest_posted;
    for (wanted, number) in oldest.iter_mut().skip(ring.older as usize).zip(head..tail) {
        let [tag, ignore, peer] = ring.offsets.map(|offset| ring.slots + number % ring.capacity * ring.stride + offset);
        let mut source = [0; 4];
        memory.read_exact_at(&mut source, peer)?;
        *wanted = Wanted {
            tag: word_at(memory, tag)?,
            ignore: word_at(memory, ignore)?,
            peer: u32::from_ne_bytes(source).into(),
        };
    }
    (class.posted, class.oldest_posted) = (ring.older + (tail - head), oldest);
    Ok(())
}

impl Endpoint {
    fn read(page: &File, memory: Option<&File>, has_sleeper: bool) -> io::Result<Self> {
        if word_at(page, layout::VERSION_AT)? != layout::VERSION {
            return Err(io::Error::other("it runs another release of Weft; use that release's tool"));
        }
        let (mut summary, mut peers) = (Summary::default(), Vec::new());
        for _ in 0..ATTEMPTS {
            let sequence = word_at(page, layout::SEQUENCE_AT)?;
            summary = read_at(page, layout::SUMMARY_AT, 1)?[0];
            peers = read_at(page, layout::PEERS_AT, layout::MOST_PEERS.min(summary.peers as usize))?;
            if sequence % 2 == 0 && word_at(page, layout::SEQUENCE_AT)? == sequence {
                break;
            }
        }
        let progress = Duration::from_nanos(word_at(page, layout::PROGRESS_AT)?);
        let since_progress = Duration::from(ClockId::CLOCK_MONOTONIC_COARSE.now()?).saturating_sub(progress);
        if let Some(memory) = memory.filter(|_| since_progress > STALE) {
            // After a failure they stay as of the last progress.
            summary.classes.iter_mut().for_each(|class| _ = add_latest_receives(class, memory));
        }
        Ok(Self { summary, peers, since_progress, is_asleep: has_sleeper && word_at(page, layout::ARMED_AT)? != 0 })
    }

    pub fn peer(&self, number: u64) -> Option<&Peer> {
        self.peers.get(number as usize).filter(|peer| peer.name != layout::Name::default())
    }

    pub fn known_peers(&self) -> impl Iterator<Item = &Peer> {
        (0..self.peers.len() as u64).filter_map(|number| self.peer(number))
    }

    /// What changes whenever a message comes or goes.
    fn traffic(&self) -> impl PartialEq + use<> {
        (self.summary.messages, self.summary.classes.map(|class| (class.posted, class.unexpected, class.received)))
    }
}

/// The state letter of each thread.
fn thread_states(pid: u32) -> io::Result<Vec<char>> {
    let stats = fs::read_dir(format!("/proc/{pid}/task"))?
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    Ok(stats.filter_map(|stat| stat.rsplit_once(") ")?.1.chars().next()).collect())
}

impl Process {
    pub fn read(pid: u32) -> Result<Self, String> {
        match Self::try_read(pid) {
            Ok(process) if process.endpoints.is_empty() => {
                Err("it has no enabled endpoint of Weft's, or only a device's MSG or DGRAM endpoints".into())
            }
            Ok(process) => Ok(process),
            Err(error) => Err(match error.kind() {
                ErrorKind::NotFound => "there is no such process".into(),
                ErrorKind::PermissionDenied => "it belongs to another user, or has made itself not dumpable".into(),
                _ => error.to_string(),
            }),
        }
    }

    fn try_read(pid: u32) -> io::Result<Self> {
        let (states, memory) = (thread_states(pid)?, File::open(format!("/proc/{pid}/mem")).ok());
        let (mut endpoints, wanted) = (Vec::new(), format!("/memfd:{} (deleted)", layout::FILE_NAME));
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let path = entry?.path();
            // Descriptors come and go meanwhile.
            let page =
                match fs::read_link(&path).and_then(|file| (file == *wanted).then(|| File::open(&path)).transpose()) {
                    Err(error) if error.kind() == ErrorKind::NotFound => None,
                    page => page?,
                };
            endpoints
                .extend(page.map(|page| Endpoint::read(&page, memory.as_ref(), states.contains(&'S'))).transpose()?);
        }
        // The name is the process's own choice, and goes to a terminal.
        let command = fs::read_to_string(format!("/proc/{pid}/comm"))?.replace(char::is_control, "");
        Ok(Self { pid, command, is_stopped: matches!(states.first(), Some('T' | 't')), endpoints, has_traffic: false })
    }

    pub fn compared_with(self, earlier: Option<&Self>) -> Self {
        let traffic = |process: &Self| Vec::from_iter(process.endpoints.iter().map(Endpoint::traffic));
        Self { has_traffic: earlier.is_some_and(|earlier| traffic(earlier) != traffic(&self)), ..self }
    }

    /// The ids of its peers on this host.
    pub fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.endpoints.iter().flat_map(|endpoint| {
            let near =
                endpoint.known_peers().filter(|peer| peer.name.host == endpoint.summary.name.host && peer.process != 0);
            near.map(|peer| peer.process as u32)
        })
    }
}
