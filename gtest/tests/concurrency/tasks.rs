//! Shared workers that tokio drives.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::timeout;
use ucrux::ucp::{
    Access, Buffer, EndpointHandle, Error, ListenerHandle, WorkerHandle, event::State,
};

use crate::{
    fixture::{Side, bounded, context, until},
    heap::{LONG, SHORT, allocations},
};

crate::between_tokio_workers! {
    many_tasks_call_over_one_endpoint,
    an_abandoned_calls_reply_is_discarded_and_its_sender_released,
    closing_discards_what_the_peer_has_left,
    read_only_buffers_are_sent_in_place_and_never_written,
    bytes_that_nobody_awaits_hold_up_calls,
    a_handler_may_reply,
    the_last_handles_close_delivers_what_was_sent,
    a_call_takes_a_reply_that_comes_before_its_request_is_received,
}

const _: () = {
    const fn is_shared<T: Clone + Send + Sync>() {}
    is_shared::<(WorkerHandle, EndpointHandle, ListenerHandle)>();
};

async fn many_tasks_call_over_one_endpoint([client, server]: [Side; 2]) {
    let server = tokio::spawn(async move {
        loop {
            match server.endpoint.recv().await {
                Ok(request) => drop(server.endpoint.send(request.tag, request.bytes)),
                Err(cause) => return cause,
            }
        }
    });
    let callers = (0..16).map(|task| {
        let endpoint = client.endpoint.clone();
        async move {
            for round in 0..20 {
                let request = vec![task as u8; if round == task { LONG } else { SHORT }];
                assert!(endpoint.call(task << 8 | round, request.clone()).await == Ok(request));
            }
        }
    });
    tokio::task::JoinSet::from_iter(callers).join_all().await;
    client.endpoint.close().await.unwrap();
    assert_eq!(server.await.unwrap(), Error::PeerClosed);
}

async fn an_abandoned_calls_reply_is_discarded_and_its_sender_released(
    [client, server]: [Side; 2],
) {
    for tag in 0..4 {
        let call = client.endpoint.call(tag, "question");
        assert!(timeout(Duration::ZERO, call).await.is_err());
        assert_eq!(server.endpoint.recv().await.unwrap().tag, tag);
        let late = vec![1; [SHORT, LONG][tag as usize % 2]];
        server.endpoint.send(tag, late).await.unwrap();
    }
    client.endpoint.discard_next(4);
    server.endpoint.send(4, vec![1; LONG]).await.unwrap();
    server.endpoint.send(5, "wanted").await.unwrap();
    assert_eq!(client.endpoint.recv().await.unwrap().tag, 5);
    until(|| client.counter("receives") + client.counter("unexpected_bytes") == 0).await;
}

async fn closing_discards_what_the_peer_has_left([client, server]: [Side; 2]) {
    for tag in 0..10 {
        client.endpoint.send(tag, vec![1; SHORT]).await.unwrap();
    }
    client.endpoint.flush().await.unwrap();
    drop(client);
    until(|| server.counter("unexpected_bytes") >= 10 * SHORT as u64).await;
    let Side {
        worker, endpoint, ..
    } = server;
    drop(endpoint);
    until(|| worker.counters().unwrap().get("unexpected_bytes") == Some(0)).await;
}

async fn read_only_buffers_are_sent_in_place_and_never_written([client, server]: [Side; 2]) {
    static STATIC: [u8; 3 << 20] = [7; 3 << 20];
    for len in [8, LONG, STATIC.len()] {
        let (fixed, shared) = (&STATIC[..len], Arc::<[u8]>::from(&STATIC[..len]));
        let bytes = Bytes::from(fixed.to_vec());
        let starts = [fixed.as_ptr(), shared.as_ptr(), bytes.as_ptr()].map(<*const u8>::addr);
        let buffers: [Buffer; 3] = [fixed.into(), shared.into(), bytes.into()];
        for (buffer, start) in buffers.into_iter().zip(starts) {
            let sent = client.endpoint.send(1, buffer);
            assert!(server.endpoint.recv_tag(1).await.unwrap() == fixed);
            assert_eq!(sent.await.unwrap().buffer.as_ptr().addr(), start);
        }
    }
    let list = Buffer::list([vec![0; 8].into(), "constant".into()]);
    for buffer in [list, "constant".into()] {
        let refused = client.worker.recv(1, buffer).await;
        assert_eq!(refused.unwrap_err(), Error::InvalidArgument);
    }
    let region = server
        .context
        .allocate(STATIC.len(), Access::all())
        .unwrap();
    let key = client.endpoint.unpack_key(&region.pack_key()).unwrap();
    let refused = client.endpoint.get("constant", key.at(0)).await;
    assert_eq!(refused.unwrap_err(), Error::InvalidArgument);
    client.endpoint.put(&STATIC, key.at(0)).await.unwrap();
    client.endpoint.flush().await.unwrap();
    let got = client.endpoint.get(vec![0; STATIC.len()], key.at(0)).await;
    assert!(got.unwrap().into_vec().unwrap() == STATIC);
}

