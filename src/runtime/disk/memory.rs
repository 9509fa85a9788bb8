//! A disk in memory that keeps only what the real one promises to, and fails on request.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{Access, BLOCK_BYTES, Buffer, Disk, Entry, File, Io, Volume, patient};
use crate::runtime::{FileRange, Task, sleep};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This change is half made, and no later one is.
    Stop,
    /// EIO, once.
    Io,
    /// ENOSPC, for this change and the next that needs space. Syncs need none.
    NoSpace,
}

#[derive(Default)]
struct Fuse {
    /// How many changes pass before the fault.
    armed: Cell<Option<(u32, Fault)>>,
    strikes: Cell<u32>,
}

impl Fuse {
    /// The error that this change is to end with.
    fn strike(&self, is_sync: bool) -> io::Result<()> {
        match self.armed.get() {
            None => Ok(()),
            Some((_, Fault::NoSpace)) if is_sync => Ok(()),
            Some((0, fault)) => {
                self.strikes.set(self.strikes.get() + 1);
                if fault == Fault::Io || (fault == Fault::NoSpace && self.strikes.get() == 2) {
                    self.armed.set(None);
                }
                Err(io::Error::from_raw_os_error(if fault == Fault::NoSpace { libc::ENOSPC } else { libc::EIO }))
            }
            Some((left, fault)) => {
                self.armed.set(Some((left - 1, fault)));
                Ok(())
            }
        }
    }

    fn has_stopped(&self) -> bool {
        self.armed.get() == Some((0, Fault::Stop)) && self.strikes.get() > 0
    }
}

#[derive(Default)]
struct Contents {
    current: Vec<u8>,
    durable: Vec<u8>,
    /// Sectors that a failed sync has left in the page cache, as Linux does: they can be read, and no sync writes them.
    forgotten: BTreeSet<usize>,
}

impl Contents {
    fn sync(&mut self) {
        let old = std::mem::replace(&mut self.durable, self.current.clone());
        for &sector in &self.forgotten {
            for index in sector * SECTOR_BYTES..((sector + 1) * SECTOR_BYTES).min(self.durable.len()) {
                self.durable[index] = old.get(index).copied().unwrap_or(0);
            }
        }
    }

    fn forget_unsynced(&mut self) {
        let differs = |&index: &usize| self.durable.get(index) != self.current.get(index);
        self.forgotten.extend((0..self.current.len()).filter(differs).map(|index| index / SECTOR_BYTES));
    }
}

#[derive(Default)]
struct Directory {
    current: BTreeMap<String, Node>,
    durable: BTreeMap<String, Node>,
    /// Since the last sync: the name that went, and the name that came.
    changes: Vec<(Option<String>, Option<String>, Node)>,
}

#[derive(Clone)]
enum Node {
    File(Rc<RefCell<Contents>>),
    Directory(Rc<RefCell<Directory>>),
}

