//! A message that is matchable while its bytes are still on their way.
//!
//! That is an unexpected message of several packets, or one whose receive was
//! abandoned. The unexpected queue and the transfer share it.

use std::{cell::RefCell, rc::Rc};

use ucrux_uct::{Error, Result};

use super::{Requests, Slot};
use crate::MessageInfo;

#[derive(Clone)]
pub(crate) struct Landing(Rc<RefCell<State>>);

enum State {
    /// With the receive that has matched it, if one has.
    Filling(Option<Slot>),
    Full(Result<Vec<u8>>),
}

impl Landing {
    pub(crate) fn new() -> Self {
        Self(Rc::new(RefCell::new(State::Filling(None))))
    }

    pub(crate) fn full(bytes: Vec<u8>) -> Self {
        Self(Rc::new(RefCell::new(State::Full(Ok(bytes)))))
    }

    /// Ends the transfer, with the message's bytes or an error.
    pub(crate) fn fill(self, bytes: Result<Vec<u8>>, requests: &mut Requests) {
        let state = self.0.replace(State::Full(bytes));
        if let State::Filling(Some(receive)) = state {
            self.give_to(receive, requests);
        }
    }

    /// Completes `receive`, which has its message, now or when the bytes are here.
    pub(crate) fn give_to(self, mut receive: Slot, requests: &mut Requests) {
        match self.0.replace(State::Filling(None)) {
            State::Filling(_) => *self.0.borrow_mut() = State::Filling(Some(receive)),
            State::Full(bytes) => {
                let moved = bytes.and_then(|bytes| receive.buffer().adopt(bytes));
                requests.complete_transfer(receive, moved);
            }
        }
    }

    /// Cancels the receive that waits for the bytes, if it has this serial number. Gives its message,
    /// and where the bytes will be.
    pub(crate) fn abandon(
        &self,
        serial: u64,
        requests: &mut Requests,
    ) -> Option<(MessageInfo, Self)> {
        let State::Filling(receive) = &mut *self.0.borrow_mut() else {
            return None;
        };
        let receive = receive.take_if(|it| it.receive.serial == serial)?;
        let message = receive.completion.message;
        requests.complete_receive(receive, None, Err(Error::Canceled));
        Some((message?, self.clone()))
    }

    /// Lends `action` the bytes if all `len` of them are here, and gives its answer.
    pub(crate) fn lend_whole(&self, len: usize, action: impl FnOnce(&[u8]) -> bool) -> bool {
        matches!(&*self.0.borrow(), State::Full(Ok(bytes)) if bytes.len() == len && action(bytes))
    }
}
