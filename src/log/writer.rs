//! The task that carries out a log's jobs. It exists only while there are any.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use millrace_wire::Offset;

use super::layout::{replica_dir, staged_dir};
use super::partition::Partition;
use super::segment::Snapshot;
use super::state::{Job, Listing, Round};
use super::{LogIdentity, replica_file};
use crate::runtime::disk::{Access, BLOCK_BYTES, Buffer, Disk, File, damaged, is_out_of_space};
use crate::runtime::{self, Task};

/// A large round goes out in writes of this size, so that the disk works while the rest is being copied.
const WRITE_BYTES: usize = 2 << 20;
/// A file's space is doubled, within these steps.
const MIN_PREALLOCATION_BYTES: u64 = 64 << 10;
const MAX_PREALLOCATION_BYTES: u64 = 32 << 20;

/// The end of the file that is being written.
pub struct Head {
    file_length: u64,
    /// The bytes of the last, partial block, which the next write must repeat.
    partial_block: Vec<u8>,
}

impl Partition {
    pub fn start_writer(self: &Rc<Self>) {
        if self.writing.replace(true) {
            return;
        }
        let log = self.clone();
        runtime::spawn(async move {
            while !log.deleted.get() && !log.shard.is_halted() {
                let Some(job) = log.state.borrow_mut().next_job() else { break };
                log.shard.halt_on_error(log.run(job).await);
                log.schedule();
                log.changed.raise();
            }
            log.writing.set(false);
            log.changed.raise();
        });
    }

    async fn run(self: &Rc<Self>, job: Job) -> io::Result<()> {
        let shard = &self.shard;
        match job {
            Job::List(listing) => self.list(listing).await?,
            Job::Write(round) => {
                if round.gaps_to > self.state.borrow().bounds.gaps_to {
                    let _turn = self.turn().await;
                    self.change_bounds(|bounds| bounds.gaps_to = bounds.gaps_to.max(round.gaps_to)).await?;
                }
                let write = shard.watched(self.write(&round));
                if round.position == 0 { shard.creations.run(write).await } else { write.await }?;
                self.advance_durable(round.end);
                let mut state = self.state.borrow_mut();
                state.written = round.end;
                if round.sync {
                    state.synced = round.end;
                }
                drop(state);
                shard.allow_eviction(self, round.end);
            }
            Job::Sync { segment } => {
                shard.watched(self.file(segment, Access::Direct).await?.sync()).await?;
                let mut state = self.state.borrow_mut();
                state.synced = state.written;
            }
            Job::Save { snapshot, trim } => {
                shard.watched(self.save(&snapshot, trim)).await?;
                self.state.borrow_mut().handle_saved(&snapshot, trim);
            }
            Job::Truncate(offset) => self.truncate(offset).await?,
            Job::Restart(offset) => self.restart(offset).await?,
        }
        Ok(())
    }

    /// The directory comes before the checkpoint, or a crash between them would look like a lost replica.
    async fn list(&self, listing: Listing) -> io::Result<()> {
        let shard = &self.shard;
        if self.state.borrow().dir.is_none() {
            let busy = || shard.deleting.borrow().contains(&self.identity.partition);
            shard.until(&shard.changed, || self.deleted.get() || !busy()).await?;
            if self.deleted.get() {
                return Ok(());
            }
            shard.creations.run(shard.watched(self.create_dir())).await?;
        }
        self.state.borrow_mut().listing = listing;
        shard.checkpoint().await?;
        self.state.borrow_mut().listed = listing;
        Ok(())
    }

    async fn create_dir(&self) -> io::Result<()> {
        let (disk, root, generation) = (&*self.shard.disk, &self.shard.root, self.state.borrow().generation);
        let staged = staged_dir(root, self.identity.partition);
        disk.create_dir(&staged).await?;
        replica_file::store(disk, &staged, &self.identity, generation).await?;
        disk.sync_dir(&staged).await?;
        let dir = take_proper_name(disk, root, &staged, &self.identity).await?;
        self.state.borrow_mut().dir = Some(dir.into());
        self.shard.checkpoints.has_new_dirs.set(true);
        Ok(())
    }

