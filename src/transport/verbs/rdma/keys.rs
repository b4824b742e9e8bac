//! From a peer's RMA keys to its device's: read off a provider's key, or asked for once.

use hashbrown::HashMap;

use super::note::{ExposedRegion, RAILS};
use crate::base::{Flags, RmaIov};

/// The questions that one side may have open.
pub const MOST_QUESTIONS: usize = 64;
const MOST_KNOWN: usize = 4096;
/// The accesses to a key that only the engine serves, until it is asked for again. It may have been registered since.
const ACCESSES_PER_QUESTION: u16 = 1024;
/// A shift leaves the bits of a virtual address alone.
pub const ADDRESS_BITS: u32 = 48;

/// The shift, as in `MemoryKeys`, of a domain's region with this number. It repeats after an
/// odd count, so that it does not keep step with the device's keys.
pub fn shift_of(number: u32) -> u64 {
    (u64::from(number) % 0x7fff + 1) << ADDRESS_BITS
}

/// A provider's key for a region at virtual addresses: the device's key, the shift, and a check of both. The check keeps
/// most wrong keys from the device, where they would break the queue pair.
pub fn provider_key(device_key: u32, shift: u64) -> u64 {
    let fields = u64::from(device_key) << 32 | shift >> ADDRESS_BITS << 16;
    // Every bit of the fields reaches the top of this product.
    fields | fields.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48
}

/// Where the device finds some bytes: their address, and the key on each rail that has one.
pub type DevicePlace = (u64, [Option<u32>; RAILS]);

fn read_provider_key(iov: RmaIov) -> Option<DevicePlace> {
    let (device_key, shift) = ((iov.key >> 32) as u32, u64::from((iov.key >> 16) as u16) << ADDRESS_BITS);
    let is_sound = shift != 0 && provider_key(device_key, shift) == iov.key && iov.address >> ADDRESS_BITS == 0;
    is_sound.then(|| (iov.address + shift, [Some(device_key), None]))
}

#[derive(Clone, Copy)]
enum KeyState {
    /// Until the answer, a provider's key serves unless the device has refused it.
    Asked {
        is_doubted: bool,
    },
    Exposed(ExposedRegion),
    /// With the accesses that are left until the next question.
    Hidden(u16),
}

/// What we know of one peer's regions.
#[derive(Default)]
pub struct PeerKeys {
    pub are_providers: bool,
    states: HashMap<u64, KeyState>,
    /// The questions that have no answer, and those of them that have yet to go.
    open: usize,
    pub unsent: Vec<u64>,
}

impl PeerKeys {
    /// `None` if the access has to go through the peer's engine. `wants_rails` asks for the keys of all rails, for next time.
    #[inline]
    pub fn locate(&mut self, iov: RmaIov, access: Flags, wants_rails: bool) -> Option<DevicePlace> {
        let from_key = read_provider_key(iov).filter(|_| self.are_providers);
        match self.states.get_mut(&iov.key) {
            Some(KeyState::Exposed(ExposedRegion { extent, keys })) => {
                return extent.offset_of(iov, access).map(|offset| (extent.address.wrapping_add(offset), *keys));
            }
            Some(KeyState::Asked { is_doubted }) => return from_key.filter(|_| !*is_doubted),
            Some(KeyState::Hidden(left @ 1..)) => *left -= 1,
            Some(KeyState::Hidden(0)) => self.ask(iov.key, true),
            None if from_key.is_some() && !wants_rails => return from_key,
            None => {
                self.ask(iov.key, false);
                return from_key;
            }
        }
        None
    }

    /// Whether [`Self::locate`] checks ranges and rights for this key.
    #[inline]
    pub fn has_extent(&self, key: u64) -> bool {
        matches!(self.states.get(&key), Some(KeyState::Exposed(_)))
    }

    /// `is_doubted` says that the device has refused the key, or might.
    pub fn ask(&mut self, key: u64, is_doubted: bool) {
        if self.states.len() >= MOST_KNOWN {
            self.states.retain(|_, state| matches!(state, KeyState::Asked { .. }));
        }
        let state = match self.states.get(&key) {
            Some(KeyState::Asked { .. }) => KeyState::Asked { is_doubted },
            _ if self.open < MOST_QUESTIONS => {
                self.open += 1;
                self.unsent.push(key);
                KeyState::Asked { is_doubted }
            }
            _ if is_doubted => KeyState::Hidden(0),
            _ => return,
        };
        self.states.insert(key, state);
    }

    /// `false` if it was not asked for.
    pub fn on_answer(&mut self, key: u64, region: Option<ExposedRegion>) -> bool {
        let Some(state @ KeyState::Asked { .. }) = self.states.get_mut(&key) else { return false };
        *state = region.map_or(KeyState::Hidden(ACCESSES_PER_QUESTION), KeyState::Exposed);
        self.open -= 1;
        true
    }

    pub fn on_closed(&mut self, key: u64) {
        if !matches!(self.states.get(&key), Some(KeyState::Asked { .. })) {
            self.states.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::RegionExtent;

    const WRITE: Flags = Flags::REMOTE_WRITE;

    #[test]
    fn a_providers_key_serves_at_once_and_a_damaged_one_never() {
        let (mut keys, shift) = (PeerKeys { are_providers: true, ..PeerKeys::default() }, shift_of(77));
        let iov = RmaIov { address: 0x5000, len: 8, key: provider_key(0xabcd, shift) };
        assert_eq!(keys.locate(iov, WRITE, false), Some((0x5000 + shift, [Some(0xabcd), None])));
        assert!(keys.unsent.is_empty());
        assert!((0..64).all(|bit| keys.locate(RmaIov { key: iov.key ^ 1 << bit, ..iov }, WRITE, false).is_none()));
        keys.ask(iov.key, true);
        assert_eq!(keys.locate(iov, WRITE, false), None);
    }

    #[test]
    fn an_applications_key_costs_one_question_until_its_region_closes() {
        let (mut keys, iov) = (PeerKeys::default(), RmaIov { address: 16, len: 8, key: 5 });
        assert_eq!([0; 2].map(|_| keys.locate(iov, WRITE, false)), [None; 2]);
        assert_eq!(std::mem::take(&mut keys.unsent), [5]);
        let extent = RegionExtent { key: 5, base: 0, len: 24, address: 1000, access: WRITE };
        assert!(keys.on_answer(5, Some(ExposedRegion { extent, keys: [Some(9), None] })) && !keys.on_answer(5, None));
        assert_eq!(keys.locate(iov, WRITE, false), Some((1016, [Some(9), None])));
        assert_eq!(keys.locate(RmaIov { len: 9, ..iov }, WRITE, false), None);
        assert_eq!((keys.locate(iov, Flags::REMOTE_READ, false), keys.unsent.len()), (None, 0));
        keys.on_closed(5);
        assert_eq!((keys.locate(iov, WRITE, false), keys.unsent), (None, vec![5]));
    }
}
