//! Cancelling a shared worker's receives at random points, under load.

use std::{future, pin::pin, task::Poll};

use fastrand::Rng;
use tokio::task::{JoinSet, yield_now};
use ucrux::ucp::{EndpointHandle, Selector, WorkerHandle};

use crate::fixture::Side;

crate::between_tokio_workers! {
    every_message_is_received_once_and_in_order,
}

const MESSAGES: u32 = 400;

/// Short, of several packets, a rendezvous, or a single copy.
fn message(tag: u64, number: u32) -> Vec<u8> {
    let words = match Rng::with_seed(tag << 32 | u64::from(number)).u8(..50) {
        0 => 300_000,
        1..4 => 30_000,
        4..10 => 12_000,
        _ => 2,
    };
    number.to_le_bytes().repeat(words)
}

/// Polls `future` up to `polls` times, lets others run for `pause` turns, and drops it.
async fn attempt<T>(future: impl Future<Output = T>, polls: u8, pause: u8) -> Option<T> {
    let mut future = pin!(future);
    for _ in 0..polls {
        let polled = future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context)));
        if let Poll::Ready(output) = polled.await {
            return Some(output);
        }
        yield_now().await;
    }
    for _ in 0..pause {
        yield_now().await;
    }
    None
}

async fn send_all(endpoint: EndpointHandle, tag: u64) {
    let mut random = Rng::with_seed(tag);
    for number in 0..MESSAGES {
        endpoint.ready().await.unwrap();
        let send = endpoint.send(tag, message(tag, number));
        attempt(send, random.u8(..3), random.u8(..3))
            .await
            .transpose()
            .unwrap();
    }
}

async fn receive_all(worker: WorkerHandle, endpoint: EndpointHandle, tag: u64) {
    let (mut random, mut cancelled) = (Rng::with_seed(!tag), 0);
    for number in 0..MESSAGES {
        let received = loop {
            let (polls, pause) = (random.u8(..4), random.u8(..6));
            let outcome = if random.bool() {
                attempt(endpoint.recv_tag(tag), polls, pause).await
            } else {
                let receive = worker.recv(Selector::tag(tag), vec![0; 1_200_000]);
                attempt(receive, polls, pause)
                    .await
                    .map(|it| it?.into_vec())
            };
            match outcome {
                Some(received) => break received.unwrap(),
                None => cancelled += 1,
            }
        };
        assert!(
            received == message(tag, number),
            "tag {tag}, message {number}"
        );
    }
    assert!(cancelled > MESSAGES / 10, "only {cancelled} were cancelled");
}

async fn every_message_is_received_once_and_in_order([client, server]: [Side; 2]) {
    let mut tasks = JoinSet::new();
    for tag in 0..4 {
        tasks.spawn(send_all(client.endpoint.clone(), tag));
        tasks.spawn(receive_all(
            server.worker.clone(),
            server.endpoint.clone(),
            tag,
        ));
    }
    tasks.join_all().await;
    client.endpoint.send(9, "the end").await.unwrap();
    assert_eq!(server.endpoint.recv().await.unwrap().tag, 9);
}
