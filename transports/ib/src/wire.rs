//! The tag that every send carries as its immediate, so that the payload is the user's alone.
//!
//! Its first byte is a message's id and flow-control flags. Its second is zero for a message, or
//! else names a [`Notice`]. The other two are zero.

use ucrux_uct::{AmId, SetupError, transport::Reader};
use zerocopy::{FromBytes, IntoBytes};

/// The version of the addresses, keys and notices.
pub(crate) const VERSION: u8 = 3;

/// Takes the next part of an address.
pub(crate) fn read<T: FromBytes + IntoBytes>(address: &mut Reader<'_>) -> Result<T, SetupError> {
    let mut part = T::new_zeroed();
    part.as_mut_bytes()
        .copy_from_slice(address.bytes(size_of::<T>())?);
    Ok(part)
}

/// A send for the transport itself, which spends no window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Notice {
    /// The window is full again.
    Grant = 1,
    /// The sender closes in good order.
    Goodbye,
    /// DC: the sender's window is running out.
    Request,
    /// DC: the sender has endpoints to the receiver, and wants to hear its goodbye.
    Hello,
    /// DC: the sender has no more endpoints to the receiver.
    Leave,
}

/// The immediate, in the order of its bytes on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(u32);

impl Tag {
    /// RC: add a grant to your next message.
    pub(crate) const SOFT_REQUEST: u32 = 0x20;
    /// RC: send a grant now.
    pub(crate) const HARD_REQUEST: u32 = 0x40;
    /// RC: the window is full again.
    pub(crate) const GRANT: u32 = 0x80;

    /// What a send without an immediate is taken to carry: no message and no notice.
    pub(crate) const FOREIGN: Self = Self(u32::MAX << 8);

    #[inline(always)]
    pub(crate) fn message(id: AmId, flags: u32) -> Self {
        Self(u32::from(id.get()) | flags)
    }

    pub(crate) fn notice(notice: Notice) -> Self {
        Self((notice as u32) << 8)
    }

    /// Reads the field of a completion.
    #[inline(always)]
    pub(crate) fn from_immediate(field: u32) -> Self {
        Self(u32::from_le(field))
    }

    /// The field of a work request.
    #[inline(always)]
    pub(crate) fn to_immediate(self) -> u32 {
        self.0.to_le()
    }

    /// Whether it is a message that asks nothing of the transport.
    #[inline(always)]
    pub(crate) fn is_plain(self) -> bool {
        self.0 < AmId::COUNT.into()
    }

    pub(crate) fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub(crate) fn as_message(self) -> Option<AmId> {
        (self.0 < 0x100).then(|| AmId::new(self.0 as u8 % AmId::COUNT))
    }

    pub(crate) fn as_notice(self) -> Option<Notice> {
        use Notice::*;
        let all = [Grant, Goodbye, Request, Hello, Leave];
        all.into_iter().find(|&notice| Self::notice(notice) == self)
    }
}

#[cfg(test)]
mod tests {
    use super::{Notice::*, *};

    #[test]
    fn version_three_keeps_its_bytes() {
        let bytes = |tag: Tag| tag.to_immediate().to_ne_bytes();
        let flags = [0, Tag::SOFT_REQUEST, Tag::HARD_REQUEST, Tag::GRANT];
        let messages = flags.map(|flag| bytes(Tag::message(AmId::new(31), flag)));
        assert_eq!(messages, [0x1f, 0x3f, 0x5f, 0x9f].map(|it| [it, 0, 0, 0]));
        let notices = [Grant, Goodbye, Request, Hello, Leave].map(|it| bytes(Tag::notice(it)));
        assert_eq!(notices, [1, 2, 3, 4, 5].map(|it| [0, it, 0, 0]));
    }
}
