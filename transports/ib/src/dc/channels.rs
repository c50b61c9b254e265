//! The stream channels of a shared DCI.
//!
//! Requests on one channel are carried out in order, and channels run side by side. Completions
//! still come in the order of the send queue. A DCI without streams is a single channel.

use ucrux_uct::transport::EndpointId;

use crate::driver::Resources;

pub(super) struct Channels {
    /// A fence orders only its own channel, so each has a beat, as a send queue has.
    fence_beats: Box<[u64]>,
}

impl Channels {
    /// `count` is a power of two, up to 256.
    pub(super) fn new(count: usize) -> Self {
        let fence_beats = vec![0; count].into();
        Self { fence_beats }
    }

    pub(super) fn len(&self) -> usize {
        self.fence_beats.len()
    }

    /// The channel of an endpoint, or of the grants. Endpoints are numbered densely, so they take
    /// the channels in turn.
    #[inline(always)]
    pub(super) fn of(&self, sender: Option<EndpointId>) -> u8 {
        (sender.map_or(0, |id| id.index() as usize + 1) & (self.len() - 1)) as u8
    }

    /// Has the endpoint's next work request wait for earlier ones.
    pub(super) fn fence(&mut self, id: EndpointId, resources: &Resources) {
        self.fence_beats[usize::from(self.of(Some(id)))] = resources.fence_beat.wrapping_sub(1);
    }

    /// The channel's beat, for a work request that then brings it up to date.
    #[inline(always)]
    pub(super) fn take_beat(&mut self, channel: u8, resources: &Resources) -> u64 {
        std::mem::replace(
            &mut self.fence_beats[usize::from(channel)],
            resources.fence_beat,
        )
    }
}
