//! The HdrHistogram interval log.

use std::fs::File;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::meter::Histograms;
use super::recorder::WindowId;
use super::stage::Stage;

/// Writes what `window` gathers, a second at a time, until `is_over`.
pub(super) async fn log(stage: &Stage, window: WindowId, path: &Path, is_over: impl Future) -> Result<()> {
    let (mut file, mut serializer) = (File::create(path)?, V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("millrace loadgen: latencies in microseconds from the intended send")
        .with_start_time(stage.load.started)
        .with_base_time(stage.load.started)
        .with_max_value_divisor(1000.0)
        .begin_log_with(&mut file, &mut serializer)?;
    let (mut is_over, mut is_last, mut start) = (pin!(is_over), false, Duration::ZERO);
    while !is_last {
        is_last = tokio::time::timeout(Duration::from_secs(1), &mut is_over).await.is_ok();
        let Histograms { ack, end_to_end } = stage.drain_window(window);
        let end = Duration::from_micros(stage.load.meter.now());
        log.write_histogram(&ack.0, start, end - start, Tag::new("ack"))?;
        log.write_histogram(&end_to_end.0, start, end - start, Tag::new("end_to_end"))?;
        start = end;
    }
    Ok(())
}
