//! The control connection of `ucrux perf`, against peers that the tests play themselves.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use crate::process::{HOST, Running, run, ucrux};

const TEST: &str = "-x shm -d memory -n 20 -w 0";

fn frame(version: u16, body: &str) -> Vec<u8> {
    let len = u16::try_from(body.len()).unwrap();
    [
        &b"ucruxprf"[..],
        &version.to_le_bytes(),
        &len.to_le_bytes(),
        body.as_bytes(),
    ]
    .concat()
}

fn read_frame(stream: &mut TcpStream) -> String {
    let mut header = [0; 12];
    stream.read_exact(&mut header).unwrap();
    let mut body = vec![0; u16::from_le_bytes([header[10], header[11]]).into()];
    stream.read_exact(&mut body).unwrap();
    String::from_utf8(body).unwrap()
}

/// Starts a client, and gives its connection and its first frame.
fn accept_client(flags: &str) -> (Running, TcpStream, String) {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let client = Running::start(&mut ucrux(&format!("perf {HOST} -p {port} {TEST} {flags}")));
    let (mut stream, _) = listener.accept().unwrap();
    let hello = read_frame(&mut stream);
    (client, stream, hello)
}

#[test]
fn strangers_are_told_why_and_do_not_keep_a_client_out() {
    let (server, port) = Running::server(&mut ucrux("perf"));
    let connect = || TcpStream::connect((HOST, port)).unwrap();
    let huge = r#"{"hello":{"test":"put_bw","sizes":[18446744073709551615,9]}}"#;
    for (bytes, answer) in [
        (b"GET /".to_vec(), "not `ucrux perf`"),
        (frame(9, ""), "version 9, and this one 1"),
        (frame(1, "[[["), "cannot read a control message"),
        (frame(1, r#""stop""#), "must name a test"),
        (frame(1, huge), "-s allows at most"),
    ] {
        let mut stranger = connect();
        stranger.write_all(&bytes).unwrap();
        let reply = read_frame(&mut stranger);
        assert!(reply.contains(answer), "{reply}");
    }
    let mut silent: Vec<_> = (0..50).map(|_| connect()).collect();
    silent[49]
        .write_all(&frame(1, "half a frame")[..16])
        .unwrap();
    run(&mut ucrux(&format!(
        "perf {HOST} -p {port} {TEST} -t am_bw"
    )))
    .succeeded();
    server.finish().succeeded();
}

#[test]
fn a_peer_that_leaves_during_set_up_ends_the_other() {
    let (client, stream, hello) = accept_client("-t am_lat");
    drop(stream);
    client.finish().failed(1, "lost the peer");

    let (server, port) = Running::server(&mut ucrux("perf"));
    let mut stream = TcpStream::connect((HOST, port)).unwrap();
    stream.write_all(&frame(1, &hello)).unwrap();
    assert!(read_frame(&mut stream).contains("bytes"));
    drop(stream);
    server.finish().failed(1, "lost the peer");
}

#[test]
fn text_from_a_peer_cannot_drive_the_terminal() {
    let (client, mut stream, _) = accept_client("-t am_lat");
    stream
        .write_all(&frame(1, r#"{"failed":"a\u001b[2J\nb"}"#))
        .unwrap();
    client.finish().failed(1, r"the peer failed: a\u{1b}[2J\nb");
}

/// A relay tells the server to expect one byte more than the client sends.
#[test]
fn verification_notices_wrong_data() {
    for (test, finding) in [
        ("am_lat", "message 1 has 20 bytes instead of 21"),
        ("am_bw", "message 1 has 20 bytes instead of 21"),
        ("put_bw", "the target of operation 20 has"),
    ] {
        let (server, port) = Running::server(&mut ucrux("perf"));
        let (client, to_client, hello) = accept_client(&format!("-t {test} -s 20 --verify"));
        let mut to_server = TcpStream::connect((HOST, port)).unwrap();
        to_server
            .write_all(&frame(1, &hello.replace("[20]", "[21]")))
            .unwrap();
        thread::scope(|scope| {
            for (mut from, mut to) in [(&to_client, &to_server), (&to_server, &to_client)] {
                scope.spawn(move || {
                    let _ = io::copy(&mut from, &mut to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
            server.finish().failed(1, finding);
            assert_eq!(client.finish().status, Some(1));
        });
    }
}
