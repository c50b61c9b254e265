//! The application's calls on ucrux, with vectors for buffers and a callback for completions.

use ucrux::ucp::Callback;

use super::Library;
use crate::{
    Result,
    app::{self, Messages},
    perf::{
        session::{Engine, Session},
        ucp::Link,
    },
};

pub(super) struct OnUcrux<'a> {
    link: Link<'a>,
    messages: Messages<Callback>,
}

impl<'a> OnUcrux<'a> {
    pub(super) fn connect(session: &'a Session<'a>, sizes: Vec<usize>) -> Result<Self> {
        let (messages, link) = (Messages::new(sizes), Link::connect(session)?);
        app::post_standing_receive(&link.worker)?;
        Ok(Self { link, messages })
    }
}

impl Library for OnUcrux<'_> {
    #[inline(always)]
    fn send(&self, tag: u64, slot: usize, first: u64) -> Result<()> {
        let sent = self.messages.send(&self.link.endpoint, tag, slot, first);
        sent.map_err(|error| self.link.explain(error))
    }

    #[inline(always)]
    fn receive(&self, tag: u64, slot: usize) -> Result<()> {
        let posted = self.messages.receive(&self.link.worker, tag, slot);
        posted.map_err(|error| self.link.explain(error))
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.messages.are_complete()
    }

    #[inline(always)]
    fn result(&self) -> Result<()> {
        (self.messages.result()).map_err(|error| self.link.explain(error))
    }

    #[inline(always)]
    fn check_payload(&self, slot: usize, size: usize, first: u64) -> Result<()> {
        self.messages.check(slot, size, first)
    }
}

impl Engine for OnUcrux<'_> {
    #[inline(always)]
    fn progress(&self) -> usize {
        self.link.progress()
    }

    fn path(&self) -> Option<String> {
        self.link.path()
    }

    fn check(&self) -> Result<()> {
        self.link.check()
    }

    fn probe(&self) {
        self.link.probe();
    }
}
