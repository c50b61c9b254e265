//! Decodes and checks send work requests.

use std::fmt;

use super::MAX_MESSAGE;
use super::keys::Buffer;
use super::queue_pair::{Spec, Transport};
use crate::address::{Path, Port, VECTOR_LEN};
use crate::layout::{av, ctrl};
use crate::memory::BigEndian;
use crate::report::{Violation, ensure};

pub(crate) const BLOCK: usize = 64;
pub(crate) const MAX_WQE: usize = 512;
pub(crate) const INLINE: u32 = 1 << 31;
const MAX_DATAGRAM: u32 = 4096;
pub(crate) const EXTENDED_ADDRESS: u32 = 1 << 31;

pub(crate) mod opcode {
    pub(crate) const NOP: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x08;
    pub(crate) const WRITE_IMM: u8 = 0x09;
    pub(crate) const SEND: u8 = 0x0a;
    pub(crate) const SEND_IMM: u8 = 0x0b;
    pub(crate) const READ: u8 = 0x10;
    pub(crate) const COMPARE_SWAP: u8 = 0x11;
    pub(crate) const FETCH_ADD: u8 = 0x12;
    pub(crate) const MASKED_COMPARE_SWAP: u8 = 0x14;
    pub(crate) const MASKED_FETCH_ADD: u8 = 0x15;

    pub(crate) fn name(opcode: u8) -> Option<&'static str> {
        Some(match opcode {
            NOP => "NOP",
            WRITE => "RDMA_WRITE",
            WRITE_IMM => "RDMA_WRITE_IMM",
            SEND => "SEND",
            SEND_IMM => "SEND_IMM",
            READ => "RDMA_READ",
            COMPARE_SWAP => "ATOMIC_CS",
            FETCH_ADD => "ATOMIC_FA",
            MASKED_COMPARE_SWAP => "ATOMIC_MASKED_CS",
            MASKED_FETCH_ADD => "ATOMIC_MASKED_FA",
            _ => return None,
        })
    }

    pub(crate) fn is_send(opcode: u8) -> bool {
        matches!(opcode, SEND | SEND_IMM)
    }

    pub(crate) fn is_masked(opcode: u8) -> bool {
        matches!(opcode, MASKED_COMPARE_SWAP | MASKED_FETCH_ADD)
    }

    pub(crate) fn is_atomic(opcode: u8) -> bool {
        matches!(
            opcode,
            COMPARE_SWAP | FETCH_ADD | MASKED_COMPARE_SWAP | MASKED_FETCH_ADD
        )
    }

    /// Whether data comes back to the requester.
    pub(crate) fn fetches(opcode: u8) -> bool {
        opcode == READ || is_atomic(opcode)
    }
}

pub(crate) mod flag {
    pub(crate) const SOLICITED: u8 = 0x02;
    pub(crate) const SIGNALLED: u8 = 0x08;
    /// Waits for all earlier requests, where other fences wait only for reads and atomics.
    pub(crate) const STRONG_ORDER: u8 = 0x60;
    pub(crate) const FENCE: u8 = 0x80;
    pub(crate) const ANY_FENCE: u8 = 0xe0;
}

/// The control segment, which is all that flushing a request needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Control {
    /// The index of the first block, as the card counts.
    pub(super) position: u16,
    pub(super) blocks: u16,
    pub(super) opcode: u8,
    pub(super) units: u8,
    pub(super) stream: u16,
    pub(super) flags: u8,
    pub(super) immediate: u32,
}

impl Control {
    pub(super) fn decode(segment: &[u8], position: u16, available: u16) -> Self {
        let units = segment[ctrl::DS];
        let blocks = u16::from(units).div_ceil(4).clamp(1, available);
        let immediate = segment.be32(ctrl::IMMEDIATE);
        Self {
            position,
            blocks,
            opcode: segment[ctrl::OPCODE],
            units,
            stream: segment.be16(ctrl::STREAM_ID),
            flags: segment[ctrl::FLAGS],
            immediate,
        }
    }
}

/// What a request presents for its target to accept it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Credential {
    /// Only its source, which must be the connected peer.
    #[default]
    Connection,
    DcKey(u64),
    QueueKey(u32),
}

/// The responder of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) path: Path,
    pub(crate) number: u32,
    pub(crate) credential: Credential,
}

