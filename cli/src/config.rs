//! `ucrux config`.

use ucrux::{config::markdown, uct::Context};
use ucrux_bench::Result;

use crate::output::print;

const REFERENCE_INTRODUCTION: &str = "\
# Settings

Write a setting as `UCRUX_<NAME>=value` or `UCX_<NAME>=value`. [Configuration](configuration.md) has
the syntax of values and the order of sources, and `ucrux config` shows the values in effect.

This page is generated from the declarations in the source:
`cargo run -- config --markdown > docs/settings.md`.
";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Add each setting's description, type and default
    #[arg(long)]
    doc: bool,
    /// Print the manual's reference page instead. It is for contributors, and no promise.
    #[arg(long, hide = true, conflicts_with = "doc")]
    markdown: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let context = crate::context()?;

        if self.markdown {
            return print(format_args!(
                "{REFERENCE_INTRODUCTION}\n{}",
                markdown(context.settings())
            ));
        }
        print_settings(&context, self.doc)
    }
}

pub(crate) fn print_settings(context: &Context, is_documented: bool) -> Result<()> {
    let description = context.config().describe(context.settings());
    print(match is_documented {
        true => description.to_documented_text(),
        false => description.to_text(),
    })
}
