//! `ucrux stat`, on the test's own workers and on a server of `ucrux perf`.

use std::{
    net::{TcpListener, TcpStream},
    process,
};

use ucrux::{
    config::Config,
    ucp::{Context, Level, Notify, Worker},
};

use crate::process::{HOST, Running, UCRUX, command, run, ucrux, wait_until};

fn worker() -> Worker {
    let mut config = Config::default();
    config.set("TLS", "shm");
    Worker::new(&Context::new(&ucrux::builder().config(config).build().unwrap()).unwrap()).unwrap()
}

#[test]
fn a_receive_with_the_wrong_tag_is_shown_beside_the_message() {
    let (sender, receiver, pid) = (worker(), worker(), process::id());
    let endpoint = sender.connect(&receiver.address()).unwrap();
    receiver.recv(0x2a, vec![0; 64], Notify::none()).unwrap();
    endpoint
        .send(0x2b, b"password".to_vec(), Notify::none())
        .unwrap();
    endpoint
        .send(0x2c, vec![0; 4 << 20], Notify::none().at(Level::Matched))
        .unwrap();
    let stat = |flags| run(&mut ucrux(&format!("stat {pid} {flags}")));
    let expected = [
        "receives that no message has matched: 1\n    tag 0x2a, up to 64 bytes, from any peer"
            .into(),
        format!(
            "messages that no receive has matched: 2\n    tag 0x2b, 8 bytes, from {}",
            sender.address()
        ),
        "send of 4194304 bytes with tag 0x2c waits for a matching receive".into(),
        format!(
            "peer {}: connected\n    lane shm/memory: open\n    sent 2 messages, 4194312 bytes",
            receiver.address()
        ),
        "received 2 messages, 4194312 bytes".into(),
    ];
    wait_until("the reports", || {
        (0..100).for_each(|_| _ = sender.progress() + receiver.progress());
        let text = stat("").succeeded();
        assert!(!text.contains("password"));
        expected.iter().all(|it: &String| text.contains(it))
    });
    let json = stat("--json").json();
    let workers = json["processes"][0]["workers"].as_array().unwrap();
    assert!(
        workers
            .iter()
            .any(|it| it["unexpected"]["entries"][0]["tag"] == "0x2b"),
        "{json}"
    );

    wait_until("the reports to age", || {
        stat("")
            .succeeded()
            .contains("has not called progress since")
    });
    let list = run(&mut ucrux("stat")).succeeded();
    assert!(
        list.lines()
            .any(|it| it.split_whitespace().next() == Some(&pid.to_string())),
        "{list}"
    );
}

#[test]
fn a_process_shows_its_own_listening_ports() {
    let (worker, pid) = (worker(), process::id());
    let listen = |address: &str| worker.listen(address.parse().unwrap(), &Default::default(), drop);
    let listener = listen("127.0.0.1:0").unwrap();
    let ipv6 = TcpListener::bind("[::1]:0").and_then(|it| Ok((it.local_addr()?, it)));
    let caller = TcpStream::connect(listener.address()).unwrap();
    let (_other_process, others_port) = Running::server(&mut ucrux("perf"));

    let text = run(&mut ucrux(&format!("stat {pid}"))).succeeded();
    let line = text
        .lines()
        .find_map(|it| it.strip_prefix("  listens on: "));
    let shown: Vec<_> = line.expect(&text).split(", ").collect();
    let json = run(&mut ucrux(&format!("stat {pid} --json"))).json();
    let listed = json["processes"][0]["listens_on"].as_array().unwrap();
    for address in ipv6.iter().map(|it| it.0).chain([listener.address()]) {
        assert!(shown.contains(&&*address.to_string()), "{text}");
        assert!(listed.contains(&address.to_string().into()), "{json}");
    }
    for absent in [
        caller.local_addr().unwrap().to_string(),
        format!("{HOST}:{others_port}"),
    ] {
        assert!(!shown.contains(&&*absent), "{text}");
    }
}

#[test]
fn watching_shows_rates_until_the_process_ends() {
    let perf = |args: &str| {
        let mut command = ucrux(&format!("perf {args}"));
        command.env("UCRUX_TLS", "shm");
        command
    };
    let (server, port) = Running::server(&mut perf(""));
    let client = Running::start(&mut perf(&format!("{HOST} -p {port} -t tag_bw -n 0 -f")));
    let stat = format!("stat {}", server.child.id());
    wait_until("a worker", || {
        ucrux(&stat).output().unwrap().status.success()
    });
    let mut watcher = Running::start(&mut ucrux(&format!("{stat} --watch")));
    wait_until("a rate", || watcher.line().contains("MiB/s"));
    drop((client, server));
    watcher.finish().succeeded();
}

#[test]
fn a_limit_on_file_sizes_does_not_end_the_process() {
    let mut limited = command("prlimit", "--fsize=0");
    run(limited
        .arg(UCRUX)
        .args("perf -l -t tag_lat -n 10 -w 0".split(' '))
        .env("UCRUX_TLS", "self"))
    .succeeded();
}

#[test]
fn a_process_without_workers_is_refused_by_name() {
    run(&mut ucrux("stat 4194305")).failed(1, "process 4194305 does not exist");
    let (server, _) = Running::server(&mut ucrux("perf"));
    run(&mut ucrux(&format!("stat {}", server.child.id()))).failed(1, "has no ucrux worker");
}
