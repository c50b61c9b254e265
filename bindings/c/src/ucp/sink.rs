//! Where completions go.

use std::{ffi::c_void, mem::MaybeUninit, ptr, task::Poll};

use ucrux::ucp::{Callback, Completion, CompletionQueue, Envelope, MessageInfo};

use super::params::{UCRUX_FLAG_DATA, UCRUX_FLAG_MORE, UCRUX_FLAG_UNTAGGED};
use crate::{
    arguments::{Extensible, create, fill, given, invalid},
    status::{Success, call, destroy, ucrux_status},
};

/// Takes the completions of any number of operations: a callback, or a queue.
pub struct ucrux_ucp_sink {
    pub(super) callback: Callback,
    queue: Option<CompletionQueue>,
}

/// The end of one operation, or a message that a probe found.
#[repr(C)]
pub struct ucrux_ucp_completion {
    /// The size of this struct.
    pub size: usize,
    /// The operation's `context`.
    pub context: *mut c_void,
    /// How it ended.
    pub status: ucrux_status,
    /// Of a message: `UCRUX_FLAG_UNTAGGED`, `UCRUX_FLAG_DATA` and `UCRUX_FLAG_MORE`.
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
    /// Where the bytes start, which tells apart the messages of `ucrux_ucp_recv_multi`.
    pub start: *mut c_void,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_completion {}

impl ucrux_ucp_completion {
    #[inline(always)]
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
            start: ptr::null_mut(),
        }
    }

    /// Lets go of the buffer first, so that C may free it on hearing this.
    #[inline(always)]
    fn of(completion: Completion) -> Self {
        let of_message = Self::of_message(completion.message);
        let done = Self {
            context: ptr::with_exposed_provenance_mut(completion.context as usize),
            status: completion.result.status(),
            flags: of_message.flags | (u32::from(completion.more) * UCRUX_FLAG_MORE),
            len: completion.len,
            start: match completion.buffer.is_empty() {
                true => ptr::null_mut(),
                false => completion.buffer.as_ptr().cast(),
            },
            data: if completion.message.is_some() {
                of_message.data
            } else {
                completion.fetched
            },
            ..of_message
        };
        drop(completion.buffer);
        done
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
            let callback = Callback::new(
                #[inline(always)]
                move |done| callback(arg, &ucrux_ucp_completion::of(done)),
            );
            Ok(ucrux_ucp_sink {
                callback,
                queue: None,
            })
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
            let queue = CompletionQueue::new(capacity);
            Ok(ucrux_ucp_sink {
                callback: queue.clone().into(),
                queue: Some(queue),
            })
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
        let Some(queue) = &given(sink, "sink")?.queue else {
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
