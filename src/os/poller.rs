//! Sets of descriptors to wait on.
//!
//! Linux lets epoll sets be nested five deep, and applications and `ofi_rxm` need those levels. So no set of ours is ever
//! put in another. The outer one gets the inner one's members instead, and follows their changes.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::Arc,
};

use hashbrown::HashMap;
use nix::{
    errno::Errno,
    poll::PollTimeout,
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
};
use parking_lot::Mutex;

use super::{fork::Owner, poll::Timer};

/// What a descriptor is watched for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Interest {
    pub read: bool,
    pub write: bool,
}

impl Interest {
    pub const NONE: Self = Self { read: false, write: false };
    pub const READ: Self = Self { read: true, write: false };
    pub const WRITE: Self = Self { read: false, write: true };

    /// With none, a hang-up is reported once.
    fn event(self, token: u64) -> EpollEvent {
        let mut flags = EpollFlags::empty();
        flags.set(EpollFlags::EPOLLIN, self.read);
        flags.set(EpollFlags::EPOLLOUT, self.write);
        flags.set(EpollFlags::EPOLLONESHOT, self == Self::NONE);
        EpollEvent::new(flags, token)
    }
}

/// A set's members, and the sets that include it. An inner set is locked before an outer one.
struct Members {
    /// `None` once it has been closed.
    epoll: Option<RawFd>,
    /// Those that are watched for something, each with the number of sources that it has come from.
    watched: HashMap<RawFd, (Interest, u32)>,
    outers: Vec<(Arc<Mutex<Members>>, u64)>,
    /// Takes the kernel's refusals of what the set includes, which the source then does not hear of.
    on_refusal: Option<Box<dyn Fn(Errno) + Send>>,
}

impl Members {
    /// Notes what the kernel has been told, and passes it on.
    fn note(&mut self, descriptor: RawFd, interest: Interest, sources: u32) -> nix::Result<()> {
        let before = match interest {
            Interest::NONE => self.watched.remove(&descriptor),
            _ => self.watched.insert(descriptor, (interest, sources)),
        };
        let change = (before.map_or(Interest::NONE, |(interest, _)| interest), interest);
        let followed = self.outers.iter().map(|(outer, token)| outer.lock().follow(descriptor, *token, change));
        followed.fold(Ok(()), Result::and)
    }

    /// Follows a change in what one source wants of a descriptor.
    fn follow(&mut self, descriptor: RawFd, token: u64, (old, new): (Interest, Interest)) -> nix::Result<()> {
        let Some(epoll) = self.epoll.filter(|_| (old, new) != (Interest::NONE, Interest::NONE)) else { return Ok(()) };
        let (current, sources) = self.watched.get(&descriptor).copied().unwrap_or_default();
        let sources = (sources + u32::from(new != Interest::NONE)).saturating_sub((old != Interest::NONE).into());
        let mut event = new.event(token);
        // SAFETY: the kernel checks both descriptors, and reads one event.
        let mut control =
            |op| Errno::result(unsafe { libc::epoll_ctl(epoll, op, descriptor, (&raw mut event).cast()) }).map(drop);
        let (interest, told) = match (new, sources) {
            // This fails only for one that has been closed, and so is gone already.
            (_, 0) => (Interest::NONE, control(libc::EPOLL_CTL_DEL).or(Ok(()))),
            (Interest::NONE, _) => (current, Ok(())),
            _ => match control(libc::EPOLL_CTL_ADD) {
                Err(Errno::EEXIST) => (new, control(libc::EPOLL_CTL_MOD)),
                added => (new, added),
            },
        };
        let told = told.or_else(|error| self.on_refusal.as_ref().map(|take| take(error)).ok_or(error));
        told.and(self.note(descriptor, interest, sources))
    }
}

/// Something to wait on: a descriptor, or a [`Poller`]. Its owner keeps it open until it has been excluded.
#[derive(Clone)]
pub struct Source {
    pub descriptor: RawFd,
    members: Option<Arc<Mutex<Members>>>,
}

impl From<BorrowedFd<'_>> for Source {
    fn from(descriptor: BorrowedFd) -> Self {
        Self { descriptor: descriptor.as_raw_fd(), members: None }
    }
}

/// Room for one call of [`Poller::ready`]. The caller has it, since each move would take as much stack again.
pub struct Events([EpollEvent; Poller::BATCH]);

impl Default for Events {
    fn default() -> Self {
        Self([EpollEvent::empty(); Poller::BATCH])
    }
}

/// A level-triggered set of descriptors, itself a descriptor that is readable while any of them is ready.
pub struct Poller {
    epoll: Epoll,
    members: Arc<Mutex<Members>>,
    owner: Owner,
}

impl Poller {
    /// The most that [`Self::ready`] gives at once.
    pub const BATCH: usize = 64;

