//! Holds 5,000 peers on one worker, over loopback, and prints what each costs outside the kernel.
//!
//! The peers live in child processes. Each connects and sends its address, and the worker opens an
//! endpoint back. It fails if an idle peer costs more than 4 KiB of resident memory.

use std::{
    cell::{Cell, RefCell},
    env,
    error::Error,
    fs,
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    rc::Rc,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucrux::transports::Tcp;
use ucrux::uct::{self, Address, AmId, Context, Md, Pending, Step, Worker};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PROCESSES: usize = 20;
const PEERS_EACH: usize = 250;
const PEERS: usize = PROCESSES * PEERS_EACH;
const BUDGET: usize = 4096;

const INTRODUCTION: AmId = AmId::new(0);
const ECHO: AmId = AmId::new(1);

fn main() -> Outcome {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit })?;
    let context = Context::builder().transport(Tcp::new()).build()?;
    let (md, worker) = (context.open_md("tcp", "lo")?, Worker::new(&context)?);
    if env::args().any(|argument| argument == "--as-peers") {
        be_peers(&md, &worker)
    } else {
        hold_peers(&md, &worker)
    }
}

fn hold_peers(md: &Md, worker: &Worker) -> Outcome {
    let iface = worker.open_iface(md)?;
    let introduced = Rc::new(RefCell::new(Vec::new()));
    let (echoes, failures) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let (list, echoed, failed) = (introduced.clone(), echoes.clone(), failures.clone());
    iface.set_am_handler(INTRODUCTION, move |it| list.borrow_mut().push(it.keep()));
    iface.set_am_handler(ECHO, move |_| echoed.set(echoed.get() + 1));
    iface.set_error_handler(move |_, _| failed.set(failed.get() + 1));

    let (before, start) = (resident()?, Instant::now());
    let (mut children, mut endpoints) = (Vec::new(), Vec::new());
    for _ in 0..PROCESSES {
        children.push(Peers::start(iface.address())?);
        wait_until(worker, || introduced.borrow().len() == PEERS_EACH)?;
        for address in introduced.take() {
            endpoints.push(iface.connect(&Address::from_bytes(&address)?)?);
        }
    }
    println!(
        "{PEERS} peers started and connected in {:.2?}",
        start.elapsed()
    );

    let start = Instant::now();
    for endpoint in &endpoints {
        endpoint.am_short(ECHO, 0, &[])?;
    }
    wait_until(worker, || echoes.get() == PEERS)?;
    println!("an echo from each took {:.2?}", start.elapsed());

    let each = resident()?.saturating_sub(before) / PEERS;
    let counter = |name| iface.counters().get(name).unwrap_or_default();
    let (connections, buffers) = (counter("connections"), counter("buffers_in_use"));
    println!("{connections} idle connections hold {buffers} buffers");
    println!("an idle peer and its endpoint take {each} resident bytes (limit {BUDGET})");

    let start = Instant::now();
    children[0].0.kill()?;
    wait_until(worker, || failures.get() == PEERS_EACH)?;
    println!(
        "{PEERS_EACH} killed peers were reported in {:.2?}",
        start.elapsed()
    );
    if each > BUDGET || connections != PEERS as u64 {
        return Err("the peers cost too much".into());
    }
    Ok(())
}

/// A process full of peers, which ends with this handle.
struct Peers(Child);

impl Peers {
    fn start(holder: &Address) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut peers = Self(command.arg("--as-peers").stdin(Stdio::piped()).spawn()?);
        let mut input = peers.0.stdin.take().ok_or("no pipe")?;
        input.write_all(holder.as_bytes())?;
        Ok(peers)
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn be_peers(md: &Md, worker: &Worker) -> Outcome {
    let mut holder = Vec::new();
    io::stdin().read_to_end(&mut holder)?;
    let (holder, mut peers) = (Address::from_bytes(&holder)?, Vec::new());
    for _ in 0..PEERS_EACH {
        let iface = worker.open_iface(md)?;
        let endpoint = iface.connect(&holder)?;
        let address = iface.address().clone();
        endpoint.pending_add(&Pending::new(move |endpoint| {
            match endpoint.am_bcopy(INTRODUCTION, |writer| writer.put(address.as_bytes())) {
                Err(uct::Error::NoResource) => Step::Blocked,
                _ => Step::Done,
            }
        }))?;
        let back = endpoint.handle();
        iface.set_am_handler(ECHO, move |_| back.am_short(ECHO, 0, &[]).expect("room"));
        peers.push((endpoint, iface));
    }
    wait_until(worker, || !peers[0].0.state().is_alive())
}

fn wait_until(worker: &Worker, condition: impl Fn() -> bool) -> Outcome {
    let end = Instant::now() + Duration::from_secs(60);
    while !condition() {
        let left = end.checked_duration_since(Instant::now());
        let left = left.ok_or("gave up after a minute; `ulimit -Hn` must be above 5100")?;
        if worker.progress() == 0 {
            worker.wait(Some(left))?;
        }
    }
    Ok(())
}

/// This process's resident anonymous memory, in bytes.
fn resident() -> Outcome<usize> {
    let summary = fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = summary.lines().find_map(|it| it.strip_prefix("Anonymous:"));
    let kibibytes = line.ok_or("no memory figure")?.trim_end_matches("kB");
    Ok(kibibytes.trim().parse::<usize>()? * 1024)
}
