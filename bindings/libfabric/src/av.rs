//! Address vectors. In both types, an `fi_addr_t` is the lowest index that was free.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::BTreeSet,
    ffi::{c_char, c_int, c_void},
    ptr,
    rc::Rc,
};

use crate::{
    abi::*,
    domain::{Domain, DomainHandle},
    error::{Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::{self, or},
    name::Name,
    object::{Class, Handle, array, copy_out, copy_text, guard},
};

#[derive(Default)]
pub(crate) struct AddressVector {
    pub(crate) names: RefCell<Vec<Option<Name>>>,
    free: RefCell<BTreeSet<usize>>,
}

impl Class for AddressVector {
    type Header = fid_av;
}

type This = Handle<AddressVector>;

impl AddressVector {
    fn insert(&self, domain: &Domain, name: Name) -> u64 {
        let next = self.names.borrow().len();
        let index = self.free.borrow_mut().pop_first().unwrap_or(next);
        self.set(domain, index, Some(name));
        index as u64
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
    unsafe fn insert(
        &self,
        names: impl Iterator<Item = Result<Name>>,
        addresses: *mut u64,
        flags: u64,
        statuses: *mut c_int,
    ) -> Result<usize> {
        ensure(flags & !(FI_MORE | FI_SYNC_ERR) == 0, Errno(FI_EBADFLAGS))?;
        ensure(flags & FI_SYNC_ERR == 0 || !statuses.is_null(), INVALID)?;
        let mut inserted = 0;
        for (index, name) in names.enumerate() {
            let address = name.map(|name| self.state.insert(&self.domain, name));
            inserted += usize::from(address.is_ok());
            if !addresses.is_null() {
                *addresses.add(index) = address.unwrap_or(FI_ADDR_NOTAVAIL);
            }
            if flags & FI_SYNC_ERR != 0 {
                *statuses.add(index) = address.err().map_or(0, |Errno(number)| number);
            }
        }
        Ok(inserted)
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

pub(crate) unsafe extern "C" fn open(
    domain: &DomainHandle,
    attr: Option<&mut fi_av_attr>,
    out: *mut *mut This,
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
    statuses: *mut c_int,
) -> c_int {
    this.enter(|_| {
        let names = array(names, count)?.iter();
        let names = names.map(|bytes| Ok(Name::from_bytes(bytes)?));
        this.insert(names, addresses, flags, statuses)
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    this: &This,
    node: *const c_char,
    service: *const c_char,
    address: *mut u64,
    flags: u64,
    status: *mut c_int,
) -> c_int {
    this.enter(|_| {
        let name = info::resolve(node, service, 0).ok_or(Errno(libc::EADDRNOTAVAIL));
        this.insert([name].into_iter(), address, flags, status)
    }) as c_int
}

unsafe extern "C" fn remove(
    this: &This,
    addresses: *const u64,
    count: usize,
    _flags: u64,
) -> c_int {
    this.enter(|vector| {
        array(addresses, count)?.iter().try_for_each(|&address| {
            vector.lookup(address)?;
            vector.set(&this.domain, address as usize, None);
            vector.free.borrow_mut().insert(address as usize);
            Ok(())
        })
    }) as c_int
}

unsafe extern "C" fn lookup(this: &This, address: u64, out: *mut u8, len: &mut usize) -> c_int {
    this.enter(|vector| {
        copy_out(&vector.lookup(address)?.to_bytes(), out, len);
        Ok(())
    }) as c_int
}

unsafe extern "C" fn straddr(
    _: &This,
    name: &[u8; Name::LEN],
    out: *mut c_char,
    len: &mut usize,
) -> *const c_char {
    let status = guard(|| {
        copy_text(&Name::from_bytes(name)?.to_string(), out, len);
        Ok(())
    });
    if status == 0 { out } else { ptr::null() }
}
