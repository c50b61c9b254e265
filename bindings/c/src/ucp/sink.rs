//! Where completions go, and the parameters that every operation takes.

use std::{ffi::c_void, mem::MaybeUninit, ptr, task::Poll};

use ucrux::ucp::{
    Buffer, Callback, Completion, CompletionQueue, Envelope, Error, Level, MessageInfo, Notify,
    PeerId, Selector,
};

use super::memory::ucrux_ucp_region;
use crate::{
    arguments::{Extensible, create, extent, fill, given, invalid, parameters},
    status::{Failure, Success, call, destroy, ucrux_status},
};

/// A send or put completes when its buffer is free.
pub const UCRUX_LEVEL_LOCAL: u32 = 0;
/// It completes when the bytes will arrive even if this process exits.
pub const UCRUX_LEVEL_TRANSMITTED: u32 = 1;
/// It completes when the peer has the bytes.
pub const UCRUX_LEVEL_DELIVERED: u32 = 2;
/// A send completes when a receive has matched it.
pub const UCRUX_LEVEL_MATCHED: u32 = 3;

/// The message has no tag, or the receive takes such messages.
pub const UCRUX_FLAG_UNTAGGED: u32 = 1;
/// The message carries `data`.
pub const UCRUX_FLAG_DATA: u32 = 2;
/// Only a failure is reported.
pub const UCRUX_FLAG_ERRORS_ONLY: u32 = 4;

enum Sink {
    Callback(Callback),
    Queue(CompletionQueue),
}

/// Takes the completions of any number of operations: a callback, or a queue.
pub struct ucrux_ucp_sink(Sink);

/// The end of one operation, or a message that a probe found.
#[repr(C)]
pub struct ucrux_ucp_completion {
    /// The size of this struct.
    pub size: usize,
    /// The operation's `context`.
    pub context: *mut c_void,
    /// How it ended.
    pub status: ucrux_status,
    /// Of a message: `UCRUX_FLAG_UNTAGGED` and `UCRUX_FLAG_DATA`.
    pub flags: u32,
    /// How many bytes moved.
    pub len: usize,
    /// A message's length as sent, also when it was truncated.
    pub message_len: usize,
    /// A message's tag.
    pub tag: u64,
    /// The peer that sent a message.
    pub source: u64,
    /// A message's data, or an atomic's old value.
    pub data: u64,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_completion {}

impl ucrux_ucp_completion {
    pub(super) fn of_message(message: Option<MessageInfo>) -> Self {
        let envelope = message.map_or(Envelope::tagged(0), |message| message.envelope);
        let flag = |set: bool, flag: u32| u32::from(set) * flag;
        Self {
            size: size_of::<Self>(),
            context: ptr::null_mut(),
            status: ().status(),
            flags: flag(!envelope.is_tagged(), UCRUX_FLAG_UNTAGGED)
                | flag(envelope.data().is_some(), UCRUX_FLAG_DATA),
            len: 0,
            message_len: message.map_or(0, |message| message.len),
            tag: envelope.tag(),
            source: message.map_or(0, |message| message.source.to_bits()),
            data: envelope.data().unwrap_or(0),
        }
    }

    /// Lets go of the buffer first, so that C may free it on hearing this.
    fn of(completion: Completion) -> Self {
        let of_message = Self::of_message(completion.message);
        Self {
            context: ptr::with_exposed_provenance_mut(completion.context as usize),
            status: completion.result.status(),
            len: completion.len,
            data: if completion.message.is_some() {
                of_message.data
            } else {
                completion.fetched
            },
            ..of_message
        }
    }
}

/// How an operation is done. Each takes the fields that apply to it.
#[repr(C)]
pub struct ucrux_ucp_params {
    /// The size of this struct.
    pub size: usize,
    /// Where its one completion goes. Without a sink nobody hears when the buffer is free.
    pub sink: *const ucrux_ucp_sink,
    /// Comes back in the completion.
    pub context: *mut c_void,
    /// A `UCRUX_LEVEL_` value.
    pub level: u32,
    /// `UCRUX_FLAG_` flags.
    pub flags: u32,
    /// A region that the buffer lies in, which spares registering it.
    pub region: *const ucrux_ucp_region,
    /// With `UCRUX_FLAG_DATA`, a word that travels beside the tag.
    pub data: u64,
    /// The bits of the tag that a receive or probe ignores.
    pub ignore: u64,
    /// The one peer that a receive or probe is for; by default, any.
    pub source: u64,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_params {}

/// Parameters that were checked, and whose pointers are valid.
pub(super) struct Params(ucrux_ucp_params, Level);

impl Params {
    #[inline]
    pub(super) unsafe fn read(params: *const ucrux_ucp_params) -> Result<Self, Failure> {
        // SAFETY: the caller vouches for the struct.
        let params = unsafe { parameters(params) }?;
        if params.flags & !(UCRUX_FLAG_UNTAGGED | UCRUX_FLAG_DATA | UCRUX_FLAG_ERRORS_ONLY) != 0 {
            return Err(invalid("`flags` is not made of UCRUX_FLAG_ flags"));
        }
        let level = match params.level {
            UCRUX_LEVEL_LOCAL => Level::Local,
            UCRUX_LEVEL_TRANSMITTED => Level::Transmitted,
            UCRUX_LEVEL_DELIVERED => Level::Delivered,
            UCRUX_LEVEL_MATCHED => Level::Matched,
            _ => return Err(invalid("`level` is not a UCRUX_LEVEL_ value")),
        };
        Ok(Self(params, level))
    }

