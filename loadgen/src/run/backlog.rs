//! Starts the consumers on a backlog, and measures how they work it off.

use std::time::Duration;

use super::meter::{Micros, micros};
use super::stage::{LOOK, Stage};
use super::testbed::shell;
use crate::report::Outcome;

/// How closely the end of a prefilled backlog is timed.
const CLOSE_LOOK: Micros = 5_000;

/// Ends the load once its time is up and the consumers have worked off the backlog. `command` runs before they start.
pub(super) async fn see_through(stage: &Stage, command: Option<&str>) {
    let (load, meter) = (&stage.load, &stage.load.meter);
    let workload = &load.workload;
    let planned_end = micros(workload.warmup + workload.duration);
    if workload.backlog_bytes == 0 {
        return;
    }
    while load.counts().acked < workload.backlog_records() {
        if meter.now() > planned_end && load.counts().failed > 0 {
            stage.stop("the backlog could not be written".into());
        }
        if load.has_ended() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    if let Err(error) =
        shell("--backlog-cmd", "the backlog", command, [("MILLRACE_TOPICS", load.topics.join(","))]).await
    {
        stage.fail(Outcome::Broken, format!("{error:#}"));
        return stage.stop("--backlog-cmd failed".into());
    }

    let (window, since, mut earlier) = (stage.open_window(), meter.now(), load.counts());
    load.release_consumers();
    while !load.has_ended() {
        stage.sleep_within_load(meter.now() + if workload.prefill { CLOSE_LOOK } else { LOOK }).await;
        let (now, counts) = (meter.now(), load.counts());
        // A prefilled backlog has a fixed size. Otherwise it is over when the consumers have caught up.
        let newer = counts.acked - earlier.acked;
        if !workload.prefill {
            earlier = counts;
        }
        if counts.lag(workload.subscriptions) <= workload.backlog_allowance() + newer {
            // The records that the drain has held up longest are the ones still unanswered.
            let patience = now + micros(workload.delivery_timeout);
            while load.counts().acked + load.counts().failed < counts.sent && meter.now() < patience {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            let latencies = stage.close_window(window).summary();
            let lag = &mut stage.report.borrow_mut().consumer_lag;
            (lag.backlog_drain_s, lag.backlog_ack_ms) = (Some((now - since) as f64 / 1e6), Some(latencies.ack));
            return load.end_by(now.max(planned_end));
        }
        if now > planned_end + 10 * since {
            stage.stop("the consumers did not catch up".into());
        }
    }
}
