//! `fi_ops_mr`, and regions as objects.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments::{self, required, required_mut},
    counter::CounterObject,
    domain::DomainObject,
    guard::guard,
    object::{self, Foreign, Object},
};
use crate::{
    base::{Error, Flags, Result, limits::MESSAGE_SIZE, refuse, refuse_if},
    domain::{Domain, Region},
    mem::{Buffer, Iovs, SourceBuffer, TargetBuffer},
    sys::{self, compat, fi_mr_attr, fi_mr_map_raw, fi_mr_raw_attr, fi_ops_mr, fid, fid_mr, iovec},
};

/// Hints that change nothing here. `ofi_rxm` sets bit 60.
const FLAGS: Flags = Flags::RMA_EVENT.union(Flags::from_bits_retain(1 << 60));

pub struct RegionObject {
    pub region: Arc<Region>,
    /// Each of its sub-regions holds a clone as its `_base`.
    sub_regions: Arc<()>,
    _base: Option<Arc<()>>,
    domain: Arc<Domain>,
}

impl Drop for RegionObject {
    fn drop(&mut self) {
        self.domain.close_region(&self.region);
    }
}

impl Object for RegionObject {
    type Fid = fid_mr;
    const CLASS: u32 = sys::FI_CLASS_MR;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.sub_regions) > 1).then_some("the regions that have it as their base_mr")
    }

    /// The memory has to be closed to the peers that the child may yet have, and that waits for no lock.
    fn can_drop_inherited(&self) -> bool {
        !self.region.is_pinned()
    }

    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        match other.get::<CounterObject>() {
            Some(_) if self.region.is_pinned() => {
                Err(refuse!(FI_ENOSYS, "a device does not report accesses to a region; use FI_EP_RDM"))
            }
            Some(CounterObject(counter, ..)) if Arc::ptr_eq(&counter.domain, &self.domain) => {
                arguments::flags(flags.bits(), Flags::REMOTE_WRITE, "fi_mr_bind")?;
                self.domain.follow(&counter.progress_set);
                self.domain.regions.bind(&self.region, counter.clone())
            }
            // A region serves all the endpoints of its domain already.
            None if other.is_endpoint() => Ok(()),
            _ => Err(refuse!(FI_EINVAL, "a region can only be bound to a counter or an endpoint of its domain")),
        }
    }

    unsafe fn control(&self, _: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        match command {
            sys::FI_REFRESH if self.region.is_pinned() => {
                Err(refuse!(FI_ENOSYS, "a device keeps a region's first pages; register the memory again"))
            }
            sys::FI_ENABLE | sys::FI_REFRESH => Ok(()),
            // SAFETY: this command's argument, and each pointer in it, is null or valid.
            sys::FI_GET_RAW_MR => unsafe {
                let attr = required(argument.cast::<fi_mr_raw_attr>(), "fi_mr_raw_attr's argument")?;
                *required_mut(attr.base_addr, "the place for the base address")? = self.region.base();
                super::address::copy_out(&self.region.key().to_le_bytes(), attr.raw_key.cast(), attr.key_size)
            },
            _ => Err(Error::FI_ENOSYS),
        }
    }
}

/// `FI_MAP_RAW_MR`. A raw key is the key's eight bytes.
///
/// # Safety
/// `map` is null or valid, with a raw key of `key_size` bytes.
pub unsafe fn map_key(map: *const fi_mr_map_raw) -> Result {
    // SAFETY: `map`, and each pointer in it, is null or valid.
    unsafe {
        let map = required(map, "fi_mr_map_raw's argument")?;
        let raw = arguments::array(map.raw_key, map.key_size, "the raw key")?;
        let raw = raw.try_into().map_err(|_| refuse!(FI_EINVAL, "a raw key has 8 bytes, not {}", map.key_size))?;
        required_mut(map.key, "the place for the key").map(|key| *key = u64::from_le_bytes(raw))
    }
}

pub static OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg: Some(reg), regv: Some(regv), regattr: Some(regattr) };

