//! One fault: where the time of its outage went, and what it did to latency.

use super::charts::{ACK, END_TO_END};
use super::markup::{Text, document, each, time};
use crate::report::{Anatomy, FaultReport, latency_table};

/// `run` is markup that names the run, if there are several.
pub fn card(number: usize, run: &str, fault: &FaultReport) -> String {
    let FaultReport { kind, at_s, anatomy, latency_ms, .. } = fault;
    let heading = format!(r#"<h3><span class="number">{number}</span>{kind} at {at_s:.1} s {run}</h3>"#);
    let Some(victim) = &fault.victim else {
        let story = fault.consumer_story().unwrap_or_else(|| "It hit nothing.".to_owned());
        return format!(r#"<section class="card">{heading}<p class="note">{}</p></section>"#, Text(&story));
    };
    let mut about = format!(
        "Broker {} at {} ({}) led {} and followed {} of the partitions.",
        victim.broker,
        victim.address,
        victim.roles.join(", "),
        victim.partitions_led,
        victim.partitions_followed
    );
    if !victim.others.is_empty() {
        about += &format!(" The fault hit {}.", victim.names());
    }
    let recovery = match (anatomy.healed_ms, anatomy.full_isr_ms) {
        (Some(healed), Some(full)) if full >= healed => {
            let (healed, full, since) = (time(healed), time(full), time(full - healed));
            format!("Healed after {healed}. Every ISR was full again {since} later: <b>{full}</b> in all.")
        }
        (_, Some(full)) => format!("Every ISR was full after <b>{}</b>.", time(full)),
        (_, None) => "The ISRs were not seen full again.".to_owned(),
    };
    let tables = each([ACK, END_TO_END], |measure| {
        let phases = [("before", &latency_ms.before), ("during", &latency_ms.during), ("after", &latency_ms.after)];
        let rows = phases.map(|(name, latencies)| (name, (measure.of)(latencies)));
        document(|page| {
            if rows.iter().any(|(_, figures)| figures.count > 0) {
                page.heading(measure.name.to_owned());
                latency_table(page, &rows);
            }
        })
    });
    format!(
        r#"<section class="card">{heading}<p class="note">{}</p><div class="halves"><div><h4>Writes unavailable for <span class="bad">{}</span></h4>{}<p>{recovery}</p></div><div>{tables}</div></div></section>"#,
        Text(&about),
        time(fault.unavailable_ms),
        waterfall(anatomy)
    )
}

/// Each step's bar starts where the one before it ended, so the longest bar is what made the failover slow.
fn waterfall(anatomy: &Anatomy) -> String {
    let steps = [
        ("Detection", "its registration left the quorum", anatomy.detection_ms),
        ("New controller", "another broker took over", anatomy.controller_ms),
        ("Election", "new leaders and ISRs were stored", anatomy.election_ms),
        ("LeaderAndIsr", "the brokers had acted on them", anatomy.leader_and_isr_ms),
        ("First ack", "every partition took writes again", anatomy.first_ack_ms),
    ];
    let mut steps: Vec<_> = steps.into_iter().filter_map(|(name, what, at)| Some((name, what, at?.max(0.0)))).collect();
    steps.sort_by(|a, b| a.2.total_cmp(&b.2));
    let whole = steps.last().map_or(0.0, |step| step.2).max(1e-3);
    let mut previous = 0.0;
    let rows = each(steps, |(name, what, at)| {
        let start = std::mem::replace(&mut previous, at);
        let (left, width) = (start / whole * 100.0, (at - start) / whole * 100.0);
        format!(
            r#"<li><span>{name}<small>{what}</small></span><span class="track"><i style="left:{left:.1}%;width:{width:.1}%"></i></span><span>{}<small>+{}</small></span></li>"#,
            time(at),
            time(at - start)
        )
    });
    format!(r#"<ol class="steps">{rows}</ol>"#)
}
