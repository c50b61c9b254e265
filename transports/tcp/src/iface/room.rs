//! How much a connection may write and count as sent.
//!
//! Bytes that wait in the kernel for the peer's window are lost if this process ends before the
//! peer reads. So only bytes within the window count, and those need nothing of either process.

use crate::{net::Status, session::MAX_COPIED_FRAME};

/// What the kernel charges its buffer for a write, beside the bytes.
const WRITE_COST: u64 = 1 << 10;
/// This much of the window is left for control frames.
const RESERVE: u64 = 1 << 10;

/// Positions count the bytes of the session's output since its start.
#[derive(Default)]
pub(super) struct Room {
    window_end: u64,
    buffer_end: u64,
    widest_window: u64,
}

impl Room {
    /// Whether the output is known to have room up to the position `end`.
    #[inline]
    pub(super) fn reaches(&self, end: u64) -> bool {
        end + RESERVE <= self.window_end && end <= self.buffer_end
    }

    #[inline]
    pub(super) fn note_write(&mut self) {
        self.buffer_end = self.buffer_end.saturating_sub(WRITE_COST);
    }

    /// Where the peer's window ends. It asks the kernel, which has `written` bytes, only if those
    /// may lie beyond.
    pub(super) fn window_end(&mut self, status: Status<'_>, written: u64) -> u64 {
        if self.window_end < written {
            self.measure_window(status, written);
        }
        self.window_end
    }

    fn measure_window(&mut self, status: Status<'_>, written: u64) {
        let free = status.free_window().unwrap_or(i32::MAX.into());
        self.window_end = written.saturating_add_signed(free);
        self.widest_window = self.widest_window.max(free.max(0) as u64);
    }

    /// Asks the kernel, which has `written` bytes, whether any copied operation would fit.
    pub(super) fn measure(&mut self, status: Status<'_>, written: u64) -> bool {
        self.measure_window(status, written);
        // A peer with a tiny buffer never offers more.
        let needed = (MAX_COPIED_FRAME as u64 + RESERVE).min(self.widest_window / 2);
        if self.window_end <= written + needed {
            return false;
        }
        self.buffer_end = written + status.free_buffer() as u64;
        self.buffer_end > written
    }
}
