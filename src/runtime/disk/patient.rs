//! A disk on which a lack of space is a wait and not an error. Drills act here too.
//!
//! An operation that was refused is made again whole, which is safe. A sync never is: the kernel may have dropped the
//! data, and the second would succeed without it.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::volume::{Drill, Volume};
use super::{Access, Buffer, Disk, Entry, File, FileRange, Io, is_out_of_space};
use crate::runtime::sleep;

const PAUSE: Duration = Duration::from_millis(20);

pub fn patient(disk: Rc<dyn Disk>, volume: Arc<Volume>) -> Rc<dyn Disk> {
    Rc::new(Patient { inner: disk, volume, holds_records: false })
}

struct Patient<T: ?Sized> {
    inner: Rc<T>,
    volume: Arc<Volume>,
    holds_records: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Read,
    /// A change that fails if there is no space.
    Once,
    /// A change that waits for space.
    Space,
    /// The same, for this many bytes of records.
    Records(u64),
}

impl<T: ?Sized + 'static> Patient<T> {
    fn run<R: 'static>(&self, need: Need, start: impl Fn(&T) -> Io<R> + 'static) -> Io<R> {
        let (inner, volume) = (self.inner.clone(), self.volume.clone());
        Box::pin(async move {
            loop {
                match (volume.drill(), need) {
                    (Some(Drill::Stall), _) => {}
                    (Some(Drill::Fail), Need::Once | Need::Space | Need::Records(_)) => {
                        return Err(io::Error::other("the disk has failed, as the drill in disk.fault.file asks"));
                    }
                    (_, Need::Records(bytes)) if !volume.grant(bytes) => {}
                    (_, Need::Read | Need::Once) => return start(&inner).await,
                    _ => match start(&inner).await {
                        Err(error) if is_out_of_space(&error) => volume.note_refusal(),
                        outcome => return outcome,
                    },
                }
                sleep(PAUSE).await;
            }
        })
    }
}

impl Patient<dyn Disk> {
    fn at<R: 'static>(&self, need: Need, path: &Path, start: fn(&dyn Disk, &Path) -> Io<R>) -> Io<R> {
        let path = path.to_owned();
        self.run(need, move |disk| start(disk, &path))
    }
}

impl Disk for Patient<dyn Disk> {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>> {
        let need = if matches!(access, Access::Buffered | Access::Direct) { Need::Space } else { Need::Read };
        let (path, volume) = (path.to_owned(), self.volume.clone());
        let opened = self.run(need, move |disk| disk.open(&path, access));
        let holds_records = access == Access::Direct;
        Box::pin(async move { Ok(Rc::new(Patient { inner: opened.await?, volume, holds_records }) as Rc<dyn File>) })
    }

    fn list(&self, dir: &Path) -> Io<Vec<Entry>> {
        self.at(Need::Read, dir, |disk, dir| disk.list(dir))
    }

    fn create_dir(&self, dir: &Path) -> Io<()> {
        self.at(Need::Space, dir, |disk, dir| disk.create_dir(dir))
    }

    fn sync_dir(&self, dir: &Path) -> Io<()> {
        self.at(Need::Once, dir, |disk, dir| disk.sync_dir(dir))
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.run(Need::Space, move |disk| disk.rename(&from, &to))
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.at(Need::Space, path, |disk, path| disk.remove(path))
    }

    fn boot_id(&self) -> Option<String> {
        self.inner.boot_id()
    }

    fn is_full(&self) -> bool {
        self.volume.is_full()
    }
}

impl File for Patient<dyn File> {
    fn length(&self) -> Io<u64> {
        self.inner.length()
    }

    fn read(&self, position: u64, length: usize) -> Io<Bytes> {
        self.run(Need::Read, move |file| file.read(position, length))
    }

    fn write(&self, position: u64, buffer: Buffer, sync: bool) -> Io<()> {
        let need = if self.holds_records { Need::Records(buffer.length() as u64) } else { Need::Space };
        self.run(need, move |file| file.write(position, buffer.clone(), sync))
    }

    fn sync(&self) -> Io<()> {
        self.run(Need::Once, |file| file.sync())
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        if self.volume.is_full() {
            return Box::pin(async { Err(ErrorKind::StorageFull.into()) });
        }
        self.run(Need::Once, move |file| file.allocate(position, length))
    }

    fn set_length(&self, length: u64) -> Io<()> {
        self.run(Need::Space, move |file| file.set_length(length))
    }

    fn range(&self, position: u64, length: usize) -> Option<FileRange> {
        self.inner.range(position, length)
    }
}
