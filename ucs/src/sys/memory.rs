//! How much memory this process can count on.

use std::{fs, path::Path, ptr};

use rustix::{
    io::Errno,
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

/// The machine's memory, divided among its processors.
pub fn memory_per_processor() -> usize {
    #[allow(unsafe_code)]
    // SAFETY: it only reads a value. Unlike `available_parallelism`, it ignores this thread's affinity.
    let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    machine_memory() / processors.max(1) as usize
}

/// The least of the machine's memory, and the limits of this process and of its control groups.
pub fn memory_limit() -> usize {
    let own = [Resource::As, Resource::Data].map(|it| getrlimit(it).current);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_groups = group_limit(&groups, |file| {
        fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok()
    });
    let limits = own.into_iter().chain([of_groups]).flatten();
    limits.fold(machine_memory(), |least, it| least.min(it as usize))
}

/// `RLIMIT_MEMLOCK`, unless it is infinite or the process is exempt from it.
pub fn lockable_memory() -> Option<usize> {
    let limit = getrlimit(Resource::Memlock).current? as usize;
    // `CAP_IPC_LOCK` exempts only in the first user namespace, so ask the kernel. Pages that cannot
    // be read take no memory.
    let (len, flags) = (limit + 1, MapFlags::PRIVATE | MapFlags::LOCKED);
    #[allow(unsafe_code)]
    // SAFETY: the mapping is new, and nothing else knows of it.
    let beyond = unsafe {
        mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags)
            .and_then(|start| mm::munmap(start, len))
    };
    matches!(beyond, Err(Errno::AGAIN | Errno::PERM)).then_some(limit)
}

fn machine_memory() -> usize {
    let info = rustix::system::sysinfo();
    info.totalram as usize * info.mem_unit as usize
}

/// `groups` has a line for each hierarchy: its number, its controllers, and this process's path in it.
fn group_limit(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let limit_of = |line: &str| {
        let (folder, file, path) = match line.split_once(':')?.1.split_once(":/")? {
            ("", path) => ("", "memory.max", path),
            ("memory", path) => ("memory", "memory.limit_in_bytes", path),
            _ => return None,
        };
        let read = |group| read(&Path::new(folder).join(group).join(file));
        let texts = Path::new(path).ancestors().filter_map(read);
        texts.filter_map(|text| text.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_above_the_process_counts() {
        let read = |file: &Path| match file.to_str()? {
            "job/step/memory.max" | "other/memory.max" => Some("max\n".into()),
            "job/memory.max" => Some("4096\n".into()),
            "memory/memory.limit_in_bytes" => Some("1024\n".into()),
            _ => None,
        };
        assert_eq!(group_limit("0::/other\n", read), None);
        assert_eq!(group_limit("0::/job/step\n", read), Some(4096));
        assert_eq!(group_limit("5:cpu:/\n4:memory:/hidden\n", read), Some(1024));
    }

    /// Capabilities belong to a thread, so this one gives up only its own.
    #[test]
    fn an_ordinary_user_is_held_to_the_locked_memory_limit() {
        use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

        let ordinary = std::thread::spawn(|| {
            let mut sets = capabilities(None).unwrap();
            sets.effective -= CapabilitySet::IPC_LOCK;
            set_capabilities(None, sets).unwrap();
            lockable_memory()
        });
        let limit = getrlimit(Resource::Memlock).current.map(|it| it as usize);
        assert_eq!(ordinary.join().unwrap(), limit);
    }
}
