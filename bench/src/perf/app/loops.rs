//! The application's ping-pong and its stream.

use std::iter;

use super::{Library, window};
use crate::{
    Result,
    app::{ACK_TAG, WORD, tag},
    perf::{
        recorder::Recorder,
        session::{Role, Session, Workload},
    },
};

/// The slots of a ping-pong. A stream has one for each message of a window, and then one for the
/// acknowledgement.
const SENT: usize = 0;
const RECEIVED: usize = 1;

/// The size of each slot's buffer.
pub(super) fn buffer_sizes(session: &Session<'_>) -> Vec<usize> {
    let size = session.params.size();
    match session.test.ping_pong {
        true => vec![size; 2],
        false => iter::repeat_n(size, window(size)).chain([WORD]).collect(),
    }
}

pub(super) struct Side<'a, L> {
    pub(super) session: &'a Session<'a>,
    pub(super) library: &'a L,
}

impl<L: Library> Side<'_, L> {
    #[inline(always)]
    fn wait_all(&self) -> Result<()> {
        let library = self.library;
        if !library.is_idle() {
            self.session.wait(library, || library.is_idle())?;
        }
        library.result()
    }

    #[inline(never)]
    fn ping(&self, recorder: &mut Recorder<'_>, size: usize) -> Result<()> {
        recorder.repeat(|round| {
            self.library.receive(tag(round), RECEIVED)?;
            self.library.send(tag(round), SENT, round)?;
            self.wait_all()?;
            self.library.check_payload(RECEIVED, size, round)
        })
    }

    #[inline(never)]
    fn pong(&self, recorder: &mut Recorder<'_>, size: usize) -> Result<()> {
        recorder.repeat(|round| {
            self.library.receive(tag(round), RECEIVED)?;
            self.wait_all()?;
            self.library.check_payload(RECEIVED, size, round)?;
            self.library.send(tag(round), SENT, round)?;
            self.wait_all()
        })
    }

    #[inline(never)]
    fn send_windows(&self, recorder: &mut Recorder<'_>, size: usize) -> Result<()> {
        let window = window(size);
        recorder.repeat(|round| {
            for slot in 0..window {
                let index = slot as u64;
                self.library.send(tag(index), slot, round + index)?;
            }
            self.library.receive(ACK_TAG, window)?;
            self.wait_all()
        })
    }

    /// It acknowledges a window first, so that it checks it while the next one is being written.
    #[inline(never)]
    fn receive_windows(&self, recorder: &mut Recorder<'_>, size: usize) -> Result<()> {
        let window = window(size);
        recorder.repeat(|round| {
            for slot in 0..window {
                self.library.receive(tag(slot as u64), slot)?;
            }
            self.wait_all()?;
            self.library.send(ACK_TAG, window, round)?;
            for slot in 0..window {
                (self.library).check_payload(slot, size, round + slot as u64)?;
            }
            self.wait_all()
        })
    }
}

impl<L: Library> Workload for Side<'_, L> {
    fn run(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        let size = self.session.params.size();
        match (self.session.test.ping_pong, self.session.role) {
            (true, Role::Server) => self.pong(recorder, size),
            (true, _) => self.ping(recorder, size),
            (false, Role::Server) => self.receive_windows(recorder, size),
            (false, _) => self.send_windows(recorder, size),
        }
    }

    /// The loops have checked every message.
    fn confirm(&mut self, _last: u64) -> Result<()> {
        Ok(())
    }
}
