//! Draws a line chart as SVG. Places are given as percentages, so that a chart takes any width and its text keeps its size.

use super::CHART_STYLE;
use super::axis::Axis;
use super::markup::{Text, each, key, series};

/// The width of a mark's label for each character, in percent of a wide chart.
const CHARACTER_PERCENT: f64 = 0.85;

/// The class of each shading behind a fault, and what it means.
pub const BANDS: [(&str, &str); 2] = [("outage", "writes unavailable"), ("degraded", "until every ISR was full again")];

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    /// In the order of time.
    pub marks: Vec<Mark>,
}

pub struct Line {
    pub name: String,
    /// A point without a value breaks the line.
    pub points: Vec<(f64, Option<f64>)>,
}

/// A fault, in seconds.
pub struct Mark {
    /// Its place among the faults of its run, from 1.
    pub number: usize,
    pub label: String,
    pub at: f64,
    pub stalled_at: f64,
    pub available_at: f64,
    pub recovered_at: f64,
}

impl Chart {
    pub fn figure(&self) -> String {
        let keys = each(self.lines.iter().enumerate(), |(index, line)| key(index, &line.name));
        let (title, plot) = (Text(&self.title), self.plot(r#"width="100%" height="100%""#));
        format!(
            r#"<figure><figcaption><b>{title}</b><span class="legend">{keys}</span></figcaption><div class="frame">{plot}</div></figure>"#
        )
    }

    /// The labels lie outside the box that `place` gives.
    fn plot(&self, place: &str) -> String {
        let rows = each(&self.y.ticks, |(value, label)| {
            let y = 100.0 - self.y.percent(*value);
            format!(
                r#"<line class="grid" x2="100%" y1="{y:.2}%" y2="{y:.2}%"/><text class="y" x="-8" y="{y:.2}%" dy="4">{label}</text>"#
            )
        });
        let columns = each(&self.x.ticks, |(value, label)| {
            let x = self.x.percent(*value);
            format!(
                r#"<line class="grid faint" x1="{x:.2}%" x2="{x:.2}%" y2="100%"/><text class="x" x="{x:.2}%" y="100%" dy="18">{label}</text>"#
            )
        });
        // The first line is drawn last, and so lies on top.
        let lines = each(self.lines.iter().enumerate().rev(), |(index, line)| self.paths(line, &series(index)));
        format!(
            r#"<svg class="plot" {place} role="img" aria-label="{}">{rows}{columns}{}<svg viewBox="0 0 100 100" preserveAspectRatio="none">{lines}</svg></svg>"#,
            Text(&self.title),
            self.faults()
        )
    }

    /// A point between two gaps is drawn as a dot, since the slowest records of an outage often stand alone.
    fn paths(&self, line: &Line, series: &str) -> String {
        let (mut strokes, mut dots) = (String::new(), String::new());
        for stretch in line.points.split(|(_, y)| y.is_none()) {
            let place = |(x, y): &(f64, Option<f64>)| {
                format!("{:.2} {:.1}", self.x.percent(*x), 100.0 - self.y.percent(y.unwrap_or(0.0)))
            };
            match stretch {
                [] => {}
                [point] => dots += &format!("M{}h0", place(point)),
                _ => strokes += &format!("M{}", stretch.iter().map(place).collect::<Vec<_>>().join("L")),
            }
        }
        format!(r#"<path class="line {series}" d="{strokes}"/><path class="line dot {series}" d="{dots}"/>"#)
    }

    fn faults(&self) -> String {
        // A group is shaded as a whole, so the bands of overlaid runs do not darken each other.
        let band = |class, span: fn(&Mark) -> [f64; 2]| {
            let boxes = each(&self.marks, |mark| {
                let [x, end] = span(mark).map(|time| self.x.percent(time));
                format!(r#"<rect x="{x:.2}%" width="{:.2}%" height="100%"/>"#, (end - x).max(0.0))
            });
            format!(r#"<g class="{class}">{boxes}</g>"#)
        };
        let bands = band("degraded", |mark| [mark.at, mark.recovered_at])
            + &band("outage", |mark| [mark.stalled_at, mark.available_at]);
        // Overlaid runs mostly have their faults at the same times, and one label serves them all.
        let mut labelled: Vec<_> = self.marks.iter().map(|mark| (self.x.percent(mark.at), mark)).collect();
        labelled.dedup_by(|later, earlier| later.0 - earlier.0 < 3.0);
        let labels = each(labelled.iter().enumerate(), |(index, (x, mark))| {
            let room = labelled.get(index + 1).map_or(100.0, |next| next.0) - x;
            let fits = (mark.label.len() + 3) as f64 * CHARACTER_PERCENT < room;
            let (number, words) = (mark.number, Text(if fits { &mark.label } else { "" }));
            format!(
                r#"<line class="fault" x1="{x:.2}%" x2="{x:.2}%" y1="-18" y2="100%"/><text class="mark" x="{x:.2}%" y="-8" dx="5">{number}<tspan class="wide" dx="5">{words}</tspan></text>"#
            )
        });
        bands + &labels
    }
}

/// A file of its own, with the charts one above the other.
pub fn image(title: &str, charts: &[Chart]) -> String {
    const PITCH: usize = 262;
    let height = charts.len() * PITCH + 40;
    let body = each(charts.iter().enumerate(), |(row, chart)| {
        let top = row * PITCH + 30;
        let keys = each(chart.lines.iter().enumerate(), |(index, line)| {
            format!(r#"<tspan class="{}" dx="14">● {}</tspan>"#, series(index), Text(&line.name))
        });
        let plot = chart.plot(&format!(r#"x="72" y="{}" width="800" height="180""#, top + 34));
        let title = Text(&chart.title);
        format!(
            r#"<text class="title" x="20" y="{top}">{title}</text><text class="keys" x="872" y="{top}">{keys}</text>{plot}"#
        )
    });
    let bands = each(BANDS.iter().zip([72, 232]), |((class, meaning), x)| {
        let y = height - 20;
        format!(
            r#"<rect class="{class}" x="{x}" y="{}" width="16" height="12"/><text x="{x}" y="{y}" dx="22">{meaning}</text>"#,
            y - 10
        )
    });
    let body = if charts.iter().all(|chart| chart.marks.is_empty()) { body } else { body + &bands };
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" viewBox="0 0 900 {height}"><title>{}</title><style>{CHART_STYLE}</style><rect class="paper" width="100%" height="100%" rx="10"/>{body}</svg>
"#,
        Text(title)
    )
}
