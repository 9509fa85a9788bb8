//! Which figures each chart shows. Colour tells the figures of one run apart, or else the runs.

use super::Run;
use super::axis::{Axis, nines};
use super::chart::{Chart, Line, Mark};
use super::markup::time;
use crate::report::{CurvePoint, Latencies, Percentiles, Point};

/// One of the two latencies.
#[derive(Clone, Copy)]
pub struct Measure {
    pub name: &'static str,
    pub of: fn(&Latencies) -> Percentiles,
    on_curve: fn(&CurvePoint) -> f64,
}

pub const ACK: Measure = Measure { name: "Acknowledgement", of: |both| both.ack, on_curve: |point| point.ack_ms };
pub const END_TO_END: Measure =
    Measure { name: "End-to-end", of: |both| both.end_to_end, on_curve: |point| point.end_to_end_ms };

pub fn throughput(runs: &[Run]) -> Chart {
    let acked = |name: &str, run| over_time(name, run, |point| Some(point.records_per_s));
    let (title, lines) = match runs {
        [run] if run.report.records.consumed > 0 => {
            let consumed = over_time("consumed", run, |point| Some(point.consumed_per_s));
            ("Records per second", vec![acked("acknowledged", run), consumed])
        }
        _ => ("Records acknowledged per second", runs.iter().map(|run| acked(&run.name, run)).collect()),
    };
    timeline(title.to_owned(), runs, Axis::amount(values(&lines)), lines)
}

pub fn lag(runs: &[Run]) -> Chart {
    let lines: Vec<_> = runs.iter().map(|run| over_time(&run.name, run, |it| Some(it.lag_records as f64))).collect();
    timeline("Records acknowledged and not yet read".to_owned(), runs, Axis::amount(values(&lines)), lines)
}

/// One chart for one run, and a chart for each percentile, on the same scale, for several.
pub fn latency(runs: &[Run], measure: Measure) -> Vec<Chart> {
    let ranks = ["p50", "p99", "p99.9"];
    let line = |name: &str, run, rank: usize| {
        over_time(name, run, |point| {
            let step = (measure.of)(&point.latency_ms);
            (step.count > 0).then_some([step.p50, step.p99, step.p999][rank])
        })
    };
    let of_run = |run| ranks.iter().enumerate().map(move |(rank, name)| line(name, run, rank));
    let all: Vec<_> = runs.iter().flat_map(of_run).collect();
    if let [_] = runs {
        return vec![timeline(format!("{} latency", measure.name), runs, Axis::latency(values(&all)), all)];
    }
    let chart = |(rank, name)| {
        let lines = runs.iter().map(|run| line(&run.name, run, rank)).collect();
        timeline(format!("{} latency, {name}", measure.name), runs, Axis::latency(values(&all)), lines)
    };
    ranks.iter().enumerate().map(chart).collect()
}

pub fn curve(runs: &[Run], measure: Measure) -> Chart {
    let line = |Run { name, report }: &Run| {
        let count = (measure.of)(&report.latency_ms).count;
        let point = |it: &CurvePoint| (nines(it.percentile, count), (count > 0).then(|| (measure.on_curve)(it)));
        Line { name: name.clone(), points: report.percentile_curve.iter().map(point).collect() }
    };
    let lines: Vec<_> = runs.iter().map(line).collect();
    let (x, y) = (Axis::percentile(places(&lines)), Axis::latency(values(&lines)));
    Chart { title: format!("{} latency by percentile", measure.name), x, y, lines, marks: Vec::new() }
}

fn over_time(name: &str, run: &Run, value: impl Fn(&Point) -> Option<f64>) -> Line {
    Line { name: name.to_owned(), points: run.report.timeline.iter().map(|point| (point.at_s, value(point))).collect() }
}

fn timeline(title: String, runs: &[Run], y: Axis, lines: Vec<Line>) -> Chart {
    let faults = runs.iter().flat_map(|run| run.report.faults.iter().enumerate());
    let marks = faults.filter(|(_, fault)| fault.victim.is_some()).map(|(index, fault)| Mark {
        number: index + 1,
        label: match runs {
            [_] => format!("{}: {}", fault.kind, time(fault.unavailable_ms)),
            _ => fault.kind.to_string(),
        },
        at: fault.at_s,
        stalled_at: fault.at_s + fault.unavailable_from_ms / 1000.0,
        available_at: fault.at_s + (fault.unavailable_from_ms + fault.unavailable_ms) / 1000.0,
        recovered_at: fault.anatomy.full_isr_ms.map_or(f64::MAX, |ms| fault.at_s + ms / 1000.0),
    });
    let mut marks: Vec<_> = marks.collect();
    marks.sort_by(|a, b| a.at.total_cmp(&b.at));
    Chart { title, x: Axis::seconds(places(&lines)), y, lines, marks }
}

fn places(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| &line.points).map(|(x, _)| *x)
}

fn values(lines: &[Line]) -> impl Iterator<Item = f64> {
    lines.iter().flat_map(|line| &line.points).filter_map(|(_, y)| *y)
}