/// What follows the control segment.
#[derive(Debug, Default)]
pub(super) struct Operation {
    /// Present on a DCI or UD queue pair.
    pub(super) target: Option<Target>,
    pub(super) remote_address: u64,
    pub(super) remote_key: u32,
    /// Swap, compare and their masks; or addend and field boundaries.
    pub(super) operands: [u64; 4],
    pub(super) inline: Vec<u8>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) len: u32,
}

/// The segments not yet decoded.
struct Segments<'a>(&'a [u8]);

impl<'a> Segments<'a> {
    fn take(&mut self, len: usize, what: &str) -> Result<&'a [u8], Violation> {
        let short = || Violation::new("ctrl.ds", format!("leaves no room for the {what} segment"));
        let (segment, rest) = self.0.split_at_checked(len).ok_or_else(short)?;
        self.0 = rest;
        Ok(segment)
    }
}

impl Operation {
    /// Decodes a request of the queue that `spec` describes.
    pub(super) fn decode(
        control: &Control,
        bytes: &[u8],
        spec: &Spec,
        port: &Port,
    ) -> Result<Self, Violation> {
        check_control(control, bytes, spec)?;
        let transport = spec.transport;
        let mut operation = Self::default();
        let mut segments = Segments(&bytes[16..]);
        if control.opcode == opcode::NOP {
            return Ok(operation);
        }
        if transport != Transport::Rc {
            let vector = segments.take(VECTOR_LEN, "address")?;
            let word = vector.be32(av::DQP_DCT);
            ensure!(
                word & EXTENDED_ADDRESS != 0,
                "av.dqp_dct",
                "needs bit 31: no compact addresses"
            );
            let credential = match transport {
                Transport::Ud => Credential::QueueKey(vector.be32(av::KEY)),
                _ => Credential::DcKey(vector.be64(av::KEY)),
            };
            operation.target = Some(Target {
                path: port.path(vector)?,
                number: word & 0xff_ffff,
                credential,
            });
        }
        if !opcode::is_send(control.opcode) {
            let remote = segments.take(16, "remote address")?;
            (operation.remote_address, operation.remote_key) = (remote.be64(0), remote.be32(8));
            ensure!(remote.be32(12) == 0, "raddr.reserved", "must be zero");
        }
        let width = if bytes[ctrl::OPMOD] == 8 { 4 } else { 8 };
        if opcode::is_atomic(control.opcode) {
            operation.operands = decode_operands(control.opcode, width, &mut segments)?;
        }
        operation.decode_data(control.opcode, segments)?;
        ensure!(
            transport != Transport::Ud
                || (opcode::is_send(control.opcode) && operation.len <= MAX_DATAGRAM),
            "ctrl.opcode",
            "UD only sends, and at most {MAX_DATAGRAM} bytes"
        );
        ensure!(
            !opcode::is_atomic(control.opcode)
                || (operation.buffers.len() == 1 && operation.len as usize == width),
            "data.byte_count",
            "this atomic needs one data segment of {width} bytes"
        );
        Ok(operation)
    }

    fn decode_data(&mut self, opcode: u8, mut segments: Segments<'_>) -> Result<(), Violation> {
        while !segments.0.is_empty() {
            let count = segments.0.be32(0);
            if count & INLINE == 0 {
                ensure!(
                    count != 0,
                    "data.byte_count",
                    "0 means 2 GiB; omit an empty segment"
                );
                self.buffers
                    .push(Buffer::decode(segments.take(16, "data")?));
                continue;
            }
            ensure!(
                !opcode::fetches(opcode),
                "inline",
                "a read or atomic takes no inline data"
            );
            ensure!(
                self.buffers.is_empty(),
                "inline",
                "must come before data segments"
            );
            let end = 4 + (count & !INLINE) as usize;
            self.inline
                .extend(&segments.take(end.next_multiple_of(16), "inline")?[4..end]);
        }
        let len = self.inline.len() as u64 + Buffer::total_len(&self.buffers);
        ensure!(
            len <= MAX_MESSAGE.into(),
            "data.byte_count",
            "{len} bytes exceed max_msg_sz"
        );
        self.len = len as u32;
        Ok(())
    }
}