    pub fn new() -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let members =
            Members { epoll: Some(epoll.0.as_raw_fd()), watched: HashMap::new(), outers: Vec::new(), on_refusal: None };
        Ok(Self { epoll, members: Arc::new(Mutex::new(members)), owner: Owner::current() })
    }

    /// A set of these descriptors and a new timer, for one who asks only whether any is readable.
    pub fn with_timer(descriptors: &[BorrowedFd]) -> nix::Result<(Self, Timer)> {
        let (poller, timer) = (Self::new()?, Timer::new()?);
        descriptors.iter().chain([&timer.as_fd()]).try_for_each(|descriptor| poller.add(descriptor, 0))?;
        Ok((poller, timer))
    }

    pub fn on_refusal(&self, take: impl Fn(Errno) + Send + 'static) {
        self.members.lock().on_refusal = Some(Box::new(take));
    }

    pub fn source(&self) -> Source {
        Source { descriptor: self.epoll.0.as_raw_fd(), members: Some(self.members.clone()) }
    }

    /// For a descriptor that is no set.
    pub fn add(&self, descriptor: impl AsFd, token: u64) -> nix::Result<()> {
        self.epoll.add(&descriptor, Interest::READ.event(token))?;
        let noted = self.members.lock().note(descriptor.as_fd().as_raw_fd(), Interest::READ, 1);
        noted.inspect_err(|_| self.remove(descriptor))
    }

    /// Changes the token and the interest of a descriptor that has been added.
    pub fn watch(&self, descriptor: impl AsFd, token: u64, interest: Interest) -> nix::Result<()> {
        self.epoll.modify(&descriptor, &mut interest.event(token))?;
        self.members.lock().note(descriptor.as_fd().as_raw_fd(), interest, 1)
    }

    /// Closing is not enough: a forked child's copy would keep the descriptor in the set.
    pub fn remove(&self, descriptor: impl AsFd) {
        // The only failure is a descriptor that was never added.
        if !self.is_inherited() && self.epoll.delete(&descriptor).is_ok() {
            _ = self.members.lock().note(descriptor.as_fd().as_raw_fd(), Interest::NONE, 0);
        }
    }

    /// Gives this token whenever the source is ready. After a failure too, [`Self::exclude`] has to follow.
    pub fn include(&self, source: &Source, token: u64) -> nix::Result<()> {
        let follow = |descriptor, interest| self.members.lock().follow(descriptor, token, (Interest::NONE, interest));
        let Some(mut inner) = source.members.as_ref().map(|inner| inner.lock()) else {
            return follow(source.descriptor, Interest::READ);
        };
        inner.outers.push((self.members.clone(), token));
        inner.watched.iter().map(|(&descriptor, &(interest, _))| follow(descriptor, interest)).fold(Ok(()), Result::and)
    }

    pub fn exclude(&self, source: &Source) {
        let forget = |descriptor, interest| _ = self.members.lock().follow(descriptor, 0, (interest, Interest::NONE));
        if self.is_inherited() {
            return;
        }
        let Some(mut inner) = source.members.as_ref().map(|inner| inner.lock()) else {
            return forget(source.descriptor, Interest::READ);
        };
        if inner.outers.extract_if(.., |(outer, _)| Arc::ptr_eq(outer, &self.members)).count() > 0 {
            inner.watched.iter().for_each(|(&descriptor, &(interest, _))| forget(descriptor, interest));
        }
    }

    /// Moves this set to the other's descriptor. The other is only fit to be dropped afterwards.
    pub fn take_number_of(&mut self, other: &mut Self) -> nix::Result<()> {
        // SAFETY: both descriptors are ours, and both stay open.
        Errno::result(unsafe { libc::dup3(self.epoll.0.as_raw_fd(), other.epoll.0.as_raw_fd(), libc::O_CLOEXEC) })?;
        std::mem::swap(&mut self.epoll, &mut other.epoll);
        self.members.lock().epoll = Some(self.epoll.0.as_raw_fd());
        Ok(())
    }

    /// Whether this is a forked child's copy, through which the parent's set must not be changed.
    pub fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    /// The tokens of some descriptors that are ready now.
    pub fn ready<'a>(&self, Events(room): &'a mut Events) -> impl ExactSizeIterator<Item = u64> + use<'a> {
        let count = self.epoll.wait(room, PollTimeout::ZERO).unwrap_or(0);
        room[..count].iter().map(EpollEvent::data)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.members.lock().epoll = None;
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::poll::EventFd;

    #[test]
    fn an_outer_set_follows_the_members_of_inner_ones_at_any_depth() {
        let ([first, second, middle, outer], event) =
            ([(); 4].map(|()| Poller::new().unwrap()), EventFd::new().unwrap());
        let tokens = || Vec::from_iter(outer.ready(&mut Events::default()));
        event.set();
        first.add(&event, 1).unwrap();
        outer.include(&middle.source(), 7).unwrap();
        [&first, &second].into_iter().for_each(|inner| middle.include(&inner.source(), 2).unwrap());
        assert_eq!(tokens(), [7]);
        second.add(&event, 1).unwrap();
        first.remove(&event);
        assert_eq!(tokens(), [7], "another source still has it");
        second.watch(&event, 1, Interest::NONE).unwrap();
        assert_eq!(tokens(), []);
        second.watch(&event, 1, Interest::READ).unwrap();
        assert_eq!(tokens(), [7]);
        middle.exclude(&second.source());
        assert_eq!(tokens(), []);
    }
}
