//! How each policy divides a few DCIs among endpoints that all have more to send than fits.
//!
//! The device is the software adapter, stepped once between progress calls, so it is always the
//! bottleneck, as a saturated card would be. A path ending in `.svg` gets a plot.

#[path = "../tests/stepped/cluster.rs"]
mod cluster;

use std::{cell::Cell, fmt::Write, rc::Rc};

use cluster::{Cluster, Node};
use ucrux_uct::{AmId, EndpointRef, Error, Pending, Step};

const ID: AmId = AmId::new(0);
const ENDPOINTS: usize = 32;
const DCIS: usize = 4;
const STEPS: u32 = 5000;

struct Outcome {
    policy: &'static str,
    delivered: Vec<u32>,
    /// The most steps that any endpoint went without a delivery.
    longest_gap: u32,
}

impl Outcome {
    fn total(&self) -> f64 {
        self.delivered.iter().sum::<u32>().into()
    }

    /// Jain's index: 1 for equal shares, and 1/n if one endpoint has everything.
    fn fairness(&self) -> f64 {
        let squares: f64 = self
            .delivered
            .iter()
            .map(|&count| f64::from(count).powi(2))
            .sum();
        self.total().powi(2) / (ENDPOINTS as f64 * squares)
    }
}

fn run(policy: &'static str) -> Outcome {
    let cluster = Cluster::new(
        "dc_mlx5",
        0,
        &format!("DC_NUM_DCI={DCIS} DC_TX_POLICY={policy}"),
    );
    let (sender, receiver) = (cluster.node(), cluster.node());
    let delivered = Rc::<[Cell<u32>; ENDPOINTS]>::default();
    let counts = Rc::clone(&delivered);
    receiver.iface.set_am_handler(ID, move |message| {
        counts[message.split_header().unwrap().0 as usize].update(|count| count + 1);
    });
    let endpoints: Vec<_> = (0..ENDPOINTS)
        .map(|_| sender.connect(&receiver).0)
        .collect();
    for (number, endpoint) in (0..).zip(&endpoints) {
        let send = move |endpoint: &EndpointRef| endpoint.am_short(ID, number, &[]);
        let flood =
            Pending::new(move |endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Again));
        while endpoint.pending_add(&flood) == Err(Error::Busy) {
            send(endpoint).unwrap();
        }
    }

    let (mut latest, mut longest_gap) = ([(0, 0); ENDPOINTS], 0);
    for step in 1..=STEPS {
        cluster.fabric.step();
        [&sender, &receiver].into_iter().for_each(Node::progress);
        for ((count, when), now) in latest.iter_mut().zip(delivered.iter().map(Cell::get)) {
            longest_gap = longest_gap.max(step - *when);
            if now > *count {
                (*count, *when) = (now, step);
            }
        }
    }
    let delivered = delivered.iter().map(Cell::get).collect();
    Outcome {
        policy,
        delivered,
        longest_gap,
    }
}

/// A panel of bars for each policy, all on one scale.
fn plot(outcomes: &[Outcome]) -> Result<String, std::fmt::Error> {
    const LEFT: f64 = 55.0;
    const PANEL: f64 = 240.0;
    const BOTTOM: f64 = 270.0;
    const PER_PERCENT: f64 = 7.2;
    let mut svg = String::new();
    let text = |svg: &mut String, x: f64, y: f64, anchor: &str, words: &str| {
        writeln!(
            svg,
            r#"<text x="{x}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#
        )
    };
    let rule = |svg: &mut String, percent: f64, style: &str| {
        let y = BOTTOM - percent * PER_PERCENT;
        writeln!(
            svg,
            r#"<line x1="{LEFT}" y1="{y:.1}" x2="760" y2="{y:.1}" {style}/>"#
        )
    };
    svg += r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 320" width="780" height="320" "#;
    svg += "font-family=\"sans-serif\" font-size=\"13\">\n";
    svg += "<rect width=\"780\" height=\"320\" fill=\"white\"/>\n";
    let title = format!(
        "Each endpoint's share of the messages: {ENDPOINTS} endpoints on {DCIS} DCIs (emulated)"
    );
    text(&mut svg, 390.0, 22.0, "middle", &title)?;
    for percent in (0..=25).step_by(5).map(f64::from) {
        rule(&mut svg, percent, r##"stroke="#ddd""##)?;
        text(
            &mut svg,
            LEFT - 8.0,
            BOTTOM - percent * PER_PERCENT + 4.0,
            "end",
            &format!("{percent}%"),
        )?;
    }
    for (panel, (outcome, colour)) in
        (0..).zip(outcomes.iter().zip(["#d55e00", "#0072b2", "#009e73"]))
    {
        let left = LEFT + f64::from(panel) * PANEL;
        text(&mut svg, left + 112.0, 54.0, "middle", outcome.policy)?;
        let caption = format!("Jain's index {:.3}", outcome.fairness());
        text(&mut svg, left + 112.0, 72.0, "middle", &caption)?;
        text(
            &mut svg,
            left + 112.0,
            BOTTOM + 18.0,
            "middle",
            &format!("endpoints 1 to {ENDPOINTS}"),
        )?;
        for (bar, &count) in (0..).zip(&outcome.delivered) {
            let height = 100.0 * f64::from(count) / outcome.total() * PER_PERCENT;
            let (x, y) = (left + f64::from(bar) * 7.0, BOTTOM - height);
            writeln!(
                svg,
                r#"<rect x="{x}" y="{y:.1}" width="5.5" height="{height:.1}" fill="{colour}"/>"#
            )?;
        }
    }
    rule(
        &mut svg,
        100.0 / ENDPOINTS as f64,
        r#"stroke="black" stroke-dasharray="4 3""#,
    )?;
    text(
        &mut svg,
        390.0,
        310.0,
        "middle",
        "The dashed line is an equal share.",
    )?;
    Ok(svg + "</svg>\n")
}

fn main() -> std::io::Result<()> {
    let outcomes = ["dcs", "dcs_quota", "rand"].map(run);
    println!("dc_mlx5 on softnic (emulated): {ENDPOINTS} endpoints, {DCIS} DCIs, {STEPS} steps");
    println!("policy     messages  least   most  Jain's index  longest gap (steps)");
    for outcome in &outcomes {
        let Outcome {
            policy,
            delivered,
            longest_gap,
        } = outcome;
        let (least, most) = (
            delivered.iter().min().unwrap(),
            delivered.iter().max().unwrap(),
        );
        let (total, fairness) = (outcome.total(), outcome.fairness());
        println!("{policy:<10} {total:>8} {least:>6} {most:>6} {fairness:>13.3} {longest_gap:>20}");
    }
    match std::env::args().find(|argument| argument.ends_with(".svg")) {
        Some(path) => std::fs::write(path, plot(&outcomes).expect("a string takes any text")),
        None => Ok(()),
    }
}
