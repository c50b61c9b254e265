//! Memory that is part of a memory file.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
};

use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use ucrux_ucs::sys::{Mapping, check_sealed, page_size};

use super::Allocation;
use crate::{Error, SetupError};

pub(super) struct FileMapping {
    /// From the start of the first byte's page.
    mapping: Mapping,
    file: OwnedFd,
    offset: u64,
}

impl FileMapping {
    pub(super) fn new(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self, SetupError> {
        let failed = |error| SetupError::os(format_args!("map {len} bytes of a file"), error);
        let invalid = |message: String| SetupError::new(Error::InvalidArgument, message);
        let size = fstat(file).map_err(|error| failed(error.into()))?.st_size as u64;
        if len == 0 || offset.saturating_add(len as u64) > size {
            return Err(invalid(format!(
                "cannot map {len} bytes from offset {offset} of a file of {size}; name at least one \
                 byte, and none past its end"
            )));
        }
        let is_read_only = fcntl_get_seals(file)
            .is_ok_and(|seals| seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE));
        let checked = match is_read_only {
            true => Err("is sealed against writing"),
            false => check_sealed(file, offset, len),
        };
        checked.map_err(|problem| {
            invalid(format!(
                "the file {problem}; make it with memfd_create and add only F_SEAL_SHRINK, or map \
                 it yourself and register the bytes"
            ))
        })?;
        let lead = offset % page_size() as u64;
        Ok(Self {
            mapping: Mapping::shared(file, offset - lead, lead as usize + len).map_err(failed)?,
            file: file.try_clone_to_owned().map_err(failed)?,
            offset,
        })
    }
}

// SAFETY: the bytes lie in the mapping, the file cannot lose them, and they count as exposed.
unsafe impl Allocation for FileMapping {
    fn bytes(&self) -> NonNull<[u8]> {
        let lead = self.offset as usize % page_size();
        // SAFETY: the mapping is at least that long.
        let start = unsafe { self.mapping.start().add(lead) };
        NonNull::slice_from_raw_parts(start, self.mapping.size() - lead)
    }

    fn is_exposed(&self) -> bool {
        true
    }

    fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((self.file.as_fd(), self.offset))
    }
}
