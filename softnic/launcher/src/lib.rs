//! Runs any program with the software adapter in place of libibverbs and libmlx5.
//!
//! The drop-in libraries are embedded in this crate, so an installed binary needs no other file.
//! They are unpacked once per build into the user's cache directory, and preloaded from there:
//! a preloaded library wins over one of the same name even where a program has an `RPATH`.

use std::ffi::OsString;
use std::io::{Error, ErrorKind, Result};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub use ucrux_softnic::Settings;

const LIBRARIES: [(&str, &[u8]); 2] = [
    (
        "libibverbs.so.1",
        include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1")),
    ),
    (
        "libmlx5.so.1",
        include_bytes!(concat!(env!("OUT_DIR"), "/libmlx5.so.1")),
    ),
];

/// The directory doubles as a ConnectX-5's PCI function in sysfs, with the verbs devices below it.
const SYSFS: [(&str, &[u8]); 2] = [("vendor", b"0x15b3\n"), ("device", b"0x1017\n")];

const UCX_INDIRECT_ATOMIC: &str = "UCX_IB_INDIRECT_ATOMIC";

/// Makes `command`, and every process that it starts, use the software adapter.
///
/// # Errors
/// If the libraries cannot be unpacked under `$XDG_CACHE_HOME` or `~/.cache`.
pub fn prepare(command: &mut Command, settings: &Settings) -> Result<()> {
    let directory = cache_directory()?.join(concat!("ucrux/softnic-", env!("DROP_IN_HASH")));
    unpack(&directory, settings).map_err(|error| {
        let message = format!(
            "cannot unpack the adapter's libraries into {directory:?}: {error}; \
             set XDG_CACHE_HOME to another directory"
        );
        Error::new(error.kind(), message)
    })?;
    let libraries = LIBRARIES.map(|(name, _)| directory.join(name));
    append_for_loader(command, "LD_PRELOAD", libraries);
    let flag = |is_set| if is_set { "y" } else { "n" }.to_owned();
    for (name, value) in [
        ("DEVICES", settings.devices.to_string()),
        ("LINK_LAYER", settings.link_layer.to_string()),
        ("DOWN_DIR", settings.down_dir.clone()),
        ("FULL_RETRIES", flag(settings.full_retries)),
        (
            "MEMLOCK",
            settings
                .options()
                .memlock
                .map_or("inf".into(), |it| it.to_string()),
        ),
        ("TRACE", flag(settings.trace)),
    ] {
        command.env(format!("UCRUX_SOFTNIC_{name}"), value);
    }
    // Without DEVX, UCX 1.22 has no indirect keys, yet offsets its atomics as if it had.
    if env::var_os(UCX_INDIRECT_ATOMIC).is_none() {
        command.env(UCX_INDIRECT_ATOMIC, "n");
    }
    Ok(())
}

/// Adds `paths` to one of the loader's lists. What this process has there stays first, as sanitizers
/// require of preloads.
pub fn append_for_loader(
    command: &mut Command,
    variable: &str,
    paths: impl IntoIterator<Item = PathBuf>,
) {
    let inherited = env::var_os(variable).filter(|list| !list.is_empty());
    let list: Vec<OsString> = inherited
        .into_iter()
        .chain(paths.into_iter().map(Into::into))
        .collect();
    command.env(variable, list.join(":".as_ref()));
}

/// Whether `path` has no space, colon or dollar sign, at which the loader splits or expands its lists.
pub fn suits_loader(path: &Path) -> bool {
    !path
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|byte| b" :$".contains(byte))
}

fn cache_directory() -> Result<PathBuf> {
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    absolute("XDG_CACHE_HOME")
        .or_else(|| Some(absolute("HOME")?.join(".cache")))
        .ok_or_else(|| {
            let message = "nowhere to unpack the adapter's libraries; set XDG_CACHE_HOME or HOME";
            Error::new(ErrorKind::NotFound, message)
        })
}

fn unpack(directory: &Path, settings: &Settings) -> Result<()> {
    // A device's sysfs path has a fixed size.
    if directory.as_os_str().len() > 200 || !suits_loader(directory) {
        let message = "the path must have at most 200 bytes, and no space, colon or dollar sign";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let files = LIBRARIES.into_iter().chain(SYSFS);
    let mut files: Vec<_> = files.map(|(name, it)| (directory.join(name), it)).collect();
    for name in settings.options().device_names() {
        let device = directory.join("infiniband").join(name);
        fs::create_dir_all(&device)?;
        match symlink("../..", device.join("device")) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => files.push((device.join("board_id"), b"softnic\n")),
        }
    }
    for (path, contents) in files {
        if !fs::read(&path).is_ok_and(|found| found == contents) {
            // Others may be starting too, or running: none must see a file change or half written.
            let writer = (std::process::id(), std::thread::current().id());
            let temporary = directory.join(format!("partial {writer:?}"));
            let written =
                fs::write(&temporary, contents).and_then(|()| fs::rename(&temporary, path));
            written.inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        }
    }
    Ok(())
}