/// The arguments that all forms of registration have, apart from the memory.
struct Registration {
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    context: *mut c_void,
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let iov = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the one vector outlives the call, and the rest is as `fi_mr_regv` takes it.
    unsafe { regv(domain, &iov, 1, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    iov: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open domain, with `count` vectors that are lent until the region's close.
    guard(|| unsafe { open(domain, (iov, count), &Registration { access, offset, key, flags, context }, None, out) })
}

/// # Safety
/// `domain` is open, `out` is null or writable, and `iov` has `count` vectors. Their memory is lent until the region is
/// closed.
unsafe fn open(
    domain: *mut fid,
    (iov, count): (*const iovec, usize),
    &Registration { access, offset, key, flags, context }: &Registration,
    parent: Option<&RegionObject>,
    out: *mut *mut fid_mr,
) -> Result<c_int> {
    arguments::flags(flags, FLAGS, "fi_mr_reg")?;
    // SAFETY: `domain` is open, `iov` has `count` vectors of lent memory, and `out` is null or writable.
    unsafe {
        let iovs = match arguments::array(iov, count, "the array of vectors")? {
            [] => Iovs::default(),
            // With virtual addresses, a region may start at zero and cover all memory.
            [one] => Iovs::one(one.iov_base as usize, one.iov_len.min(usize::MAX - one.iov_base as usize)),
            _ => return Err(refuse!(FI_EINVAL, "a region has {count} vectors, and mr_iov_limit is 1")),
        };
        let is_target = access & (Flags::REMOTE_WRITE | Flags::RECV | Flags::READ).bits() != 0;
        let buffer =
            if is_target { Buffer::Target(TargetBuffer::new(iovs)) } else { Buffer::Source(SourceBuffer::new(iovs)) };
        let DomainObject { domain, info, .. } = object::get(domain);
        let is_null = buffer.address() == 0 && (1..MESSAGE_SIZE).contains(&buffer.len());
        refuse_if!(is_null, FI_EINVAL, "the region's buffer is a null pointer");
        object::open(out, context, || {
            refuse_if!(offset != 0, FI_EINVAL, "a region's offset is reserved, and has to be 0");
            let fits =
                parent.is_none_or(|parent| Arc::ptr_eq(&parent.domain, domain) && parent.region.contains(&buffer));
            refuse_if!(!fits, FI_EINVAL, "a region has to lie within its base_mr, in the same domain");
            let base = if info.domain.mr_mode.has_virtual_addresses() { buffer.address() as u64 } else { 0 };
            let key = (!info.domain.mr_mode.has_provider_keys()).then_some(key);
            let region = domain.regions.add(
                buffer,
                base,
                (Flags::from_bits_retain(access) - Flags::RMA_EVENT)
                    | (Flags::from_bits_retain(flags) & Flags::RMA_EVENT),
                key,
            )?;
            let mem_desc = std::ptr::without_provenance_mut(region.descriptor.0);
            let fid = fid_mr { mem_desc, key: region.key(), ..fid_mr::default() };
            let (sub_regions, _base) = (Arc::default(), parent.map(|parent| parent.sub_regions.clone()));
            Ok((fid, RegionObject { region, sub_regions, _base, domain: domain.clone() }))
        })
    }
}

/// `iface` and `device` mean nothing without `FI_HMEM`, which no domain has.
unsafe extern "C" fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
    // SAFETY: this is called on an open domain, with null or valid attributes. The structure has grown, so only the
    // fields that the application has are read.
    guard(|| unsafe {
        let iov = *required(compat::mr_iov(attr), "the region's attributes")?;
        let version = object::get::<DomainObject>(domain).fabric.api_version;
        refuse_if!(
            version >= compat::version(1, 5) && (*attr).auth_key_size != 0,
            FI_EINVAL,
            "the region has an auth_key_size, and authorization keys are not supported"
        );
        let base = compat::BASE_MR.of(attr, version).map(|field| *field).filter(|base| !base.is_null());
        let parent = base.map(|base| object::checked(base, "base_mr is not a region of this provider"));
        let (access, offset, key, context) = ((*attr).access, (*attr).offset, (*attr).requested_key, (*attr).context);
        let asked = Registration { access, offset, key, flags, context };
        open(domain, (iov, (*attr).iov_count), &asked, parent.transpose()?, out)
    })
}
