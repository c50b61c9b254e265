//! What sysfs tells of network cards.

use std::{fs, path::Path};

use rustix::thread::{CpuSet, sched_getaffinity};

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

/// How far the card of an RDMA port or a network interface is from the calling thread: whether it is on
/// another NUMA node than all the thread's processors, and how deep it lies in the PCI tree.
pub fn distance_to_device(name: &str, is_rdma: bool) -> (bool, usize) {
    let card = name.split(':').next().unwrap_or_default();
    let class = if is_rdma { "infiniband" } else { "net" };
    let device = Path::new("/sys/class")
        .join(class)
        .join(card)
        .join("device");
    let near = fs::read_to_string(device.join("local_cpulist")).unwrap_or_default();
    let is_remote = sched_getaffinity(None).is_ok_and(|ours| {
        let mut near = processors_in(&near).peekable();
        near.peek().is_some() && !near.any(|it| it < CpuSet::MAX_CPU && ours.is_set(it))
    });
    let depth = device
        .canonicalize()
        .map_or(0, |it| it.components().count());
    (is_remote, depth)
}

/// Reads a list such as `0-3,8`.
fn processors_in(list: &str) -> impl Iterator<Item = usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_processors_has_ranges_and_single_ones() {
        assert!(super::processors_in("0-2,8\n").eq([0, 1, 2, 8]));
        assert_eq!(super::processors_in("\n").count(), 0);
    }
}
