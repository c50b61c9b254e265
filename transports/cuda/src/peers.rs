//! What differs between the two transports: how an interface reaches a remote region.
#![allow(unsafe_code)]

use std::time::Instant;

use ucrux_uct::{
    Access, Counters, Remote, Result, SetupError,
    transport::{EndpointId, Host, Reader},
};

use crate::queue::Place;

/// A place in a remote region, as this process can address it.
pub(crate) struct Reached<H> {
    pub(crate) address: u64,
    /// The bytes from there to the region's true end.
    pub(crate) room: usize,
    pub(crate) place: Place,
    pub(crate) hold: H,
}

/// The part of an interface that knows its peers.
///
/// # Safety
///
/// What [`reach`](Self::reach) gives must stay valid, and unrevoked, for as long as its hold.
#[allow(unused_variables)]
pub(crate) unsafe trait Peers: 'static {
    type Hold;

    fn pack_address(&self, address: &mut Vec<u8>);
    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError>;
    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<(), SetupError>;
    fn disconnect(&mut self, endpoint: EndpointId) {}

    /// Checks the key against the target's own record. `gpu` is that of the local memory.
    fn reach(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
        right: Access,
        gpu: Option<usize>,
    ) -> Result<Reached<Self::Hold>>;

    /// Reports the peers that are gone, and returns how many.
    fn upkeep(&mut self, now: Instant, host: &Host) -> usize {
        0
    }

    fn needs_upkeep(&self) -> bool {
        false
    }

    fn counters(&self, counters: &mut Counters) {}
}