async fn bytes_that_nobody_awaits_hold_up_calls([client, server]: [Side; 2]) {
    let awaited = client.endpoint.send(1, vec![1; 9 << 20]);
    client.endpoint.ready().await.unwrap();
    drop(awaited);
    let (ready, call) = (client.endpoint.ready(), client.endpoint.call(2, "held"));
    let both = async { tokio::join!(call, server.endpoint.recv_tag(2)) };
    assert!(timeout(Duration::from_millis(50), both).await.is_err());
    assert_ne!(ready.state(), State::Complete);
    assert_eq!(client.counter("receives"), 0, "the call had started");
    server.endpoint.discard_next(1);
    ready.await.unwrap();
}

async fn the_last_handles_close_delivers_what_was_sent([client, server]: [Side; 2]) {
    drop(client.worker);
    let (sent, closed) = (
        client.endpoint.send(1, vec![7; LONG]),
        client.endpoint.close(),
    );
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert!(server.endpoint.recv_tag(1).await == Ok(vec![7; LONG]));
    assert!(sent.await.is_ok() && closed.await.is_ok());
}

async fn a_call_takes_a_reply_that_comes_before_its_request_is_received(
    [client, server]: [Side; 2],
) {
    server.endpoint.send(1, "too long").await.unwrap();
    assert_eq!(
        client.endpoint.call(1, vec![7; LONG]).await.unwrap(),
        b"too long"
    );
}

async fn a_handler_may_reply([client, server]: [Side; 2]) {
    let back = server.endpoint.clone();
    (server.worker).set_am_handler(3, move |_, tag, bytes| drop(back.send(tag, bytes.to_vec())));
    assert_eq!(server.worker.execute(|_| ()).await, Err(Error::Unsupported));
    server.worker.flush().await.unwrap();
    client.endpoint.am_send(3, 42, "echo").await.unwrap();
    assert_eq!(client.endpoint.recv_tag(42).await.unwrap(), b"echo");
    server.worker.shutdown();
}

fn on_this_thread(case: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(case);
}

/// On a runtime of one thread, no driver runs between a call and the next await.
#[test]
fn a_short_send_is_over_within_its_call_and_allocates_nothing() {
    bounded(|| {
        on_this_thread(async {
            let [client, server] = Side::pair(&context(&[("TLS", "shm")])).await;
            for round in 0..200 {
                let before = allocations();
                let sent = client.endpoint.send(1, "short");
                let outcome = (sent.result(), allocations() - before);
                assert!(round < 100 || outcome == (Some(Ok(())), 0), "{outcome:?}");
                sent.await.unwrap();
                server.endpoint.recv().await.unwrap();
            }
        });
    });
}

#[test]
fn a_short_message_overtakes_a_long_one_in_mid_transfer() {
    // The first is eager, and longer than the ring. The others are single copies, and packets.
    for (settings, len) in [
        (("RNDV_THRESH", "8m"), 4 << 20),
        (("SHM_SINGLE_COPY", "y"), 32 << 20),
        (("SHM_SINGLE_COPY", "n"), 32 << 20),
    ] {
        bounded(move || {
            on_this_thread(async {
                let [client, server] = Side::pair(&context(&[("TLS", "shm"), settings])).await;
                for _ in 0..100 {
                    client.endpoint.send(0, "warm").await.unwrap();
                    server.endpoint.recv().await.unwrap();
                }
                let long = server.worker.recv(1, vec![0; len]);
                client.endpoint.send(1, vec![7; len]);
                for _ in 0..3 {
                    tokio::task::yield_now().await;
                }
                client.endpoint.send(2, "short");
                server.endpoint.recv_tag(2).await.unwrap();
                assert_eq!(long.state(), State::Submitted, "{settings:?}");
                assert!(long.await.unwrap().into_vec() == Ok(vec![7; len]));
            });
        });
    }
}

#[test]
fn calls_that_are_never_answered_leave_a_bounded_number_of_receives() {
    bounded(|| {
        on_this_thread(async {
            let [client, server] = Side::pair(&context(&[("TLS", "shm")])).await;
            for tag in 0..17_000 {
                tokio::select! {
                    _ = client.endpoint.call(tag, "anybody?") => panic!("nobody answers"),
                    request = server.endpoint.recv() => assert_eq!(request.unwrap().tag, tag),
                }
            }
            assert_eq!(client.counter("receives"), 16_384);
        });
    });
}

#[test]
fn a_task_whose_operations_are_all_over_at_once_still_yields() {
    on_this_thread(async {
        let worker = WorkerHandle::on_tokio(&context(&[("TLS", "self")])).unwrap();
        let other = tokio::spawn(async {});
        for _ in 0..1_000 {
            worker.flush().await.unwrap();
        }
        assert!(other.is_finished());
    });
}

#[test]
fn the_end_of_the_runtime_stops_its_workers() {
    let context = context(&[("TLS", "shm")]);
    let error = WorkerHandle::on_tokio(&context).unwrap_err();
    assert!(error.to_string().contains("runtime"), "{error}");
    let mut kept = None;
    on_this_thread(async {
        let worker = WorkerHandle::on_tokio(&context).unwrap();
        kept = Some((worker.recv(1, vec![0; 8]), worker));
    });
    let (unfinished, worker) = kept.unwrap();
    assert_eq!(unfinished.result(), Some(Err(Error::Canceled)));
    assert_eq!(worker.flush().result(), Some(Err(Error::Closed)));
}
