//! Connecting by socket address, from tasks and from threads.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use ucrux::ucp::{
    AsyncWorker, EndpointOptions, Error, Level, ListenerOptions, Selector, WorkerHandle,
};

use crate::fixture::{Task, bounded, context};

const LOOPBACK: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

fn pair() -> (AsyncWorker, WorkerHandle) {
    let context = context(&[("TLS", "shm,tcp"), ("NET_DEVICES", "lo")]);
    (
        AsyncWorker::new(&context).unwrap(),
        WorkerHandle::spawn(&context).unwrap(),
    )
}

#[test]
fn a_task_accepts_and_rejects_threads() {
    bounded(|| {
        let (server, client) = pair();
        let listener = server
            .listen(LOOPBACK, &ListenerOptions::default())
            .unwrap();
        let connect = || {
            client
                .connect_socket(listener.address(), &EndpointOptions::default())
                .unwrap()
        };
        let first = connect();
        let (mut seen, mut second) = (0, None);
        let accepted = listener.accept_if(|_| {
            second.get_or_insert_with(connect);
            seen += 1;
            seen == 2
        });
        let accepted = server.block_on(accepted).unwrap().unwrap();
        assert_eq!(first.flush().wait(), Err(Error::Rejected));
        let second = second.unwrap();
        second.send(1, vec![7]);
        let received = server.recv_vec(Selector::tag(1).source(accepted.peer()), 8);
        assert_eq!(server.block_on(received).unwrap().into_vec(), Ok(vec![7]));

        let mut waiting = Task::new(async {
            assert_eq!(listener.accept().await.unwrap_err().kind(), Error::Closed);
        });
        waiting.poll();
        drop(server);
        waiting.poll_if_woken();
        assert!(waiting.is_done());
    });
}

#[test]
fn a_thread_accepts_a_task() {
    bounded(|| {
        let (client, server) = pair();
        let listener = server
            .listen(LOOPBACK, &ListenerOptions::default())
            .unwrap();
        let (accept, unanswered) = (listener.accept(), listener.accept());
        let receive = server.recv(1, vec![0; 8]);
        let endpoint = client
            .connect_socket(listener.address(), &EndpointOptions::default())
            .unwrap();
        let sent = client
            .block_on(endpoint.send_at(Level::Matched, 1, vec![7]))
            .unwrap();
        assert_eq!(
            (sent.result, accept.wait(), receive.wait()),
            (Ok(()), Ok(()), Ok(()))
        );
        let source = receive.take().unwrap().message.unwrap().source;
        assert_eq!(accept.take().unwrap().peer(), source);
        drop(listener);
        assert_eq!(unanswered.wait(), Err(Error::Canceled));
    });
}
