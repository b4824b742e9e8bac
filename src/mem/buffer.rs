//! The application's buffers, lent to Weft until their operation ends.

use nix::errno::Errno;

use super::{View, ViewMut};
use crate::{
    base::{
        RmaIovs,
        limits::{MESSAGE_SIZE, VECTORS},
    },
    os::cma::{self, Direction},
};

/// An address and a length in this process. It gives no access by itself.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Iov {
    pub address: usize,
    pub len: usize,
}

/// Up to [`VECTORS`] spans of lent memory, read or written as one run of bytes.
///
/// The loan has no Rust lifetime: it ends with the operation, or the region, that it was made for. Whoever
/// ends that drops every copy first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    len: usize,
    /// Spans past the last used one are empty.
    spans: [Iov; VECTORS],
}

impl Buffer {
    /// # Safety
    /// The memory stays valid, and writable if the operation fills it, until the loan ends.
    #[inline]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        let mut spans = [Iov::default(); VECTORS];
        spans[0] = Iov { address, len };
        Self { len, spans }
    }

    /// Gives `None` for too many spans, or more than [`MESSAGE_SIZE`] bytes.
    ///
    /// # Safety
    /// As for [`Self::new`].
    #[inline]
    pub unsafe fn gather(spans: impl IntoIterator<Item = Iov>) -> Option<Self> {
        let mut buffer = Self::default();
        for (index, span) in spans.into_iter().filter(|span| span.len > 0).enumerate() {
            *buffer.spans.get_mut(index)? = span;
            buffer.len = buffer.len.checked_add(span.len).filter(|&len| len <= MESSAGE_SIZE)?;
        }
        Some(buffer)
    }

    /// This buffer followed by another, or `None` past the limits.
    #[inline]
    pub fn join(&self, other: &Self) -> Option<Self> {
        // SAFETY: every span comes from a buffer.
        unsafe { Self::gather(self.iovs().chain(other.iovs())) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.spans[0].address
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.spans[0].len == self.len
    }

    /// The first span, to write to.
    #[inline(always)]
    pub fn first_iov(&self) -> ViewMut<'_> {
        // SAFETY: the span is lent.
        unsafe { ViewMut::new(self.address() as *mut u8, self.spans[0].len) }
    }

    /// The spans that are not empty.
    #[inline]
    pub fn iovs(&self) -> impl Iterator<Item = Iov> + '_ {
        self.spans.iter().copied().filter(|span| span.len > 0)
    }

    /// The part that starts `offset` bytes in and is at most `len` long.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        if !self.is_contiguous() {
            return self.slice_iovs(offset, len);
        }
        let offset = offset.min(self.len);
        // SAFETY: this is part of the first span.
        unsafe { Self::new(self.address().wrapping_add(offset), len.min(self.len - offset)) }
    }

    #[inline(never)]
    fn slice_iovs(&self, mut offset: usize, mut len: usize) -> Self {
        let parts = self.iovs().map(|span| {
            let skip = offset.min(span.len);
            let take = len.min(span.len - skip);
            offset -= skip;
            len -= take;
            Iov { address: span.address + skip, len: take }
        });
        // SAFETY: each is part of one of the spans.
        unsafe { Self::gather(parts) }.unwrap_or_default()
    }

    /// Copies as much of `from` as fits, starting `offset` bytes in.
    #[inline(always)]
    pub fn write(&self, offset: usize, from: View) {
        if self.is_contiguous() {
            // SAFETY: the span is lent.
            from.copy_to(unsafe { ViewMut::new(self.address() as *mut u8, self.len) }.skip(offset));
        } else {
            self.scatter(offset, from);
        }
    }

    #[inline(never)]
    fn scatter(&self, offset: usize, mut from: View) {
        for span in self.slice_iovs(offset, from.len()).iovs() {
            // SAFETY: the span is lent.
            let copied = from.copy_to(unsafe { ViewMut::new(span.address as *mut u8, span.len) });
            from = from.slice(copied, usize::MAX);
        }
    }

    fn views(&self) -> impl Iterator<Item = View<'_>> {
        // SAFETY: the spans are lent.
        self.iovs().map(|span| unsafe { View::new(span.address as *const u8, span.len) })
    }

    /// Copies as much of another buffer as fits.
    pub fn copy_from(&self, from: &Self) {
        from.views().fold(0, |offset, view| {
            self.write(offset, view);
            offset + view.len()
        });
    }

    #[inline]
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        match self.payload() {
            Payload::Whole(view) => view.append_to(bytes),
            Payload::Scattered(_) => self.views().for_each(|view| view.append_to(bytes)),
        }
    }

    #[inline]
    pub fn payload(&self) -> Payload<'_> {
        if self.is_contiguous() {
            // SAFETY: the span is lent.
            Payload::Whole(unsafe { View::new(self.address() as *const u8, self.len) })
        } else {
            Payload::Scattered(self)
        }
    }

    /// Copies the whole buffer from or to `remote` in process `pid`, resuming after short copies.
    pub fn copy_across(&self, pid: i32, direction: Direction, remote: &RmaIovs) -> nix::Result<()> {
        let vector = |address: usize, len: usize| libc::iovec { iov_base: address as *mut _, iov_len: len };
        let mut done = 0;
        while done < self.len {
            let (here, there) = (self.slice(done, usize::MAX), remote.slice(done, self.len - done));
            let local = here.spans.map(|span| vector(span.address, span.len));
            let mut pieces = [vector(0, 0); VECTORS];
            for (slot, piece) in pieces.iter_mut().zip(there.iter()) {
                *slot = vector(piece.address as usize, piece.len as usize);
            }
            // SAFETY: the local spans are lent.
            match unsafe { cma::copy(pid, direction, &local[..here.iovs().count()], &pieces[..there.count()]) } {
                Ok(0) => return Err(Errno::EFAULT),
                Ok(copied) => done += copied,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// A buffer that is never freed, for tests of the layers above.
    #[cfg(test)]
    pub fn leak(bytes: Vec<u8>) -> Self {
        let bytes = bytes.leak();
        // SAFETY: the memory lives for ever, and the reference ends here.
        unsafe { Self::new(bytes.as_mut_ptr() as usize, bytes.len()) }
    }
}

/// The bytes of a record that is being sent.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Whole(View<'a>),
    Scattered(&'a Buffer),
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
            Self::Scattered(buffer) => buffer.len(),
        }
    }

    /// Copies as much as fits.
    #[inline(always)]
    pub fn copy_to(self, to: ViewMut) {
        #[inline(never)]
        fn gather(buffer: &Buffer, mut to: ViewMut) {
            buffer.views().fold(0, |offset, view| offset + view.copy_to(to.skip(offset)));
        }
        match self {
            Self::Whole(view) => drop(view.copy_to(to)),
            Self::Scattered(buffer) => gather(buffer, to),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn spans_act_as_one_run_of_bytes(
            lens in vec(0..70_usize, 0..=VECTORS), offset in 0..200_usize, data in vec(1..=255_u8, 0..200),
        ) {
            let parts = lens.iter().map(|&len| Buffer::leak(vec![0; len]));
            let buffer = parts.fold(Buffer::default(), |all, part| all.join(&part).unwrap());
            let mut model = vec![0; lens.iter().sum()];
            model.iter_mut().skip(offset).zip(&data).for_each(|(byte, new)| *byte = *new);

            buffer.write(offset, data.as_slice().into());
            let mut read = vec![9; model.len()];
            buffer.payload().copy_to(read.as_mut_slice().into());
            prop_assert_eq!(&read, &model);

            let mut part = Vec::new();
            buffer.slice(offset / 2, data.len()).append_to(&mut part);
            prop_assert_eq!(part, model.iter().copied().skip(offset / 2).take(data.len()).collect::<Vec<_>>());
        }
    }
}
