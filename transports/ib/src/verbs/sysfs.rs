//! What only a device's directory in sysfs tells of a port.

use std::{fs, path::Path};

fn read(device: &Path, file: String) -> Option<String> {
    // An emulated device may have no directory.
    let path = Some(device.join(file)).filter(|path| path.is_absolute())?;
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The port's global traffic class, which NVIDIA's driver offers.
pub(super) fn traffic_class(device: &Path, port: u8) -> Option<u8> {
    let text = read(device, format!("tc/{port}/traffic_class"))?;
    let mut lines = text.lines();
    lines.find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

/// How many links carry the traffic of a GID: the active members of an 802.3ad bond, or else one.
pub(super) fn bonded_links(device: &Path, port: u8, gid_index: u32) -> u8 {
    bonded_links_in(Path::new("/sys/class/net"), device, port, gid_index).unwrap_or(1)
}

fn bonded_links_in(interfaces: &Path, device: &Path, port: u8, gid_index: u32) -> Option<u8> {
    let name = read(device, format!("ports/{port}/gid_attrs/ndevs/{gid_index}"))?;
    let count = read(interfaces, format!("{name}/bonding/ad_num_ports"))?;
    count.parse().ok().filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_class_and_the_bond_are_read_where_they_exist() {
        let root = std::env::temp_dir().join(format!("ucrux-sysfs-{}", std::process::id()));
        for (file, text) in [
            ("tc/1/traffic_class", "Global tclass=162\n"),
            ("tc/2/traffic_class", "src_ip=192.0.2.1,tclass=16\n"),
            ("ports/1/gid_attrs/ndevs/3", "bond0\n"),
            ("ports/2/gid_attrs/ndevs/3", "eth0\n"),
            ("bond0/bonding/ad_num_ports", "2\n"),
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        }
        let classes = [1, 2, 3].map(|port| traffic_class(&root, port));
        let links = [1, 2, 3].map(|port| bonded_links_in(&root, &root, port, 3));
        fs::remove_dir_all(&root).unwrap();
        assert_eq!(classes, [Some(162), None, None]);
        assert_eq!(links, [Some(2), None, None]);
    }
}
