//! Declares the slots that move data. They differ from safe functions only in how C describes the
//! buffer, which always follows the endpoint, so each way of doing that is handled once here.

/// Each body runs inside [`Handle::enter`](crate::object::Handle::enter), and names the endpoint and
/// the buffer first.
///
/// | Form | Slots | The buffer is |
/// |---|---|---|
/// | `owning` | One for a start and a length, and one for a scatter list if it is named | A `Buffer` |
/// | `borrowing` | One for a start and a length | A slice |
/// | `described` | One for a structure, and flags | A function that makes the `Buffer` |
macro_rules! slots {
    ($($form:ident fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(slots!(@$form $($name)+ ($($parameters)*) $body);)*
    };
    (@owning $name:ident ($it:ident, $buffer:ident $(, $word:ident)*) $body:block) => {
        #[allow(unsafe_code)]
        unsafe extern "C" fn $name(
            this: &This, start: *mut u8, len: usize, desc: Desc $(, $word: u64)*
        ) -> isize {
            this.enter(#[inline(always)] move |$it| {
                // SAFETY: the caller leaves `len` bytes to the operation until it completes, or
                // under `FI_INJECT`, where they are copied, until the call returns.
                let $buffer = unsafe { this.domain.regions.buffer(start, len, desc) }?;
                $body
            })
        }
    };
    (@owning $name:ident $list:ident ($it:ident, $buffer:ident $(, $word:ident)*) $body:block) => {
        slots!(@owning $name ($it, $buffer $(, $word)*) $body);

        #[allow(unsafe_code)]
        unsafe extern "C" fn $list(
            this: &This, iov: *const iovec, descs: *const Desc, count: usize $(, $word: u64)*
        ) -> isize {
            this.enter(|$it| {
                // SAFETY: both lists have `count` items, and the caller leaves each piece to the
                // operation as it would a single buffer.
                let $buffer = unsafe { this.domain.regions.gather(iov, descs, count) }?;
                $body
            })
        }
    };
    (@borrowing $name:ident ($it:ident, $bytes:ident $(, $word:ident)*) $body:block) => {
        #[allow(unsafe_code)]
        unsafe extern "C" fn $name(this: &This, start: *const u8, len: usize $(, $word: u64)*) -> isize {
            this.enter(#[inline(always)] move |$it| {
                // SAFETY: an injection has `len` bytes of host memory, for the length of the call.
                let $bytes = unsafe { $crate::c::array(start, len) }?;
                $body
            })
        }
    };
    (@described $name:ident ($it:ident, $buffer:ident, $msg:ident: $type:ty, $flags:ident) $body:block) => {
        #[allow(unsafe_code)]
        unsafe extern "C" fn $name(this: &This, $msg: $type, $flags: u64) -> isize {
            this.enter(|$it| {
                let regions = &this.domain.regions;
                // SAFETY: the structure describes a scatter list like that of the other calls. A
                // body asks for it only where the flags say that there is one.
                let $buffer = || unsafe { regions.gather($msg.msg_iov, $msg.desc, $msg.iov_count) };
                $body
            })
        }
    };
}

pub(super) use slots;
