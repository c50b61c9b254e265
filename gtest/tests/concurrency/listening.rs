//! Connecting by socket address, from tasks and from threads.

use std::{collections::BTreeSet, io, net::TcpListener, time::Duration};

use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use ucrux::ucp::{
    AsyncWorker, EndpointOptions, Error, Level, ListenerOptions, Selector, WorkerHandle,
};

use crate::fixture::{LOOPBACK, Task, bounded, context, on_threads};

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

fn on_shm() -> WorkerHandle {
    WorkerHandle::on_tokio(&context(&[("TLS", "shm")])).unwrap()
}

#[test]
fn dialling_fails_if_nobody_listens() {
    bounded(|| {
        on_threads(async {
            let address = TcpListener::bind(LOOPBACK).unwrap().local_addr().unwrap();
            let error = io::Error::from(on_shm().dial(address).await.unwrap_err());
            assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
            assert!(error.to_string().contains(&address.to_string()), "{error}");
        });
    });
}

#[test]
fn a_dropped_accept_loses_no_client() {
    bounded(|| {
        on_threads(async {
            let (client, server) = (on_shm(), on_shm());
            let listener = server.listen(LOOPBACK, &Default::default()).unwrap();
            assert!(timeout(Duration::ZERO, listener.accept()).await.is_err());
            let unseen = listener.accept();
            let first = client.dial(listener.address()).await.unwrap();
            first.send(7, "first").await.unwrap();
            drop(unseen);
            let accepted = listener.accept().await.unwrap();
            assert_eq!(accepted.recv().await.unwrap().bytes, b"first");
            assert!(accepted.remote_address().unwrap().ip().is_loopback());
            assert_eq!(first.remote_address(), Some(listener.address()));
        });
    });
}

#[test]
fn a_burst_of_clients_waits_its_turn() {
    const CLIENTS: u64 = 5_000;
    let mut files = getrlimit(Resource::Nofile);
    if files.maximum.is_some_and(|it| it < 4 * CLIENTS) {
        return ucrux_testkit::skip("this test needs a hard limit of 20,000 open files");
    }
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    bounded(|| {
        on_threads(async {
            let (client, server) = (on_shm(), on_shm());
            let listener = server.listen(LOOPBACK, &Default::default()).unwrap();
            let address = listener.address();
            let greet = |number| {
                let client = client.clone();
                async move {
                    let endpoint = client.dial(address).await.unwrap();
                    endpoint.call(number, "hello").await.unwrap()
                }
            };
            let clients: JoinSet<_> = (0..CLIENTS).map(greet).collect();
            sleep(Duration::from_millis(500)).await;
            let mut sessions = JoinSet::new();
            for _ in 0..CLIENTS {
                let endpoint = listener.accept().await.unwrap();
                sessions.spawn(async move {
                    let tag = endpoint.recv().await.unwrap().tag;
                    endpoint.send(tag, "welcome").await.unwrap();
                    tag
                });
            }
            assert!(clients.join_all().await.iter().all(|it| it == b"welcome"));
            let greeted: BTreeSet<_> = sessions.join_all().await.into_iter().collect();
            assert_eq!(greeted.len() as u64, CLIENTS);
        });
    });
}
