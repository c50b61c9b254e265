//! Writing results. Unlike `println!`, these report a closed or full output instead of panicking.

use std::{
    fmt::Display,
    io::{self, Write},
};

use ucrux_bench::{Failure, Result};

pub(crate) fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")
        .and_then(|()| stdout.flush())
        .map_err(|error| Failure::os("write to standard output", error))
}

pub(crate) fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}
