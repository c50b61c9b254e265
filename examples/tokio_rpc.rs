//! An RPC server and its client on multi-threaded tokio, with timeouts and a graceful shutdown. Your own
//! program needs the feature `tokio`.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    select,
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use ucrux::ucp::{Context, EndpointHandle, ListenerHandle, WorkerHandle};

/// Accepts clients until `stop`, and then lets each finish the requests that it has begun.
async fn serve(listener: ListenerHandle, mut stop: watch::Receiver<()>) -> io::Result<()> {
    let mut sessions = JoinSet::new();
    loop {
        select! {
            client = listener.accept() => drop(sessions.spawn(session(client?, stop.clone()))),
            Some(_) = sessions.join_next() => {}
            _ = stop.changed() => break,
        }
    }
    sessions.join_all().await;
    Ok(())
}

async fn session(client: EndpointHandle, mut stop: watch::Receiver<()>) -> io::Result<()> {
    let mut requests = JoinSet::new();
    loop {
        let request = select! {
            request = client.recv() => request?,
            Some(_) = requests.join_next() => continue,
            _ = stop.changed() => break,
        };
        let client = client.clone();
        requests.spawn(async move { client.send(request.tag, answer(request.bytes).await).await });
    }
    requests.join_all().await;
    Ok(client.close().await.map(drop)?)
}

async fn answer(request: Vec<u8>) -> Vec<u8> {
    if request == b"slow" {
        sleep(Duration::from_millis(300)).await;
    }
    request.to_ascii_uppercase()
}

async fn client(worker: &WorkerHandle, address: SocketAddr) -> io::Result<()> {
    let server = worker.dial(address).await?;
    // Its late reply is discarded.
    let late = timeout(Duration::from_millis(10), server.call(0, "slow")).await;
    assert!(late.is_err());
    let mut calls = JoinSet::new();
    for id in 1..=8 {
        let server = server.clone();
        let call = async move { server.call(id, format!("call {id}")).await };
        calls.spawn(timeout(Duration::from_secs(30), call));
    }
    for reply in calls.join_all().await {
        println!("{}", String::from_utf8_lossy(&reply??));
    }
    Ok(())
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let mut config = ucrux::config::Config::from_env().map_err(io::Error::other)?;
    config.set("NET_DEVICES", "lo"); // leave this out to reach other hosts
    let context = Context::new(&ucrux::builder().config(config).build()?)?;
    let (ours, theirs) = (
        WorkerHandle::on_tokio(&context)?,
        WorkerHandle::on_tokio(&context)?,
    );
    let listener = theirs.listen(([127, 0, 0, 1], 0).into(), &Default::default())?;
    let (address, (stop, stopped)) = (listener.address(), watch::channel(()));
    let server = tokio::spawn(serve(listener, stopped));
    client(&ours, address).await?;
    drop(stop);
    server.await?
}
