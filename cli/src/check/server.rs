//! The other process of a check. It sends each message back, and lets its memory be accessed.

use std::{
    io,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use ucrux::{
    ucp::{Access, Buffer, CompletionQueue, Notify, PeerId, Region, SetupError, Worker},
    uct::Context,
};
use ucrux_bench::{Failure, Result};

use super::{
    Choice,
    control::{Control, Device, Line, Offer},
    open_worker,
    trial::{LONGEST, TAG},
};

/// How long it waits for the next request.
const PATIENCE: Duration = Duration::from_secs(60);

/// Serves the process that has made a socket its standard input.
pub(crate) fn serve_parent(context: &Context) -> Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned();
    serve(
        context,
        &Control::new(socket.map_err(|error| Failure::os("read standard input", error))?)?,
    )
}

pub(super) fn serve(context: &Context, control: &Control) -> Result<()> {
    let (mut server, mut last_request) = (None::<Server>, Instant::now());
    while last_request.elapsed() < PATIENCE {
        let pause = Duration::from_millis(if server.is_some() { 0 } else { 100 });
        let Ok(line) = control.receive(pause) else {
            return Ok(());
        };
        if line.is_some() {
            last_request = Instant::now();
        }
        match (line, &mut server) {
            (Some(Line::Open(device)), _) => {
                server = None;
                let opened = Server::open(context, &device).map(|(opened, offer)| {
                    server = Some(opened);
                    offer
                });
                control.send(&Line::Opened(device, opened.map_err(|it| it.to_string())))?;
            }
            (Some(Line::Abort), Some(server)) => server.abort(),
            (_, Some(server)) => server.progress()?,
            (_, None) => {}
        }
    }
    Err(Failure::new(
        "the other side has asked nothing for a minute",
    ))
}

struct Server {
    worker: Worker,
    _region: Region,
    received: CompletionQueue,
    peers: Vec<PeerId>,
}

impl Server {
    /// Unless its own `NET_DEVICES` allows a device of that name, it uses all that that allows.
    fn open(context: &Context, device: &Device) -> Result<(Self, Offer), SetupError> {
        let found = context
            .discover()
            .into_iter()
            .filter(|it| it.transport == device.transport);
        let mut names = found.flat_map(|it| it.devices).flatten().map(|it| it.name);
        let Choice { net_devices, .. } = context.config().read()?;
        let name = (device.name.clone())
            .filter(|name| net_devices.allows(name) && names.any(|it| it == *name));
        let worker = open_worker(
            context.config(),
            &Device {
                name,
                ..device.clone()
            },
        )?;
        let allocate = |len| worker.context().allocate(len, Access::all());
        let (region, revoked) = (allocate(LONGEST)?, allocate(4096)?);
        let offer = Offer {
            address: worker.address().as_bytes().into(),
            key: region.pack_key(),
            revoked_key: revoked.pack_key(),
        };
        // The client makes its connections fail on purpose.
        worker.set_error_handler(|_, _| {});
        let server = Self {
            worker,
            _region: region,
            received: CompletionQueue::new(1),
            peers: Vec::new(),
        };
        server.post_receive()?;
        Ok((server, offer))
    }

    fn post_receive(&self) -> Result<(), SetupError> {
        let posted = (self.worker).recv(TAG, Buffer::up_to(LONGEST), self.received.notify(0));
        Ok(posted.map(drop).map_err(|it| it.error)?)
    }

    fn progress(&mut self) -> Result<()> {
        let Ok(received) =
            (self.worker).wait_for_completion(&self.received, Some(Duration::from_millis(1)))
        else {
            return Ok(());
        };
        if let Some(message) = received.message {
            self.peers.push(message.source);
            // The client reports an echo that does not come.
            let _ =
                (self.worker.endpoint(message.source)).send(TAG, received.buffer, Notify::none());
        }
        Ok(self.post_receive()?)
    }

    fn abort(&mut self) {
        (self.peers.drain(..)).for_each(|it| self.worker.endpoint(it).abort());
    }
}
