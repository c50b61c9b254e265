//! How each policy divides a few DCIs among endpoints that all have more to send than fits.
//!
//! The device is the software adapter, stepped once between progress calls, so it is always the
//! bottleneck, as a saturated card would be. A path ending in `.svg` gets a plot.

#[path = "../tests/stepped/cluster.rs"]
mod cluster;

use std::{cell::Cell, error, rc::Rc};

use cluster::{Cluster, Node};
use plotters::prelude::*;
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
fn plot(outcomes: &[Outcome], path: &str) -> Result<(), Box<dyn error::Error>> {
    const FONT: (&str, u32) = ("sans-serif", 16);
    const COLOURS: [RGBColor; 3] = [
        RGBColor(0xd5, 0x5e, 0x00),
        RGBColor(0x00, 0x72, 0xb2),
        RGBColor(0x00, 0x9e, 0x73),
    ];

    let page = SVGBackend::new(path, (780, 320)).into_drawing_area();
    page.fill(&WHITE)?;
    let title = format!(
        "Each endpoint's share of the messages: {ENDPOINTS} endpoints on {DCIS} DCIs (emulated)"
    );
    let panels = page
        .margin(8, 0, 0, 0)
        .titled(&title, FONT)?
        .split_evenly((1, outcomes.len()));
    let count = ENDPOINTS as f64;
    for ((outcome, panel), colour) in outcomes.iter().zip(panels).zip(COLOURS) {
        let caption = format!("{}: Jain's index {:.3}", outcome.policy, outcome.fairness());
        let mut chart = ChartBuilder::on(&panel)
            .caption(caption, FONT)
            .margin(10)
            .x_label_area_size(25)
            .y_label_area_size(40)
            .build_cartesian_2d(0.0..count, 0.0..26.0)?;
        chart
            .configure_mesh()
            .x_labels(0)
            .y_labels(6)
            .max_light_lines(0)
            .label_style(FONT)
            .x_desc("endpoints; dashed is equal")
            .y_label_formatter(&|percent| format!("{percent}%"))
            .draw()?;
        chart.draw_series((0..).map(f64::from).zip(&outcome.delivered).map(
            |(left, &delivered)| {
                let percent = 100.0 * f64::from(delivered) / outcome.total();
                Rectangle::new([(left, 0.0), (left + 0.8, percent)], colour.filled())
            },
        ))?;
        let equal_share = [0.0, count].map(|x| (x, 100.0 / count));
        chart.draw_series(DashedLineSeries::new(equal_share, 4, 3, BLACK.into()))?;
    }
    Ok(page.present()?)
}

fn main() -> Result<(), Box<dyn error::Error>> {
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
        Some(path) => plot(&outcomes, &path),
        None => Ok(()),
    }
}
