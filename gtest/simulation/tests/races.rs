//! Races and awkward endings, each in the fewest calls and under many delays.

use std::{cell::RefCell, ops::Deref, rc::Rc};

use ucrux_simulation::{Links, MemoryAccess, Network, Port, Profile};
use ucrux_ucp::{
    Buffer, Callback, Completion, CompletionQueue, Datatype, Endpoint, EndpointOptions,
    EndpointRef, EndpointState, Error, Level, Notify, Remote, Worker, WorkerAddress,
};

/// From this length on, a message goes by rendezvous.
const LONG: usize = 20_000;
/// Both sides copy a part of a message this long.
const SHARED_COPY: usize = 40_000;

struct Node {
    worker: Worker,
    port: Port,
    queue: CompletionQueue,
}

struct Scene {
    network: Network,
    a: Node,
    b: Node,
}

impl Node {
    fn new(network: &Network) -> Self {
        let (context, port) = network.attach(&format!("RNDV_THRESH={LONG}"));
        let (worker, queue) = (Worker::new(&context).unwrap(), CompletionQueue::new(100));
        Self {
            worker,
            port,
            queue,
        }
    }

    fn connect_to(&self, other: &Self) -> Endpoint {
        self.connect(&other.address()).unwrap()
    }

    fn notify(&self) -> Notify {
        self.queue.notify(0)
    }

    fn results(&self) -> Vec<Result<(), Error>> {
        std::iter::from_fn(|| self.queue.pop())
            .map(|it| it.result)
            .collect()
    }
}

impl Deref for Node {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl Scene {
    fn all(memory_access: MemoryAccess) -> impl Iterator<Item = Self> {
        let profile = move |is_inter_host| Profile {
            memory_access,
            max_packet: 1024,
            send_queue: 64,
            max_delay: 20,
            refuses_copies: true,
            is_inter_host,
            links: Links::One,
        };
        (0..128).map(move |seed| {
            let network = Network::new(profile(seed < 64), seed);
            let (a, b) = (Node::new(&network), Node::new(&network));
            Self { network, a, b }
        })
    }

    fn settle(&self) {
        self.network.settle(&[&self.a, &self.b]);
    }

    /// Calls the progress of `node` alone, until all that it has queued has arrived.
    fn run(&self, node: &Node) {
        (0..50).for_each(|_| _ = node.progress_at(self.network.advance(1)));
    }

    /// Calls both workers' progress until `a` has a completion.
    fn next_of_a(&self) -> Completion {
        let round = |_| {
            let now = self.network.advance(1);
            self.a.progress_at(now);
            self.b.progress_at(now);
            self.a.queue.pop()
        };
        (0..10_000).find_map(round).unwrap()
    }

    /// An endpoint of `a`, and the handle to its other side.
    fn connected(&self) -> (Endpoint, EndpointRef) {
        let endpoint = self.a.connect_to(&self.b);
        endpoint.send(0, Vec::new(), Notify::none()).unwrap();
        self.settle();
        (
            endpoint,
            self.b.endpoint(self.b.claim(0).unwrap().message().source),
        )
    }
}

#[test]
fn a_peer_hears_of_an_abort_that_came_before_its_answer() {
    for scene in Scene::all(MemoryAccess::None) {
        scene.a.connect_to(&scene.b).abort();
        scene.settle();
        assert_eq!(scene.b.counters().get("peers"), Some(0));
    }
}

#[test]
fn an_endpoint_is_not_harmed_by_an_abort_that_came_before_it() {
    for steps in 0..4 {
        for scene in Scene::all(MemoryAccess::None) {
            let Scene { a, b, .. } = &scene;
            let aborted = a.connect_to(b);
            aborted.abort();
            // The peer may have answered the aborted connection, and been answered.
            [b, a, b][..steps].iter().for_each(|it| scene.run(it));
            let endpoint = b.connect_to(a);
            endpoint.send(1, vec![7], b.notify()).unwrap();
            endpoint.stream_recv(vec![0], b.notify()).unwrap();
            scene.settle();
            let source = a.claim(1).unwrap().message().source;
            let again = a.connect_to(b);
            again.stream_send(vec![8], Notify::none()).unwrap();
            scene.settle();
            assert_eq!((b.results(), again.peer()), (vec![Ok(()); 2], source));
            assert_eq!(aborted.state(), EndpointState::Canceled);
            aborted.close(a.notify());
            scene.settle();
            assert_eq!(a.results(), [Ok(())]);
        }
    }
}

#[test]
fn connecting_again_after_an_abort_works_however_far_the_peer_has_come() {
    for steps in 0..4 {
        for scene in Scene::all(MemoryAccess::None) {
            let Scene { a, b, .. } = &scene;
            a.connect_to(b).abort();
            [b, a, b][..steps].iter().for_each(|it| scene.run(it));
            let endpoint = a.connect_to(b);
            endpoint.send(1, vec![7], Notify::none()).unwrap();
            endpoint.close(a.notify());
            scene.settle();
            assert_eq!((a.results(), b.peek(1).is_some()), (vec![Ok(())], true));
        }
    }
}

#[test]
fn a_first_send_that_meets_an_aborted_connection_is_delivered() {
    for has_answered in [false, true] {
        for scene in Scene::all(MemoryAccess::None) {
            let Scene { a, b, .. } = &scene;
            let aborted = a.connect_to(b);
            aborted.send(1, vec![7], Notify::none()).unwrap();
            aborted.abort();
            if has_answered {
                scene.run(b);
            }
            let endpoint = b.connect_to(a);
            scene.run(a);
            endpoint.send(2, vec![8], b.notify()).unwrap();
            scene.settle();
            assert_eq!((b.results(), a.peek(2).is_some()), (vec![Ok(())], true));
        }
    }
}

#[test]
fn aborts_that_cross_leave_nothing() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        a.connect_to(b).abort();
        b.connect_to(a).abort();
        scene.settle();
        assert_eq!([a, b].map(|it| it.counters().get("peers")), [Some(0); 2]);
    }
}

