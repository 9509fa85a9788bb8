//! One live consumer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millrace_client::Offset;
use tokio::sync::watch;

use super::load::Load;
use crate::audit::{Handful, Reader, Reading};

/// Where each partition ends. Empty until the producers have finished.
pub(super) type Ends = Arc<[Offset]>;

pub(super) async fn consume(
    mut reader: Reader,
    load: Arc<Load>,
    mut ends: watch::Receiver<Ends>,
) -> Result<Vec<Reading>> {
    let measure = |handful: &Handful| load.note_read(handful);
    let follow = async {
        while load.are_consumers_held() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        loop {
            match reader.read(&[]).await {
                Ok(handful) => measure(handful),
                Err(error) => return error,
            }
        }
    };
    let ends = tokio::select! {
        known = async { ends.wait_for(|ends| !ends.is_empty()).await.map(|ends| ends.clone()) } => known?,
        error = follow => return Err(error),
    };
    reader.finish(&ends, &[], measure).await
}
