//! What cards send each other, and its form between processes.

use super::wqe::Credential;
use crate::address::{NodeId, Origin, Path};

/// The most payload that a packet from another process may carry.
pub(crate) const MAX_PAYLOAD: u32 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Packet {
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
    /// The queue pair that sent the request.
    pub(crate) requester: u32,
    /// Its stream channel.
    pub(crate) channel: u8,
    /// Changes whenever the requester starts over, which outdates everything still under way.
    pub(crate) epoch: u64,
    pub(crate) body: Body,
    pub(crate) payload: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Body {
    Request(Request),
    /// The answer to the oldest unanswered request.
    Reply(Reply),
    /// The rest of the message under way will not come.
    Abandon {
        target: u32,
    },
}

/// Bytes `offset..offset + len` of an operation on `total` bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Request {
    pub(crate) origin: Origin,
    pub(crate) path: Path,
    pub(crate) target: u32,
    pub(crate) credential: Credential,
    /// Counts operations from the connection's first PSN.
    pub(crate) sequence: u32,
    pub(crate) opcode: u8,
    pub(crate) solicited: bool,
    pub(crate) immediate: u32,
    pub(crate) offset: u32,
    pub(crate) len: u32,
    pub(crate) total: u32,
    pub(crate) remote_address: u64,
    pub(crate) remote_key: u32,
    pub(crate) operands: [u64; 4],
}

impl Request {
    /// Datagrams are never answered.
    pub(crate) fn is_datagram(&self) -> bool {
        matches!(self.credential, Credential::QueueKey(_))
    }

