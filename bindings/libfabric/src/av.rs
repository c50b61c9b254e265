//! Address vectors. In both types, an `fi_addr_t` is the lowest index that was free.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::BinaryHeap,
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    ptr,
    rc::Rc,
};

use crate::{
    abi::*,
    c::{self, Out, Text},
    domain::{Domain, DomainHandle},
    error::{Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::{self, or},
    name::Name,
    object::{Class, Handle, guard},
};

#[derive(Default)]
pub(crate) struct AddressVector {
    pub(crate) names: RefCell<Vec<Option<Name>>>,
    free: RefCell<BinaryHeap<Reverse<usize>>>,
}

impl Class for AddressVector {
    type Header = fid_av;
}

type This = Handle<AddressVector>;

impl AddressVector {
    fn insert(&self, domain: &Domain, name: Name) -> Result<u64> {
        let (next, mut free) = (self.names.borrow().len(), self.free.borrow_mut());
        let index = free.peek().map_or(next, |it| it.0);
        (self.names.borrow_mut()).try_reserve(usize::from(index == next))?;
        (domain.endpoints.borrow().iter()).try_for_each(|it| it.reserve_entry(self, index))?;
        free.pop();
        self.set(domain, index, Some(name));
        Ok(index as u64)
    }

    fn lookup(&self, address: u64) -> Result<Name> {
        let names = self.names.borrow();
        names
            .get(address as usize)
            .cloned()
            .flatten()
            .ok_or(INVALID)
    }

    /// Changes an entry, here and in the endpoints that use this vector.
    fn set(&self, domain: &Domain, index: usize, name: Option<Name>) {
        for endpoint in domain.endpoints.borrow().iter() {
            endpoint.on_entry_changed(self, index, name.as_ref());
        }
        let mut names = self.names.borrow_mut();
        match names.get_mut(index) {
            Some(entry) => *entry = name,
            None => names.push(name),
        }
    }
}

impl This {
    /// Inserts those of `names` that are good, and returns how many were.
    fn insert(
        &self,
        names: impl Iterator<Item = Result<Name>>,
        addresses: &mut [MaybeUninit<u64>],
        statuses: &mut [MaybeUninit<c_int>],
    ) -> usize {
        let mut inserted = 0;
        for (index, name) in names.enumerate() {
            let address = name.and_then(|name| self.state.insert(&self.domain, name));
            inserted += usize::from(address.is_ok());
            if let Some(out) = addresses.get_mut(index) {
                out.write(address.unwrap_or(FI_ADDR_NOTAVAIL));
            }
            if let Some(out) = statuses.get_mut(index) {
                out.write(address.err().map_or(0, |Errno(number)| number));
            }
        }
        inserted
    }
}

/// An insertion's array of statuses, which is null unless the flags make its context one.
fn statuses(flags: u64, context: *mut c_int) -> Result<*mut c_int> {
    ensure(flags & !(FI_MORE | FI_SYNC_ERR) == 0, Errno(FI_EBADFLAGS))?;
    match flags & FI_SYNC_ERR {
        0 => Ok(ptr::null_mut()),
        _ => ensure(!context.is_null(), INVALID).map(|()| context),
    }
}

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_av = fi_ops_av {
    insert: insert as Slot,
    insertsvc: insertsvc as Slot,
    remove: remove as Slot,
    lookup: lookup as Slot,
    straddr: straddr as Slot,
    ..fi_ops_av::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    domain: &DomainHandle,
    attr: Option<&mut fi_av_attr>,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    domain.enter(|domain| {
        let attr = attr.ok_or(INVALID)?;
        attr.kind = or(attr.kind, FI_AV_TABLE);
        ensure(matches!(attr.kind, FI_AV_MAP | FI_AV_TABLE), INVALID)?;
        ensure(
            attr.name.is_null() && attr.flags & FI_EVENT == 0,
            NOT_OFFERED,
        )?;
        let fid = fid::new(FI_CLASS_AV, context, &BASE);
        This::open(out, fid_av { fid, ops: &OPS }, domain, Rc::default());
        Ok(())
    })
}

unsafe extern "C" fn insert(
    this: &This,
    names: *const [u8; Name::LEN],
    count: usize,
    addresses: *mut u64,
    flags: u64,
    context: *mut c_int,
) -> c_int {
    this.control(|_| {
        let statuses = statuses(flags, context)?;
        // SAFETY: `fi_av_insert` has `count` names, and room for as many of each result it wants.
        let (names, addresses, statuses) = unsafe {
            (
                c::array(names, count)?,
                c::room(addresses, count),
                c::room(statuses, count),
            )
        };
        let names = names.iter().map(|it| Ok(Name::from_bytes(it)?));
        Ok(this.insert(names, addresses, statuses))
    })
}

unsafe extern "C" fn insertsvc(
    this: &This,
    node: Text,
    service: Text,
    address: *mut u64,
    flags: u64,
    context: *mut c_int,
) -> c_int {
    this.control(|_| {
        let status = statuses(flags, context)?;
        // SAFETY: `fi_av_insertsvc` has room for one of each result that it wants.
        let (address, status) = unsafe { (c::room(address, 1), c::room(status, 1)) };
        let name = info::resolve(node, service, 0).ok_or(Errno(libc::EADDRNOTAVAIL));
        Ok(this.insert([name].into_iter(), address, status))
    })
}

unsafe extern "C" fn remove(
    this: &This,
    addresses: *const u64,
    count: usize,
    _flags: u64,
) -> c_int {
    this.control(|vector| {
        // SAFETY: `fi_av_remove` lists `count` addresses.
        let addresses = unsafe { c::array(addresses, count) }?;
        addresses.iter().try_for_each(|&address| {
            vector.lookup(address)?;
            let mut free = vector.free.borrow_mut();
            free.try_reserve(1)?;
            free.push(Reverse(address as usize));
            vector.set(&this.domain, address as usize, None);
            Ok(())
        })
    })
}

unsafe extern "C" fn lookup(this: &This, address: u64, out: *mut u8, len: &mut usize) -> c_int {
    this.control(|vector| {
        let name = vector.lookup(address)?.to_bytes();
        // SAFETY: `fi_av_lookup` has a buffer of `len` bytes.
        c::copy_out(&name, unsafe { c::room(out, *len) });
        *len = name.len();
        Ok(())
    })
}

unsafe extern "C" fn straddr(
    _: &This,
    name: &[u8; Name::LEN],
    out: *mut c_char,
    len: &mut usize,
) -> *const c_char {
    let status = guard(|| {
        let text = Name::from_bytes(name)?.to_string();
        // SAFETY: `fi_av_straddr` has a buffer of `len` bytes.
        *len = c::copy_text(&text, unsafe { c::room(out.cast(), *len) });
        Ok(())
    });
    if status == 0 { out } else { ptr::null() }
}
