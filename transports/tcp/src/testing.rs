//! Checks of the parsers and the session on arbitrary bytes, for the fuzz targets and unit tests.
//! Each panics if a property is broken. None sends anything.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};

use ucrux_config::Config;
use ucrux_uct::{
    Access, Address, AmId, Context, Error, Iface, Md, Memory, Region, Result, Span, Worker,
    transport::{EndpointId, with_driver},
};

use crate::{
    Tcp,
    iface::Driver,
    session::{Destination, Input, Mailbox, Session, Stream, until_complete},
    wire::{
        frame::{Frame, MAX_BODY, Place},
        greeting::{self, Greeting},
    },
};

const REGION_LEN: usize = 40 << 10;
/// The writable region lies this far inside its memory, at both ends.
const GUARD: usize = 64;

/// An interface on the loopback device, and regions for a pretended peer to aim at.
#[derive(Debug)]
pub struct Harness {
    iface: Iface,
    _worker: Worker,
    md: Md,
    read_only: Region,
    writable: Region,
    around_writable: Memory,
}

impl Default for Harness {
    fn default() -> Self {
        let builder = Context::builder().config(Config::default());
        let context = builder.transport(Tcp::new()).build().unwrap();
        let md = context.open_md("tcp", "lo").unwrap();
        let worker = Worker::new(&context).unwrap();
        let around_writable = Memory::new(REGION_LEN + 2 * GUARD).unwrap();
        let inside = around_writable.as_ptr().wrapping_add(GUARD);
        let inside = std::ptr::slice_from_raw_parts_mut(inside, REGION_LEN);
        // SAFETY: the outer memory is dropped after the region, and is never lent as a slice.
        let inside = unsafe { Memory::from_raw(std::ptr::NonNull::new(inside).unwrap()) };
        Self {
            iface: worker.open_iface(&md).unwrap(),
            _worker: worker,
            read_only: md.allocate(REGION_LEN, Access::READ).unwrap(),
            writable: md.register(inside, Access::READ_WRITE_ATOMIC).unwrap(),
            around_writable,
            md,
        }
    }
}

/// A greeting has one encoding, and no part of one is mistaken for rubbish.
pub fn check_greeting(bytes: &[u8]) {
    let whole = Greeting::decode(bytes);
    if let Ok(Some(greeting)) = whole {
        assert_eq!(greeting.encode(), bytes[..greeting::LEN]);
    }
    for len in 0..bytes.len().min(greeting::LEN) {
        let part = Greeting::decode(&bytes[..len]);
        assert!(part == Ok(None) || part.is_err() && part == whole);
    }
}

impl Harness {
    /// A valid address, as a starting point.
    pub fn address(&self) -> Vec<u8> {
        self.iface.address().as_bytes().to_vec()
    }

    /// A valid key, as a starting point.
    pub fn key(&self) -> Vec<u8> {
        self.writable.pack_key()
    }

    /// An address is refused for a reason, or else cannot be cut or extended.
    pub fn check_address(&self, bytes: &[u8]) {
        let check = |bytes: &[u8]| self.iface.check_reachable(&Address::from_bytes(bytes)?);
        match check(bytes).map_err(|error| error.kind()) {
            Err(Error::InvalidAddress | Error::VersionMismatch | Error::Unreachable) => {}
            outcome => {
                assert_eq!(outcome, Ok(()));
                assert!(check(&bytes[..bytes.len() - 1]).is_err());
                assert!(check(&[bytes, &[0]].concat()).is_err());
            }
        }
    }

    /// A key is refused for a reason, or else describes a possible region and cannot be cut.
    pub fn check_key(&self, bytes: &[u8]) {
        match self.md.unpack_key(bytes) {
            Ok(key) => {
                assert!(key.address().checked_add(key.len() as u64).is_some());
                assert!(self.md.unpack_key(&bytes[..bytes.len() - 1]).is_err());
            }
            Err(error) => {
                let kind = error.kind();
                assert!(matches!(kind, Error::InvalidKey | Error::VersionMismatch));
            }
        }
    }

    /// Runs a session on a stream that `bytes` describe. It must change no byte that it may not,
    /// give back its buffers, and accept each frame in only one encoding.
    ///
    /// The first byte sets the size of reads, and the second that of writes and which gets await
    /// answers. Frames follow, in which a key's secret of 0 or 1 stands for a region's true key.
    /// Tells whether the session got as far as a goodbye.
    pub fn check_frames(&self, bytes: &[u8]) -> bool {
        let Some((&[read_size, write_size], frames)) = bytes.split_first_chunk() else {
            return false;
        };
        let incoming = self.with_true_keys(frames);
        let pipe = Pipe {
            incoming: RefCell::new(&incoming),
            read_size: (usize::from(read_size) + 1).pow(2),
            write_size: usize::from(write_size).pow(2),
            is_drained: Cell::new(false),
        };
        let destination = Memory::from(vec![0; 12_000]);
        let run = |driver: &mut Driver| {
            let (shared, mut session) = (&mut driver.traffic.shared, Session::default());
            let mut input = Input::default();
            let endpoint = EndpointId::from_bits(1 << 32).unwrap();
            session.attach(endpoint);
            for size in [8, 64, 100, 12_000]
                .into_iter()
                .skip(usize::from(write_size % 5))
            {
                // SAFETY: the destination outlives the session.
                let span = |range| unsafe { until_complete(destination.span(range).unwrap()) };
                let into = Destination::Pieces([0..3, 3..size].map(span).into_iter().collect());
                session.request(Frame::Ping, shared);
                session.expect(endpoint, size, into, None);
            }
            let _ = session.flush(None, shared);
            let cause = loop {
                // SAFETY: the mailbox keeps no message.
                let taken = unsafe { input.receive(&pipe, &mut Room(3), &mut session, shared) };
                if let Err(cause) = taken {
                    break cause;
                }
                shared.buffers.recycle();
                session.transmit(&pipe, shared).unwrap();
            };
            let ran_dry = cause == Error::ConnectionReset && pipe.is_drained.get();
            assert!(ran_dry || matches!(cause, Error::Protocol | Error::PeerClosed));
            input.abandon(&mut shared.buffers);
            session.end(cause, shared);
            shared.buffers.recycle();
            assert_eq!(shared.buffers.in_use, 0);
            cause == Error::PeerClosed
        };
        let saw_goodbye = with_driver(&self.iface, run).unwrap();
        assert_zero(&self.read_only, 0, REGION_LEN);
        assert_zero(&self.around_writable, 0, GUARD);
        assert_zero(&self.around_writable, GUARD + REGION_LEN, GUARD);
        saw_goodbye
    }