fn check_control(control: &Control, bytes: &[u8], spec: &Spec) -> Result<(), Violation> {
    let Control {
        position,
        opcode,
        units,
        flags,
        ..
    } = *control;
    let (modifier, index, named) = (
        bytes[ctrl::OPMOD],
        bytes.be16(ctrl::INDEX),
        bytes.be32(ctrl::QPN) >> 8,
    );
    let modifiers = if opcode::is_masked(opcode) {
        8..=9
    } else {
        0..=0
    };
    ensure!(
        index == position,
        "ctrl.index",
        "is {index}, but the request is at block {position}"
    );
    ensure!(
        named == spec.name.1,
        "ctrl.qpn",
        "is {named:#x}, not this queue's number"
    );
    ensure!(
        (1..=MAX_WQE / 16).contains(&units.into()),
        "ctrl.ds",
        "is {units}, not 1 to 32"
    );
    ensure!(
        usize::from(units) * 16 == bytes.len(),
        "ctrl.ds",
        "reaches past the producer index"
    );
    ensure!(
        opcode::name(opcode).is_some(),
        "ctrl.opcode",
        "{opcode:#x} is not supported"
    );
    ensure!(
        modifiers.contains(&modifier),
        "ctrl.opmod",
        "is {modifier}, outside {modifiers:?}"
    );
    ensure!(
        bytes[ctrl::SIGNATURE] == 0,
        "ctrl.signature",
        "must be zero"
    );
    ensure!(
        control.stream == 0 || spec.streams.is_some(),
        "ctrl.stream_id",
        "must be zero: the queue has no stream channels"
    );
    ensure!(
        flags & 0x11 == 0,
        "ctrl.fm_ce_se",
        "{flags:#x} sets reserved bits"
    );
    Ok(())
}

/// A plain atomic is returned as the masked one that means the same.
fn decode_operands(
    opcode: u8,
    width: usize,
    segments: &mut Segments<'_>,
) -> Result<[u64; 4], Violation> {
    let count = if opcode == opcode::MASKED_COMPARE_SWAP {
        4
    } else {
        2
    };
    let segment = segments.take((count * width).max(16), "atomic")?;
    let at = |i: usize| {
        if width == 4 {
            segment.be32(i * 4).into()
        } else {
            segment.be64(i * 8)
        }
    };
    Ok(match opcode {
        opcode::COMPARE_SWAP => [at(0), at(1), u64::MAX, u64::MAX],
        opcode::FETCH_ADD => [at(0), 0, 0, 0],
        opcode::MASKED_COMPARE_SWAP => [at(0), at(1), at(2), at(3)],
        _ => [at(0), at(1), 0, 0],
    })
}

/// A request as the trace shows it.
pub(super) struct Decoded<'a>(pub(super) &'a Control, pub(super) &'a Operation);

impl fmt::Display for Decoded<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(
            &Control {
                position,
                opcode,
                units,
                flags,
                immediate,
                ..
            },
            operation,
        ) = *self;
        let name = opcode::name(opcode).unwrap_or("?");
        write!(
            f,
            "{name} index={position} ds={units} flags={flags:#04x} imm={immediate:#x}"
        )?;
        if self.0.stream != 0 {
            write!(f, " stream={}", self.0.stream)?;
        }
        if let Some(Target {
            path,
            number,
            credential,
        }) = operation.target
        {
            match credential {
                Credential::DcKey(key) => write!(f, " dct={number:#08x} key={key:#x} {path}")?,
                Credential::QueueKey(key) => write!(f, " qp={number:#08x} qkey={key:#x} {path}")?,
                Credential::Connection => {}
            }
        }
        if !opcode::is_send(opcode) && opcode != opcode::NOP {
            write!(
                f,
                " raddr={:#x} rkey={:#x}",
                operation.remote_address, operation.remote_key
            )?;
        }
        if opcode::is_atomic(opcode) {
            let [a, b, c, d] = operation.operands;
            write!(f, " operands={a:#x},{b:#x},{c:#x},{d:#x}")?;
        }
        if !operation.inline.is_empty() {
            write!(f, " inline={}:", operation.inline.len())?;
            operation
                .inline
                .iter()
                .take(16)
                .try_for_each(|byte| write!(f, "{byte:02x}"))?;
        }
        operation
            .buffers
            .iter()
            .try_for_each(|Buffer { len, key, address }| {
                write!(f, " data={len}:{address:#x}:{key:#x}")
            })
    }
}