    async fn write(&self, round: &Round) -> io::Result<()> {
        let file = self.file(round.segment, Access::Direct).await?;
        let mut head = match self.head.take() {
            Some(head) => head,
            None => self.find_head(&*file, round.position).await?,
        };
        let length: usize = round.batches.iter().map(|batch| batch.len()).sum();
        let end = round.position + length as u64;
        self.preallocate(&*file, &mut head, end).await?;

        let mut position = round.position - head.partial_block.len() as u64;
        let in_one_write = head.partial_block.len() + length <= WRITE_BYTES;
        let (mut buffer, mut in_flight) = (Buffer::from(&head.partial_block[..]), Vec::new());
        for batch in &round.batches {
            let mut rest = &batch[..];
            while buffer.length() + rest.len() > WRITE_BYTES {
                let fitting;
                (fitting, rest) = rest.split_at(WRITE_BYTES - buffer.length());
                buffer.extend(fitting);
                in_flight.push(Task::spawn(file.write(position, std::mem::take(&mut buffer), false)));
                position += WRITE_BYTES as u64;
                runtime::yield_now().await;
            }
            buffer.extend(rest);
        }
        let last_piece = buffer.slices().last().unwrap_or_default();
        head.partial_block.clear();
        head.partial_block.extend(&last_piece[last_piece.len() - (end % BLOCK_BYTES) as usize..]);
        buffer.pad();

        let syncs_itself = round.sync && in_one_write && !round.follows_unsynced;
        runtime::yield_if_needed().await;
        file.write(position, buffer, syncs_itself).await?;
        for write in in_flight {
            write.await?;
        }
        if round.sync && !syncs_itself {
            file.sync().await?;
        }
        self.head.set(Some(head));
        Ok(())
    }

    async fn find_head(&self, file: &dyn File, position: u64) -> io::Result<Head> {
        if position == 0 {
            self.shard.disk.sync_dir(&self.dir()?).await?;
        }
        let partial = position % BLOCK_BYTES;
        let partial_block =
            if partial == 0 { Vec::new() } else { file.read(position - partial, partial as usize).await?.into() };
        if partial_block.len() as u64 != partial {
            return Err(damaged(&self.dir()?, "its last segment has shrunk"));
        }
        Ok(Head { file_length: position, partial_block })
    }

    /// A write that extends a file takes twice as long as one into space that it already has.
    async fn preallocate(&self, file: &dyn File, head: &mut Head, end: u64) -> io::Result<()> {
        if end.next_multiple_of(BLOCK_BYTES) > head.file_length {
            let step = end.clamp(MIN_PREALLOCATION_BYTES, MAX_PREALLOCATION_BYTES);
            let wanted = (end + step).min(self.state.borrow().settings.segment_bytes);
            let wanted = wanted.max(end).next_multiple_of(BLOCK_BYTES);
            self.state.borrow_mut().preallocated = true;
            head.file_length = match file.allocate(head.file_length, wanted - head.file_length).await {
                // It may have taken all that there was. The write itself needs less, or waits.
                Err(error) if is_out_of_space(&error) => {
                    file.set_length(head.file_length).await?;
                    end.next_multiple_of(BLOCK_BYTES)
                }
                allocated => allocated.map(|()| wanted)?,
            };
        }
        Ok(())
    }

    async fn save(&self, snapshot: &Snapshot, trim: bool) -> io::Result<()> {
        if trim {
            self.cut_file(snapshot.base.offset, snapshot.summary.extent.length).await?;
            self.state.borrow_mut().preallocated = false;
        }
        snapshot.save(&*self.shard.disk, &self.dir()?).await
    }

    pub async fn cut_file(&self, segment: Offset, length: u64) -> io::Result<()> {
        self.head.set(None);
        let file = self.file(segment, Access::Direct).await?;
        file.set_length(length).await?;
        file.sync().await
    }
}

/// Renames `dir` to `<topic>-<partition>` unless that is taken, and says where it is now.
pub async fn take_proper_name(disk: &dyn Disk, root: &Path, dir: &Path, identity: &LogIdentity) -> io::Result<PathBuf> {
    use io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, InvalidFilename, NotADirectory};
    let proper = replica_dir(root, identity);
    match disk.rename(dir, &proper).await {
        Ok(()) => Ok(proper),
        Err(error) if matches!(error.kind(), AlreadyExists | DirectoryNotEmpty | InvalidFilename | NotADirectory) => {
            Ok(dir.to_owned())
        }
        Err(error) => Err(error),
    }
}
