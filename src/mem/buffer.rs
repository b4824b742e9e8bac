//! The memory of operations: what a send or a write reads, and what a receive or a read fills.
//!
//! A buffer has one owner, the operation, which drops it when it ends. Nothing can write through a [`SourceBuffer`].
//! Whatever else has to reach the memory meanwhile, such as a transport that copies it, gets a [`Loan`], which stops
//! giving access when the owner is dropped.

use std::{ops::Deref, sync::Arc};

use nix::errno::Errno;

use super::{
    Descriptor, View, ViewMut,
    iov::{Iov, Iovs},
    lease::{Lease, Tie},
};
use crate::{
    base::{Result, RmaIovs, refuse},
    os::cma::{self, Direction},
};

struct LeaseHolder {
    lease: Arc<Lease>,
    is_owner: bool,
}

impl Drop for LeaseHolder {
    fn drop(&mut self) {
        if self.is_owner {
            self.lease.end();
        }
    }
}

/// Up to `VECTORS` vectors of memory that can be read as one run of bytes.
#[derive(Default)]
pub struct SourceBuffer {
    iovs: Iovs,
    /// `None` for the application's memory while it has no loans.
    share: Option<LeaseHolder>,
    /// What the application has passed with the first vector. It may be anything.
    descriptor: Descriptor,
}

impl SourceBuffer {
    /// # Safety
    /// The memory stays readable for as long as the buffer, or a part that is split from it, is in use.
    #[inline(always)]
    pub unsafe fn new(iovs: Iovs) -> Self {
        Self { iovs, share: None, descriptor: Descriptor(0) }
    }

    #[inline(always)]
    pub fn described(mut self, descriptor: Descriptor) -> Self {
        self.descriptor = descriptor;
        self
    }

    #[inline(always)]
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.iovs.len()
    }

    /// Where the memory is. This gives no access to it.
    #[inline(always)]
    pub fn iovs(&self) -> &Iovs {
        &self.iovs
    }

    /// The address of the first byte.
    #[inline(always)]
    pub fn address(&self) -> usize {
        self.iovs.first().address
    }

    /// Whether this is a loan whose owner has gone.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.lease.has_ended())
    }

    /// The vectors, for an access.
    #[inline(always)]
    pub fn live(&self) -> &Iovs {
        assert!(!self.has_ended(), "a buffer is used after its operation has ended");
        &self.iovs
    }

    #[inline(always)]
    pub fn payload(&self) -> Payload<'_> {
        self.part(0, self.len())
    }

    /// The bytes that start `offset` in, and at most `len` of them.
    #[inline(always)]
    pub fn part(&self, offset: usize, len: usize) -> Payload<'_> {
        let (iovs, offset) = (self.live(), offset.min(self.len()));
        let len = len.min(self.len() - offset);
        if !iovs.is_contiguous() {
            return Payload::Scattered(Scattered { iovs, offset, len });
        }
        // SAFETY: the bytes lie in the one vector, which is live, and the view borrows the buffer.
        Payload::Whole(unsafe { View::new(self.address().wrapping_add(offset) as *const u8, len) })
    }

    /// Keeps at most the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        if len < self.len() {
            self.iovs = self.iovs.slice(0, len);
        }
    }

    /// Other vectors of the same memory, on the same terms.
    #[inline]
    fn borrow(&self, iovs: Iovs) -> Self {
        Self {
            iovs,
            descriptor: self.descriptor,
            share: self.share.as_ref().map(|share| LeaseHolder { lease: share.lease.clone(), is_owner: false }),
        }
    }

    /// A copy in memory of Weft's own.
    pub fn copy(&self) -> Result<Self> {
        TargetBuffer::zeroed(self.len()).inspect(|copy| copy.copy_from(self)).map(|copy| copy.0)
    }
}

/// A buffer that can be written too.
#[derive(Default)]
pub struct TargetBuffer(SourceBuffer);

