//! `ucrux bench`.

mod json;
mod table;

use std::{
    fs::{self, File},
    io,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::{Value, json};
use ucrux::uct::Context;
use ucrux_bench::{
    Failure, Result, plot,
    suite::{self, Comparison, Program, Route, Row, Ucx},
};

use crate::output::{Status, print_json, print_line};

/// The survey shares this time among its rows, which leaves room for each to overrun.
const SURVEY_TIME: Duration = Duration::from_secs(18);
const PAIRS: NonZeroUsize = NonZeroUsize::new(21).unwrap();

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the rows whose names contain one of these, such as app, rate or shm_lat
    #[arg(value_name = "ROW")]
    filters: Vec<String>,
    /// Compare with another library, or on a GPU with plain CUDA calls
    #[arg(long, value_name = "PEER")]
    vs: Option<Peer>,
    /// The ucx_perftest to compare with [default: the one on PATH]
    #[arg(long, value_name = "PATH", requires = "vs")]
    ucx_perftest: Option<PathBuf>,
    /// Pairs of runs in each row of a comparison
    #[arg(long, requires = "vs", default_value_t = PAIRS)]
    pairs: NonZeroUsize,
    /// Read the clock as often as ucx_perftest does; accepted, and always so
    #[arg(long = "time-each")]
    _time_each: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also draw latency and bandwidth against message size; with --vs ucx, compare the app rows at
    /// every size instead
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Peer {
    Ucx,
    Cuda,
}

/// A row and how it went.
type Outcome<T> = (Row, Result<T>);

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let context = crate::context()?;
        let ucrux = Program::ucrux()?;
        match self.vs {
            None => self.survey(&context, &ucrux),
            Some(Peer::Ucx) if self.plot.is_some() => self.compare_sizes(&ucrux),
            Some(Peer::Ucx) => self.compare(&context, &ucrux),
            Some(Peer::Cuda) if self.plot.is_some() => Err(Failure::usage(
                "the comparison with CUDA has no plot; leave out --plot",
            )),
            Some(Peer::Cuda) => self.compare_with_cuda(&context, &ucrux),
        }
    }

    fn survey(&self, context: &Context, ucrux: &Program) -> Result<()> {
        let mut routes = suite::routes(context);
        let rows =
            self.choose([suite::survey_rows(&routes), suite::gpu_survey_rows(context)].concat())?;
        self.check_plot_path()?;
        let budget = SURVEY_TIME / rows.len() as u32;
        let outcomes = each_row(rows, |row, _| suite::measure(ucrux, row, budget));
        if self.json {
            let rows = json::rows(&outcomes, |speed| json!({ "ucrux": json::speed(*speed) }));
            print_json(&json::document(ucrux, rows))?;
        } else {
            print_line(format_args!("{}\n", table::title(ucrux)))?;
            table::print_survey(&outcomes)?;
            table::print_legend(&outcomes)?;
        }
        first_failure(&outcomes)?;
        routes.retain(|route| route.rows().any(|row| self.wants(&row)));
        self.plot(ucrux, &routes)
    }

    fn plot(&self, ucrux: &Program, routes: &[Route]) -> Result<()> {
        if self.plot.is_none() {
            return Ok(());
        }
        let status = Status;
        let charts = suite::sweep(ucrux, routes, |row| {
            status.show(format_args!("plotting {} at {} bytes", row.name, row.size));
        })?;
        self.write_plot(|path| fs::write(path, plot::svg(&charts)))
    }

    /// A bad path should show before the measuring, and an old plot survive until there is a new one.
    fn check_plot_path(&self) -> Result<()> {
        self.write_plot(|path| {
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .map(drop)
        })
    }

    fn write_plot(&self, write: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
        self.plot.iter().try_for_each(|path| {
            write(path)
                .map_err(|error| Failure::os(format_args!("write {}", path.display()), error))
        })
    }

    fn compare(&self, context: &Context, ucrux: &Program) -> Result<()> {
        let mut rows = suite::comparison_rows();
        rows.retain(|row| row.is_available(context));
        let rows = self.choose(rows)?;
        let ucx = Ucx::find(self.ucx_perftest.as_deref())?;
        let (programs, pairs) = ([ucrux, &ucrux.on(&ucx)], self.pairs.get());
        let outcomes = each_row(rows, |row, show| {
            suite::compare(programs, row, pairs, |pair| {
                show(&format!(", pair {} of {pairs}", pair + 1));
            })
        });
        self.report_against_ucx(ucrux, &ucx, &outcomes)
    }

    fn report_against_ucx(
        &self,
        ucrux: &Program,
        ucx: &Ucx,
        outcomes: &[Outcome<Comparison>],
    ) -> Result<()> {
        let (version, pairs) = (ucx.version(), self.pairs.get());
        if self.json {
            let mut document = json::document(
                ucrux,
                json::rows(outcomes, |it| json::comparison("ucx", it)),
            );
            document["pairs"] = pairs.into();
            document["ucx"] = json!({ "version": version, "path": ucx.path().to_string_lossy() });
            print_json(&document)?;
            return first_failure(outcomes);
        }
        print_line(format_args!(
            "{}\nagainst UCX {} ({}), {pairs} alternating pairs of runs\n",
            table::title(ucrux),
            version.as_deref().unwrap_or("of unknown version"),
            ucx.path().display(),
        ))?;
        table::print_comparison("UCX", outcomes, true)?;
        table::print_legend(outcomes)?;
        first_failure(outcomes)
    }

    fn compare_with_cuda(&self, context: &Context, ucrux: &Program) -> Result<()> {
        let rows = self.choose(suite::gpu_comparison_rows())?;
        let (gpu, pairs) = (suite::gpu_name()?, self.pairs.get());
        let outcomes = each_row(rows, |row, _| suite::compare_with_cuda(context, row, pairs));
        if self.json {
            let rows = json::rows(&outcomes, |it| json::comparison("cuda", it));
            let mut document = json::document(ucrux, rows);
            (document["pairs"], document["gpu"], document["cpus"]) =
                (pairs.into(), gpu.into(), Value::Null);
            print_json(&document)?;
            return first_failure(&outcomes);
        }
        print_line(format_args!(
            "ucrux against plain CUDA calls on {gpu}, {pairs} alternating pairs of runs\n"
        ))?;
        table::print_comparison("CUDA", &outcomes, false)?;
        for (row, _) in &outcomes {
            print_line(format_args!(
                "{} moves {} B, against {}.",
                row.name,
                row.size,
                row.command_line()
            ))?;
        }
        first_failure(&outcomes)
    }

    fn compare_sizes(&self, ucrux: &Program) -> Result<()> {
        let rows = self.choose(suite::swept_rows())?;
        let ucx = Ucx::find(self.ucx_perftest.as_deref())?;
        let (programs, pairs) = ([ucrux, &ucrux.on(&ucx)], self.pairs.get());
        self.check_plot_path()?;
        let status = Status;
        let show = |row: &Row| status.show(format_args!("{} at {} bytes", row.name, row.size));
        let series = (rows.iter()).map(|row| suite::compare_sizes(programs, row, pairs, show));
        let series = series.collect::<Result<Vec<_>>>()?;
        drop(status);
        self.write_plot(|path| fs::write(path, plot::svg(&suite::comparison_charts(&series))))?;
        let outcomes = series.iter().flat_map(|(row, points)| {
            (points.iter()).map(|(size, comparison)| (row.with_size(*size), Ok(*comparison)))
        });
        self.report_against_ucx(ucrux, &ucx, &outcomes.collect::<Vec<_>>())
    }

    fn wants(&self, row: &Row) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|part| row.name.contains(part))
    }

    fn choose(&self, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        let names: Vec<_> = rows.iter().map(|row| row.name.as_str()).collect();
        let matches_nothing = |part: &&String| !names.iter().any(|name| name.contains(*part));
        if let Some(part) = self.filters.iter().find(matches_nothing) {
            let names = names.join(", ");
            return Err(Failure::usage(format_args!(
                "no row matches {part:?}; choose from: {names}"
            )));
        }
        rows.retain(|row| self.wants(row));
        match rows.is_empty() {
            true => Err(Failure::new(
                "no transport works here; `ucrux info` says why",
            )),
            false => Ok(rows),
        }
    }
}

/// Measures every row, even after one fails. `measure` may add a detail to the status line.
fn each_row<T>(
    rows: Vec<Row>,
    mut measure: impl FnMut(&Row, &dyn Fn(&str)) -> Result<T>,
) -> Vec<Outcome<T>> {
    let (status, count) = (Status, rows.len());
    let outcomes = (1..).zip(rows).map(|(number, row)| {
        let show =
            |detail: &str| status.show(format_args!("[{number}/{count}] {}{detail}", row.name));
        show("");
        let outcome = measure(&row, &show);
        (row, outcome)
    });
    outcomes.collect()
}

fn first_failure<T>(outcomes: &[Outcome<T>]) -> Result<()> {
    outcomes
        .iter()
        .try_for_each(|(row, outcome)| match outcome {
            Ok(_) => Ok(()),
            Err(failure) => Err(Failure::new(format_args!("{}: {failure}", row.name))),
        })
}
