//! `--verify`: data that differs with every operation and offset, and the checks of it.

use std::{
    cell::Cell,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux::uct::{Error, Memory, Region};

use super::{Kind, SEQUENCE_LEN, Side, link::Link, patterns::Operation};
use crate::{
    Failure, Result,
    perf::{Layout, session::Role},
};

/// A put's bytes land in no set order, so the rest get this long after the last one.
const LANDING_TIME: Duration = Duration::from_secs(5);

/// Writes the data of operation `number`. It starts with the number, as a message and an atomic's
/// word do.
pub(super) fn fill(number: u64, bytes: &mut [u8]) {
    for (index, word) in (0_u64..).zip(bytes.chunks_mut(8)) {
        let noise = (number << 32 ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let value = if index == 0 {
            number
        } else {
            noise ^ noise >> 29
        };
        word.copy_from_slice(&value.to_le_bytes()[..word.len()]);
    }
}

pub(super) fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(number, &mut bytes);
    bytes
}

/// The data of a put, whose last byte is what a ping-pong watches.
fn put_payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = payload(number, len);
    bytes[len - 1] = number as u8;
    bytes
}

fn compare(what: &str, number: u64, found: &[u8], expected: &[u8]) -> Result<()> {
    let problem = match found.iter().zip(expected).position(|(a, b)| a != b) {
        _ if found.len() != expected.len() => {
            format!("has {} bytes instead of {}", found.len(), expected.len())
        }
        Some(at) => {
            let (found, expected) = (found[at], expected[at]);
            format!("has {found:#04x} instead of {expected:#04x} at byte {at}")
        }
        None => return Ok(()),
    };
    Err(Failure::new(format_args!(
        "verification failed: {what} {number} {problem}"
    )))
}

/// Checks the length, order and bytes of each active message.
pub(super) fn message_checker(link: &Link<'_>) -> impl FnMut(&[u8]) + use<> {
    let (session, alarm) = (link.session, link.alarm.clone());
    let size = session.params.size();
    let gets_acknowledgements = session.role == Role::Client && !session.test.ping_pong;
    let mut number = 0_u64;
    move |message| {
        number = number.saturating_add(1);
        if gets_acknowledgements && let Some(stated) = message.first_chunk::<SEQUENCE_LEN>() {
            number = number.max(u64::from_le_bytes(*stated));
        }
        if let Err(failure) = compare("message", number, message, &payload(number, size)) {
            alarm.raise(failure);
        }
    }
}

/// Gives each operation its data, and checks what it fetched and what the target holds.
pub(super) struct Verifier<'a> {
    side: &'a Side<'a>,
    target: Option<&'a Region>,
    /// The operation whose result has yet to be checked, and what starting it returned.
    unchecked: Cell<Option<(u64, Poll<()>)>>,
    landing_since: Cell<Option<Instant>>,
}

impl<'a> Verifier<'a> {
    /// A verifier, if one was asked for.
    pub(super) fn new(side: &'a Side<'a>, target: Option<&'a Region>) -> Option<Self> {
        side.link.session.params.verify.then(|| Self {
            side,
            target,
            unchecked: Cell::new(None),
            landing_since: Cell::new(None),
        })
    }

    /// Starts `operation` once the one before has finished with the bytes that they share.
    pub(super) fn start(
        &self,
        bytes: &mut [u8],
        number: u64,
        operation: &mut dyn Operation,
    ) -> Result<Poll<()>, Error> {
        let (link, kind) = (&self.side.link, self.side.kind);
        let Poll::Ready(()) = link.done.status()? else {
            return Err(Error::NoResource);
        };
        self.note(self.check_result(bytes));
        // The reason is in `alarm`, so any error will do to stop the loop.
        link.alarm.check().map_err(|_| Error::Canceled)?;
        match kind {
            Kind::Message => fill(number, bytes),
            Kind::Put => bytes.copy_from_slice(&put_payload(number, bytes.len())),
            _ => bytes.fill(0xff),
        }
        self.side.local.write(0, bytes)?;
        if kind == Kind::Put {
            link.endpoint.fence()?;
        }
        let started = operation(bytes, number)?;
        self.unchecked.set(Some((number, started)));
        Ok(started)
    }

    /// Whether all of operation `number` is in the target, given that its flag is.
    #[cold]
    pub(super) fn has_landed(&self, number: u64) -> bool {
        let checked = self.check_target(number);
        let since = self.landing_since.take().unwrap_or_else(Instant::now);
        if checked.is_err() && since.elapsed() < LANDING_TIME {
            self.landing_since.set(Some(since));
            return false;
        }
        self.note(checked);
        true
    }

    /// Checks the last operation of a phase, after the flush.
    pub(super) fn confirm(&self, bytes: &[u8], last: u64) {
        self.note(self.check_result(bytes));
        if self.side.link.session.role != Role::Client {
            self.note(self.check_target(last));
        }
    }

    fn check_result(&self, bytes: &[u8]) -> Result<()> {
        let Some((number, started)) = self.unchecked.take() else {
            return Ok(());
        };
        let (link, len) = (&self.side.link, bytes.len());
        let expected = match self.side.kind {
            Kind::Message | Kind::Put | Kind::Add => return Ok(()),
            Kind::Get => payload(0, len),
            Kind::FetchAdd | Kind::Swap | Kind::CompareSwap => payload(number - 1, len),
        };
        let found = match (link.session.params.layout, started) {
            (Layout::Short, Poll::Ready(())) => bytes.to_vec(),
            (Layout::Short, Poll::Pending) => link.done.reply()[..len].to_vec(),
            _ => contents(&self.side.local)?,
        };
        compare("the result of operation", number, &found, &expected)
    }

    fn check_target(&self, number: u64) -> Result<()> {
        let Some(target) = self.target else {
            return Ok(());
        };
        let expected = match self.side.kind {
            Kind::Put => put_payload(number, target.len()),
            _ => payload(number, target.len()),
        };
        compare(
            "the target of operation",
            number,
            &contents(target)?,
            &expected,
        )
    }

    fn note(&self, checked: Result<()>) {
        if let Err(failure) = checked {
            self.side.link.alarm.raise(failure);
        }
    }
}

fn contents(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes)?;
    Ok(bytes)
}
