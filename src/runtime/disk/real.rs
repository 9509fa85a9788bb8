//! The real disk. Data moves through a ring, and calls on names go in turn to a thread of its own.

use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use bytes::Bytes;
use io_uring::types::FsyncFlags;
use rustix::fs::{Advice, Mode, OFlags};

use super::buffer::Aligned;
use super::{Access, BLOCK_BYTES, Buffer, Disk, Entry, File, FileRange, Io, operations, reclaim};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Direct,
    /// For filesystems without direct I/O: every file goes through the page cache.
    Buffered,
}

/// The disk, for the executor that calls this.
pub fn open(caching: Caching) -> io::Result<Rc<dyn Disk>> {
    let (calls, waiting) = mpsc::channel::<Call>();
    thread::Builder::new().name("files".to_owned()).spawn(move || {
        crate::runtime::process::unpin_thread();
        waiting.into_iter().for_each(|call| call());
    })?;
    Ok(Rc::new(RealDisk { helper: Helper(calls), caching }))
}

struct RealDisk {
    helper: Helper,
    caching: Caching,
}

#[derive(Clone)]
struct RealFile {
    helper: Helper,
    fd: Arc<fs::File>,
    path: Rc<Path>,
    alignment: u64,
}

fn named<T>(verb: &'static str, path: Rc<Path>, work: impl Future<Output = io::Result<T>> + 'static) -> Io<T> {
    Box::pin(async move {
        work.await.map_err(|error| io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display())))
    })
}

type Call = Box<dyn FnOnce() + Send>;

/// The way to the thread that makes the calls which block. A task waits for each, which bounds the queue.
#[derive(Clone)]
struct Helper(mpsc::Sender<Call>);

impl Helper {
    fn call<T: Send + 'static>(
        &self,
        verb: &'static str,
        path: &Path,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Io<T> {
        let (calls, owned) = (self.0.clone(), path.to_owned());
        named(verb, path.into(), async move {
            let (sender, result) = async_channel::bounded(1);
            // If the thread has gone, the sender is dropped with the call.
            let _ = calls.send(Box::new(move || drop(sender.try_send(work(&owned)))));
            result.recv().await.map_err(|_| io::Error::other("a helper thread has ended"))?
        })
    }
}

impl Disk for RealDisk {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>> {
        let direct = self.caching == Caching::Direct && matches!(access, Access::Direct | Access::DirectRead);
        let opened = self.helper.call("open", path, move |path| {
            let mut flags = OFlags::CLOEXEC;
            flags.set(OFlags::RDWR | OFlags::CREATE, matches!(access, Access::Buffered | Access::Direct));
            flags.set(OFlags::DIRECT, direct);
            let fd = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))?;
            if access == Access::Read {
                rustix::fs::fadvise(&fd, 0, None, Advice::Random)?;
            }
            let file = fd.into();
            reclaim::mark_in_use(&file);
            Ok(Arc::new(file))
        });
        let (helper, path, alignment) = (self.helper.clone(), path.into(), if direct { BLOCK_BYTES } else { 1 });
        Box::pin(async move { Ok(Rc::new(RealFile { helper, fd: opened.await?, path, alignment }) as Rc<dyn File>) })
    }

    fn list(&self, dir: &Path) -> Io<Vec<Entry>> {
        self.helper.call("list", dir, |dir| {
            let mut entries = Vec::new();
            for entry in fs::read_dir(dir)? {
                let entry = entry?;
                let metadata = match fs::metadata(entry.path()) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    found => found?,
                };
                let name = entry.file_name().to_string_lossy().into_owned();
                entries.push(Entry { name, is_dir: metadata.is_dir(), length: metadata.len() });
            }
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(entries)
        })
    }

    fn create_dir(&self, dir: &Path) -> Io<()> {
        self.helper.call("create", dir, |dir| fs::create_dir_all(dir))
    }

    fn sync_dir(&self, dir: &Path) -> Io<()> {
        let opened = self.helper.call("open", dir, |dir| fs::File::open(dir));
        named("sync", dir.into(), async move { operations::sync(&Arc::new(opened.await?), FsyncFlags::empty()).await })
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let to = to.to_owned();
        self.helper.call("rename", from, move |from| reclaim::unlinking(&to, || fs::rename(from, &to)))
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.helper.call("remove", path, |path| match fs::symlink_metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Ok(found) if found.is_dir() => fs::remove_dir_all(path),
            _ => reclaim::unlinking(path, || fs::remove_file(path)),
        })
    }

    fn boot_id(&self) -> Option<String> {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().to_owned())
    }
}

impl File for RealFile {
    fn length(&self) -> Io<u64> {
        let length = rustix::fs::fstat(&self.fd).map(|status| status.st_size as u64);
        named("measure", self.path.clone(), async move { Ok(length?) })
    }

    fn read(&self, position: u64, length: usize) -> Io<Bytes> {
        let Self { fd, path, alignment, .. } = self.clone();
        named("read", path, async move {
            let lead = (position % alignment) as usize;
            let (start, wanted) = (position - lead as u64, (lead + length).next_multiple_of(alignment as usize));
            let (mut into, mut filled) = (Aligned::with_capacity(wanted), 0);
            while filled < wanted {
                let count;
                (count, into) = operations::read(&fd, start + filled as u64, wanted - filled, into).await?;
                filled += count;
                if count == 0 || !(count as u64).is_multiple_of(alignment) {
                    break;
                }
            }
            Ok(Bytes::from(into.memory).slice(into.start + lead.min(filled)..into.start + filled.min(lead + length)))
        })
    }

    fn write(&self, position: u64, buffer: Buffer, sync: bool) -> Io<()> {
        let Self { fd, path, .. } = self.clone();
        named("write", path, async move { operations::write(&fd, position, buffer, sync).await })
    }

    fn sync(&self) -> Io<()> {
        let Self { fd, path, .. } = self.clone();
        named("sync", path, async move { operations::sync(&fd, FsyncFlags::DATASYNC).await })
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        let file = self.clone();
        named("preallocate", self.path.clone(), async move {
            match operations::allocate(&file.fd, position, length).await {
                Err(error) if error.kind() == io::ErrorKind::Unsupported => file.set_length(position + length).await,
                other => other,
            }
        })
    }

    fn set_length(&self, length: u64) -> Io<()> {
        let fd = self.fd.clone();
        self.helper.call("resize", &self.path, move |_| Ok(rustix::fs::ftruncate(fd, length)?))
    }

    fn range(&self, position: u64, length: usize) -> Option<FileRange> {
        (self.alignment == 1).then(|| FileRange { fd: self.fd.clone(), position, length })
    }
}
