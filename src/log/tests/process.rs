//! One run of a broker, as its disk sees it: operations are recorded, reordered, and can be made to fail.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;

use crate::log::wait::Signal;
use crate::runtime::disk::{Access, Buffer, Disk, Entry, File, Io};
use crate::runtime::{self, FileRange};

#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    pub verb: &'static str,
    pub path: PathBuf,
    pub bytes: Range<u64>,
}

#[derive(Clone)]
pub struct Process(pub Rc<Observed>);

pub struct Observed {
    disk: Rc<dyn Disk>,
    boot: u32,
    /// The process dies in the operation after this many more.
    pub fuse: Cell<Option<u32>>,
    /// The next operation with this verb fails, and only that one.
    pub fail_once: Cell<Option<&'static str>>,
    /// Operations on paths that contain this wait.
    stalled: Cell<Option<&'static str>>,
    pub trace: RefCell<Vec<Operation>>,
    dead: Cell<bool>,
    in_flight: RefCell<Vec<Operation>>,
    changed: Signal,
}

impl Process {
    pub fn new(disk: Rc<dyn Disk>, boot: u32) -> Self {
        Self(Rc::new(Observed {
            disk,
            boot,
            fuse: Cell::new(None),
            fail_once: Cell::new(None),
            stalled: Cell::new(None),
            trace: RefCell::default(),
            dead: Cell::new(false),
            in_flight: RefCell::default(),
            changed: Signal::default(),
        }))
    }

    pub fn is_dead(&self) -> bool {
        self.0.dead.get()
    }

    pub fn stall(&self, paths: Option<&'static str>) {
        self.0.stalled.set(paths);
        self.0.changed.raise();
    }

    /// Returns once nothing more can reach the disk.
    pub async fn kill(&self) {
        self.0.dead.set(true);
        self.stall(None);
        self.0.changed.until(|| self.0.in_flight.borrow().is_empty()).await;
    }

    /// The operations so far whose verb starts with `verb` and whose path contains `part`.
    pub fn did(&self, verb: &str, part: &str) -> Vec<Operation> {
        let matches = |done: &&Operation| done.verb.starts_with(verb) && done.path.to_str().unwrap().contains(part);
        self.0.trace.borrow().iter().filter(matches).cloned().collect()
    }

    pub fn bytes(&self, verb: &str, part: &str) -> u64 {
        self.did(verb, part).iter().map(|done| done.bytes.end - done.bytes.start).sum()
    }

    /// `start` is told whether the process dies in it.
    fn run<T: 'static>(
        &self,
        verb: &'static str,
        path: &Path,
        bytes: Range<u64>,
        start: impl FnOnce(&dyn Disk, bool) -> Io<T> + 'static,
    ) -> Io<T> {
        let (this, operation) = (self.0.clone(), Operation { verb, path: path.to_owned(), bytes });
        Box::pin(async move {
            let overlaps = |other: &Operation| {
                [other.verb, verb].iter().all(|verb| verb.starts_with("write"))
                    && other.path == operation.path
                    && other.bytes.start < operation.bytes.end
                    && operation.bytes.start < other.bytes.end
            };
            let is_index = operation.path.to_str().unwrap().ends_with("index");
            assert!(is_index || !this.in_flight.borrow().iter().any(overlaps), "two in flight: {operation:?}");
            this.in_flight.borrow_mut().push(operation.clone());
            this.trace.borrow_mut().push(operation.clone());
            // A task of its own, because a real operation goes on when its future is dropped.
            let (sender, result) = async_channel::bounded(1);
            runtime::spawn(async move {
                let outcome = this.carry_out(&operation, start).await;
                let place = this.in_flight.borrow().iter().position(|other| *other == operation).unwrap();
                this.in_flight.borrow_mut().remove(place);
                this.changed.raise();
                drop(sender.try_send(outcome));
            });
            result.recv().await.unwrap()
        })
    }
}

