//! A port that goes down, at either end, and comes back.

use std::{task::Poll, time::Duration};

use ucrux_uct::{Completion, EndpointState, Error};

use crate::{
    cluster::{Cluster, TRANSPORTS},
    faults::{count_messages, send},
};

fn each_case() -> impl Iterator<Item = (Cluster, usize, String)> {
    let cases = TRANSPORTS.into_iter().flat_map(|it| [(it, 0), (it, 1)]);
    cases.map(|(transport, end)| {
        // The retry time is 2.1 s.
        let cluster = Cluster::new(transport, end, "IB_RX_QUEUE_LEN=31 RC_TIMEOUT=268ms");
        (cluster, end as usize, format!("{transport}, end {end}"))
    })
}

#[test]
fn a_short_outage_loses_nothing() {
    for (cluster, end, case) in each_case() {
        let [a, b] = [(); 2].map(|()| cluster.node());
        let (nodes, received) = ([&a, &b], count_messages(&b));
        let (endpoint, _partner) = a.connect(&b);
        cluster.settle(&nodes);
        nodes[end].adapter.set_port_down(true);
        (0..5).for_each(|_| send(&endpoint).unwrap());
        cluster.run_for(Duration::from_millis(1500), &nodes);
        assert_eq!(received.get(), 0, "{case}");
        nodes[end].adapter.set_port_down(false);
        cluster.run_for(Duration::from_secs(3), &nodes);
        let outcome = (endpoint.state(), received.get());
        assert_eq!(outcome, (EndpointState::Connected, 5), "{case}");
    }
}

#[test]
fn a_long_outage_fails_endpoints_and_new_ones_work_after_it() {
    for (cluster, end, case) in each_case() {
        let [a, b] = [(); 2].map(|()| cluster.node());
        let (nodes, received) = ([&a, &b], count_messages(&b));
        let ((endpoint, _partner), flushed) = (a.connect(&b), Completion::new());
        cluster.settle(&nodes);
        nodes[end].adapter.set_port_down(true);
        send(&endpoint).unwrap();
        assert_eq!(endpoint.flush(Some(&flushed)), Ok(Poll::Pending));
        cluster.run_for(Duration::from_secs(2), &nodes);
        assert_eq!(endpoint.state(), EndpointState::Connected, "{case}");
        cluster.run_for(Duration::from_secs(1), &nodes);
        assert_eq!(endpoint.state(), EndpointState::Failed(Error::TimedOut));
        assert_eq!(flushed.status(), Poll::Ready(Err(Error::TimedOut)));

        nodes[end].adapter.set_port_down(false);
        let (endpoint, _partner) = a.connect(&b);
        send(&endpoint).unwrap();
        cluster.run_for(Duration::from_secs(3), &nodes);
        let outcome = (endpoint.state(), received.get());
        assert_eq!(outcome, (EndpointState::Connected, 1), "{case}");
    }
}