    pub(crate) fn is_last(&self) -> bool {
        self.offset + self.len == self.total
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reply {
    Done,
    /// No receive is posted; retry after this encoded time.
    ReceiverNotReady(u8),
    /// The target is not yet connected. Hardware would drop the packet in silence.
    NotConnected,
    /// The target's port is down. Hardware would never see the packet.
    PortDown,
    /// There is no such target, or it does not know the requester. Hardware would say nothing.
    Unreachable,
    /// The requester fails with this syndrome.
    Failed(u8),
}

macro_rules! put {
    ($bytes:ident: $($value:expr),*) => {{ $($bytes.extend_from_slice(&$value.to_le_bytes());)* }};
}

macro_rules! take {
    ($bytes:ident: $ty:ty) => {{
        let (value, rest) = $bytes.split_first_chunk()?;
        $bytes = rest;
        <$ty>::from_le_bytes(*value)
    }};
}

impl Packet {
    /// No encoded packet is longer.
    pub(crate) const MAX_LEN: usize = MAX_PAYLOAD as usize + 256;

    pub(crate) fn is_reply(&self) -> bool {
        matches!(self.body, Body::Reply(_))
    }

    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        put!(bytes: self.from, self.to, self.requester, self.channel, self.epoch);
        match &self.body {
            Body::Request(request) => {
                let Request {
                    origin,
                    path,
                    operands: [a, b, c, d],
                    ..
                } = request;
                put!(bytes: 0u8, origin.subnet, origin.dc_version, origin.pkey);
                put!(bytes: path.mac, path.gid, path.service_level, request.target);
                match request.credential {
                    Credential::Connection => put!(bytes: 0u8),
                    Credential::DcKey(key) => put!(bytes: 1u8, key),
                    Credential::QueueKey(key) => put!(bytes: 2u8, key),
                }
                put!(bytes: request.sequence);
                put!(bytes: request.opcode, u8::from(request.solicited), request.immediate);
                put!(bytes: request.offset, request.len, request.total);
                put!(bytes: request.remote_address, request.remote_key, a, b, c, d);
            }
            Body::Abandon { target } => put!(bytes: 1u8, target),
            Body::Reply(Reply::Done) => put!(bytes: 2u8),
            Body::Reply(Reply::ReceiverNotReady(timer)) => put!(bytes: 3u8, timer),
            Body::Reply(Reply::NotConnected) => put!(bytes: 4u8),
            Body::Reply(Reply::Failed(syndrome)) => put!(bytes: 5u8, syndrome),
            Body::Reply(Reply::PortDown) => put!(bytes: 6u8),
            Body::Reply(Reply::Unreachable) => put!(bytes: 7u8),
        }
        bytes.extend_from_slice(&self.payload);
    }

    /// `None` if the bytes are no packet, or their lengths contradict each other.
    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (from, to) = (take!(bytes: u16), take!(bytes: u16));
        let (requester, channel) = (take!(bytes: u32), take!(bytes: u8));
        let epoch = take!(bytes: u64);
        let body = match take!(bytes: u8) {
            0 => Body::Request(Request {
                origin: Origin {
                    subnet: take!(bytes: u8),
                    dc_version: take!(bytes: u8),
                    pkey: take!(bytes: u16),
                },
                path: Path {
                    node_id: to,
                    mac: take!(bytes: u64),
                    gid: take!(bytes: u128),
                    service_level: take!(bytes: u8),
                },
                target: take!(bytes: u32),
                credential: match take!(bytes: u8) {
                    0 => Credential::Connection,
                    1 => Credential::DcKey(take!(bytes: u64)),
                    2 => Credential::QueueKey(take!(bytes: u32)),
                    _ => return None,
                },
                sequence: take!(bytes: u32),
                opcode: take!(bytes: u8),
                solicited: take!(bytes: u8) != 0,
                immediate: take!(bytes: u32),
                offset: take!(bytes: u32),
                len: take!(bytes: u32),
                total: take!(bytes: u32),
                remote_address: take!(bytes: u64),
                remote_key: take!(bytes: u32),
                operands: [
                    take!(bytes: u64),
                    take!(bytes: u64),
                    take!(bytes: u64),
                    take!(bytes: u64),
                ],
            }),
            1 => Body::Abandon {
                target: take!(bytes: u32),
            },
            2 => Body::Reply(Reply::Done),
            3 => Body::Reply(Reply::ReceiverNotReady(take!(bytes: u8))),
            4 => Body::Reply(Reply::NotConnected),
            5 => Body::Reply(Reply::Failed(take!(bytes: u8))),
            6 => Body::Reply(Reply::PortDown),
            7 => Body::Reply(Reply::Unreachable),
            _ => return None,
        };
        if let Body::Request(request) = &body {
            let carried = if super::wqe::opcode::fetches(request.opcode) {
                0
            } else {
                request.len
            };
            let fits = request.offset.checked_add(request.len)? <= request.total;
            if !fits || request.len > MAX_PAYLOAD || bytes.len() != carried as usize {
                return None;
            }
        }
        Some(Self {
            from,
            to,
            requester,
            channel,
            epoch,
            body,
            payload: bytes.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(offset: u32, total: u32) -> Packet {
        let request = Request {
            origin: Origin {
                subnet: 18,
                dc_version: 19,
                pkey: 20,
            },
            path: Path {
                node_id: 2,
                mac: 3,
                gid: 4,
                service_level: 5,
            },
            target: 6,
            credential: Credential::DcKey(7),
            sequence: 8,
            opcode: crate::card::wqe::opcode::WRITE,
            solicited: true,
            immediate: 9,
            offset,
            len: 3,
            total,
            remote_address: 10,
            remote_key: 11,
            operands: [12, 13, 14, 15],
        };
        let (body, payload) = (Body::Request(request), b"abc".to_vec());
        Packet {
            from: 1,
            to: 2,
            requester: 16,
            channel: 21,
            epoch: 17,
            body,
            payload,
        }
    }

    fn encoded(packet: &Packet) -> Vec<u8> {
        let mut bytes = Vec::new();
        packet.encode(&mut bytes);
        bytes
    }

    #[test]
    fn only_a_whole_consistent_packet_decodes() {
        let bytes = encoded(&write(1, 4));
        let decoded = Packet::decode(&bytes).unwrap();
        assert_eq!(
            (decoded.body, decoded.payload),
            (write(1, 4).body, b"abc".to_vec())
        );
        assert!((0..bytes.len()).all(|len| Packet::decode(&bytes[..len]).is_none()));
        assert!(Packet::decode(&encoded(&write(2, 4))).is_none());
        assert!(Packet::decode(&encoded(&write(u32::MAX, 4))).is_none());
    }
}