#[test]
fn a_damaged_address_that_still_leads_to_a_worker_fails_its_endpoint() {
    for scene in Scene::all(MemoryAccess::None) {
        let mut bytes = scene.b.address().as_bytes().to_vec();
        bytes[1] ^= 2;
        let address = WorkerAddress::from_bytes(&bytes).unwrap();
        let endpoint = scene.a.connect(&address).unwrap();
        let delivered = scene.a.notify().at(Level::Matched);
        endpoint.send(1, Vec::new(), delivered).unwrap();
        scene.settle();
        assert_eq!(scene.a.results(), [Err(Error::Unreachable)]);
        assert_eq!(scene.b.counters().get("peers"), Some(0));
    }
}

#[test]
fn connecting_again_while_the_peer_connects_fails_neither() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        drop(a.connect_to(b));
        let endpoints = [a.connect_to(b), b.connect_to(a)];
        scene.settle();
        assert_eq!(
            endpoints.each_ref().map(|it| it.state()),
            [EndpointState::Connected; 2]
        );
    }
}

#[test]
fn an_abort_spares_a_connection_that_has_met_another() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        let lasting = b.connect_to(a);
        a.connect_to(b).close(a.notify());
        scene.run(a);
        scene.run(b);
        // It takes the `Hello` of `lasting`, which has answered the first endpoint's.
        let brief = a.connect_to(b);
        a.progress_at(scene.network.advance(1));
        brief.abort();
        scene.settle();
        assert_eq!(
            (lasting.state(), a.results()),
            (EndpointState::Connected, vec![Ok(())])
        );
    }
}

#[test]
fn a_long_message_that_crosses_a_goodbye_holds_up_no_close_and_takes_no_receive() {
    for scene in Scene::all(MemoryAccess::None) {
        let (Scene { a, b, .. }, (endpoint, back)) = (&scene, scene.connected());
        let standing = a.recv(1, Buffer::up_to(LONG), a.notify()).unwrap();
        back.inject(2, b"short").unwrap();
        back.send(1, vec![1; LONG], b.notify()).unwrap();
        scene.run(b);
        endpoint.close(a.notify());
        scene.settle();
        assert_eq!(
            (a.results(), b.results()),
            (vec![Ok(())], vec![Err(Error::PeerClosed)])
        );
        assert!(a.cancel(standing) && a.peek(2).is_some());
    }
}

#[test]
fn a_long_message_that_is_received_after_a_goodbye_fails_alone() {
    for scene in Scene::all(MemoryAccess::Rdma) {
        let (a, (endpoint, back)) = (&scene.a, scene.connected());
        a.set_error_handler(|_, cause| panic!("an orderly close has failed: {cause}"));
        back.send(1, vec![7; LONG], Notify::none()).unwrap();
        scene.settle();
        endpoint.close(a.notify());
        a.recv(1, vec![0; LONG], a.notify()).unwrap();
        scene.settle();
        assert_eq!(a.results(), [Err(Error::ConnectionReset), Ok(())]);
    }
}

