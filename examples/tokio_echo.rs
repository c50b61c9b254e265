//! An echo server and its client on tokio. Your own program needs the feature `tokio`.
//!
//! ```sh
//! cargo run --example tokio_echo                           # both, on loopback
//! cargo run --example tokio_echo server 127.0.0.1:13337
//! cargo run --example tokio_echo client 127.0.0.1:13337
//! ```

use std::{
    env,
    error::Error,
    net::{SocketAddr, ToSocketAddrs},
    rc::Rc,
};

use tokio::task::{LocalSet, spawn_local};
use ucrux::{
    config::Config,
    ucp::{self, AsyncEndpoint, AsyncListener, AsyncWorker, Idle, Selector},
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const TEXT: u64 = 1;
const MAX_LEN: usize = 1 << 20;

async fn server(worker: Rc<AsyncWorker>, listener: AsyncListener) -> Result {
    println!("listening at {}", listener.address());
    loop {
        match listener.accept().await {
            Ok(client) => drop(spawn_local(echo(Rc::clone(&worker), client))),
            Err(error) => eprintln!("cannot accept a client: {error}"),
        }
    }
}

/// Ends when the client leaves, which fails the receive.
async fn echo(worker: Rc<AsyncWorker>, client: AsyncEndpoint) -> ucp::Result<()> {
    let from_client = Selector::tag(TEXT).source(client.peer());
    loop {
        let message = worker.recv_vec(from_client, MAX_LEN).await.into_vec()?;
        client.send(TEXT, message).await.result?;
    }
}

async fn client(worker: &AsyncWorker, address: SocketAddr) -> Result {
    let server = worker.connect_socket(address, &Default::default())?;
    let from_server = Selector::tag(TEXT).source(server.peer());
    for text in ["hello".to_owned(), "world".repeat(200_000)] {
        server.send(TEXT, text.clone()).await.result?;
        let reply = worker.recv_vec(from_server, MAX_LEN).await.into_vec()?;
        assert!(reply == text.as_bytes());
        println!("{} bytes came back", reply.len());
    }
    Ok(server.close().await.result?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (role, address): (_, SocketAddr) = match &arguments[..] {
        [role, address] if role == "server" || role == "client" => (
            &role[..],
            address.to_socket_addrs()?.next().ok_or("no such host")?,
        ),
        [role, ..] if role == "server" || role == "client" => {
            return Err("give one address, such as 127.0.0.1:13337".into());
        }
        _ => ("both", "127.0.0.1:0".parse()?),
    };
    let mut config = Config::from_env()?;
    if address.ip().is_loopback() {
        config.set("NET_DEVICES", "lo");
    }
    let context = ucp::Context::new(&ucrux::builder().config(config).build()?)?;
    let worker = Rc::new(AsyncWorker::new(&context)?);

    let tasks = LocalSet::new();
    let main = tasks.run_until(async {
        if role == "client" {
            return client(&worker, address).await;
        }
        let listener = worker.listen(address, &Default::default())?;
        let address = listener.address();
        let server = spawn_local(server(Rc::clone(&worker), listener));
        match role {
            "server" => server.await?,
            _ => client(&worker, address).await,
        }
    });
    worker.run(Idle::Tokio, main).await?
}
