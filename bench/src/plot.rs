//! Line charts as SVG, with logarithmic axes.

use std::fmt::Write;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 360.0;
/// The edges of the area inside the axes. The legend is to its right.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 520.0;
const TOP: f64 = 45.0;
const BOTTOM: f64 = 305.0;
const MOST_TICKS: i32 = 12;
/// These stay distinct with the common kinds of colour blindness.
const COLOURS: [&str; 7] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000",
];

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

    fn draw(&self, svg: &mut String) {
        let points = || self.lines.iter().flat_map(drawable);
        let x = Axis::fit(points().map(|point| point.0), 2.0, LEFT, RIGHT);
        let y = |base| Axis::fit(points().map(|point| point.1), base, BOTTOM, TOP);
        let y = Some(y(2.0))
            .filter(Axis::has_every_tick)
            .unwrap_or_else(|| y(10.0));
        let middle = LEFT.midpoint(RIGHT);
        text(svg, (middle, TOP - 18.0), "middle", &self.title);
        text(svg, (middle, BOTTOM + 40.0), "middle", &self.x_label);
        for value in x.ticks() {
            let at = x.place(value);
            path(svg, [(at, TOP), (at, BOTTOM)], "#ddd", 1);
            text(svg, (at, BOTTOM + 18.0), "middle", &abbreviate(value));
        }
        for value in y.ticks() {
            let at = y.place(value);
            let colour = if value == 1.0 { "#999" } else { "#ddd" };
            path(svg, [(LEFT, at), (RIGHT, at)], colour, 1);
            text(
                svg,
                (LEFT - 8.0, at + 4.0),
                "end",
                &(value as f32).to_string(),
            );
        }
        for (index, line) in self.lines.iter().enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let placed = drawable(line).map(|point| (x.place(point.0), y.place(point.1)));
            path(svg, placed, colour, 2);
            let row = TOP + 10.0 + 20.0 * index as f64;
            path(svg, [(RIGHT + 15.0, row), (RIGHT + 35.0, row)], colour, 2);
            text(svg, (RIGHT + 42.0, row + 4.0), "start", &line.0);
        }
    }
}

/// An SVG document with `charts` one above the other.
pub fn svg(charts: &[Chart]) -> String {
    let height = HEIGHT * charts.len() as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for (index, chart) in charts.iter().enumerate() {
        let _ = writeln!(
            svg,
            "<g transform='translate(0 {})'>",
            HEIGHT * index as f64
        );
        chart.draw(&mut svg);
        svg.push_str("</g>\n");
    }
    svg + "</svg>\n"
}

fn drawable(line: &Line) -> impl Iterator<Item = (f64, f64)> {
    let is_drawable = |value: f64| value > 0.0 && value.is_finite();
    let points = line.1.iter().copied();
    points.filter(move |&(x, y)| is_drawable(x) && is_drawable(y))
}

/// Maps the values from `base` to the power `low` up to the power `high` onto pixels.
struct Axis {
    base: f64,
    low: i32,
    high: i32,
    pixels: (f64, f64),
}

impl Axis {
    fn fit(values: impl Iterator<Item = f64>, base: f64, from: f64, to: f64) -> Self {
        let exponents: Vec<_> = values.map(|value| value.log2() / base.log2()).collect();
        let low = exponents
            .iter()
            .map(|e| e.floor() as i32)
            .min()
            .unwrap_or(0);
        let high = exponents.iter().map(|e| e.ceil() as i32).max().unwrap_or(0);
        Self {
            base,
            low,
            high: high.max(low + 1),
            pixels: (from, to),
        }
    }

    fn place(&self, value: f64) -> f64 {
        let fraction =
            (value.log(self.base) - f64::from(self.low)) / f64::from(self.high - self.low);
        self.pixels.0 + fraction * (self.pixels.1 - self.pixels.0)
    }

    fn has_every_tick(&self) -> bool {
        self.high - self.low < MOST_TICKS
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let step = ((self.high - self.low) / MOST_TICKS) as usize + 1;
        let exponents = (self.low..=self.high).step_by(step);
        exponents.map(|exponent| self.base.powi(exponent))
    }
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

fn path(svg: &mut String, points: impl IntoIterator<Item = (f64, f64)>, colour: &str, width: u8) {
    let points: Vec<_> = points
        .into_iter()
        .map(|(x, y)| format!("{x:.1},{y:.1}"))
        .collect();
    let points = points.join(" ");
    let _ = writeln!(
        svg,
        "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='{width}'/>"
    );
}

fn text(svg: &mut String, (x, y): (f64, f64), anchor: &str, words: &str) {
    let words = words.replace(char::is_control, " ").replace('&', "&amp;");
    let words = words.replace('<', "&lt;").replace('>', "&gt;");
    let _ = writeln!(
        svg,
        "<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>"
    );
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
        assert!(svg.contains("points='70.0,305.0 520.0,45.0'"), "{svg}");
        assert!(svg.contains(">&lt;a&amp;b&gt;<"), "{svg}");
    }
}