impl Deref for TargetBuffer {
    type Target = SourceBuffer;

    #[inline(always)]
    fn deref(&self) -> &SourceBuffer {
        &self.0
    }
}

impl TargetBuffer {
    /// As `*self = mem::take(other)`, but in place, and with the rare release of a share out of line.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Self) {
        #[cold]
        #[inline(never)]
        fn release(share: &mut Option<LeaseHolder>) {
            *share = None;
        }
        if self.0.share.is_some() {
            release(&mut self.0.share);
        }
        (self.0.iovs, self.0.descriptor) = (std::mem::take(&mut other.0.iovs), other.descriptor);
        std::mem::forget(std::mem::replace(&mut self.0.share, other.0.share.take()));
    }

    /// # Safety
    /// As for [`SourceBuffer::new`], and the memory is writable, with no Rust reference to it.
    #[inline(always)]
    pub unsafe fn new(iovs: Iovs) -> Self {
        Self(SourceBuffer { iovs, share: None, descriptor: Descriptor(0) })
    }

    #[inline(always)]
    pub fn described(self, descriptor: Descriptor) -> Self {
        Self(self.0.described(descriptor))
    }

    /// Memory of Weft's own, which goes with the buffer and its loans.
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(len).map_err(|_| refuse!(FI_ENOMEM, "cannot allocate {len} bytes of working space"))?;
        bytes.resize(len, 0);
        let iovs = Iovs::one(bytes.as_mut_ptr() as usize, len);
        let lease = Lease::new(bytes, Vec::new());
        Ok(Self(SourceBuffer { iovs, share: Some(LeaseHolder { lease, is_owner: true }), descriptor: Descriptor(0) }))
    }

    /// The first vector, if it is the application's own and can be written with no further check.
    #[inline(always)]
    pub fn first_iov(&self) -> Option<ViewMut<'_>> {
        let Iov { address, len } = self.iovs.first();
        // SAFETY: with no lease the memory is valid while the buffer is, and the view borrows the buffer.
        self.share.is_none().then(|| unsafe { ViewMut::new(address as *mut u8, len) })
    }

    /// The bytes that start `offset` into the first vector, and at most `len` of them.
    #[inline(always)]
    pub fn view(&self, offset: usize, len: usize) -> ViewMut<'_> {
        let first = self.live().first();
        let offset = offset.min(first.len);
        // SAFETY: the bytes lie in the first vector, which is live and writable, and the view borrows the buffer.
        unsafe { ViewMut::new(first.address.wrapping_add(offset) as *mut u8, len.min(first.len - offset)) }
    }

    /// The vectors that are not empty.
    fn views(&self) -> impl Iterator<Item = ViewMut<'_>> {
        // SAFETY: the vectors are live and writable, and the views borrow the buffer.
        self.live().iter().map(|iov| unsafe { ViewMut::new(iov.address as *mut u8, iov.len) })
    }

    /// Copies as much of `from` as fits, starting `offset` bytes in.
    #[inline(always)]
    pub fn write(&self, offset: usize, from: View) {
        match self.iovs.is_contiguous() {
            true => drop(from.copy_to(self.view(offset, usize::MAX))),
            false => self.scatter(offset, from),
        }
    }

    #[inline(never)]
    fn scatter(&self, mut offset: usize, mut from: View) {
        for mut view in self.views() {
            from = from.slice(from.copy_to(view.skip(offset)), usize::MAX);
            offset = offset.saturating_sub(view.len());
        }
    }

    /// Copies as much of another buffer as fits.
    pub fn copy_from(&self, from: &SourceBuffer) {
        let mut offset = 0;
        from.payload().for_each_view(|view| {
            self.write(offset, view);
            offset += view.len();
        });
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// Takes at most `len` bytes off the front.
    pub fn split_front(&mut self, len: usize) -> Self {
        let front = self.borrow(self.iovs.slice(0, len));
        self.0.iovs = self.iovs.slice(len, usize::MAX);
        Self(front)
    }
}

