//! Peers in other processes.

use ucrux::uct::Capabilities;
use ucrux_gtest::{Link, Progress, Stream, Target};

pub(crate) fn messages(target: &Target) {
    fn both_sides(target: &Target, link: &Link) {
        let entity = target.entity();
        let stream = Stream::to(&entity, 0);
        let endpoint = entity.connect_over(link);
        stream.send_many(&entity, &endpoint, 1000);
        entity.wait_until(|| stream.received() == 1000);
        link.meet(&entity);
    }
    let peer = target
        .require(Capabilities::INTER_PROCESS)
        .process(both_sides);
    both_sides(target, &peer);
    peer.join(&());
}
