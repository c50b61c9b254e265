//! Active messages at their receiver: putting a long one together for its handler.

use std::borrow::Cow;

use ucrux_uct::{Error, Result};

use super::{rendezvous::Rts, tag::Unexpected};
use crate::{
    Envelope, MessageInfo, PeerId,
    engine::{Peer, Shared},
    wire,
};

/// The most header bytes that an active message may have.
pub const MAX_AM_HEADER: usize = 8 << 10;
/// Before its bytes come, a message's stated length reserves no more than this.
const MAX_RESERVED: usize = 64 << 20;

/// An active message that is ready for its handler.
pub(crate) struct Delivery<'a> {
    pub(crate) source: PeerId,
    pub(crate) handler: u16,
    pub(crate) word: u64,
    pub(crate) header: Cow<'a, [u8]>,
    pub(crate) body: Cow<'a, [u8]>,
    /// Set if the body is still at the sender.
    pub(crate) rendezvous: Option<Box<(MessageInfo, Unexpected)>>,
}

impl<'a> Delivery<'a> {
    #[inline(always)]
    pub(crate) fn short(packet: wire::Active, body: &'a [u8], source: PeerId) -> Self {
        Self {
            source,
            handler: packet.id_and_word.get() as u16,
            word: packet.id_and_word.get() >> 16,
            header: Cow::Borrowed(&[]),
            body: Cow::Borrowed(body),
            rendezvous: None,
        }
    }

    pub(super) fn new(
        head: &wire::Message,
        (header, body): (Cow<'a, [u8]>, Cow<'a, [u8]>),
        rts: Option<Rts>,
        from: &mut Peer,
        shared: &mut Shared,
    ) -> Result<Self> {
        let (source, word) = (from.connection.peer(), head.tag.get());
        let rendezvous = rts.map(|rts| {
            let message = describe(word, rts.len, source);
            Unexpected::of_rts(rts, &mut from.connection, shared).map(|it| Box::new((message, it)))
        });
        Ok(Self {
            source,
            handler: head.handler.get(),
            word,
            header,
            body,
            rendezvous: rendezvous.transpose()?,
        })
    }
}

/// An active message as the receive of its body reports it: with the header word for a tag.
pub(crate) fn describe(word: u64, len: usize, source: PeerId) -> MessageInfo {
    MessageInfo {
        envelope: Envelope::tagged(word),
        len,
        source,
        serial: MessageInfo::UNMATCHED,
    }
}

/// An active message of several packets.
pub(super) struct Assembly {
    head: wire::Message,
    rts: Option<Rts>,
    header: Vec<u8>,
    body: Vec<u8>,
}

impl Assembly {
    pub(super) fn new(head: wire::Message, rts: Option<Rts>, shared: &mut Shared) -> Result<Self> {
        let len = rts.as_ref().map_or(head.len.get() as usize, |_| 0);
        Ok(Self {
            head,
            rts,
            header: Vec::new(),
            body: shared.spare.for_assembly(len.min(MAX_RESERVED))?,
        })
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let missing = usize::from(self.head.header_len) - self.header.len();
        let (header, body) = bytes.split_at(missing.min(bytes.len()));
        self.header.extend_from_slice(header);
        (self.body.try_reserve(body.len())).map_err(|_| Error::OutOfMemory)?;
        self.body.extend_from_slice(body);
        Ok(())
    }

    pub(super) fn finish(self, from: &mut Peer, shared: &mut Shared) -> Result<Delivery<'static>> {
        let content = (self.header.into(), self.body.into());
        Delivery::new(&self.head, content, self.rts, from, shared)
    }
}
