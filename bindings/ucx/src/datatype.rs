//! `ucp_datatype_t`, and the buffers that it describes.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    panic,
    ptr::{self, NonNull},
    sync::Once,
};

use ucrux::ucp::{self, Buffer, Error, MemoryType};

use crate::{
    abi::*,
    c::{self, Opaque, Out},
    call::{Call, Params},
    status::{OK, Result, Status, invalid, unsupported},
    worker::Worker,
};

/// A class in the low bits, under an element's size or the address of a [`Generic`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Datatype(usize);

impl Datatype {
    pub(crate) const BYTE: Self = Self::contiguous(1);

    pub(crate) const fn contiguous(element_len: usize) -> Self {
        Self(element_len << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG)
    }

    fn class(self) -> usize {
        self.0 & UCP_DATATYPE_CLASS_MASK
    }

    /// `None` unless it is contiguous.
    #[inline(always)]
    pub(crate) fn element_len(self) -> Option<usize> {
        (self.class() == UCP_DATATYPE_CONTIG).then_some(self.0 >> UCP_DATATYPE_SHIFT)
    }

    fn generic(self) -> Option<*mut Generic> {
        let address = self.0 & !UCP_DATATYPE_CLASS_MASK;
        (self.class() == UCP_DATATYPE_GENERIC).then(|| ptr::with_exposed_provenance_mut(address))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Pack,
    Unpack,
}

/// The buffer argument of an operation, which stays valid until that is over.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Start(*mut u8);

impl Start {
    /// # Safety
    ///
    /// `start` must hold what the operation's count and datatype say, for as long as it reads that.
    pub(crate) unsafe fn new(start: *const u8) -> Self {
        Self(start.cast_mut())
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.0
    }

    /// The `count` elements, if they are one stretch of the host's memory.
    #[inline(always)]
    pub(crate) fn plain(self, count: usize, call: &Call) -> Option<Plain> {
        let plain = self.on_host(count, call.params)?;
        (!is_on_gpu(self.0, call.params, call.entered.worker)).then_some(plain)
    }

    /// The same in a [usual](Call::usual) call, where no pointer is a GPU's.
    #[inline(always)]
    pub(crate) fn on_host(self, count: usize, params: Params) -> Option<Plain> {
        let len = contiguous_len(count, params)?;
        Some(Plain { start: self.0, len })
    }

    /// The `count` elements, of any datatype and in any memory.
    #[inline(always)]
    pub(crate) fn buffer(self, count: usize, direction: Direction, call: &Call) -> Result<Buffer> {
        self.buffer_of(self.plain(count, call), count, direction, call)
    }

    /// The same for a caller that has asked for them as [`plain`](Self::plain) already.
    #[inline(always)]
    pub(crate) fn buffer_of(
        self,
        plain: Option<Plain>,
        count: usize,
        direction: Direction,
        call: &Call,
    ) -> Result<Buffer> {
        match plain.filter(|_| !call.params.memh().is_there()) {
            Some(plain) => Ok(plain.buffer()),
            None => self.any_buffer(count, direction, call),
        }
    }

    #[inline(never)]
    fn any_buffer(self, count: usize, direction: Direction, call: &Call) -> Result<Buffer> {
        let datatype = call.params.datatype().get().unwrap_or(Datatype::BYTE);
        if let Some(element_len) = datatype.element_len() {
            let len = count.checked_mul(element_len).ok_or(Error::TooLong)?;
            return stretch(self.0, len, call);
        }
        if let Some(generic) = datatype.generic() {
            // SAFETY: a datatype lasts at least until its operations have started.
            return Ok(Buffer::generic(
                unsafe { &*generic }.start(self.0, count, direction)?,
            ));
        }
        if datatype.class() != UCP_DATATYPE_IOV {
            return Err(unsupported("strided and SGL datatypes"));
        }
        // SAFETY: the buffer of this datatype is that many entries.
        let entries = unsafe { c::array(self.0.cast::<ucp_dt_iov_t>(), count) };
        let parts = entries.iter().map(|it| stretch(it.buffer, it.length, call));
        parts.collect::<Result<Vec<_>>>().map(Buffer::list)
    }
}

/// The bytes in an operation's `count` elements, if they are one stretch.
#[inline(always)]
pub(crate) fn contiguous_len(count: usize, params: Params) -> Option<usize> {
    match params.datatype().get() {
        None | Some(Datatype::BYTE) => Some(count),
        Some(datatype) => count.checked_mul(datatype.element_len()?),
    }
}

#[inline(always)]
fn is_on_gpu(start: *const u8, params: Params, worker: &Worker) -> bool {
    worker.context.gpu.as_ref().is_some_and(|gpu| {
        let memh = params.memh().get().flatten();
        match memh.filter(|it| it.offset_of(start, 1).is_some()) {
            Some(memh) => memh.region.memory_type() != MemoryType::Host,
            None => params.memory_type().get() != Some(UCS_MEMORY_TYPE_HOST) && gpu.holds(start),
        }
    })
}

/// A handle of the bytes' registration spares a card another.
fn stretch(start: *mut u8, len: usize, call: &Call) -> Result<Buffer> {
    let registered = call.params.memh().get().flatten().and_then(|memh| {
        let offset = memh.offset_of(start, len)?;
        memh.region.buffer(offset..offset + len).ok()
    });
    match (registered, &call.entered.worker.context.gpu) {
        (Some(buffer), _) => Ok(buffer),
        (None, Some(gpu)) if len > 0 && is_on_gpu(start, call.params, call.entered.worker) => {
            // SAFETY: the program keeps an operation's bytes until it is over.
            unsafe { gpu.memory(start, len) }.map(Buffer::from)
        }
        _ => Ok(Plain { start, len }.buffer()),
    }
}

/// An operation's bytes in the host's memory.
#[derive(Clone, Copy)]
pub(crate) struct Plain {
    start: *mut u8,
    pub(crate) len: usize,
}

impl Plain {
    #[inline(always)]
    pub(crate) fn buffer(self) -> Buffer {
        // SAFETY: the program leaves them to the operation until it is over.
        unsafe { Buffer::from_raw(self.start, self.len) }
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: likewise.
        unsafe { c::array(self.start, self.len) }
    }

