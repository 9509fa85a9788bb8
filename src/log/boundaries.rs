//! The [`History`] between two segments, read from the files that hold it.

use std::io;

use millrace_wire::Offset;

use super::bounds::load_origin;
use super::partition::Partition;
use super::segment::{History, load_summary};
use crate::runtime::disk::damaged;

impl Partition {
    /// Where the segment at `base` starts. `None` if someone has removed or damaged its file since start-up.
    pub async fn history_before(&self, base: Offset) -> io::Result<Option<History>> {
        let previous = self.state.borrow().segments.iter().map(|it| it.base.offset).rfind(|&other| other < base);
        match previous {
            Some(previous) => self.saved_history(previous, base).await,
            None => load_origin(&*self.shard.disk, &self.dir()?, base).await.map(Some),
        }
    }

    /// At `end`, where the sealed segment at `base` ends. It has no producers if that summary is lost.
    pub async fn history_after(&self, base: Offset, end: Offset) -> io::Result<History> {
        Ok(self.saved_history(base, end).await?.unwrap_or_else(|| {
            let mut history = History { epochs: self.state.borrow().history.epochs.clone(), ..History::default() };
            history.epochs.truncate(end);
            history
        }))
    }

    async fn saved_history(&self, base: Offset, end: Offset) -> io::Result<Option<History>> {
        let dir = self.dir()?;
        let summary = load_summary(&*self.shard.disk, &dir, base).await?;
        let Some((_, json)) = summary.filter(|(summary, _)| summary.extent.next_offset == end) else { return Ok(None) };
        serde_json::from_slice(&json).map_err(|error| damaged(&dir, &error.to_string()))
    }
}
