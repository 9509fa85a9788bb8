//! Reading into the page cache what a consumer will ask for next.

use std::io;

use super::buffer::Aligned;
use super::operations;
use crate::runtime::{self, Budget, FileRange};

/// An executor has one step in flight, since appends wait in the same queue for the disk.
const STEP_BYTES: usize = 512 << 10;
const MAX_WAITING_BYTES: usize = 64 << 20;

thread_local! {
    static WAITING: Budget = Budget::new(MAX_WAITING_BYTES);
    static TURN: Budget = Budget::new(1);
}

/// It is only a hint: when too much waits already, or a read fails, the consumer's own read does the work.
pub fn read_ahead(range: FileRange) {
    let Some(place) = WAITING.with(|waiting| waiting.try_acquire(range.length.max(STEP_BYTES))) else { return };
    runtime::spawn(async move {
        let _turn = TURN.with(Budget::clone).acquire(1).await;
        let _ = read_in_steps(&range).await;
        drop(place);
    });
}

async fn read_in_steps(range: &FileRange) -> io::Result<()> {
    for done in (0..range.length).step_by(STEP_BYTES) {
        let (position, length) = (range.position + done as u64, STEP_BYTES.min(range.length - done));
        operations::read_ahead(&range.fd, position, length as u32).await?;
        // That only starts the read. This waits for it.
        operations::read(&range.fd, position + length as u64 - 1, 1, Aligned::with_capacity(1)).await?;
    }
    Ok(())
}
