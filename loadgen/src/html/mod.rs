//! Results as one HTML page, and the failover chart as an SVG file. Neither has a script or refers to another file.

mod axis;
mod chart;
mod charts;
mod markup;
mod outage;
mod page;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use crate::report::Report;

/// Shared by the page and the SVG file.
const CHART_STYLE: &str = include_str!("chart.css");

/// A result, and what tells it from the others that are shown with it.
pub struct Run<'a> {
    pub name: String,
    pub report: &'a Report,
}

impl<'a> Run<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self { name: report.workload.name.clone(), report }
    }

    /// Runs that share a name go by their files.
    pub fn all(results: impl IntoIterator<Item = &'a (PathBuf, Report), IntoIter: Clone>) -> Vec<Self> {
        let results = results.into_iter();
        let namesakes = |name: &str| results.clone().filter(|(_, other)| other.workload.name == name).count();
        let run = |(path, report): &'a (PathBuf, Report)| match namesakes(&report.workload.name) {
            1 => Self::new(report),
            _ => Self { name: path.display().to_string(), report },
        };
        results.clone().map(run).collect()
    }
}

pub use page::page;

/// Throughput above acknowledgement latency, with the faults marked.
pub fn failover_chart(run: &Run) -> String {
    let runs = std::slice::from_ref(run);
    let mut charts = vec![charts::throughput(runs)];
    charts.extend(charts::latency(runs, charts::ACK));
    chart::image(&run.name, &charts)
}
