//! Contiguous bytes that another process or thread may change at any time, so never a slice.

use std::{marker::PhantomData, ptr};

/// Bytes to copy from.
#[derive(Clone, Copy)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Bytes to copy to.
pub struct ViewMut<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

/// glibc copies this much with vector instructions, and more with `rep movsb`. That starts slowly on lines which another
/// core holds: on an EPYC it costs a stream of 4 KiB a third of its speed. It pays off past `LONGEST_IN_PIECES`.
const PIECE: usize = 2048;
const LONGEST_IN_PIECES: usize = 4096;

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    let piece = if len <= LONGEST_IN_PIECES && from.addr().abs_diff(to.addr()) >= len { PIECE } else { len };
    for start in (0..len).step_by(piece) {
        // SAFETY: each piece lies within the bytes, and there are several only if those do not overlap.
        unsafe { ptr::copy(from.add(start), to.add(start), piece.min(len - start)) };
    }
}

/// Short copies stay inline, where a call to `memmove` would cost more than the copy.
///
/// # Safety
/// `from` may be read and `to` written for `len` bytes. They may overlap.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies between one and two `T`s as a first and a last one.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: `len` is at least one `T`, so both lie within the bytes.
        unsafe {
            let (head, tail) = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
            to.cast::<T>().write_unaligned(head);
            to.add(last).cast::<T>().write_unaligned(tail);
        }
    }
    type Raw<T> = std::mem::MaybeUninit<T>;
    // SAFETY: each arm has the length that its copy needs.
    unsafe {
        if len > View::SHORT {
            if len > PIECE { copy_long(from, to, len) } else { ptr::copy(from, to, len) }
        } else if len >= 8 {
            if len > 16 { ends::<Raw<u128>>(from, to, len) } else { ends::<Raw<u64>>(from, to, len) }
        } else if len >= 4 {
            ends::<Raw<u32>>(from, to, len);
        } else if len >= 2 {
            ends::<Raw<u16>>(from, to, len);
        } else if len == 1 {
            ends::<Raw<u8>>(from, to, len);
        }
    }
}

impl<'a> View<'a> {
    /// Copies up to this long make no call.
    pub const SHORT: usize = 32;

    /// # Safety
    /// The bytes stay readable for `'a`.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn start(self) -> *const u8 {
        self.start
    }

    /// The part that starts `offset` bytes in and is at most `len` long.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), memory: PhantomData }
    }

    /// Copies as much as fits, and says how much.
    #[inline(always)]
    pub fn copy_to(self, to: ViewMut) -> usize {
        let len = self.len.min(to.len);
        // SAFETY: both views cover `len` bytes.
        unsafe { copy(self.start, to.start, len) };
        len
    }

    /// As [`Self::copy_to`], but past the cache where the processor can do that and `to` is aligned.
    pub fn stream_to(self, mut to: ViewMut) {
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if to.start.addr().is_multiple_of(64) {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            done = self.len.min(to.len) / 64 * 64;
            // SAFETY: both views cover `done` bytes, `to` is aligned, and the fence orders the stores like any others.
            unsafe {
                let (from, to) = (self.start.cast::<__m128i>(), to.start.cast::<__m128i>());
                (0..done / 16).for_each(|index| _mm_stream_si128(to.add(index), _mm_loadu_si128(from.add(index))));
                _mm_sfence();
            }
        }
        self.slice(done, usize::MAX).copy_to(to.skip(done));
    }

    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the vector has room for the view's bytes, and they are written before they are counted.
        unsafe {
            copy(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// The words that start `offset` bytes in, if they are all there.
    #[inline]
    pub fn words_at<const N: usize>(self, offset: usize) -> Option<[u64; N]> {
        let part = self.slice(offset, 8 * N);
        // SAFETY: the part covers all the words.
        (part.len == 8 * N).then(|| unsafe { part.start.cast::<[u64; N]>().read_unaligned() })
    }

    /// Copies the view into the start of `words`, or gives `None` if it is not whole words that fit.
    #[inline]
    pub fn read_words(self, words: &mut [u64]) -> Option<&[u64]> {
        let words = words.get_mut(..self.len / 8).filter(|_| self.len.is_multiple_of(8))?;
        for (index, word) in words.iter_mut().enumerate() {
            // SAFETY: the view covers all the words.
            *word = unsafe { self.start.cast::<u64>().add(index).read_unaligned() };
        }
        Some(words)
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'a> From<&'a [u64]> for View<'a> {
    #[inline]
    fn from(words: &'a [u64]) -> Self {
        Self { start: words.as_ptr().cast(), len: size_of_val(words), memory: PhantomData }
    }
}

impl ViewMut<'_> {
    /// Whether [`View::stream_to`] differs from a plain copy.
    pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

    /// # Safety
    /// The bytes stay writable for the view's lifetime, with no Rust reference to them alive.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn as_view(&self) -> View<'_> {
        View { start: self.start, len: self.len, memory: PhantomData }
    }

    /// All but the first `offset` bytes.
    #[inline]
    pub fn skip(&mut self, offset: usize) -> ViewMut<'_> {
        let offset = offset.min(self.len);
        ViewMut { start: self.start.wrapping_add(offset), len: self.len - offset, memory: PhantomData }
    }

    /// Adds atomically and gives the earlier value, if the view is one aligned word.
    #[inline(always)]
    pub fn fetch_add(self, operand: u64) -> Option<u64> {
        use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
        // SAFETY: the view is an aligned word that may be written.
        let add = || unsafe { AtomicU64::from_ptr(self.start.cast()) }.fetch_add(operand, SeqCst);
        (self.len == 8 && self.start.addr().is_multiple_of(8)).then(add)
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}
