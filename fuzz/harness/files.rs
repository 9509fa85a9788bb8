//! Files in memory that are cheap to copy for each input, and an executor to read them on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::mpsc;

use bytes::Bytes;
use millrace::runtime::disk::{Access, Buffer, Disk, Entry, File, Io};
use millrace::runtime::{self, FileRange};

/// The contents of each file. None is a directory.
pub type Image = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// Runs `work` on an executor that is kept, since making one takes longer than most inputs do.
pub fn run<F: Future<Output: Send> + 'static>(work: impl FnOnce() -> F + Send + 'static) -> F::Output {
    type Job = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;
    thread_local!(static JOBS: mpsc::Sender<Job> = {
        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = async move || {
            for job in jobs {
                fastrand::seed(1);
                job().await;
                runtime::yield_now().await;
            }
        };
        runtime::spawn_executor("files", None, serve).unwrap();
        sender
    });
    let (reply, replied) = mpsc::channel();
    let job: Job = Box::new(move || Box::pin(async move { drop(reply.send(work().await)) }));
    JOBS.with(|jobs| jobs.send(job)).unwrap();
    replied.recv().expect("the executor has panicked")
}

/// Puts right the checksum in a first line of the form `millrace <kind> <version> <checksum>`.
pub fn reseal_small_file(contents: &[u8]) -> Vec<u8> {
    let Some(end) = contents.iter().position(|&byte| byte == b'\n').filter(|&end| end >= 8) else {
        return contents.to_vec();
    };
    let (title, body) = (&contents[..end - 8], &contents[end + 1..]);
    [title, format!("{:08x}\n", crc32fast::hash(&[title, body].concat())).as_bytes(), body].concat()
}

#[derive(Clone, Default)]
struct Contents(Rc<RefCell<Vec<u8>>>);

pub struct Files(RefCell<BTreeMap<PathBuf, Option<Contents>>>);

fn done<T: 'static>(outcome: Result<T, ErrorKind>) -> Io<T> {
    Box::pin(ready(outcome.map_err(io::Error::from)))
}

impl Files {
    pub fn new(image: Image) -> Rc<Self> {
        let nodes = image.into_iter().map(|(path, bytes)| (path, bytes.map(|bytes| Contents(Rc::new(bytes.into())))));
        Rc::new(Self(RefCell::new(nodes.collect())))
    }

    pub fn image(&self) -> Image {
        let copy = |contents: &Contents| contents.0.borrow().clone();
        self.0.borrow().iter().map(|(path, node)| (path.clone(), node.as_ref().map(copy))).collect()
    }
}

impl Disk for Files {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>> {
        let mut nodes = self.0.borrow_mut();
        if matches!(access, Access::Buffered | Access::Direct) {
            nodes.entry(path.to_owned()).or_insert_with(|| Some(Contents::default()));
        }
        done(nodes.get(path).cloned().flatten().map(|file| Rc::new(file) as Rc<dyn File>).ok_or(ErrorKind::NotFound))
    }

    fn list(&self, dir: &Path) -> Io<Vec<Entry>> {
        let entry = |(path, node): (&PathBuf, &Option<Contents>)| Entry {
            name: path.file_name().unwrap().to_string_lossy().into_owned(),
            is_dir: node.is_none(),
            length: node.as_ref().map_or(0, |file| file.0.borrow().len() as u64),
        };
        done(Ok(self.0.borrow().iter().filter(|(path, _)| path.parent() == Some(dir)).map(entry).collect()))
    }

    fn create_dir(&self, dir: &Path) -> Io<()> {
        self.0.borrow_mut().insert(dir.to_owned(), None);
        done(Ok(()))
    }

    fn sync_dir(&self, _: &Path) -> Io<()> {
        done(Ok(()))
    }

    fn rename(&self, from: &Path, to: &Path) -> Io<()> {
        let mut nodes = self.0.borrow_mut();
        let moved: Vec<_> = nodes.extract_if(.., |path, _| path.starts_with(from)).collect();
        let outcome = if moved.is_empty() { Err(ErrorKind::NotFound) } else { Ok(()) };
        let renamed = |path: PathBuf| to.iter().chain(path.strip_prefix(from).unwrap()).collect::<PathBuf>();
        nodes.extend(moved.into_iter().map(|(path, node)| (renamed(path), node)));
        done(outcome)
    }

    fn remove(&self, path: &Path) -> Io<()> {
        self.0.borrow_mut().retain(|other, _| !other.starts_with(path));
        done(Ok(()))
    }

    fn boot_id(&self) -> Option<String> {
        Some("boot".to_owned())
    }
}

impl Contents {
    fn grow(&self, length: u64) {
        assert!(length < 1 << 26, "a small input made a file of {length} bytes");
        let mut bytes = self.0.borrow_mut();
        let zeros = vec![0; (length as usize).saturating_sub(bytes.len())];
        bytes.extend_from_slice(&zeros);
    }
}

impl File for Contents {
    fn length(&self) -> Io<u64> {
        done(Ok(self.0.borrow().len() as u64))
    }

    fn read(&self, position: u64, length: usize) -> Io<Bytes> {
        assert!(length < 1 << 26, "a small input asked for a buffer of {length} bytes");
        let bytes = self.0.borrow();
        let rest = bytes.get(position as usize..).unwrap_or_default();
        done(Ok(Bytes::copy_from_slice(&rest[..length.min(rest.len())])))
    }

    fn write(&self, position: u64, buffer: Buffer, _: bool) -> Io<()> {
        let new = buffer.slices().collect::<Vec<_>>().concat();
        self.grow(position + new.len() as u64);
        self.0.borrow_mut()[position as usize..][..new.len()].copy_from_slice(&new);
        done(Ok(()))
    }

    fn sync(&self) -> Io<()> {
        done(Ok(()))
    }

    fn allocate(&self, position: u64, length: u64) -> Io<()> {
        self.grow(position + length);
        done(Ok(()))
    }

    fn set_length(&self, length: u64) -> Io<()> {
        self.grow(length);
        self.0.borrow_mut().truncate(length as usize);
        done(Ok(()))
    }

    fn range(&self, _: u64, _: usize) -> Option<FileRange> {
        None
    }
}
