//! The results as JSON.

use serde_json::{Value, json};
use ucrux_bench::{
    perf::Speed,
    suite::{Comparison, Program},
};

use super::Outcome;

const JSON_VERSION: u32 = 1;

pub(super) fn document(ucrux: &Program, rows: Vec<Value>) -> Value {
    json!({
        "format": JSON_VERSION,
        "version": env!("CARGO_PKG_VERSION"),
        "cpus": ucrux.cpus(),
        "time_each": true,
        "rows": rows,
    })
}

pub(super) fn rows<T>(outcomes: &[Outcome<T>], figures: impl Fn(&T) -> Value) -> Vec<Value> {
    let json_row = |(row, outcome): &Outcome<T>| {
        let mut value = match outcome {
            Ok(outcome) => figures(outcome),
            Err(failure) => json!({ "error": failure.to_string() }),
        };
        value["name"] = row.name.as_str().into();
        value["flags"] = row.command_line().into();
        value["calls"] = row.calls().to_string().into();
        value["size"] = row.size.into();
        value["emulated"] = row.emulated.into();
        if let Some(target) = row.target {
            value["target"] = json!({ "must": target.must, "goal": target.goal });
        }
        value
    };
    outcomes.iter().map(json_row).collect()
}

pub(super) fn speed(speed: Speed) -> Value {
    json!({
        "seconds_per_message": speed.latency,
        "messages_per_second": speed.rate,
        "bytes_per_second": speed.bandwidth,
    })
}

pub(super) fn comparison(peer: &str, comparison: &Comparison) -> Value {
    let ratio = comparison.ratio;
    json!({
        "ucrux": speed(comparison.ours),
        peer: speed(comparison.theirs),
        "ratio": { "lower": ratio.lower, "median": ratio.median, "upper": ratio.upper },
    })
}
