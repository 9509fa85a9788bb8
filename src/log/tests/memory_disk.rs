//! A disk in memory that keeps only what the real one promises to.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use crate::runtime::FileRange;
use crate::runtime::disk::{Access, BLOCK_BYTES, Buffer, Disk, Entry, File, Io};

const SECTOR_BYTES: usize = 512;

#[derive(Default)]
struct Contents {
    current: Vec<u8>,
    durable: Vec<u8>,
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
                let Contents { current, durable } = &mut *file.borrow_mut();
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
}

impl MemoryDisk {
    /// Each unsynced sector, file length and change of a name is kept or lost on its own.
    pub fn cut_power(&self, random: &mut fastrand::Rng) {
        Node::Directory(self.root.clone()).cut_power(random);
    }

    fn dir(&self, path: &Path) -> io::Result<Rc<RefCell<Directory>>> {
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
                    let contents = Rc::<RefCell<Contents>>::default();
                    dir.change(None, Some(name(path)), Node::File(contents.clone()));
                    contents
                }
                _ => return Err(ErrorKind::NotFound.into()),
            };
            Ok(Rc::new(MemoryFile { contents, access }) as Rc<dyn File>)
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
                dir.change(None, Some(name(path)), Node::Directory(Rc::default()));
            }
            Ok(())
        })
    }

    fn sync_dir(&self, dir: &Path) -> Io<()> {
        Box::pin(ready(self.dir(dir).map(|dir| {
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
            dir.change(Some(name(from)), Some(name(to)), found.ok_or(ErrorKind::NotFound)?);
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.at(path, |dir, found| {
            found.into_iter().for_each(|node| dir.change(Some(name(path)), None, node));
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
}

impl MemoryFile {
    fn with<T: 'static>(&self, work: impl FnOnce(&mut Contents) -> T) -> Io<T> {
        Box::pin(ready(Ok(work(&mut self.contents.borrow_mut()))))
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
        self.with(|file| {
            for target in [&mut file.current].into_iter().chain(sync.then_some(&mut file.durable)) {
                grow(target, start + bytes.len());
                target[start..start + bytes.len()].copy_from_slice(&bytes);
            }
        })
    }

    fn sync(&self) -> Io<()> {
        self.with(|file| file.durable.clone_from(&file.current))
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        self.with(|file| grow(&mut file.current, (position + length) as usize))
    }

    fn set_length(&self, length: u64) -> Io<()> {
        self.with(|file| {
            grow(&mut file.current, length as usize);
            file.current.truncate(length as usize);
        })
    }

    fn range(&self, _: u64, _: usize) -> Option<FileRange> {
        None
    }
}