    fn has(&self, flag: u32) -> bool {
        self.0.flags & flag != 0
    }

    pub(super) fn notify(&self) -> Notify {
        let context = self.0.context.expose_provenance() as u64;
        // SAFETY: `read` demands valid pointers.
        let notify = match unsafe { self.0.sink.as_ref() }.map(|sink| &sink.0) {
            Some(Sink::Callback(callback)) => callback.notify(context),
            Some(Sink::Queue(queue)) => queue.notify(context),
            None => Notify::none(),
        };
        let notify = notify.at(self.1);
        if self.has(UCRUX_FLAG_ERRORS_ONLY) {
            notify.errors_only()
        } else {
            notify
        }
    }

    pub(super) fn envelope(&self, tag: u64) -> Envelope {
        let envelope = if self.has(UCRUX_FLAG_UNTAGGED) {
            Envelope::untagged()
        } else {
            Envelope::tagged(tag)
        };
        if self.has(UCRUX_FLAG_DATA) {
            envelope.with_data(self.0.data)
        } else {
            envelope
        }
    }

    pub(super) fn selector(&self, tag: u64) -> Selector {
        let selector = if self.has(UCRUX_FLAG_UNTAGGED) {
            Selector::untagged()
        } else {
            Selector::masked(tag, !self.0.ignore)
        };
        selector.source(PeerId::from_bits(self.0.source))
    }

    /// The caller's bytes, which must stay valid until the operation completes.
    pub(super) unsafe fn buffer(
        &self,
        start: *const c_void,
        len: usize,
    ) -> Result<Buffer, Failure> {
        let start = extent(start.cast::<u8>(), len)?.as_ptr().cast::<u8>();
        // SAFETY: `read` demands valid pointers, and the caller vouches for the bytes.
        unsafe {
            let Some(ucrux_ucp_region { region, .. }) = self.0.region.as_ref() else {
                return Ok(Buffer::from_raw(start, len));
            };
            let offset = start.addr().wrapping_sub(region.as_ptr().addr());
            Ok(region.buffer(offset..offset.checked_add(len).ok_or(Error::OutOfRange)?)?)
        }
    }
}

/// Makes a sink that calls `callback` with each completion, which lasts until it returns.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_sink_create_callback(
    callback: Option<extern "C" fn(arg: *mut c_void, completion: &ucrux_ucp_completion)>,
    arg: *mut c_void,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_sink>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let callback = given(callback, "callback")?;
            let callback =
                Callback::new(move |done| callback(arg, &ucrux_ucp_completion::of(done)));
            Ok(ucrux_ucp_sink(Sink::Callback(callback)))
        })
    })
}

/// Makes a sink that keeps completions. While `capacity` are unread, operations that name it get
/// `UCRUX_ERR_NO_RESOURCE`; none is ever lost.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_sink_create_queue(
    capacity: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_sink>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            Ok(ucrux_ucp_sink(Sink::Queue(CompletionQueue::new(capacity))))
        })
    })
}

/// Takes a queue's oldest completion, or gives `UCRUX_IN_PROGRESS`. It does not call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_sink_pop(
    sink: Option<&ucrux_ucp_sink>,
    out: *mut ucrux_ucp_completion,
) -> ucrux_status {
    call(|| {
        let Sink::Queue(queue) = &given(sink, "sink")?.0 else {
            return Err(invalid("the sink is a callback, not a queue"));
        };
        if queue.is_empty() {
            return Ok(Poll::Pending);
        }
        let oldest = || {
            Ok(ucrux_ucp_completion::of(
                queue.pop().expect("the queue is not empty"),
            ))
        };
        // SAFETY: the header's contract on pointers.
        unsafe { fill(out, oldest) }.map(Poll::Ready)
    })
}

/// Destroys the handle. A callback still runs for operations that are under way.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_sink_destroy(sink: Option<Box<ucrux_ucp_sink>>) {
    destroy(sink);
}
