//! What sysfs tells of RDMA cards.

use std::{fs, path::Path};

/// The network interfaces through which IP runs over an RDMA port such as `mlx5_0:1`.
pub fn interfaces_of_port(port: &str) -> Vec<String> {
    let Some((card, number)) = port.split_once(':') else {
        return Vec::new();
    };
    let card = Path::new("/sys/class/infiniband").join(card);
    let entries = |folder: &str| fs::read_dir(card.join(folder)).into_iter().flatten();
    let read = |file: &Path| Some(fs::read_to_string(file).ok()?.trim().to_owned());
    // On Ethernet each GID names one. IPoIB's hang off the card, and count its ports from 0.
    let gids = entries(&format!("ports/{number}/gid_attrs/ndevs")).flatten();
    let on_card = entries("device/net").flatten().filter_map(|it| {
        let index: u8 = read(&it.path().join("dev_port"))?.parse().ok()?;
        let name = it.file_name().into_string().ok();
        name.filter(|_| number.parse() == Ok(u16::from(index) + 1))
    });
    (gids.filter_map(|it| read(&it.path())).chain(on_card)).collect()
}
