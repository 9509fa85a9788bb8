//! The page, from top to bottom.

use super::chart::BANDS;
use super::charts::{self, ACK, END_TO_END, Measure};
use super::markup::{Text, blocks, document, each, key, time};
use super::{CHART_STYLE, Run, outage};
use crate::report::{Document, Outcome, Report, figure, latency_table};

const PAGE_STYLE: &str = include_str!("page.css");

pub fn page(runs: &[Run], comparison: Option<&Document>) -> String {
    let title = match runs {
        [run] => run.name.clone(),
        _ => format!("{} runs", runs.len()),
    };
    // Names a run wherever it could be taken for another.
    let tags: Vec<_> = match runs {
        [_] => vec![String::new()],
        _ => runs.iter().enumerate().map(|(index, run)| key(index, &run.name)).collect(),
    };
    let tagged = || tags.iter().zip(runs.iter().map(|run| run.report));
    let sections = [
        each(comparison, |comparison| card("", blocks(comparison))),
        each(tagged(), |(tag, report)| overview(tag, report)),
        over_time(runs),
        section("Whole run", "Latency counts from the time at which a record was due to be sent.", curves(runs)),
        section("Faults", "Times count from the injection, as seen from outside the brokers.", faults(&tags, runs)),
        section("Audit", "", each(tagged(), |(tag, report)| card(tag, document(|page| report.describe_audit(page))))),
        section("Settings and hardware", "", each(tagged(), |(tag, report)| card(tag, settings(report)))),
    ];
    format!(
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title} · Millrace load test</title><style>{CHART_STYLE}{PAGE_STYLE}</style></head>
<body><main><header><p>Millrace load test</p><h1>{title}</h1></header>
{}
</main></body></html>
"#,
        sections.join("\n"),
        title = Text(&title)
    )
}

fn section(heading: &str, note: &str, body: String) -> String {
    if body.is_empty() { body } else { format!(r#"<h2>{heading}</h2><p class="note">{note}</p>{body}"#) }
}

fn card(tag: &str, body: String) -> String {
    let heading = if tag.is_empty() { String::new() } else { format!("<h3>{tag}</h3>") };
    format!(r#"<section class="card">{heading}{body}</section>"#)
}

fn overview(tag: &str, report: &Report) -> String {
    let Report { throughput, records, latency_ms, .. } = report;
    let tile = |label: &str, value: String, detail: String| {
        format!("<div><small>{label}</small><b>{value}</b><small>{detail}</small></div>")
    };
    let mut tiles = tile(
        "Throughput",
        format!("{} MB/s", figure(throughput.mb_per_s)),
        format!("{:.0} records/s", throughput.records_per_s),
    );
    for measure in [ACK, END_TO_END] {
        let it = (measure.of)(latency_ms);
        if it.count > 0 {
            let others = format!("p50 {}, p99.9 {}", time(it.p50), time(it.p999));
            tiles += &tile(&format!("{} p99", measure.name), time(it.p99), others);
        }
    }
    if let Some(it) = &report.transactions {
        let counts = format!("{} committed, {} aborted", it.committed, it.aborted);
        tiles += &tile("Commits", format!("{} a second", figure(it.commits_per_s)), counts);
    }
    if let Some(ms) = report.longest_unavailable_ms() {
        tiles += &tile("Longest outage", time(ms), "for any partition's writes".to_owned());
    }
    let lost = if report.audit.log.is_some() { records.lost.to_string() } else { "unknown".to_owned() };
    tiles += &tile("Records lost", lost, format!("of {} acknowledged", records.acked));

    let class = if report.outcome == Outcome::Passed { "good" } else { "bad" };
    let verdict = format!(r#"<span class="verdict {class}">{}</span>"#, report.outcome.verdict());
    let remarks = document(|page| report.describe_problems(page));
    format!(r#"<section class="card"><h3>{verdict}{tag}</h3><div class="tiles">{tiles}</div>{remarks}</section>"#)
}

fn over_time(runs: &[Run]) -> String {
    let latency = |measure| each(charts::latency(runs, measure), |chart| chart.figure());
    let mut body = charts::throughput(runs).figure() + &latency(ACK);
    if runs.iter().any(|run| !run.report.faults.is_empty()) {
        let bands = each(BANDS, |(class, meaning)| format!(r#"<span><i class="{class}"></i>{meaning}</span>"#));
        body += &format!(r#"<p class="note legend">{bands}</p>"#);
    }
    if has_consumers(runs) {
        let more = latency(END_TO_END) + &charts::lag(runs).figure();
        body += &format!("<details><summary>End-to-end latency and consumer lag</summary>{more}</details>");
    }
    let step = runs.iter().map(|run| run.report.timeline_step_ms).max().unwrap_or(0);
    let note = format!(
        "Each point is what finished within {step} ms, and a gap in a latency line means that nothing did. \
         Any warm-up lies before 0 s."
    );
    section("Over time", &note, card("", body))
}

fn curves(runs: &[Run]) -> String {
    let half = |measure: Measure| {
        let figures = |run: &Run| (measure.of)(&run.report.latency_ms);
        let rows: Vec<_> = runs.iter().map(|run| (run.name.as_str(), figures(run))).collect();
        format!("<div>{}{}</div>", charts::curve(runs, measure).figure(), document(|page| latency_table(page, &rows)))
    };
    let measures = [ACK].into_iter().chain(has_consumers(runs).then_some(END_TO_END));
    card("", format!(r#"<div class="halves">{}</div>"#, each(measures, half)))
}

/// The first fault of every run, then the second, so that like stands beside like.
fn faults(tags: &[String], runs: &[Run]) -> String {
    let most = runs.iter().map(|run| run.report.faults.len()).max().unwrap_or(0);
    each(0..most, |index| {
        let faults = tags.iter().zip(runs).filter_map(|(tag, run)| Some((tag, run.report.faults.get(index)?)));
        each(faults, |(tag, fault)| outage::card(index + 1, tag, fault))
    })
}

fn settings(report: &Report) -> String {
    document(|page| {
        report.describe_setup(page);
        if let Some(disk) = &report.host.filesystem {
            page.fact("Filesystem", format!("{} is {} on {} ({})", disk.path, disk.kind, disk.device, disk.options));
        }
        page.fact("Version", format!("Millrace {}", report.millrace_version));
        report.describe_sweep(page);
        report.describe_load(page);
    })
}

fn has_consumers(runs: &[Run]) -> bool {
    runs.iter().any(|run| run.report.latency_ms.end_to_end.count > 0)
}
