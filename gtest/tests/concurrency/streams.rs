//! An endpoint's byte stream under tokio's traits.

use std::{convert::Infallible, io::ErrorKind, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::JoinSet,
    time::timeout,
};

use crate::fixture::Side;

crate::between_tokio_workers! {
    hyper_speaks_http2_over_it,
    shutting_down_ends_one_direction,
    a_dropped_read_or_stream_loses_no_bytes,
    a_broken_connection_is_no_end_of_file,
    what_was_written_outlasts_the_last_handle,
    a_stopped_writer_never_gives_a_short_file,
}

/// Two writes, which at the tests' rendezvous threshold wait for their reads.
const UNFINISHED: usize = 128 << 10;

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|it| (it % 251) as u8).collect()
}

async fn hyper_speaks_http2_over_it([client, server]: [Side; 2]) {
    let reverse = service_fn(async |request: Request<Incoming>| {
        let mut body = request.collect().await.unwrap().to_bytes().to_vec();
        body.reverse();
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(body))))
    });
    let serving = server::conn::http2::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(server.endpoint.stream()), reverse);
    let serving = tokio::spawn(serving);
    let stream = TokioIo::new(client.endpoint.stream());
    let handshake = client::conn::http2::handshake(TokioExecutor::new(), stream);
    let (sender, connection) = handshake.await.unwrap();
    let connection = tokio::spawn(connection);
    let requests = [0, 1, 1_000, 70_000, 3_000_000].map(|len| {
        let mut sender = sender.clone();
        async move {
            let request = Request::post("http://ucrux/").body(Full::new(Bytes::from(pattern(len))));
            let response = sender.send_request(request.unwrap()).await.unwrap();
            let body = response.collect().await.unwrap().to_bytes();
            assert!(body.iter().rev().eq(&pattern(len)));
        }
    });
    JoinSet::from_iter(requests).join_all().await;
    drop(sender);
    connection.await.unwrap().unwrap();
    serving.await.unwrap().unwrap();
}

async fn shutting_down_ends_one_direction([client, server]: [Side; 2]) {
    let echo = tokio::spawn(async move {
        let (mut stream, mut all) = (server.endpoint.stream(), Vec::new());
        stream.read_to_end(&mut all).await.unwrap();
        stream.write_all(&all).await.unwrap();
        stream.flush().await.unwrap();
        server.endpoint.close().await.unwrap();
    });
    let (mut stream, mut back) = (client.endpoint.stream(), Vec::new());
    stream.write_all(&pattern(2 << 20)).await.unwrap();
    stream.shutdown().await.unwrap();
    assert_eq!(
        client
            .endpoint
            .stream()
            .write(b"x")
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::BrokenPipe
    );
    stream.read_to_end(&mut back).await.unwrap();
    assert!(back == pattern(2 << 20));
    echo.await.unwrap();
}

async fn a_dropped_read_or_stream_loses_no_bytes([client, server]: [Side; 2]) {
    assert!(
        timeout(Duration::ZERO, server.endpoint.stream().read_u8())
            .await
            .is_err()
    );
    client.endpoint.stream().write_all(b"abc").await.unwrap();
    for expected in *b"abc" {
        assert_eq!(server.endpoint.stream().read_u8().await.unwrap(), expected);
    }
}

async fn a_broken_connection_is_no_end_of_file([client, server]: [Side; 2]) {
    let mut stream = server.endpoint.stream();
    client.endpoint.stream().write_u8(7).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), 7);
    client.endpoint.abort();
    assert_eq!(
        stream.read_u8().await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

async fn what_was_written_outlasts_the_last_handle([client, server]: [Side; 2]) {
    let (mut stream, mut all) = (client.endpoint.stream(), Vec::new());
    drop(client);
    stream.write_all(&pattern(UNFINISHED)).await.unwrap();
    drop(stream);
    server
        .endpoint
        .stream()
        .read_to_end(&mut all)
        .await
        .unwrap();
    assert!(all == pattern(UNFINISHED));
}

async fn a_stopped_writer_never_gives_a_short_file([client, server]: [Side; 2]) {
    client
        .endpoint
        .stream()
        .write_all(&pattern(UNFINISHED))
        .await
        .unwrap();
    let unfinished = client.worker.recv(1, Vec::new());
    client.worker.shutdown();
    // Until the worker has stopped, the writes could still be fetched.
    unfinished.await.unwrap_err();
    let mut stream = server.endpoint.stream();
    let error = stream.read_to_end(&mut Vec::new()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}
