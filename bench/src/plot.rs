//! Line charts as SVG, with logarithmic axes.

use std::ops::Range;

use plotters::{coord::Shift, prelude::*};

const WIDTH: u32 = 820;
const HEIGHT: u32 = 360;
/// The legend has the width to the right of this.
const LEGEND_LEFT: u32 = 540;
const FONT: (&str, u32) = ("sans-serif", 16);
const MOST_TICKS: usize = 13;

/// These stay distinct with the common kinds of colour blindness.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x00, 0x00, 0x00),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// A named line. Points with a coordinate that is not positive are left out.
pub type Line = (String, Vec<(f64, f64)>);

/// One chart.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chart {
    /// The lines, in the legend's order.
    pub lines: Vec<Line>,
    title: String,
    x_label: String,
}

impl Chart {
    /// A chart with no lines. The title says what the vertical axis shows.
    pub fn new(title: impl Into<String>, x_label: impl Into<String>) -> Self {
        Self {
            lines: Vec::new(),
            title: title.into(),
            x_label: x_label.into(),
        }
    }

    fn draw(&self, area: &Area<'_>) -> Drawn {
        let points = || self.lines.iter().flat_map(drawable);
        let x = powers_around(points().map(|point| point.0), 2.0);
        let y = |base| powers_around(points().map(|point| point.1), base);
        let doublings = (y(2.0).end / y(2.0).start).log2();
        let base = if doublings < MOST_TICKS as f64 - 1.0 {
            2.0
        } else {
            10.0
        };

        let (plot, legend) = area.split_horizontally(LEGEND_LEFT);
        let mut chart = ChartBuilder::on(&plot)
            .caption(&self.title, FONT)
            .margin(15)
            .x_label_area_size(45)
            .y_label_area_size(60)
            .build_cartesian_2d(x.log_scale().base(2.0), y(base).log_scale().base(base))?;
        chart
            .configure_mesh()
            .x_labels(MOST_TICKS)
            .y_labels(MOST_TICKS)
            .max_light_lines(0)
            .label_style(FONT)
            .x_desc(&self.x_label)
            .x_label_formatter(&|value| abbreviate(*value))
            .y_label_formatter(&|value| (*value as f32).to_string())
            .draw()?;

        let rows = (55..).step_by(20);
        for ((line, colour), row) in self.lines.iter().zip(COLOURS.iter().cycle()).zip(rows) {
            let (style, name) = (
                colour.stroke_width(2),
                line.0.replace(char::is_control, " "),
            );
            chart.draw_series(LineSeries::new(drawable(line), style))?;
            legend.draw(&PathElement::new([(0, row), (20, row)], style))?;
            legend.draw(&Text::new(name, (27, row - 6), FONT))?;
        }
        Ok(())
    }
}

/// An SVG document with `charts` one above the other.
pub fn svg(charts: &[Chart]) -> String {
    let mut svg = String::new();
    draw(charts, &mut svg).expect("a string takes any drawing");
    svg
}

fn draw(charts: &[Chart], svg: &mut String) -> Drawn {
    let size = (WIDTH, HEIGHT * charts.len() as u32);
    let page = SVGBackend::with_string(svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    for (chart, area) in charts.iter().zip(page.split_evenly((charts.len(), 1))) {
        chart.draw(&area)?;
    }
    page.present()
}

fn drawable(line: &Line) -> impl Iterator<Item = (f64, f64)> {
    let is_drawable = |value: f64| value > 0.0 && value.is_finite();
    let points = line.1.iter().copied();
    points.filter(move |&(x, y)| is_drawable(x) && is_drawable(y))
}

/// The narrowest range between two powers of `base` that holds `values`.
fn powers_around(values: impl Iterator<Item = f64>, base: f64) -> Range<f64> {
    let exponents: Vec<_> = values.map(|value| value.log2() / base.log2()).collect();
    let low = exponents
        .iter()
        .map(|it| it.floor() as i32)
        .min()
        .unwrap_or(0);
    let high = exponents
        .iter()
        .map(|it| it.ceil() as i32)
        .max()
        .unwrap_or(0);
    base.powi(low)..base.powi(high.max(low + 1))
}

/// A power of two, with `K` or `M` for 1,024 or its square.
fn abbreviate(value: f64) -> String {
    let units = [(1_048_576.0, "M"), (1024.0, "K")];
    let (unit, suffix) = units
        .into_iter()
        .find(|(unit, _)| value >= *unit)
        .unwrap_or((1.0, ""));
    format!("{}{suffix}", value / unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_spans_the_axes_and_its_name_stays_text() {
        let mut chart = Chart::new("title", "bytes");
        let points = vec![(8.0, 1.0), (0.0, 5.0), (16.0, f64::NAN), (64.0, 16.0)];
        chart.lines.push(("<a&b>".into(), points));
        let svg = svg(&[chart]);
        assert!(svg.contains("points=\"75,299 524,37 \""), "{svg}");
        assert!(svg.contains("\n&lt;a&amp;b&gt;\n"), "{svg}");
    }

    #[test]
    fn nothing_to_draw_is_still_a_document() {
        for charts in [&[][..], &[Chart::new("title", "bytes")]] {
            assert!(svg(charts).ends_with("</svg>\n"));
        }
    }
}
