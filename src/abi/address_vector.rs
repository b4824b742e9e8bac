//! `fi_ops_av`.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::Arc,
};

use super::{
    address, address_set,
    arguments::{self, array, required, required_mut},
    domain::DomainObject,
    guard::guard,
    object::{self, Object, table, unsupported},
    string,
};
use crate::{
    base::{Address, Error, Flags, Format, Result, refuse, refuse_if},
    domain::{AddressOptions, AddressVector, Domain, NO_ADDRESS, Named},
    info,
    os::host,
    sys::{self, compat::fi_ops_av, fi_addr_t, fi_av_attr, fid_av, fid_domain},
};

/// The rest of an `fi_addr_t` is the index.
const MOST_CONTEXT_BITS: c_int = 32;

pub struct AddressesObject {
    pub addresses: Arc<AddressVector>,
    pub domain: Arc<Domain>,
    format: Format,
}

impl Object for AddressesObject {
    type Fid = fid_av;
    const CLASS: u32 = sys::FI_CLASS_AV;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.addresses) > 1).then_some("its sets, and the endpoints that are bound to it,")
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set: address_set::open,
    insert_auth_key: unsupported().unwrap(),
    lookup_auth_key: unsupported().unwrap(),
    set_user_id,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open domain; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let (domain, attr) =
            (object::get::<DomainObject>(domain), required_mut(attr, "the address vector's attributes")?);
        let flags = arguments::flags(attr.flags, Flags::SYMMETRIC | Flags::READ | Flags::AV_USER_ID, "fi_av_open")?;
        let (name, read_only) = (string(attr.name), flags.contains(Flags::READ));
        refuse_if!(read_only && name.is_none(), FI_EINVAL, "only a named address vector can be opened with FI_READ");
        refuse_if!(
            !(0..=MOST_CONTEXT_BITS).contains(&attr.rx_ctx_bits),
            FI_EINVAL,
            "rx_ctx_bits is {}, and the limit is {MOST_CONTEXT_BITS}",
            attr.rx_ctx_bits
        );
        match attr.type_ {
            sys::FI_AV_UNSPEC => attr.type_ = sys::FI_AV_TABLE,
            sys::FI_AV_MAP | sys::FI_AV_TABLE => {}
            other => return Err(refuse!(FI_EINVAL, "{other} is not a type of address vector")),
        }
        let directory = domain.domain.settings.socket_dir.as_deref();
        let named = name.map(|name| Named::open(directory, &name, read_only)).transpose()?;
        if let Some(named) = named.as_ref().filter(|_| attr.map_addr.is_null()) {
            attr.map_addr = named.map_address() as *mut c_void;
        }
        let only_user_ids = flags.contains(Flags::AV_USER_ID);
        let options = AddressOptions { context_bits: attr.rx_ctx_bits as u32, only_user_ids, named };
        let addresses = Arc::new(AddressVector::with(host::place(directory), options));
        let fid = fid_av { ops: table(&OPS).cast(), ..fid_av::default() };
        object::open(out, context, || {
            Ok((fid, AddressesObject { addresses, domain: domain.domain.clone(), format: domain.info.format }))
        })
    })
}

