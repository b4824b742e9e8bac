//! Sends a tagged message through Weft with OFIWG's bindings. To stay short, the endpoint is its own peer.
//!
//! It needs libfabric 2.x, and `ofi-libfabric-sys = "0.2"` in `Cargo.toml`.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use ofi_libfabric_sys::bindgen::*;

const TAG: u64 = 42;
const AGAIN: isize = -(FI_EAGAIN as isize);

#[track_caller]
fn check(status: isize) -> isize {
    // SAFETY: every error number has a static string.
    assert!(status >= 0 || status == AGAIN, "{:?}", unsafe { CStr::from_ptr(fi_strerror(-status as i32)) });
    status
}

fn main() {
    let (mut info, mut fabric, mut domain) = (null_mut(), null_mut(), null_mut());
    let (mut cq, mut av, mut ep, none) = (null_mut(), null_mut(), null_mut(), null_mut());
    let mut cq_attr = fi_cq_attr { format: fi_cq_format_FI_CQ_FORMAT_TAGGED, ..Default::default() };
    let (mut name, mut name_length, mut peer) = ([0_u8; 64], 64, 0);
    let (text, mut room, mut entry) = ("hello, Weft", [0_u8; 64], fi_cq_tagged_entry::default());

    // SAFETY: each object is opened before it is used, and the buffers outlive the operations.
    unsafe {
        let hints = fi_allocinfo();
        (*hints).caps = FI_TAGGED.into();
        (*(*hints).ep_attr).type_ = fi_ep_type_FI_EP_RDM;
        (*(*hints).fabric_attr).prov_name = c"weft".to_owned().into_raw();
        check(fi_getinfo(fi_version(), null(), null(), 0, hints, &mut info) as _);
        check(fi_fabric((*info).fabric_attr, &mut fabric, none) as _);
        check(fi_domain(fabric, info, &mut domain, none) as _);
        check(fi_cq_open(domain, &mut cq_attr, &mut cq, none) as _);
        check(fi_av_open(domain, &mut fi_av_attr::default(), &mut av, none) as _);
        check(fi_endpoint(domain, info, &mut ep, none) as _);
        check(fi_ep_bind(ep, cq.cast(), (FI_TRANSMIT | FI_RECV).into()) as _);
        check(fi_ep_bind(ep, av.cast(), 0) as _);
        check(fi_enable(ep) as _);
        check(fi_getname(ep.cast(), name.as_mut_ptr().cast(), &mut name_length) as _);
        check(fi_av_insert(av, name.as_ptr().cast(), 1, &mut peer, 0, none) as _);

        check(fi_trecv(ep, room.as_mut_ptr().cast(), room.len(), none, peer, TAG, 0, none));
        while check(fi_tinject(ep, text.as_ptr().cast(), text.len(), peer, TAG)) == AGAIN {
            check(fi_cq_read(cq, none, 0));
        }
        while check(fi_cq_read(cq, (&raw mut entry).cast(), 1)) != 1 {}
        println!("tag {}: {}", entry.tag, String::from_utf8_lossy(&room[..entry.len]));

        for object in [ep.cast(), av.cast(), cq.cast(), domain.cast(), fabric.cast()] {
            check(fi_close(object) as _);
        }
        fi_freeinfo(info);
        fi_freeinfo(hints);
    }
}
