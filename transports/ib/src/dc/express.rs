//! The two commonest events, done without a call: a small message, and the completion of work that
//! holds nothing. Anything unusual is left untouched for the general code, which does the same.

use std::sync::atomic::{Ordering, compiler_fence};

use ucrux_uct::{AmId, transport::EndpointId};

use super::{
    Dc,
    pool::{Dci, NO_DCI},
};
use crate::{
    mlx5::{Entry, MAX_SMALL_MESSAGE},
    wire::Tag,
};

impl Dc {
    #[inline(always)]
    pub(super) fn post_small<const N: usize>(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: &[u8; N],
        payload: &[u8],
    ) -> Option<()> {
        let Self {
            pool, resources, ..
        } = self;
        let endpoint = &mut self.endpoints[id];
        if payload.len() > MAX_SMALL_MESSAGE - N
            || self.backlog
            || !resources.may_send()
            || !endpoint.flags.is_empty()
            || endpoint.window <= resources.flow.hard
        {
            return None;
        }
        // Reading values again is cheaper than keeping them in registers that must be saved.
        compiler_fence(Ordering::SeqCst);
        let dci = if endpoint.dci == NO_DCI {
            // With none free, this is out of bounds.
            let index = pool.stack.peek();
            let dci: &mut Dci = pool.dcis.get_mut(usize::from(index))?;
            endpoint.dci = index;
            pool.stack.pop();
            // An idle queue has nothing for a fence to wait for.
            dci.initiator.sq.fence_beat = resources.fence_beat;
            dci.begin_turn(Some(id));
            dci
        } else {
            // A shared DCI has no owner.
            let dci: &mut Dci = pool.dcis.get_mut(usize::from(endpoint.dci))?;
            let sq = &dci.initiator.sq;
            if dci.owner.is_none() || !sq.has_room() || sq.is_fenced(resources) {
                return None;
            }
            dci
        };
        endpoint.window -= 1;
        (dci.initiator.sq).post_small(
            &endpoint.route.destination,
            Tag::message(am, 0),
            header,
            payload,
        );
        Some(())
    }

    /// Takes successful completions that release no buffer or operation. Returns how many it took,
    /// and whether others are waiting. The DCIs' capacity bounds the loop.
    #[inline(always)]
    pub(super) fn retire_plain(&mut self) -> (usize, bool) {
        let mut count = 0;
        while let Some(entry) = self.adapter.peek_completion() {
            if self.retire_if_plain(entry).is_none() {
                return (count, true);
            }
            self.adapter.skip_completion(entry);
            count += 1;
        }
        (count, false)
    }

    #[inline(always)]
    pub(super) fn retire_if_plain(&mut self, entry: Entry) -> Option<()> {
        let qpn = entry.is_bare_success().then(|| entry.qpn())?;
        let index = self.pool.guess(qpn);
        let dci: &mut Dci = self.pool.dcis.get_mut(usize::from(index))?;
        let (owner, queue) = (dci.owner?, &mut dci.initiator);
        if queue.qpn != qpn || queue.broken || queue.sq.holds_anything() {
            return None;
        }
        if queue.sq.advance(entry.index()) {
            dci.owner = None;
            if let Some(endpoint) = self.endpoints.get_mut(owner) {
                endpoint.dci = NO_DCI;
            }
            self.pool.stack.push(index);
        }
        Some(())
    }
}
