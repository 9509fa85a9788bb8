//! Files that are replaced whole: the line `millrace <kind> <version> <checksum>`, then a body.

use std::io;
use std::path::Path;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Disk, damaged, read_file, replace_file};

const MAX_BYTES: u64 = 1 << 30;

/// A kind of small file, and the version of its format.
///
/// Reading fails with `InvalidData` if the file is damaged, and with `Unsupported` if a later release wrote it.
#[derive(Clone, Copy, Debug)]
pub struct SmallFile {
    /// One word.
    pub kind: &'static str,
    pub version: u32,
}

impl SmallFile {
    fn first_line(self, body: &[u8]) -> String {
        let title = format!("millrace {} {} ", self.kind, self.version);
        let mut sum = crc32fast::Hasher::new();
        sum.update(title.as_bytes());
        sum.update(body);
        format!("{title}{:08x}\n", sum.finalize())
    }

    pub fn encode(self, body: &[u8]) -> Vec<u8> {
        [self.first_line(body).as_bytes(), body].concat()
    }

    /// The body of `contents`. `path` is for the error.
    pub fn decode<'a>(self, path: &Path, contents: &'a [u8]) -> io::Result<&'a [u8]> {
        let (line, body) = contents.split_at(contents.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let version = str::from_utf8(line).ok().and_then(|line| line.split(' ').nth(2)?.parse().ok());
        match version.filter(|&version| Self { version, ..self }.first_line(body).as_bytes() == line) {
            None => Err(damaged(path, "its checksum does not match")),
            Some(version) if version == self.version => Ok(body),
            Some(version) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "{} has format version {version}, and this release reads version {}: run the release that wrote it",
                    path.display(),
                    self.version
                ),
            )),
        }
    }

    /// Replaces the file atomically and durably. Two calls for one path must not overlap.
    pub async fn store(self, disk: &dyn Disk, path: &Path, body: &[u8]) -> io::Result<()> {
        replace_file(disk, path, &self.encode(body)).await?;
        disk.sync_dir(path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))).await
    }

    /// `None` if the file is missing.
    pub async fn load(self, disk: &dyn Disk, path: &Path) -> io::Result<Option<Bytes>> {
        let Some(contents) = read_file(disk, path, MAX_BYTES).await? else { return Ok(None) };
        Ok(Some(contents.slice_ref(self.decode(path, &contents)?)))
    }

    pub async fn store_json(self, disk: &dyn Disk, path: &Path, value: &impl Serialize) -> io::Result<()> {
        let mut body = serde_json::to_vec(value)?;
        body.push(b'\n');
        self.store(disk, path, &body).await
    }

    pub async fn load_json<T: DeserializeOwned>(self, disk: &dyn Disk, path: &Path) -> io::Result<Option<T>> {
        let Some(body) = self.load(disk, path).await? else { return Ok(None) };
        serde_json::from_slice(&body).map(Some).map_err(|error| damaged(path, &error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: SmallFile = SmallFile { kind: "example", version: 1 };

    #[test]
    fn any_changed_or_missing_byte_is_damage() {
        let (path, contents) = (Path::new("file"), FORMAT.encode(b"two\nlines"));
        assert_eq!(FORMAT.decode(path, &contents).unwrap(), b"two\nlines");
        for index in 0..contents.len() {
            let mut changed = contents.clone();
            changed[index] ^= 2;
            assert_eq!(FORMAT.decode(path, &changed).unwrap_err().kind(), io::ErrorKind::InvalidData);
            assert_eq!(FORMAT.decode(path, &contents[..index]).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    #[test]
    fn a_later_version_is_not_mistaken_for_damage() {
        let contents = SmallFile { version: 2, ..FORMAT }.encode(b"");
        assert_eq!(FORMAT.decode(Path::new("file"), &contents).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
