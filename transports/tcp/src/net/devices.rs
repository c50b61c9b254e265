//! The host's network interfaces.
#![allow(unsafe_code)]

use std::{
    cmp::Reverse,
    ffi::CStr,
    fs, io, iter,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
    ptr,
};

use ucrux_uct::SetupError;

/// An address of this host, with its network's mask.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subnet {
    pub(super) ip: IpAddr,
    mask: IpAddr,
}

impl Subnet {
    fn contains(self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), IpAddr::V4(mask), IpAddr::V4(other)) => ip & mask == other & mask,
            (IpAddr::V6(ip), IpAddr::V6(mask), IpAddr::V6(other)) => ip & mask == other & mask,
            _ => false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct NetDevice {
    pub(crate) name: String,
    pub(crate) is_loopback: bool,
    index: u32,
    /// Never empty. IPv4 comes first, and link-local addresses last.
    pub(super) subnets: Vec<Subnet>,
    has_carrier: bool,
    is_hardware: bool,
    megabits: Option<u32>,
}

impl NetDevice {
    fn new(name: &CStr, flags: u32) -> Self {
        // SAFETY: the name is a C string.
        let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
        let name = name.to_string_lossy().into_owned();
        let sysfs = Path::new("/sys/class/net").join(&name);
        let speed = fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
        Self {
            name,
            is_loopback: flags & libc::IFF_LOOPBACK as u32 != 0,
            index,
            subnets: Vec::new(),
            has_carrier: flags & libc::IFF_RUNNING as u32 != 0,
            is_hardware: leads_to_card(&sysfs),
            megabits: speed.trim().parse().ok().filter(|&speed| speed > 0),
        }
    }

    pub(super) fn owns(&self, ip: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.ip == ip)
    }

    /// Whether `ip` is on its link.
    pub(super) fn neighbours(&self, ip: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(ip))
    }

    /// Its name without the label that an alias such as `eth0:1` has.
    pub(super) fn link_name(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    /// `address` with this device as its zone, if it needs one.
    pub(super) fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let (true, SocketAddr::V6(address)) = (is_link_local(address.ip()), &mut address) {
            address.set_scope_id(self.index);
        }
        address
    }

    /// What counts for more than speed: a tunnel or a bridge may state any.
    pub(crate) fn priority(&self) -> u8 {
        let is_routable = !is_link_local(self.subnets[0].ip);
        let merits = [!self.is_loopback, is_routable, self.is_hardware];
        merits
            .into_iter()
            .fold(0, |bits, it| bits << 1 | u8::from(it))
    }

    /// In bytes per second. A device that states no speed is taken for gigabit Ethernet.
    pub(crate) fn bandwidth(&self) -> f64 {
        let unstated = if self.is_loopback { 80_000 } else { 1000 };
        f64::from(self.megabits.unwrap_or(unstated)) * 1e6 / 8.0
    }
}

/// Whether the interface with this folder in sysfs is a card's, or a bond, VLAN or bridge on top of one.
fn leads_to_card(sysfs: &Path) -> bool {
    let mut entries = fs::read_dir(sysfs).into_iter().flatten().flatten();
    entries.any(|it| match it.file_name().as_encoded_bytes() {
        b"device" => true,
        name => name.starts_with(b"lower_") && leads_to_card(&it.path()),
    })
}

/// The interfaces that are up and have an address, best first.
pub(crate) fn devices() -> Result<Vec<NetDevice>, SetupError> {
    let mut list = ptr::null_mut();
    // SAFETY: it only stores a pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        let error = io::Error::last_os_error();
        return Err(SetupError::os("list the network interfaces", error));
    }
    // SAFETY: the list is freed once, after its last use.
    let _free = scopeguard::guard((), |()| unsafe { libc::freeifaddrs(list) });
    // SAFETY: each link is null or points to an entry of the list.
    let entries = unsafe { iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) };

    let mut devices = Vec::<NetDevice>::new();
    for entry in entries.filter(|entry| entry.ifa_flags & libc::IFF_UP as u32 != 0) {
        // SAFETY: an entry has a name, and its addresses are null or valid.
        let (name, ip, mask) = unsafe {
            let name = CStr::from_ptr(entry.ifa_name);
            (name, ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask))
        };
        let (Some(ip), Some(mask)) = (ip, mask) else {
            continue;
        };
        let known = devices
            .iter()
            .position(|it| it.name == name.to_string_lossy());
        let position = known.unwrap_or_else(|| {
            devices.push(NetDevice::new(name, entry.ifa_flags));
            devices.len() - 1
        });
        devices[position].subnets.push(Subnet { ip, mask });
    }
    for device in &mut devices {
        (device.subnets).sort_by_key(|subnet| (is_link_local(subnet.ip), subnet.ip.is_ipv6()));
    }
    devices.sort_by_key(|it| {
        let merit = (it.has_carrier, it.priority(), it.megabits);
        (it.is_loopback, Reverse(merit), it.index)
    });
    Ok(devices)
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// # Safety
///
/// `address` must be null, or point to a whole socket address of the family that it states.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(address.sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