/// The buffer of an operation of any kind.
pub enum Buffer {
    Source(SourceBuffer),
    Target(TargetBuffer),
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self::Target(TargetBuffer::default())
    }
}

impl Deref for Buffer {
    type Target = SourceBuffer;

    #[inline(always)]
    fn deref(&self) -> &SourceBuffer {
        let (Self::Source(buffer) | Self::Target(TargetBuffer(buffer))) = self;
        buffer
    }
}

impl Buffer {
    #[inline(always)]
    pub fn target(&self) -> Option<&TargetBuffer> {
        if let Self::Target(buffer) = self { Some(buffer) } else { None }
    }

    /// Copies from or to `remote` in process `pid`, starting `offset` bytes in and resuming after short copies.
    pub fn copy_across(&self, offset: usize, pid: i32, direction: Direction, remote: &RmaIovs) -> nix::Result<()> {
        if self.has_ended() || direction == Direction::Pull && self.target().is_none() {
            return Err(Errno::EFAULT);
        }
        let vector = |address: usize, len: usize| libc::iovec { iov_base: address as *mut _, iov_len: len };
        let (mut done, len) = (0, remote.len().min(self.len().saturating_sub(offset)));
        while done < len {
            let (here, there) = (self.iovs.slice(offset + done, len - done), remote.slice(done, len - done));
            let local: Iovecs = here.iter().map(|iov| vector(iov.address, iov.len)).collect();
            let remote: Iovecs = there.iter().map(|iov| vector(iov.address as usize, iov.len as usize)).collect();
            // SAFETY: the local vectors are live, and writable for a pull.
            match unsafe { cma::copy(pid, direction, &local, &remote) } {
                Ok(0) => return Err(Errno::EFAULT),
                Ok(copied) => done += copied,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Lets another party reach the memory until this buffer is dropped.
    pub fn loan(&mut self) -> Loan {
        let (Self::Source(buffer) | Self::Target(TargetBuffer(buffer))) = self;
        buffer.share.get_or_insert_with(|| LeaseHolder { lease: Arc::default(), is_owner: true });
        self.like(self.borrow(self.iovs))
    }

    pub fn describe(&mut self, descriptor: Descriptor) {
        let (Self::Source(buffer) | Self::Target(TargetBuffer(buffer))) = self;
        buffer.descriptor = descriptor;
    }

    /// A loan of memory that has no one owner. It can be reached until [`Loan::end`].
    pub fn into_loan(mut self) -> Loan {
        let (loan, Self::Source(buffer) | Self::Target(TargetBuffer(buffer))) = (self.loan(), &mut self);
        buffer.share.iter_mut().for_each(|share| share.is_owner = false);
        loan
    }

    #[inline]
    fn like(&self, buffer: SourceBuffer) -> Loan {
        Loan(if self.target().is_some() { Self::Target(TargetBuffer(buffer)) } else { Self::Source(buffer) })
    }
}

/// Memory that belongs to an operation or a region. Once that has ended, an access fails or panics.
#[derive(Default)]
pub struct Loan(Buffer);

impl Clone for Loan {
    fn clone(&self) -> Self {
        self.like(self.borrow(self.iovs))
    }
}

impl Deref for Loan {
    type Target = Buffer;

    #[inline(always)]
    fn deref(&self) -> &Buffer {
        &self.0
    }
}

impl Loan {
    /// The part that starts `offset` bytes in and is at most `len` long.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        self.like(self.borrow(self.iovs.slice(offset, len)))
    }

    /// This memory followed by another's, or `None` past the limits. It is writable if both are.
    pub fn join(&self, other: &Self) -> Option<Self> {
        let iovs = Iovs::collect(self.iovs.iter().chain(other.iovs.iter()))?;
        let mut parts = Vec::from_iter([self, other].iter().filter_map(|it| Some(it.share.as_ref()?.lease.clone())));
        parts.dedup_by(|first, second| Arc::ptr_eq(first, second));
        let lease = if parts.len() == 1 { parts.remove(0) } else { Lease::new(Vec::new(), parts) };
        let least = if self.target().is_some() { other } else { self };
        Some(least.like(SourceBuffer {
            iovs,
            share: Some(LeaseHolder { lease, is_owner: false }),
            descriptor: self.descriptor,
        }))
    }

    /// Has `value` dropped before the loan ends.
    pub fn tie(&self, value: Box<dyn Send>) -> Tie {
        self.live();
        let tie = Tie::new(value);
        self.share.iter().for_each(|share| share.lease.tie(&tie));
        tie
    }

    /// Ends this loan, and all others of the same memory.
    pub fn end(&self) {
        self.share.iter().for_each(|share| share.lease.end());
    }

    pub fn into_source(self) -> SourceBuffer {
        let (Buffer::Source(buffer) | Buffer::Target(TargetBuffer(buffer))) = self.0;
        buffer
    }

    pub fn into_target(self) -> Option<TargetBuffer> {
        if let Buffer::Target(buffer) = self.0 { Some(buffer) } else { None }
    }

    /// Memory that is never freed, for tests of the layers above.
    #[cfg(test)]
    pub fn leak(bytes: Vec<u8>) -> Self {
        let bytes = bytes.leak();
        // SAFETY: the memory lives for ever, and the reference ends here.
        Self(Buffer::Target(unsafe { TargetBuffer::new(Iovs::one(bytes.as_mut_ptr() as usize, bytes.len())) }))
    }
}

/// The leases of buffers that have gone, with their memory, so that a loan or a short copy allocates nothing.
#[derive(Default)]
pub struct SpareLeases(Vec<Arc<Lease>>);

impl SpareLeases {
    /// As [`Buffer::loan`].
    #[inline]
    pub fn lend(&mut self, buffer: &mut Buffer) -> Loan {
        let (Buffer::Source(inner) | Buffer::Target(TargetBuffer(inner))) = buffer;
        inner.share.get_or_insert_with(|| LeaseHolder { lease: self.0.pop().unwrap_or_default(), is_owner: true });
        buffer.loan()
    }

    /// As [`SourceBuffer::copy`].
    pub fn copy(&mut self, from: &SourceBuffer) -> Result<SourceBuffer> {
        let mut lease = self.0.pop().unwrap_or_default();
        let Some(address) = Arc::get_mut(&mut lease).and_then(|lease| lease.scratch(from.len())) else {
            return from.copy();
        };
        let share = Some(LeaseHolder { lease, is_owner: true });
        let copy =
            TargetBuffer(SourceBuffer { iovs: Iovs::one(address, from.len()), share, descriptor: Descriptor(0) });
        copy.copy_from(from);
        Ok(copy.0)
    }

    /// Drops a buffer, and keeps its lease if nothing else has that and there are fewer than `most`.
    #[inline]
    pub fn take_back(&mut self, buffer: Buffer, most: usize) {
        let lease = buffer.share.as_ref().filter(|_| self.0.len() < most).map(|share| share.lease.clone());
        drop(buffer);
        self.0.extend(lease.and_then(|mut lease| Arc::get_mut(&mut lease).is_some_and(Lease::renew).then_some(lease)));
    }
}

type Iovecs = smallvec::SmallVec<[libc::iovec; crate::base::limits::VECTORS]>;

/// Bytes in several vectors of a buffer.
#[derive(Clone, Copy)]
pub struct Scattered<'a> {
    iovs: &'a Iovs,
    offset: usize,
    len: usize,
}

/// Bytes to copy from, such as those of a record that is being sent.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Whole(View<'a>),
    Scattered(Scattered<'a>),
}

impl<'a> Payload<'a> {
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::Whole(bytes.into())
    }

    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Whole(view) => view.len(),
            Self::Scattered(parts) => parts.len,
        }
    }

    #[inline(never)]
    pub(super) fn for_each_view(self, mut work: impl FnMut(View)) {
        match self {
            Self::Whole(view) => work(view),
            Self::Scattered(Scattered { iovs, offset, len }) => {
                // SAFETY: only `SourceBuffer::part` makes one, from live vectors that it borrows.
                iovs.slice(offset, len).iter().for_each(|iov| work(unsafe { View::new(iov.address as _, iov.len) }))
            }
        }
    }

    /// Copies as much as fits.
    #[inline(always)]
    pub fn copy_to(self, mut to: ViewMut) {
        let mut offset = 0;
        match self {
            Self::Whole(view) => drop(view.copy_to(to)),
            Self::Scattered(_) => self.for_each_view(move |view| offset += view.copy_to(to.skip(offset))),
        }
    }

    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        match self {
            Self::Whole(view) => view.append_to(bytes),
            Self::Scattered(_) => self.for_each_view(|view| view.append_to(bytes)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::base::limits::VECTORS;

    proptest! {
        #[test]
        fn vectors_act_as_one_run_of_bytes(
            lens in vec(0..70_usize, 0..=VECTORS), offset in 0..200_usize, data in vec(1..=255_u8, 0..200),
        ) {
            let parts = lens.iter().map(|&len| Buffer::Target(TargetBuffer::zeroed(len).unwrap()).into_loan());
            let buffer = parts.fold(Loan::default(), |all, part| all.join(&part).unwrap()).into_target().unwrap();
            let mut model = vec![0; lens.iter().sum()];
            model.iter_mut().skip(offset).zip(&data).for_each(|(byte, new)| *byte = *new);

            buffer.write(offset, data.as_slice().into());
            let mut read = vec![9; model.len()];
            buffer.payload().copy_to(read.as_mut_slice().into());
            prop_assert_eq!(&read, &model);

            let mut part = Vec::new();
            buffer.part(offset / 2, data.len()).append_to(&mut part);
            prop_assert_eq!(part, model.iter().copied().skip(offset / 2).take(data.len()).collect::<Vec<_>>());
        }
    }

    #[test]
    #[should_panic(expected = "after its operation has ended")]
    fn a_loan_ends_with_its_owner() {
        let mut owners = [8, 8].map(|len| Buffer::Target(TargetBuffer::zeroed(len).unwrap()));
        let joined = owners[0].loan().join(&owners[1].loan()).unwrap().slice(0, 12);
        assert_eq!(joined.payload().len(), 12);
        owners[1] = Buffer::default();
        joined.payload();
    }

    #[test]
    fn a_tied_value_goes_with_its_tie_or_with_any_owner() {
        let mut owners = [8, 8].map(|len| Buffer::Target(TargetBuffer::zeroed(len).unwrap()));
        let (joined, value) = (owners[0].loan().join(&owners[1].loan()).unwrap(), Arc::new(()));
        let _kept = joined.tie(Box::new(value.clone()));
        (0..20).for_each(|_| drop(joined.tie(Box::new(value.clone()))));
        assert_eq!(Arc::strong_count(&value), 2);
        owners[1] = Buffer::default();
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[test]
    fn no_loan_of_a_source_can_be_written() {
        let mut source = Buffer::Source(TargetBuffer::zeroed(8).unwrap().copy().unwrap());
        let (loan, writable) = (source.loan(), Buffer::Target(TargetBuffer::zeroed(8).unwrap()).into_loan());
        assert!(writable.join(&loan).unwrap().target().is_none() && loan.join(&writable).unwrap().target().is_none());
        assert_eq!(loan.copy_across(0, 0, Direction::Pull, &RmaIovs::NONE), Err(Errno::EFAULT));
    }
}