impl AddressesObject {
    /// Gives the number of addresses that went in. With `FI_SYNC_ERR`, `context` gets each one's error.
    ///
    /// # Safety
    /// `out`, and `context` with that flag, are null or have room for all the addresses.
    unsafe fn insert_all(
        &self,
        addresses: impl Iterator<Item = Result<Address>>,
        out: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<c_int> {
        // A peer that is said to be behind a firewall is dialled all the same, which the manual allows.
        let allowed = Flags::MORE | Flags::SYNC_ERR | Flags::AV_USER_ID | Flags::FIREWALL_ADDR;
        let flags = arguments::flags(flags, allowed, "fi_av_insert")?;
        self.addresses.check_writable()?;
        let has_ids = flags.contains(Flags::AV_USER_ID);
        refuse_if!(
            has_ids && self.addresses.options.only_user_ids,
            FI_EINVAL,
            "an address vector that was opened with FI_AV_USER_ID needs fi_av_set_user_id"
        );
        if has_ids && out.is_null() {
            return Err(refuse!(FI_EINVAL, "with FI_AV_USER_ID the array of results has to hold the user ids"));
        }
        let errors = flags.contains(Flags::SYNC_ERR).then_some(context.cast::<c_int>());
        if errors.is_some_and(<*mut _>::is_null) {
            return Err(refuse!(FI_EINVAL, "with FI_SYNC_ERR the context has to be an array for the errors"));
        }
        let mut inserted = 0;
        for (index, address) in addresses.enumerate() {
            let outcome = address.and_then(|address| {
                self.domain.check_reach(self.addresses.here, &address)?;
                // SAFETY: `out` is not null, and holds a user id for each address.
                self.addresses.insert(address, has_ids.then(|| unsafe { out.add(index).read() }))
            });
            inserted += c_int::from(outcome.is_ok());
            // SAFETY: each array that is not null has room for all the addresses.
            unsafe {
                if !out.is_null() {
                    out.add(index).write(outcome.unwrap_or(NO_ADDRESS));
                }
                errors.into_iter().for_each(|errors| errors.add(index).write(outcome.err().map_or(0, |error| error.0)));
            }
        }
        Ok(inserted)
    }
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    mut next: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only the table of an open vector leads here: `count` addresses follow each other.
    guard(|| unsafe {
        let object = object::get::<AddressesObject>(av);
        array(next.cast::<u8>(), count.min(1), "the array of addresses")?;
        let addresses = (0..count).map(|_| {
            let this = next;
            next = next.byte_add(address::length(object.format, this));
            address::read(object.format, this, &object.domain.settings).map(|(address, _)| address)
        });
        object.insert_all(addresses, out, flags, context)
    })
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: one node and one service are a range of one, as `fi_av_insertsym` takes it.
    unsafe { insertsym(av, node, 1, service, 1, out, flags, context) }
}

unsafe extern "C" fn insertsym(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only the table of an open vector leads here; the names are null or strings, and `out` has room.
    guard(|| unsafe {
        let (object, node, service) = (object::get::<AddressesObject>(av), string(node), string(service));
        refuse_if!(node.is_none() && service.is_none(), FI_EINVAL, "an address needs a node or a service");
        let nth = |first: Option<&str>, step| first.map(|first| info::address::successor(first, step)).transpose();
        let resolve = |(node_step, service_step)| {
            let (node, service) = (nth(node.as_deref(), node_step)?, nth(service.as_deref(), service_step)?);
            info::resolve(node.as_deref(), service.as_deref(), &object.domain.settings)
        };
        let steps = (0..nodes).flat_map(|node| (0..services).map(move |service| (node, service)));
        object.insert_all(steps.map(resolve), out, flags, context)
    })
}

unsafe extern "C" fn remove(av: *mut fid_av, indices: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: only the table of an open vector leads here, and there are `count` indices.
    guard(|| unsafe {
        arguments::flags(flags, Flags::empty(), "fi_av_remove")?;
        let indices = array(indices, count, "the array of addresses")?;
        object::get::<AddressesObject>(av).addresses.remove(indices).map(|()| 0)
    })
}

unsafe extern "C" fn set_user_id(av: *mut fid_av, index: fi_addr_t, id: fi_addr_t, flags: u64) -> c_int {
    guard(|| {
        arguments::flags(flags, Flags::empty(), "fi_av_set_user_id")?;
        // SAFETY: only the table of an open vector leads here.
        let addresses = &unsafe { object::get::<AddressesObject>(av) }.addresses;
        refuse_if!(
            !addresses.options.only_user_ids,
            FI_EINVAL,
            "fi_av_set_user_id needs an address vector that was opened with FI_AV_USER_ID"
        );
        addresses.set_user_id(index, id).map(|()| 0)
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only the table of an open vector leads here, and `to` has room for `*len` bytes.
    guard(|| unsafe {
        let object = object::get::<AddressesObject>(av);
        let bytes =
            address::encode(object.format, &object.addresses.get(index)?.address, object.domain.settings.profile);
        // Unlike fi_getname, this call truncates without an error.
        match address::copy_out(&bytes, to, len) {
            Ok(()) | Err(Error::FI_ETOOSMALL) => Ok(0),
            Err(error) => Err(error),
        }
    })
}

unsafe extern "C" fn straddr(av: *mut fid_av, raw: *const c_void, to: *mut c_char, len: *mut usize) -> *const c_char {
    // SAFETY: only the table of an open vector leads here; `raw` is null or in its format, and `to` has `*len` bytes.
    let status: c_int = guard(|| unsafe {
        let (object, _) = (object::get::<AddressesObject>(av), required(len, "the length")?);
        let (format, settings) = (object.format, &object.domain.settings);
        let read = address::read(format, raw, settings);
        let text =
            read.map_or("(not an address)".into(), |(address, _)| address::text(format, &address, settings.profile));
        address::copy_text_out(&text, to, len).map(|()| 0)
    });
    if status == 0 || status == -Error::FI_ETOOSMALL.0 { to } else { std::ptr::null() }
}