#[test]
fn a_flush_that_waits_for_a_long_message_leaves_a_later_refusal_to_the_next() {
    for scene in Scene::all(MemoryAccess::None) {
        let (Scene { a, b, .. }, (endpoint, _)) = (&scene, scene.connected());
        endpoint.send(1, vec![7; LONG], Notify::none()).unwrap();
        endpoint.flush(a.notify()).unwrap();
        endpoint.put_inject(&[1], Remote::by_id(0, 0)).unwrap();
        b.recv(1, vec![0; LONG], Notify::none()).unwrap();
        scene.settle();
        assert_eq!(a.results(), [Ok(())]);
        endpoint.flush(a.notify()).unwrap();
        scene.settle();
        assert_eq!(a.results(), [Err(Error::InvalidKey)]);
    }
}

#[test]
fn closes_that_cross_both_succeed() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        let (first, second) = (a.connect_to(b), b.connect_to(a));
        scene.settle();
        first.close(a.notify());
        second.close(b.notify());
        scene.settle();
        assert_eq!([a.results(), b.results()], [[Ok(())]; 2]);
    }
}

#[test]
fn a_close_does_not_wait_for_its_own_unread_stream() {
    for scene in Scene::all(MemoryAccess::None) {
        let a = &scene.a;
        let endpoint = a.connect_to(a);
        endpoint.stream_send(vec![1; LONG], a.notify()).unwrap();
        endpoint.close(a.notify());
        scene.settle();
        assert_eq!(a.results(), [Err(Error::ConnectionReset), Ok(())]);
    }
}

#[test]
fn a_stream_gives_no_bytes_after_those_that_a_death_has_lost() {
    for scene in Scene::all(MemoryAccess::None) {
        let (Scene { network, a, b }, (endpoint, back)) = (&scene, scene.connected());
        for len in [LONG, 1] {
            endpoint.stream_send(vec![1; len], Notify::none()).unwrap();
            back.stream_recv(vec![0; len], b.notify()).unwrap();
        }
        scene.run(a);
        network.kill(a.port);
        scene.run(b);
        assert_eq!(b.results(), [Err(Error::ConnectionReset); 2]);
    }
}

#[test]
fn a_synchronous_send_completes_only_when_all_of_it_has_arrived() {
    for scene in Scene::all(MemoryAccess::None) {
        let (Scene { a, b, .. }, (endpoint, _)) = (&scene, scene.connected());
        b.recv(1, Buffer::up_to(LONG), b.notify()).unwrap();
        (endpoint.send(1, vec![1; LONG - 1], a.notify().at(Level::Matched))).unwrap();
        scene.next_of_a().result.unwrap();
        assert_eq!(b.results(), [Ok(())]);
    }
}

#[test]
fn an_active_message_that_an_abort_overtakes_leaves_no_gap() {
    for scene in Scene::all(MemoryAccess::None) {
        let (Scene { network, a, b }, (endpoint, _)) = (&scene, scene.connected());
        let (_kept, lengths) = (b.connect_to(a), Rc::new(RefCell::new(Vec::new())));
        let heard = Rc::clone(&lengths);
        b.set_am_handler(0, move |message| heard.borrow_mut().push(message.len()));
        for len in [2000, 1] {
            endpoint
                .am_send(0, 0, vec![1; len], Notify::none())
                .unwrap();
        }
        scene.run(a);
        let mut late = network.intercept(b.port);
        network.deliver(b.port, late.pop_front().unwrap());
        endpoint.abort();
        scene.settle();
        late.into_iter().for_each(|it| network.deliver(b.port, it));
        scene.settle();
        assert_eq!(lengths.take(), [2000, 1]);
    }
}

#[test]
fn a_stream_goes_on_after_a_receive_that_has_waited_to_end_its_loan() {
    for scene in Scene::all(MemoryAccess::Loans) {
        let (b, (endpoint, back)) = (&scene.b, scene.connected());
        for len in [SHARED_COPY, 1] {
            back.stream_recv_exact(vec![0; len], b.notify()).unwrap();
        }
        (endpoint.stream_send(vec![1; SHARED_COPY + 1], Notify::none())).unwrap();
        scene.settle();
        assert_eq!(b.results(), [Ok(()); 2]);
    }
}

#[test]
fn a_receive_that_has_its_bytes_outlasts_the_close_while_it_ends_its_loan() {
    for scene in Scene::all(MemoryAccess::Loans) {
        let (b, (endpoint, _)) = (&scene.b, scene.connected());
        b.recv(1, vec![0; SHARED_COPY], b.notify()).unwrap();
        endpoint
            .send(1, vec![1; SHARED_COPY], Notify::none())
            .unwrap();
        drop(endpoint);
        scene.settle();
        assert_eq!(b.results(), [Ok(())]);
    }
}

