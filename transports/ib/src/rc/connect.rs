//! Creating and pairing connections.

use std::{ops::Deref, time::Duration};

use ucrux_config::{Config, Settings};
use ucrux_rdma_core_sys::*;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{
    SetupError,
    transport::{EndpointId, Reader},
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U32};

use super::{Link, Rc, link::State};
use crate::{
    keepalive::Locality,
    local_peers::ProcessName,
    queue::{Adapter, Ring, SendQueue},
    settings::{IbSettings, RcSettings, ReliableSettings},
    wire,
};

const MAX_24_BITS: u32 = 0xff_ffff;
/// How long a partner may take to connect its side, if nothing is sent to it meanwhile.
const CONNECT_WINDOW: Duration = Duration::from_secs(120);

/// What follows the port's address in an endpoint's.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct QpAddress {
    qpn: U32,
    /// The first packet sequence number.
    psn: U32,
    /// How many gets and atomics it answers at once.
    rd_atomic: u8,
    process: ProcessName,
}

/// Reads the three groups under one transport's prefixes.
pub(crate) fn read_settings<I, R, C>(
    config: &Config,
) -> Result<(IbSettings, ReliableSettings, RcSettings), SetupError>
where
    I: Settings + Deref<Target = IbSettings>,
    R: Settings + Deref<Target = ReliableSettings>,
    C: Settings + Deref<Target = RcSettings>,
{
    let (ib, reliable, rc) = (
        config.read::<I>()?,
        config.read::<R>()?,
        config.read::<C>()?,
    );
    Ok(((*ib).clone(), (*reliable).clone(), (*rc).clone()))
}

impl<A: Adapter> Rc<A> {
    pub(super) fn create_link(
        &mut self,
        id: EndpointId,
        address: &mut Vec<u8>,
    ) -> Result<(), SetupError> {
        let path = &*self.resources.path;
        let ring = self.adapter.create_rc_ring(path)?;
        ring.qp()
            .initialize(path.qp_attributes(), IBV_QP_ACCESS_FLAGS)?;
        let (qpn, psn) = (ring.qp().number(), random_secret()? as u32 & MAX_24_BITS);
        path.address.pack(address);
        let ours = QpAddress {
            qpn: qpn.into(),
            psn: psn.into(),
            rd_atomic: path.rd_atomic,
            process: self.resources.process,
        };
        address.extend(ours.as_bytes());

        let link = Link::new(
            SendQueue::new(ring, path),
            id,
            self.resources.flow.size,
            psn,
        );
        let key = self.links.insert(link) as u32;
        self.endpoints.insert(id, key);
        self.by_qpn.insert(qpn, key);
        Ok(())
    }

    pub(super) fn pair_link(
        &mut self,
        id: EndpointId,
        mut partner: Reader<'_>,
    ) -> Result<(), SetupError> {
        let (path, key) = (&*self.resources.path, self.endpoints[id]);
        let peer = path.unpack_peer(&mut partner)?;
        let theirs: QpAddress = wire::read(&mut partner)?;
        let (qpn @ 0..=MAX_24_BITS, psn @ 0..=MAX_24_BITS, rd_atomic @ 1..) =
            (theirs.qpn.get(), theirs.psn.get(), theirs.rd_atomic)
        else {
            return Err(partner.invalid("names no possible queue pair"));
        };
        partner.finish()?;

        let link = &mut self.links[key as usize];
        let locality = Locality::new(path.is_on_this_host(&peer));
        let attributes = ibv_qp_attr {
            timeout: path.timeout_code(locality),
            ah_attr: path.route(peer.location),
            path_mtu: path.address.mtu.min(peer.mtu).into(),
            max_rd_atomic: path.rd_atomic.min(rd_atomic),
            dest_qp_num: qpn,
            rq_psn: psn,
            sq_psn: link.psn,
            ..path.qp_attributes()
        };
        link.sq.ring.qp().connect(attributes)?;
        link.state = State::Open;
        link.probes_from = Some(self.resources.read_clock() + CONNECT_WINDOW);
        self.unconfirmed += 1;
        link.leaves_the_process = theirs.process != self.resources.process;
        self.resources.keepalive.watch(key, locality);
        if locality == Locality::ThisHost {
            self.resources
                .keepalive
                .local_peers
                .watch(key, theirs.process);
        }
        Ok(())
    }
}