impl Observed {
    async fn carry_out<T>(&self, operation: &Operation, start: impl FnOnce(&dyn Disk, bool) -> Io<T>) -> io::Result<T> {
        let path = operation.path.to_str().unwrap();
        self.changed.until(|| !self.stalled.get().is_some_and(|part| path.contains(part))).await;
        dawdle().await;
        if self.dead.get() || self.fail_once.get() == Some(operation.verb) {
            self.fail_once.set(None);
            return Err(io::Error::other(format!("{} of {path} was made to fail", operation.verb)));
        }
        let dies = self.fuse.get() == Some(0);
        self.fuse.set(self.fuse.get().and_then(|left| left.checked_sub(1)));
        self.dead.set(dies);
        let outcome = start(&*self.disk, dies).await;
        dawdle().await;
        if self.dead.get() { Err(io::Error::other("the process has died")) } else { outcome }
    }
}

async fn dawdle() {
    for _ in 0..if fastrand::u8(..16) == 0 { fastrand::u8(..60) } else { fastrand::u8(..3) } {
        runtime::yield_now().await;
    }
}

impl Disk for Process {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>> {
        let (process, owned) = (self.clone(), path.to_owned());
        self.run("open", path, 0..0, move |disk, _| {
            let opened = disk.open(&owned, access);
            Box::pin(async move { Ok(Rc::new(OpenFile { process, path: owned, file: opened.await? }) as Rc<dyn File>) })
        })
    }

    fn list(&self, dir: &Path) -> Io<Vec<Entry>> {
        let owned = dir.to_owned();
        self.run("list", dir, 0..0, move |disk, _| disk.list(&owned))
    }

    fn create_dir(&self, dir: &Path) -> Io<()> {
        let owned = dir.to_owned();
        self.run("create", dir, 0..0, move |disk, _| disk.create_dir(&owned))
    }

    fn sync_dir(&self, dir: &Path) -> Io<()> {
        let owned = dir.to_owned();
        self.run("sync directory", dir, 0..0, move |disk, _| disk.sync_dir(&owned))
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let (owned, to) = (from.to_owned(), to.to_owned());
        self.run("rename", from, 0..0, move |disk, _| disk.rename(&owned, &to))
    }

    fn remove(&self, path: &Path) -> Io<()> {
        let owned = path.to_owned();
        self.run("remove", path, 0..0, move |disk, _| disk.remove(&owned))
    }

    fn boot_id(&self) -> Option<String> {
        Some(self.0.boot.to_string())
    }

    fn is_full(&self) -> bool {
        self.0.disk.is_full()
    }
}

struct OpenFile {
    process: Process,
    path: PathBuf,
    file: Rc<dyn File>,
}

impl OpenFile {
    fn run<T: 'static>(
        &self,
        verb: &'static str,
        bytes: Range<u64>,
        start: impl FnOnce(&dyn File, bool) -> Io<T> + 'static,
    ) -> Io<T> {
        let file = self.file.clone();
        self.process.run(verb, &self.path, bytes, move |_, dies| start(&*file, dies))
    }
}

impl File for OpenFile {
    fn length(&self) -> Io<u64> {
        self.file.length()
    }

    fn read(&self, position: u64, length: usize) -> Io<Bytes> {
        self.run("read", position..position + length as u64, move |file, _| file.read(position, length))
    }

    fn write(&self, position: u64, buffer: Buffer, sync: bool) -> Io<()> {
        let (verb, end) = (if sync { "write synced" } else { "write" }, position + buffer.length() as u64);
        self.run(verb, position..end, move |file, dies| file.write(position, buffer, sync && !dies))
    }

    fn sync(&self) -> Io<()> {
        self.run("sync", 0..0, |file, dies| if dies { Box::pin(async { Ok(()) }) } else { file.sync() })
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        self.run("allocate", position..position + length, move |file, _| file.allocate(position, length))
    }

    fn set_length(&self, length: u64) -> Io<()> {
        self.run("resize", 0..0, move |file, _| file.set_length(length))
    }

    fn range(&self, position: u64, length: usize) -> Option<FileRange> {
        self.file.range(position, length)
    }
}
