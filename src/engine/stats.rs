//! The counts for each path, which `FI_WEFT_STATS` prints and `fi_ext_weft.h` reads.

use std::io::Write;

use crate::base::{Address, Fallback, Path, Profile};

/// What the endpoint's own operations did.
#[derive(Default)]
pub struct Stats {
    /// In the order of [`Path::NAMES`]. As pairs they would be added in vector registers, which takes longer.
    messages: [u64; Path::NAMES.len()],
    bytes: [u64; Path::NAMES.len()],
    pub fallbacks: [u64; Fallback::REASONS.len()],
    /// These are among the messages of the paths too.
    pub atomics: u64,
}

impl Stats {
    pub fn print(&self, profile: &Profile, address: Address, methods: &str) {
        let mut text = format!("weft: provider={} endpoint={address} pid={}\n", profile.name, std::process::id());
        for ((path, messages), bytes) in Path::NAMES.iter().zip(self.messages).zip(self.bytes) {
            text += &format!("weft: path={path} messages={messages} bytes={bytes}\n");
        }
        text += &format!("weft: atomics={}\n", self.atomics);
        for (reason, count) in Fallback::REASONS.iter().zip(self.fallbacks).filter(|(_, count)| *count > 0) {
            text += &format!("weft: fallbacks={count} because {reason}\n");
        }
        text += methods;
        // One write, so that the lines of several processes do not mix. There is nowhere to report a failure.
        let _ = std::io::stderr().write_all(text.as_bytes());
    }

    #[inline(always)]
    pub fn note(&mut self, path: Path, len: usize) {
        self.messages[path as usize] += 1;
        self.bytes[path as usize] = self.bytes[path as usize].wrapping_add(len as u64);
    }

    /// The messages and bytes on a path, by its place in [`Path::NAMES`].
    pub fn path(&self, path: usize) -> (u64, u64) {
        (self.messages[path], self.bytes[path])
    }
}
