//! What a shared library does to a process merely by being loaded.

use std::{path::Path, process::Command};

use crate::output;

/// Parts of the names of the constructors that the C compiler and Rust's standard library add.
const TOOLCHAIN_CONSTRUCTORS: [&str; 6] = [
    "frame_dummy",
    "__do_init",
    "std::sys::",
    "__cpu_indicator_init",
    "__init_cpu_features",
    "init_have_lse_atomics",
];

/// Asserts that a shared library, which must have its symbols, has no constructor of its own, uses
/// no hook of the allocator, and exports only names that start with one of `prefixes`. So it cannot
/// stand in for `malloc`, `mmap` or any other function of the C library.
#[track_caller]
pub fn assert_loading_has_no_effect(library: impl AsRef<Path>, prefixes: &[&str]) {
    let library = library.as_ref();
    let exports = list("nm", "-D --defined-only", library);
    assert!(!exports.is_empty(), "{library:?} exports nothing");
    for name in exports.iter().filter_map(|row| row.last()) {
        let is_ours = prefixes.iter().any(|prefix| name.starts_with(prefix));
        assert!(is_ours, "{library:?} exports {name}");
    }
    for name in list("nm", "-D", library)
        .iter()
        .filter_map(|row| row.last())
    {
        assert!(!name.contains("_hook"), "{library:?} uses {name}");
    }
    for name in constructors(library) {
        let is_toolchain = TOOLCHAIN_CONSTRUCTORS.iter().any(|it| name.contains(it));
        assert!(is_toolchain, "{library:?} runs {name} when it is loaded");
    }
}

/// The functions in `.init_array`. The file has them as the addends of its slots' relocations.
fn constructors(library: &Path) -> Vec<String> {
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let dynamic = list("readelf", "-d", library);
    let entry = |tag: &str| {
        let row = (dynamic.iter()).find(|row| row.iter().any(|word| word == tag));
        &row.expect("every toolchain adds a constructor")[2]
    };
    let start = hex(entry("(INIT_ARRAY)")).expect("an address");
    let size: u64 = entry("(INIT_ARRAYSZ)").parse().expect("a size");
    let relocations = list("readelf", "-rW", library);
    let symbols = list("nm", "-C --defined-only", library);
    let row_at = |table: &[Vec<String>], address| {
        let row = table.iter().find(|row| hex(&row[0]) == address);
        row.unwrap_or_else(|| panic!("{library:?} names nothing at {address:x?}"))
            .clone()
    };
    let slots = (start..start + size).step_by(size_of::<usize>());
    slots
        .map(|slot| row_at(&relocations, Some(slot)))
        .map(|relocation| match &relocation[3..] {
            [function] => row_at(&symbols, hex(function))[2..].join(" "),
            symbol => symbol.join(" "),
        })
        .collect()
}

/// The words of each line that `tool` prints about `library`.
fn list(tool: &str, options: &str, library: &Path) -> Vec<Vec<String>> {
    let mut command = Command::new(tool);
    let text = output(
        command
            .args(options.split(' '))
            .arg(library)
            .env("LC_ALL", "C"),
    );
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    let words = |line: &str| line.split_whitespace().map(String::from).collect();
    lines.map(words).collect()
}
