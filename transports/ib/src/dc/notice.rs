//! The bodies of DC's notices. A target is not told who sent a message, so they say so themselves.
//!
//! | Notice | Body |
//! |---|---|
//! | Hello, Leave, Goodbye | the sender's [`Contact`], then its process |
//! | Request | a [`RequestId`], then the sender's contact |
//! | Grant | the request's id |

use super::peers::Contact;
use crate::{local_peers::ProcessName, path::Location};

/// Which request of which endpoint a grant answers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RequestId {
    pub(super) endpoint: u64,
    pub(super) sequence: u64,
}

impl RequestId {
    const LEN: usize = 16;

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        (u128::from(self.sequence) << 64 | u128::from(self.endpoint)).to_le_bytes()
    }

    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let both = u128::from_le_bytes(body.try_into().ok()?);
        let (endpoint, sequence) = (both as u64, (both >> 64) as u64);
        Some(Self { endpoint, sequence })
    }
}

impl Contact {
    const LEN: usize = 30;
    const MAX_TARGET: u32 = 0xff_ffff;

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.key.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.target.to_le_bytes());
        bytes[12..14].copy_from_slice(&self.location.lid.to_le_bytes());
        bytes[14..].copy_from_slice(&self.location.gid);
        bytes
    }

    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let (key, rest) = body.split_first_chunk()?;
        let (target, rest) = rest.split_first_chunk()?;
        let (lid, gid) = rest.split_first_chunk()?;
        Some(Self {
            location: Location {
                lid: u16::from_le_bytes(*lid),
                gid: gid.try_into().ok()?,
            },
            target: Some(u32::from_le_bytes(*target)).filter(|n| *n <= Self::MAX_TARGET)?,
            key: u64::from_le_bytes(*key),
        })
    }
}

pub(super) fn greeting_body(
    from: Contact,
    process: ProcessName,
) -> [u8; Contact::LEN + ProcessName::LEN] {
    let mut body = [0; _];
    body[..Contact::LEN].copy_from_slice(&from.to_bytes());
    body[Contact::LEN..].copy_from_slice(&process.to_bytes());
    body
}

pub(super) fn parse_greeting(body: &[u8]) -> Option<(Contact, ProcessName)> {
    let (contact, process) = body.split_last_chunk()?;
    Some((Contact::parse(contact)?, ProcessName::from_bytes(*process)))
}

pub(super) fn request_body(
    request_id: RequestId,
    from: Contact,
) -> [u8; RequestId::LEN + Contact::LEN] {
    let mut body = [0; RequestId::LEN + Contact::LEN];
    body[..RequestId::LEN].copy_from_slice(&request_id.to_bytes());
    body[RequestId::LEN..].copy_from_slice(&from.to_bytes());
    body
}

pub(super) fn parse_request(body: &[u8]) -> Option<(RequestId, Contact)> {
    let (request_id, contact) = body.split_at_checked(RequestId::LEN)?;
    RequestId::parse(request_id).zip(Contact::parse(contact))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_keeps_its_bytes() {
        let contact = Contact {
            location: Location {
                lid: 0x0e0d,
                gid: [15; 16],
            },
            target: 0x0b_0a09,
            key: 0x0807_0605_0403_0201,
        };
        let golden_contact = [
            &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0, 13, 14][..],
            &[15; 16],
        ]
        .concat();
        let process = ProcessName::from_bytes(*b"pid_birthmar");
        let greeting = [&golden_contact[..], b"pid_birthmar"].concat();
        assert_eq!(greeting_body(contact, process)[..], greeting);
        assert!(parse_greeting(&greeting) == Some((contact, process)));

        let request_id = RequestId {
            endpoint: 0x11,
            sequence: 0x22,
        };
        let grant = [0x11, 0, 0, 0, 0, 0, 0, 0, 0x22, 0, 0, 0, 0, 0, 0, 0];
        let request = [&grant[..], &golden_contact].concat();
        assert_eq!(request_id.to_bytes(), grant);
        assert_eq!(request_body(request_id, contact)[..], request);
        assert!(parse_request(&request) == Some((request_id, contact)));
    }

    #[test]
    fn only_a_whole_request_with_a_possible_target_is_read() {
        let location = Location {
            lid: 7,
            gid: [9; 16],
        };
        let contact = Contact {
            location,
            target: Contact::MAX_TARGET,
            key: u64::MAX - 1,
        };
        let body = request_body(
            RequestId {
                endpoint: 1,
                sequence: 2,
            },
            contact,
        );
        let (request_id, sender) = parse_request(&body).unwrap();
        assert!((request_id.endpoint, request_id.sequence) == (1, 2) && sender == contact);

        let longer = [&body[..], &[0]].concat();
        let lengths = (0..=longer.len()).filter(|&len| parse_request(&longer[..len]).is_some());
        assert_eq!(lengths.collect::<Vec<_>>(), [body.len()]);
        let impossible = Contact {
            target: 1 << 24,
            ..contact
        };
        assert!(parse_request(&request_body(request_id, impossible)).is_none());
    }
}
