//! The same RPC loop on multi-threaded tokio, over ucrux, `TcpStream` and `UnixStream`.
//!
//! A client process and a server process each have a default runtime. Every task of the client has a
//! connection of its own, on which it sends 64 bytes and checks their echo. A row with one connection has
//! all tasks share an endpoint instead. The ways take turns, and each figure is the median of its rounds.
//!
//! `cargo bench -p ucrux-bench --bench async_rpc [-- ROUNDS]`

use std::{
    env,
    io::{self, BufRead, BufReader},
    process::{self, Command, Stdio},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::JoinSet,
};
use ucrux::{
    config::Config,
    ucp::{Context, EndpointHandle, WorkerHandle},
};

const LEN: usize = 64;
const WARM_UP: Duration = Duration::from_millis(100);
const RUN: Duration = Duration::from_millis(300);
const WAYS: [&str; 6] = [
    "TcpStream",
    "UnixStream",
    "shm",
    "tcp",
    "shm, one connection",
    "tcp, one connection",
];

fn worker(way: &str) -> io::Result<WorkerHandle> {
    let mut config = Config::default();
    config.set("NET_DEVICES", "lo");
    if way.starts_with("tcp") {
        config.set("TLS", "tcp");
    }
    let context = Context::new(&ucrux::builder().config(config).build()?)?;
    Ok(WorkerHandle::on_tokio(&context)?)
}

async fn echo_bytes(mut client: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut request = [0; LEN];
    loop {
        client.read_exact(&mut request).await?;
        client.write_all(&request).await?;
    }
}

async fn echo_messages(client: EndpointHandle) -> io::Result<()> {
    loop {
        let request = client.recv().await?;
        client.send(request.tag, request.bytes).await?;
    }
}

/// Prints its address, and serves for ever.
async fn serve(way: &str) -> io::Result<()> {
    match way {
        "TcpStream" => {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            println!("{}", listener.local_addr()?);
            loop {
                let (client, _) = listener.accept().await?;
                client.set_nodelay(true)?;
                tokio::spawn(echo_bytes(client));
            }
        }
        "UnixStream" => {
            let name = format!("\0ucrux-rpc-{}", process::id());
            let listener = UnixListener::bind(&name)?;
            println!("{name}");
            loop {
                tokio::spawn(echo_bytes(listener.accept().await?.0));
            }
        }
        _ => {
            let listener = worker(way)?.listen(([127, 0, 0, 1], 0).into(), &Default::default())?;
            println!("{}", listener.address());
            loop {
                tokio::spawn(echo_messages(listener.accept().await?));
            }
        }
    }
}

enum Connection {
    Tcp(TcpStream),
    Unix(UnixStream),
    Ucrux(EndpointHandle),
}

impl Connection {
    async fn call(&mut self, id: u64, request: Vec<u8>) -> io::Result<Vec<u8>> {
        async fn exchange(
            stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
            request: &[u8],
        ) -> io::Result<Vec<u8>> {
            stream.write_all(request).await?;
            let mut reply = vec![0; LEN];
            stream.read_exact(&mut reply).await?;
            Ok(reply)
        }
        match self {
            Self::Tcp(stream) => exchange(stream, &request).await,
            Self::Unix(stream) => exchange(stream, &request).await,
            Self::Ucrux(endpoint) => Ok(endpoint.call(id, request).await?),
        }
    }

    /// Makes calls until `end`, and counts those from `start` on.
    async fn count_calls(mut self, task: u64, start: Instant, end: Instant) -> io::Result<u64> {
        let mut counted = 0;
        for call in 0.. {
            let reply = self.call(task << 32 | call, vec![call as u8; LEN]).await?;
            assert_eq!(reply, [call as u8; LEN]);
            match Instant::now() {
                now if now >= end => break,
                now => counted += u64::from(now >= start),
            }
        }
        Ok(counted)
    }
}

async fn connect(way: &str, address: &str, tasks: u64) -> io::Result<Vec<Connection>> {
    let worker = (!way.ends_with("Stream"))
        .then(|| worker(way))
        .transpose()?;
    let mut connections = Vec::new();
    for _ in 0..tasks {
        connections.push(match (&worker, connections.first()) {
            (_, Some(Connection::Ucrux(first))) if way.ends_with("one connection") => {
                Connection::Ucrux(first.clone())
            }
            (Some(worker), _) => {
                let address = address.parse().map_err(io::Error::other)?;
                Connection::Ucrux(worker.dial(address).await?)
            }
            _ if way == "UnixStream" => Connection::Unix(UnixStream::connect(address).await?),
            _ => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Connection::Tcp(stream)
            }
        });
    }
    Ok(connections)
}

async fn calls_per_second(way: &str, address: &str, tasks: u64) -> io::Result<f64> {
    let connections = connect(way, address, tasks).await?;
    let start = Instant::now() + WARM_UP;
    let callers: JoinSet<_> = (0..)
        .zip(connections)
        .map(|(task, it)| it.count_calls(task, start, start + RUN))
        .collect();
    let calls: io::Result<u64> = callers.join_all().await.into_iter().sum();
    Ok(calls? as f64 / RUN.as_secs_f64())
}

fn measure(way: &str, tasks: u64) -> io::Result<f64> {
    let mut server = Command::new(env::current_exe()?);
    server.args(["serve", way]).stdin(Stdio::piped());
    let mut server = server.stdout(Stdio::piped()).spawn()?;
    let mut address = String::new();
    BufReader::new(server.stdout.take().expect("piped")).read_line(&mut address)?;
    let rate =
        tokio::runtime::Runtime::new()?.block_on(calls_per_second(way, address.trim_end(), tasks));
    server.wait()?;
    rate
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|it| values[(values.len() - 1) * it / 4])
}

fn main() -> io::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [_, way] = &arguments[..] {
        // The client ends it by closing the pipe, as `wait` does.
        std::thread::spawn(|| process::exit(io::stdin().lines().count() as i32));
        return tokio::runtime::Runtime::new()?.block_on(serve(way));
    }
    let rounds = arguments.first().map_or(Ok(21), |it| {
        it.parse::<std::num::NonZeroUsize>().map(usize::from)
    });
    let rounds = rounds.map_err(|_| io::Error::other("give the number of rounds, such as 21"))?;
    println!(
        "| Tasks | Over | Calls a second | Against `TcpStream` | Quartiles |\n|---|---|---|---|---|"
    );
    for (tasks, ways) in [(1, &WAYS[..4]), (64, &WAYS[..])] {
        let round = |_| ways.iter().map(|way| measure(way, tasks)).collect();
        let rates: Vec<Vec<f64>> = (0..rounds).map(round).collect::<io::Result<_>>()?;
        for (index, way) in ways.iter().enumerate() {
            let [_, rate, _] = quartiles(rates.iter().map(|it| it[index]).collect());
            let [low, ratio, high] = quartiles(rates.iter().map(|it| it[index] / it[0]).collect());
            println!("| {tasks} | {way} | {rate:.0} | {ratio:.2} | {low:.2}-{high:.2} |");
        }
    }
    Ok(())
}
