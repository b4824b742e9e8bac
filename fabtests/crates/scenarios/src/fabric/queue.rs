//! Completion queues, counters and event queues.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::{ANYONE, Address, Domain, Errno, Fid, Result, check, status, sys};

/// An entry of any format. What the format lacks is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub context: u64,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: Address,
    pub error: Option<Errno>,
    /// `olen`: the bytes that did not fit.
    pub excess: usize,
}

pub struct Queue {
    pub object: Fid<sys::fid_cq>,
    /// Each format is a longer prefix of the same six words.
    words: usize,
    _domain: Arc<Domain>,
}

const BATCH: usize = 8;
const UNWRITTEN: u64 = 0xEEEE_EEEE_EEEE_EEEE;

impl Queue {
    pub fn open(
        domain: &Arc<Domain>,
        format: sys::fi_cq_format,
        wait_obj: sys::fi_wait_obj,
        size: usize,
    ) -> Result<Self> {
        Self::open_with(domain, sys::fi_cq_attr { size, format, wait_obj, ..Default::default() })
    }

    pub fn open_with(domain: &Arc<Domain>, mut attributes: sys::fi_cq_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_cq_open(domain.object.raw(), &mut attributes, out, null_mut()) })?;
        let words = match attributes.format {
            sys::fi_cq_format_FI_CQ_FORMAT_MSG => 3,
            sys::fi_cq_format_FI_CQ_FORMAT_DATA => 5,
            sys::fi_cq_format_FI_CQ_FORMAT_TAGGED => 6,
            _ => 1,
        };
        Ok(Self { object, words, _domain: domain.clone() })
    }

    fn collect(&self, call: impl FnOnce(*mut libc::c_void, *mut Address) -> isize) -> Result<Vec<Entry>> {
        let (mut words, mut sources) = ([UNWRITTEN; 6 * BATCH + 1], [ANYONE; BATCH]);
        let count = check(call(words.as_mut_ptr().cast(), sources.as_mut_ptr()))?;
        assert!((1..=BATCH).contains(&count), "{count} entries in a read of {BATCH}");
        assert_eq!(words[self.words * BATCH], UNWRITTEN, "a write past the caller's array");
        let entry = |(words, source): (&[u64], Address)| {
            let [context, flags, len, buffer, data, tag] = std::array::from_fn(|i| words.get(i).copied().unwrap_or(0));
            Entry { context, flags, len: len as usize, buffer: buffer as usize, data, tag, source, ..Entry::default() }
        };
        Ok(words.chunks(self.words).zip(sources).take(count).map(entry).collect())
    }

    pub fn read(&self) -> Result<Vec<Entry>> {
        // SAFETY: `collect` gives room for a batch.
        self.collect(|to, sources| unsafe { sys::fi_cq_readfrom(self.object.raw(), to, BATCH, sources) })
    }

    /// Blocks for at most `timeout` milliseconds, or for ever if that is negative.
    pub fn read_blocking(&self, timeout: i32) -> Result<Vec<Entry>> {
        // SAFETY: as above.
        self.collect(|to, sources| unsafe {
            sys::fi_cq_sreadfrom(self.object.raw(), to, BATCH, sources, null(), timeout)
        })
    }

    pub fn read_error(&self) -> Result<Entry> {
        let mut raw = sys::fi_cq_err_entry::default();
        // SAFETY: the entry is of the version that was asked for.
        assert_eq!(check(unsafe { sys::fi_cq_readerr(self.object.raw(), &mut raw, 0) })?, 1);
        assert!(raw.err > 0, "an error entry holds a positive number, not {}", raw.err);
        // SAFETY: the numbers are the entry's own, and without a buffer the provider returns a string of its own.
        let description =
            unsafe { sys::fi_cq_strerror(self.object.raw(), raw.prov_errno, raw.err_data, null_mut(), 0) };
        assert!(!description.is_null(), "fi_cq_strerror has no text for {}", raw.err);
        Ok(Entry {
            context: raw.op_context as u64,
            flags: raw.flags,
            len: raw.len,
            buffer: raw.buf as usize,
            data: raw.data,
            tag: raw.tag,
            source: raw.src_addr,
            error: Some(Errno(raw.err)),
            excess: raw.olen,
        })
    }

    pub fn signal(&self) -> Result<()> {
        // SAFETY: the queue is open.
        status(unsafe { sys::fi_cq_signal(self.object.raw()) })
    }
}

pub struct Counter {
    pub object: Fid<sys::fid_cntr>,
    _domain: Arc<Domain>,
}

macro_rules! updates {
    ($($name:ident $call:ident)*) => {$(
        pub fn $name(&self, value: u64) {
            // SAFETY: the counter is open.
            status(unsafe { sys::$call(self.object.raw(), value) }).expect(stringify!($call));
        }
    )*};
}

impl Counter {
    updates!(add fi_cntr_add set fi_cntr_set add_errors fi_cntr_adderr set_errors fi_cntr_seterr);

    pub fn open(domain: &Arc<Domain>, wait_obj: sys::fi_wait_obj) -> Result<Self> {
        let mut attributes = sys::fi_cntr_attr { wait_obj, ..Default::default() };
        // SAFETY: the domain is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_cntr_open(domain.object.raw(), &mut attributes, out, null_mut()) })?;
        Ok(Self { object, _domain: domain.clone() })
    }

    pub fn value(&self) -> u64 {
        // SAFETY: the counter is open.
        unsafe { sys::fi_cntr_read(self.object.raw()) }
    }

    pub fn errors(&self) -> u64 {
        // SAFETY: the counter is open.
        unsafe { sys::fi_cntr_readerr(self.object.raw()) }
    }

    pub fn wait(&self, threshold: u64, timeout: i32) -> Result<()> {
        // SAFETY: the counter is open.
        status(unsafe { sys::fi_cntr_wait(self.object.raw(), threshold, timeout) })
    }
}

pub struct EventQueue {
    pub object: Fid<sys::fid_eq>,
    _domain: Arc<Domain>,
}

impl EventQueue {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        let wait_obj = sys::fi_wait_obj_FI_WAIT_UNSPEC;
        let mut attributes = sys::fi_eq_attr { size: 32, flags: super::FI_WRITE, wait_obj, ..Default::default() };
        // SAFETY: the fabric is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_eq_open(domain.fabric.raw(), &mut attributes, out, null_mut()) })?;
        Ok(Self { object, _domain: domain.clone() })
    }

    pub fn notify(&self, data: u64) -> Result<()> {
        let entry = sys::fi_eq_entry { data, ..Default::default() };
        let (from, len) = ((&raw const entry).cast(), size_of_val(&entry));
        // SAFETY: the entry has that length.
        assert_eq!(check(unsafe { sys::fi_eq_write(self.object.raw(), sys::FI_NOTIFY, from, len, 0) })?, len);
        Ok(())
    }

    /// The data of the next notification.
    pub fn read(&self, timeout: i32, flags: u64) -> Result<u64> {
        let (mut entry, mut event) = (sys::fi_eq_entry::default(), u32::MAX);
        let (to, len) = ((&raw mut entry).cast(), size_of_val(&entry));
        // SAFETY: the entry has that length.
        let count = check(unsafe { sys::fi_eq_sread(self.object.raw(), &mut event, to, len, timeout, flags) })?;
        assert_eq!((count, event), (len, sys::FI_NOTIFY));
        Ok(entry.data)
    }
}
