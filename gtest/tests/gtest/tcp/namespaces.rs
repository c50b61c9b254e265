//! Two network namespaces, `near` and `far`, joined by a link that is `eth0` in both.
//!
//! Each case gets its own pair, inside a user namespace, so it needs no privilege and has no way
//! out. It starts in `near`, which is 10.1.0.1; `far` is 10.1.0.2.

use std::{fs::File, os::fd::AsFd, path::Path, process::Command};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use ucrux::{
    config::{Config, Group},
    transports::Tcp,
    uct::{
        Access, Attributes, Context, Device, Memory, SetupError,
        transport::{
            Host, IfaceDriver, KeyHandle, MdDriver, Reader, Registration, Setup, Transport,
        },
    },
};
use ucrux_gtest::Target;

const WIRING: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    mount -t tmpfs tmpfs /run
    : > /run/ucrux-test-network
    ip netns add far
    ip link add name eth0 type veth peer name eth0 netns far
    # An automatic link-local address would become a second route after a second or two.
    host() {
        printf '%s\n' 'link set eth0 addrgenmode none' "address add $1/24 dev eth0" \
            'link set lo up' 'link set eth0 up'
    }
    host 10.1.0.1 | ip -b -
    host 10.1.0.2 | ip -n far -b -
    exec "$@"
"#;

/// `tcp` on `eth0`, with each case in its own namespaces.
pub(crate) fn in_namespaces() -> Target {
    super::on("eth0").cases_under(&["unshare", "-Urnmu", "sh", "-ec", WIRING, "sh"])
}

/// The same with every interface listening in `far`. Connections are made from the calling thread's
/// namespace, so each one crosses the link, even between two entities of one thread.
pub(super) fn across_the_link() -> Target {
    in_namespaces().built_by(|| Context::builder().transport(Far(Tcp::new())))
}

/// Runs `action` with this thread in `far`.
pub(crate) fn in_far<R>(action: impl FnOnce() -> R) -> R {
    let enter = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    };
    let home = File::open("/proc/thread-self/ns/net").unwrap();
    enter(&File::open("/run/netns/far").unwrap());
    let _return = scopeguard::guard((), |()| enter(&home));
    action()
}

/// Only the wiring makes this file, in its own mounts. The real system must not be touched.
#[track_caller]
fn assert_contained() {
    assert!(Path::new("/run/ucrux-test-network").exists());
}

/// Renames the case's host.
pub(super) fn set_host_name(name: &str) {
    assert_contained();
    rustix::system::sethostname(name.as_bytes()).unwrap();
}

/// Puts an empty folder over `folder`.
pub(crate) fn hide(folder: &str) {
    assert_contained();
    let mut mount = Command::new("mount");
    let status = mount.args(["-t", "tmpfs", "tmpfs", folder]).status();
    assert!(status.unwrap().success());
}

/// Runs `ip` with each of `commands`, in this thread's namespace.
#[track_caller]
pub(crate) fn ip(commands: &[&str]) {
    assert_contained();
    for command in commands {
        let status = Command::new("ip").args(command.split(' ')).status();
        assert!(status.unwrap().success(), "ip {command}");
    }
}

/// A transport or memory domain that opens things in `far`.
struct Far<T>(T);

impl Transport for Far<Tcp> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn settings(&self) -> Vec<&'static Group> {
        self.0.settings()
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        self.0.devices(config)
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(Far(in_far(|| self.0.open(device, setup))?)))
    }
}

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for Far<Box<dyn MdDriver>> {
    fn attributes(&self) -> Attributes {
        self.0.attributes()
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.0.register(memory, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        self.0.unpack_key(key)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        // Changing namespace takes descriptors too, and the transport should be the one to say so.
        if File::open("/dev/null").is_err() {
            return self.0.open_iface(host);
        }
        in_far(|| self.0.open_iface(host))
    }
}