    /// Only for a receive.
    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: likewise, and a receive's are writable.
        unsafe { c::array_mut(self.start, self.len) }
    }
}

struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: Opaque,
}

impl Generic {
    fn start(&self, buffer: *mut u8, count: usize, direction: Direction) -> Result<Packing> {
        let start = match direction {
            Direction::Pack => self.ops.start_pack,
            Direction::Unpack => self.ops.start_unpack,
        };
        let start = start.ok_or_else(|| invalid("a generic datatype lacks a start callback"))?;
        Ok(Packing {
            ops: self.ops,
            state: start(self.context, buffer, count),
            rest: None,
            refusal: None,
        })
    }
}

/// One operation's use of a generic datatype, which may be destroyed meanwhile.
struct Packing {
    ops: ucp_generic_dt_ops_t,
    state: Opaque,
    /// The bytes from the first piece that was refused as truncated, and their offset. MPICH refuses
    /// one that ends inside an element, so they are unpacked together at the end.
    rest: Option<(usize, Vec<u8>)>,
    /// What `unpack` has failed with. ucp knows that only as `Io`.
    refusal: Option<Status>,
}

thread_local! {
    static IS_PACKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs a program's `pack` or `unpack`. One that calls its worker finds that borrowed, which ends the
/// process: a check that returned an error instead would slow every call.
fn explaining_misuse<R>(call: impl FnOnce() -> R) -> R {
    static EXPLAIN: Once = Once::new();
    EXPLAIN.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if IS_PACKING.get() {
                eprintln!(
                    "ucrux: a datatype's pack or unpack must not call the worker that runs it; make \
                     that call from the request's callback"
                );
            }
            usual(info);
        }));
    });
    let was_packing = IS_PACKING.replace(true);
    let result = call();
    IS_PACKING.set(was_packing);
    result
}

impl Packing {
    fn unpack_now(&self, offset: usize, bytes: &[u8]) -> Result {
        let unpack = self.ops.unpack.ok_or(Error::Unsupported)?;
        match explaining_misuse(|| unpack(self.state, offset, bytes.as_ptr(), bytes.len())) {
            OK => Ok(()),
            failure if failure.0 < 0 => Err(failure),
            _ => Err(Error::Io.into()),
        }
    }
}

/// Ends the use of the buffer of an operation with this `result`, which a generic datatype may change.
#[inline(always)]
pub(crate) fn finish(buffer: Buffer, result: ucp::Result<()>) -> Result {
    #[inline(never)]
    fn finish_any(buffer: Buffer, result: ucp::Result<()>) -> Result {
        let packing = buffer.into_datatype::<Packing>();
        let unpacked = packing.as_ref().map_or(Ok(()), |it| match &it.rest {
            Some((offset, bytes)) => it.unpack_now(*offset, bytes),
            None => it.refusal.map_or(Ok(()), Err),
        });
        match result {
            Ok(()) | Err(Error::Io) if unpacked.is_err() => unpacked,
            _ => Ok(result?),
        }
    }
    match buffer.as_slice() {
        Some(_) => Ok(result?),
        None => finish_any(buffer, result),
    }
}

// SAFETY: UCX calls these from whichever thread has the worker.
unsafe impl Send for Packing {}

impl ucp::Datatype for Packing {
    fn packed_len(&self) -> usize {
        self.ops.packed_size.map_or(0, |it| it(self.state))
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> ucp::Result<usize> {
        let pack = self.ops.pack.ok_or(Error::Unsupported)?;
        Ok(explaining_misuse(|| {
            pack(self.state, offset, into.as_mut_ptr(), into.len())
        }))
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        // At any other offset, the transfer has started over.
        self.rest
            .take_if(|(start, rest)| *start + rest.len() != offset);
        let (_, rest) = match &mut self.rest {
            Some(rest) => rest,
            None => match self.unpack_now(offset, bytes) {
                Err(Status(UCS_ERR_MESSAGE_TRUNCATED)) => self.rest.insert((offset, Vec::new())),
                unpacked => {
                    self.refusal = self.refusal.or(unpacked.err());
                    return unpacked.map_err(|_| Error::Io);
                }
            },
        };
        (rest.try_reserve(bytes.len())).map_err(|_| Error::OutOfMemory)?;
        rest.extend(bytes);
        Ok(())
    }
}

impl Drop for Packing {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            finish(self.state);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: Opaque,
    out: Out<Datatype>,
) -> Status {
    const _: () = assert!(align_of::<Generic>() > UCP_DATATYPE_CLASS_MASK);
    let generic = Box::into_raw(Box::new(Generic { ops: *ops, context }));
    out.write(Datatype(generic.expose_provenance() | UCP_DATATYPE_GENERIC));
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: Datatype) {
    if let Some(generic) = datatype.generic().and_then(NonNull::new) {
        // SAFETY: `ucp_dt_create_generic` boxed it.
        drop(unsafe { Box::from_raw(generic.as_ptr()) });
    }
}