#[test]
fn closing_waits_for_a_stream_receive_that_is_fetching_and_cancels_it() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        let (reader, writer) = (a.connect_to(b), b.connect_to(a));
        writer.stream_send(vec![1; LONG], b.notify()).unwrap();
        scene.settle();
        (reader.stream_recv_exact(vec![0; 2 * LONG], a.notify())).unwrap();
        reader.close(a.notify());
        scene.settle();
        assert_eq!(a.results(), [Err(Error::Canceled), Ok(())]);
        assert_eq!(b.results(), [Ok(())]);
    }
}

#[test]
fn a_long_stream_send_fails_once_its_reader_has_closed() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        let (reader, writer) = (a.connect_to(b), b.connect_to(a));
        writer.stream_send(vec![1; LONG], b.notify()).unwrap();
        scene.settle();
        drop(reader);
        writer.stream_send(vec![2; LONG], b.notify()).unwrap();
        scene.settle();
        assert_eq!(b.results(), [Err(Error::ConnectionReset); 2]);

        writer.stream_send(vec![3], Notify::none()).unwrap();
        let reader = a.connect_to(b);
        reader.stream_recv(vec![0], a.notify()).unwrap();
        scene.settle();
        assert_eq!(a.results(), [Err(Error::ConnectionReset)]);
    }
}

#[test]
fn a_stream_send_that_cannot_be_packed_leaves_no_silent_gap() {
    struct Unpackable;

    impl Datatype for Unpackable {
        fn packed_len(&self) -> usize {
            4
        }
    }

    for scene in Scene::all(MemoryAccess::None) {
        let (writer, reader) = scene.connected();
        for buffer in [
            vec![1; 4].into(),
            Buffer::generic(Unpackable),
            vec![3; 4].into(),
        ] {
            writer.stream_send(buffer, Notify::none()).unwrap();
        }
        (reader.stream_recv_exact(vec![0; 8], scene.b.notify())).unwrap();
        scene.settle();
        let read = scene.b.queue.pop().unwrap();
        assert_eq!((read.result, read.len), (Err(Error::Unsupported), 4));
    }
}

#[test]
fn a_new_separate_endpoint_does_not_inherit_a_closed_ones_connection() {
    for scene in Scene::all(MemoryAccess::None) {
        let Scene { a, b, .. } = &scene;
        let mut options = EndpointOptions::default();
        options.separate = true;
        let connect = |from: &Node, to: &Node| from.connect_with(&to.address(), &options).unwrap();
        let (first, _other_side) = (connect(a, b), connect(b, a));
        let old = first.peer();
        drop(first);
        scene.settle();
        assert_ne!(connect(a, b).peer(), old);
    }
}

#[test]
fn a_receive_that_is_abandoned_in_mid_transfer_gives_its_buffer_back() {
    for scene in Scene::all(MemoryAccess::None) {
        let (endpoint, _) = scene.connected();
        endpoint.send(1, vec![7; LONG], Notify::none()).unwrap();
        scene.settle();
        let b = &scene.b;
        b.abandon(b.recv(1, vec![0; 2 * LONG], b.notify()).unwrap());
        b.recv(1, vec![0; LONG], b.notify()).unwrap();
        scene.settle();
        let (again, abandoned) = (b.queue.pop().unwrap(), b.queue.pop().unwrap());
        assert_eq!(abandoned.result, Err(Error::Canceled));
        assert_eq!(abandoned.buffer.len(), 2 * LONG);
        assert_eq!(again.into_vec().unwrap(), [7; LONG]);
    }
}

#[test]
fn a_dropped_worker_reports_every_close_of_a_chain() {
    let Scene { a, b, .. } = Scene::all(MemoryAccess::None).next().unwrap();
    let endpoints = Rc::new(RefCell::new(
        (0..20).map(|_| a.connect_to(&b)).collect::<Vec<_>>(),
    ));
    let (rest, itself) = (
        Rc::clone(&endpoints),
        Rc::new(RefCell::new(None::<Callback>)),
    );
    let next = Rc::clone(&itself);
    let close_next = Callback::new(move |_| {
        let endpoint = rest.borrow_mut().pop();
        if let Some((endpoint, callback)) = endpoint.zip(next.borrow().clone()) {
            endpoint.close(callback.notify(0));
        }
    });
    a.recv(1, vec![0], close_next.notify(0)).unwrap();
    itself.replace(Some(close_next));
    drop(a);
    assert_eq!(endpoints.borrow().len(), 0);
    itself.take();
}