impl Node {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(a), Self::File(b)) => Rc::ptr_eq(a, b),
            (Self::Directory(a), Self::Directory(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    fn cut_power(&self, random: &mut fastrand::Rng) {
        match self {
            Self::File(file) => {
                let Contents { current, durable, forgotten } = &mut *file.borrow_mut();
                forgotten.clear();
                if random.bool() {
                    durable.resize(current.len(), 0);
                }
                let kept_in_eight = random.u8(0..=8);
                for (old, new) in durable.chunks_mut(SECTOR_BYTES).zip(current.chunks(SECTOR_BYTES)) {
                    if random.u8(0..8) < kept_in_eight {
                        let length = old.len().min(new.len());
                        old[..length].copy_from_slice(&new[..length]);
                    }
                }
                current.clone_from(durable);
            }
            Self::Directory(dir) => {
                let Directory { current, durable, changes } = &mut *dir.borrow_mut();
                for (went, came, node) in changes.drain(..) {
                    let possible = went.as_ref().is_none_or(|went| durable.get(went).is_some_and(|old| old.is(&node)));
                    if possible && random.bool() {
                        apply(durable, &went, &came, &node);
                    }
                }
                current.clone_from(durable);
                current.values().for_each(|node| node.cut_power(random));
            }
        }
    }
}

fn apply(names: &mut BTreeMap<String, Node>, went: &Option<String>, came: &Option<String>, node: &Node) {
    went.as_ref().and_then(|went| names.remove(went));
    names.extend(came.clone().map(|came| (came, node.clone())));
}

impl Directory {
    fn change(&mut self, went: Option<String>, came: Option<String>, node: Node) {
        apply(&mut self.current, &went, &came, &node);
        self.changes.push((went, came, node));
    }
}

#[derive(Default)]
pub struct MemoryDisk {
    root: Rc<RefCell<Directory>>,
    fuse: Rc<Fuse>,
}

impl MemoryDisk {
    /// As a broker sees it, for as long as the task lives.
    pub fn patient(self: &Rc<Self>) -> (Rc<dyn Disk>, Task<()>) {
        let volume = Arc::<Volume>::default();
        let disk = patient(self.clone(), volume.clone());
        let watcher = Task::spawn(async move {
            loop {
                sleep(Duration::from_millis(2)).await;
                volume.observe(1 << 40, 0);
            }
        });
        (disk, watcher)
    }

    /// Lets this many changes pass first.
    pub fn fail_after(&self, changes: u32, fault: Fault) {
        self.fuse.armed.set(Some((changes, fault)));
        self.fuse.strikes.set(0);
    }

    pub fn has_failed(&self) -> bool {
        self.fuse.strikes.get() > 0
    }

    /// Calls the fault off, and says whether it had struck.
    pub fn mend(&self) -> bool {
        self.fuse.armed.set(None);
        self.fuse.strikes.take() > 0
    }

    /// Each unsynced sector, file length and change of a name is kept or lost on its own.
    pub fn cut_power(&self, random: &mut fastrand::Rng) {
        Node::Directory(self.root.clone()).cut_power(random);
    }

    fn dir(&self, path: &Path) -> io::Result<Rc<RefCell<Directory>>> {
        if path.ends_with("..") {
            return self.dir(path.ancestors().nth(2).unwrap());
        }
        let Some(parent) = path.parent() else { return Ok(self.root.clone()) };
        match self.dir(parent)?.borrow().current.get(&name(path)) {
            Some(Node::Directory(dir)) => Ok(dir.clone()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    /// Runs `work` on the directory that holds `path`, with what is there under that name.
    fn at<T: 'static>(&self, path: &Path, work: impl FnOnce(&mut Directory, Option<Node>) -> io::Result<T>) -> Io<T> {
        Box::pin(ready(self.dir(path.parent().unwrap()).and_then(|dir| {
            let found = dir.borrow().current.get(&name(path)).cloned();
            work(&mut dir.borrow_mut(), found)
        })))
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().to_owned()
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>> {
        self.at(path, |dir, found| {
            let contents = match (found, access) {
                (Some(Node::File(contents)), _) => contents,
                (None, Access::Buffered | Access::Direct) => {
                    self.fuse.strike(false)?;
                    let contents = Rc::<RefCell<Contents>>::default();
                    dir.change(None, Some(name(path)), Node::File(contents.clone()));
                    contents
                }
                _ => return Err(ErrorKind::NotFound.into()),
            };
            Ok(Rc::new(MemoryFile { contents, access, fuse: self.fuse.clone() }) as Rc<dyn File>)
        })
    }

    fn list(&self, dir: &Path) -> Io<Vec<Entry>> {
        let entry = |(name, node): (&String, &Node)| match node {
            Node::File(file) => Entry { name: name.clone(), is_dir: false, length: file.borrow().current.len() as u64 },
            Node::Directory(_) => Entry { name: name.clone(), is_dir: true, length: 0 },
        };
        Box::pin(ready(self.dir(dir).map(|dir| dir.borrow().current.iter().map(entry).collect())))
    }

    fn create_dir(&self, path: &Path) -> Io<()> {
        self.at(path, |dir, found| {
            if found.is_none() {
                self.fuse.strike(false)?;
                dir.change(None, Some(name(path)), Node::Directory(Rc::default()));
            }
            Ok(())
        })
    }

    fn sync_dir(&self, dir: &Path) -> Io<()> {
        Box::pin(ready(self.fuse.strike(true).and_then(|()| self.dir(dir)).map(|dir| {
            let Directory { current, durable, changes } = &mut *dir.borrow_mut();
            durable.clone_from(current);
            changes.clear();
        })))
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        assert_eq!(from.parent(), to.parent());
        self.at(from, |dir, found| {
            if matches!(dir.current.get(&name(to)), Some(Node::Directory(taken)) if !taken.borrow().current.is_empty())
            {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            self.fuse.strike(false)?;
            dir.change(Some(name(from)), Some(name(to)), found.ok_or(ErrorKind::NotFound)?);
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.at(path, |dir, found| {
            if let Some(node) = found {
                self.fuse.strike(false)?;
                dir.change(Some(name(path)), None, node);
            }
            Ok(())
        })
    }

    fn boot_id(&self) -> Option<String> {
        None
    }
}

struct MemoryFile {
    contents: Rc<RefCell<Contents>>,
    access: Access,
    fuse: Rc<Fuse>,
}

impl MemoryFile {
    fn with<T: 'static>(&self, work: impl FnOnce(&mut Contents) -> T) -> Io<T> {
        Box::pin(ready(Ok(work(&mut self.contents.borrow_mut()))))
    }

    /// `work` is told whether it is to fail.
    fn change(&self, is_sync: bool, work: impl FnOnce(&mut Contents, Option<ErrorKind>)) -> Io<()> {
        let (has_stopped, outcome) = (self.fuse.has_stopped(), self.fuse.strike(is_sync));
        if !has_stopped {
            work(&mut self.contents.borrow_mut(), outcome.as_ref().err().map(io::Error::kind));
        }
        Box::pin(ready(outcome))
    }
}

fn grow(bytes: &mut Vec<u8>, length: usize) {
    bytes.extend_from_slice(&vec![0; length.saturating_sub(bytes.len())]);
}

impl File for MemoryFile {
    fn length(&self) -> Io<u64> {
        self.with(|file| file.current.len() as u64)
    }

    fn read(&self, position: u64, length: usize) -> Io<Bytes> {
        self.with(|file| {
            let rest = file.current.get(position as usize..).unwrap_or_default();
            Bytes::copy_from_slice(&rest[..length.min(rest.len())])
        })
    }

    fn write(&self, position: u64, buffer: Buffer, sync: bool) -> Io<()> {
        let aligned = (position | buffer.length() as u64).is_multiple_of(BLOCK_BYTES);
        assert!(self.access == Access::Buffered || (self.access == Access::Direct && aligned));
        let (start, bytes) = (position as usize, buffer.slices().collect::<Vec<_>>().concat());
        self.change(false, |file, failure| {
            // A write that fails stops at a sector's end, unless only its sync fails.
            let is_short = failure.is_some_and(|kind| kind == ErrorKind::StorageFull || !sync || fastrand::bool());
            let end = start + bytes.len();
            let end =
                if is_short { (fastrand::usize(start..=end) / SECTOR_BYTES * SECTOR_BYTES).max(start) } else { end };
            for target in
                [&mut file.current].into_iter().chain((sync && failure.is_none()).then_some(&mut file.durable))
            {
                grow(target, end);
                target[start..end].copy_from_slice(&bytes[..end - start]);
            }
            file.forgotten.retain(|sector| !(start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES)).contains(sector));
            if failure.is_some() && !is_short && self.access == Access::Buffered {
                file.forget_unsynced();
            }
        })
    }

    fn sync(&self) -> Io<()> {
        self.change(true, |file, failure| match failure {
            None => file.sync(),
            Some(_) if self.access == Access::Buffered => file.forget_unsynced(),
            Some(_) => {}
        })
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        self.change(false, |file, failure| {
            grow(&mut file.current, (position + if failure.is_some() { length / 2 } else { length }) as usize);
        })
    }

    fn set_length(&self, length: u64) -> Io<()> {
        self.change(false, |file, failure| {
            if failure.is_none() {
                grow(&mut file.current, length as usize);
                file.current.truncate(length as usize);
            }
        })
    }

    fn range(&self, _: u64, _: usize) -> Option<FileRange> {
        None
    }
}
