//! The bodies of DC's notices. A target is not told who sent a message, so they say so themselves.

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U32, U64},
};

use crate::{local_peers::ProcessName, path::Location};

/// A DC target, and the secret that it asks of every packet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct Contact {
    pub(super) key: U64,
    pub(super) target: U32,
    lid: U16,
    gid: [u8; 16],
}

impl Contact {
    const MAX_TARGET: u32 = 0xff_ffff;

    pub(super) fn new(Location { lid, gid }: Location, target: u32, key: u64) -> Self {
        Self {
            key: key.into(),
            target: target.into(),
            lid,
            gid,
        }
    }

    pub(super) fn location(&self) -> Location {
        Location {
            lid: self.lid,
            gid: self.gid,
        }
    }

    fn is_possible(&self) -> bool {
        self.target.get() <= Self::MAX_TARGET
    }
}

/// Which request of which endpoint a grant answers. It is the whole body of a grant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct RequestId {
    pub(super) endpoint: U64,
    pub(super) sequence: U64,
}

/// The body of a request for a grant.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct GrantRequest {
    pub(super) id: RequestId,
    pub(super) from: Contact,
}

impl GrantRequest {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        Self::read_from_bytes(body)
            .ok()
            .filter(|it| it.from.is_possible())
    }
}

/// The body of a hello, a leave or a goodbye.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) from: Contact,
    pub(super) process: ProcessName,
}

impl Greeting {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        Self::read_from_bytes(body)
            .ok()
            .filter(|it| it.from.is_possible())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contact(target: u32) -> Contact {
        let location = Location {
            lid: 0x0e0d.into(),
            gid: [15; 16],
        };
        Contact::new(location, target, 0x0807_0605_0403_0201)
    }

    fn request(target: u32) -> GrantRequest {
        let (endpoint, sequence) = (0x11.into(), 0x22.into());
        GrantRequest {
            id: RequestId { endpoint, sequence },
            from: contact(target),
        }
    }

    #[test]
    fn version_three_keeps_its_bytes() {
        let sent = request(0x0b_0a09);
        let (id, from) = (sent.id, sent.from);
        let golden_contact = [
            &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0, 13, 14][..],
            &[15; 16],
        ]
        .concat();
        let process = ProcessName::read_from_bytes(b"pid_and_hash").unwrap();
        let greeting = [&golden_contact[..], b"pid_and_hash"].concat();
        assert_eq!(Greeting { from, process }.as_bytes(), greeting);
        let read = Greeting::parse(&greeting).unwrap();
        assert!((read.from, read.process) == (from, process));

        let grant = [0x11, 0, 0, 0, 0, 0, 0, 0, 0x22, 0, 0, 0, 0, 0, 0, 0];
        let request = [&grant[..], &golden_contact].concat();
        assert_eq!(id.as_bytes(), grant);
        assert_eq!(sent.as_bytes(), request);
        let read = GrantRequest::parse(&request).unwrap();
        assert!((read.id, read.from) == (id, from));
    }

    #[test]
    fn only_a_whole_request_with_a_possible_target_is_read() {
        let sent = request(Contact::MAX_TARGET);
        let read = GrantRequest::parse(sent.as_bytes()).unwrap();
        assert!((read.id, read.from) == (sent.id, sent.from));

        let longer = [sent.as_bytes(), &[0]].concat();
        let lengths =
            (0..=longer.len()).filter(|&len| GrantRequest::parse(&longer[..len]).is_some());
        assert_eq!(lengths.collect::<Vec<_>>(), [size_of::<GrantRequest>()]);
        assert!(GrantRequest::parse(request(1 << 24).as_bytes()).is_none());
    }
}
