//! Writes a valid input for each fuzz target under the given corpus directory.

use std::{env, fs, io, path::Path};

use ucrux_tcp::testing::{Harness, sample_frames};

fn main() -> io::Result<()> {
    let corpus = env::args()
        .nth(1)
        .unwrap_or_else(|| "gtest/fuzz/corpus".into());
    let harness = Harness::default();
    let hello = [&b"ucrx\x01\0\x01\0"[..], &[7; 16]].concat();
    for (target, seed) in [
        ("frame", sample_frames()),
        ("handshake", hello),
        ("address", harness.address()),
        ("key", harness.key()),
    ] {
        let directory = Path::new(&corpus).join(target);
        fs::create_dir_all(&directory)?;
        fs::write(directory.join("seed"), seed)?;
    }
    Ok(())
}
