//! Copies what an `fi_info` of the caller's points to.
#![allow(unsafe_code)]

use super::Request;
use crate::{
    abi::*,
    c::{array, text},
    error::{NO_MATCH, Result, ensure},
    name::Name,
    provider::is_our_name,
};

/// An argument's `fi_info`. It has no constructor.
#[repr(transparent)]
pub(crate) struct Info(fi_info);

impl Info {
    /// `FI_ENODATA` if it names another provider's fabric, domain or addresses.
    pub(super) fn copy(&self) -> Result<Request> {
        let info = self.0;
        let name = |bytes: *mut u8, len| {
            if bytes.is_null() {
                return Ok(None);
            }
            // SAFETY: an info's address is as long as the member beside it says.
            let bytes = unsafe { array(bytes, len) }?;
            Name::from_bytes(bytes).map(Some).or(Err(NO_MATCH))
        };
        // SAFETY: each is null or whole, and no release's structures are shorter than ours.
        let (tx, rx, ep, domain, fabric) = unsafe {
            (
                or_zeros(info.tx_attr.as_ref()),
                or_zeros(info.rx_attr.as_ref()),
                or_zeros(info.ep_attr.as_ref()),
                or_zeros(info.domain_attr.as_ref()),
                or_zeros(info.fabric_attr.as_ref()),
            )
        };
        // SAFETY: the names in attributes are null or strings.
        let names = unsafe { [text(fabric.name), text(domain.name)] };
        ensure(names.into_iter().all(is_our_name), NO_MATCH)?;
        Ok(Request {
            source: name(info.src_addr, info.src_addrlen)?,
            destination: name(info.dest_addr, info.dest_addrlen)?,
            info,
            tx,
            rx,
            ep,
            domain,
            fabric,
        })
    }
}
