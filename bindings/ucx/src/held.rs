//! The data of active messages and streams that a program holds, by the pointer that it was given.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use ucrux::ucp::Claim;

use crate::status::{Result, invalid};

const MAX_ALIGNMENT: usize = 1 << 20;

/// That of an active message. Programs read it for as long as they hold the data.
pub(crate) type Header = Rc<[u8]>;

pub(crate) enum Data {
    /// The bytes from `offset` on.
    Here { bytes: Vec<u8>, offset: usize },
    /// A rendezvous. The box gives it an address.
    AtSender(Box<Claim>),
}

pub(crate) struct Held {
    by_address: RefCell<HashMap<usize, (Data, Header)>>,
    /// What the program asks of an active message's data.
    alignment: usize,
}

impl Held {
    pub(crate) fn new(alignment: Option<usize>) -> Result<Self> {
        let alignment = alignment.unwrap_or(1).max(1);
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            let rule = "use a power of two, up to 1 MiB";
            return Err(invalid(format_args!("am_alignment is {alignment}; {rule}")));
        }
        Ok(Self {
            by_address: RefCell::default(),
            alignment,
        })
    }

    #[inline]
    pub(crate) fn is_aligned(&self, bytes: &[u8]) -> bool {
        bytes.as_ptr().addr() & (self.alignment - 1) == 0
    }

    /// Keeps `bytes`, or an aligned copy.
    pub(crate) fn keep_bytes(&self, bytes: Vec<u8>, header: Header) -> *const u8 {
        if bytes.capacity() > 0 && self.is_aligned(&bytes) {
            return self.keep(Data::Here { bytes, offset: 0 }, header);
        }
        let mut copy: Vec<u8> = Vec::with_capacity(bytes.len() + self.alignment);
        let offset = copy.as_ptr().addr().wrapping_neg() % self.alignment;
        copy.resize(offset, 0);
        copy.extend(bytes);
        let bytes = copy;
        self.keep(Data::Here { bytes, offset }, header)
    }

    pub(crate) fn keep(&self, data: Data, header: Header) -> *const u8 {
        let pointer = match &data {
            Data::Here { bytes, offset } => bytes.as_ptr().wrapping_add(*offset),
            Data::AtSender(claim) => (&raw const **claim).cast(),
        };
        self.by_address
            .borrow_mut()
            .insert(pointer.addr(), (data, header));
        pointer
    }

    pub(crate) fn take(&self, pointer: *const u8) -> Option<Data> {
        Some(self.by_address.borrow_mut().remove(&pointer.addr())?.0)
    }
}