    /// Re-encodes `bytes` as far as they are frames, and makes up the payloads that they announce.
    fn with_true_keys(&self, mut bytes: &[u8]) -> Vec<u8> {
        let keys = [&self.writable, &self.read_only].map(|region| {
            let key = self.md.unpack_key(&region.pack_key()).unwrap();
            key.at(0).key_words()
        });
        let mut stream = Vec::new();
        while let Ok(Some((mut frame, len))) = Frame::decode(bytes) {
            let start = stream.len();
            stream.resize(start + len, 0);
            assert_eq!(frame.encode(&mut stream[start..]), len);
            assert_eq!(stream[start..], bytes[..len]);
            bytes = &bytes[len..];
            if let Frame::Put(place) | Frame::Get(place) | Frame::Atomic { place, .. } = &mut frame
            {
                place.key = *keys.get(place.key[1] as usize).unwrap_or(&place.key);
            }
            frame.encode(&mut stream[start..]);
            if let Frame::Put(Place { size, .. }) | Frame::Data(size) = frame
                && stream.len() + size < 4 * MAX_BODY
            {
                stream.extend(vec![0xff; size]);
            }
        }
        stream.extend(bytes);
        stream
    }
}

fn assert_zero(memory: &Memory, offset: usize, len: usize) {
    let mut bytes = vec![0; len];
    memory.read(offset, &mut bytes).unwrap();
    assert!(bytes == vec![0; len], "a forbidden byte changed");
}

/// A mailbox that drops this many messages.
struct Room(usize);

impl Mailbox for Room {
    fn room(&self) -> usize {
        self.0
    }

    unsafe fn push(&mut self, _: AmId, _: &[u8]) {
        self.0 -= 1;
    }
}

/// A stream that gives bytes and takes them in pieces of set sizes.
struct Pipe<'a> {
    incoming: RefCell<&'a [u8]>,
    read_size: usize,
    write_size: usize,
    is_drained: Cell<bool>,
}

impl Stream for Pipe<'_> {
    fn read(&self, into: &mut [u8]) -> Result<usize> {
        // SAFETY: the span is all of `into`, for the length of this call.
        self.read_spans(&[unsafe { Span::from_raw(into.as_mut_ptr(), into.len()) }])
    }

    fn read_spans(&self, into: &[Span<'_>]) -> Result<usize> {
        assert!(into.iter().any(|span| !span.is_empty()));
        let (mut incoming, mut total) = (self.incoming.borrow_mut(), 0);
        if incoming.is_empty() {
            self.is_drained.set(true);
            return Err(Error::ConnectionReset);
        }
        for span in into {
            let len = span.len().min(self.read_size - total).min(incoming.len());
            span.write(incoming.split_off(..len).unwrap())?;
            total += len;
        }
        Ok(total)
    }

    fn write(&self, bytes: &[u8]) -> Result<usize> {
        Ok(bytes.len().min(self.write_size))
    }

    fn write_spans(&self, parts: &[Span<'_>]) -> Result<usize> {
        let mut total = 0;
        for part in parts {
            let len = part.len().min(self.write_size - total);
            part.read(&mut vec![0; len])?;
            total += len;
        }
        Ok(total)
    }
}

/// One frame of each kind, in an order that a session accepts, as an input of
/// [`Harness::check_frames`].
pub fn sample_frames() -> Vec<u8> {
    let place = |secret, size| Place {
        endpoint: 1 << 32,
        key: [0, secret],
        offset: 8,
        size,
    };
    let atomic = |fetch| Frame::Atomic {
        place: place(0, 8),
        atomic: ucrux_uct::AtomicOp::Add(1_u64).into(),
        fetch,
    };
    let (endpoint, cause) = (1 << 32, Error::InvalidKey);
    let mut bytes = vec![90, 50];
    for frame in [
        Frame::Message(AmId::new(3), b"message"),
        Frame::Put(place(0, 16)),
        Frame::Put(place(0, 30_000)),
        Frame::Put(place(1, 20_000)),
        Frame::Get(place(1, 64)),
        Frame::Get(place(0, 500)),
        Frame::Get(place(0, REGION_LEN - 8)),
        atomic(false),
        atomic(true),
        Frame::Value(&[1; 8]),
        Frame::Value(&[2; 64]),
        Frame::Data(100),
        Frame::Done(Ok(())),
        Frame::Data(12_000),
        Frame::Done(Err(cause)),
        Frame::Refused { endpoint, cause },
        Frame::Flush,
        Frame::Ack(4),
        Frame::Ping,
        Frame::Pause,
        Frame::Bye(4),
    ] {
        let room = &mut [0; 128];
        let len = frame.encode(room);
        bytes.extend(&room[..len]);
    }
    bytes
}
