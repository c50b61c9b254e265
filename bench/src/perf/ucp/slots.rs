//! The local bytes of a test's operations.
#![allow(unsafe_code)]

use ucrux::{
    Cuda,
    ucp::{Access, Buffer, Context, Memory, MemoryType, Region},
};

use crate::{Failure, Result, perf::Params};

/// As in `ucx_perftest`, all operations in one direction share one unregistered buffer. To verify,
/// each of those that may be unfinished has its own.
pub(super) struct Slots {
    /// Leaked, so that it outlives any operation that a failure leaves behind.
    memory: &'static Memory,
    /// Its registration, with `-z`.
    region: Option<Region>,
    size: usize,
    stride: usize,
    /// Its bytes, if every operation has those same contiguous host bytes, and nobody checks them.
    plain: Option<*mut u8>,
    /// The pieces' lengths, if there are several.
    pieces: Option<Vec<usize>>,
    /// How many buffers there are, if verifying.
    count: Option<u64>,
}

/// The byte at `offset` of the message with this sequence number. The last one is never the same
/// for two numbers in a row.
pub(super) fn pattern(number: u64, size: usize) -> impl Iterator<Item = u8> {
    (0..size)
        .rev()
        .map(move |left| (number as usize + left + left / 256) as u8)
}

pub(super) fn check(number: u64, bytes: &[u8]) -> Result<()> {
    match pattern(number, bytes.len())
        .zip(bytes)
        .position(|(wanted, found)| wanted != *found)
    {
        Some(offset) => Err(Failure::new(format_args!(
            "byte {offset} of message {number} is wrong"
        ))),
        None => Ok(()),
    }
}

impl Slots {
    pub(super) fn new(
        context: &Context,
        params: &Params,
        outstanding: usize,
        memory_type: MemoryType,
    ) -> Result<Self> {
        let (size, count) = (params.size(), params.verify.then_some(outstanding + 1));
        let len = (size * count.unwrap_or(1))
            .max(params.stride * params.sizes.len())
            .max(1);
        let memory = match memory_type {
            MemoryType::Host => Memory::from(vec![1; len]),
            _ => Cuda::get()?.allocate(0, len)?,
        };
        let memory = &*Box::leak(Box::new(memory));
        let region = (params.registered)
            .then(|| context.register(memory.clone(), Access::READ | Access::WRITE));
        let is_plain = params.sizes.len() <= 1
            && !(params.verify || params.registered)
            && memory_type == MemoryType::Host;
        Ok(Self {
            memory,
            region: region.transpose()?,
            size,
            stride: params.stride,
            plain: is_plain.then(|| memory.as_ptr()),
            pieces: (params.sizes.len() > 1).then(|| params.sizes.clone()),
            count: count.map(|count| count as u64),
        })
    }

    pub(super) fn is_plain(&self) -> bool {
        self.plain.is_some()
    }

    /// The buffer for the operation with this sequence number.
    #[inline(always)]
    pub(super) fn buffer(&self, number: u64) -> Buffer {
        match self.plain {
            // SAFETY: the bytes live for ever, and only the worker's thread reads or only writes them.
            Some(bytes) => unsafe { Buffer::from_raw(bytes, self.size) },
            None => self.assemble(number),
        }
    }

    #[inline(never)]
    fn assemble(&self, number: u64) -> Buffer {
        let mut offset = self.offset(number);
        let mut piece = |len: &usize| {
            let range = offset..offset + len;
            offset += self.stride.max(*len);
            if let Some(region) = &self.region {
                return region.buffer(range).expect("a slot is inside");
            }
            if self.memory.memory_type() != MemoryType::Host {
                let part = Buffer::from(self.memory.clone()).slice(range);
                return part.expect("a slot is inside");
            }
            // SAFETY: as in `buffer`; and a slot is checked or filled only between its operations.
            unsafe { Buffer::from_raw(self.memory.as_ptr().add(range.start), *len) }
        };
        match &self.pieces {
            Some(pieces) => Buffer::list(pieces.iter().map(piece)),
            None => piece(&self.size),
        }
    }

    /// Like [`buffer`](Self::buffer), holding the message's pattern if verifying.
    #[inline(always)]
    pub(super) fn filled(&self, number: u64) -> Buffer {
        if self.count.is_some() {
            self.fill(number);
        }
        self.buffer(number)
    }

    /// Like [`filled`](Self::filled), and the last byte is always that of the sequence number.
    pub(super) fn numbered(&self, number: u64) -> Buffer {
        let last = self.offset(number) + self.size - 1;
        (self.memory.write(last, &[number as u8])).expect("a slot is inside");
        self.filled(number)
    }

    #[cold]
    fn fill(&self, number: u64) {
        let bytes: Vec<_> = pattern(number, self.size).collect();
        (self.memory.write(self.offset(number), &bytes)).expect("a slot is inside");
    }

    fn offset(&self, number: u64) -> usize {
        self.count
            .map_or(0, |count| (number % count) as usize * self.size)
    }
}
