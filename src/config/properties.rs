//! The files that a broker is configured by, and `-X`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use millrace_wire::properties::{self, Property};

use super::ConfigError;
use super::values::{Entry, Origin};

const MOST_BYTES: u64 = 1 << 20;

/// `what` names its kind, as in "configuration file".
pub fn read_file(path: &Path, what: &str) -> Result<Vec<u8>, ConfigError> {
    let (name, mut bytes) = (path.display(), Vec::new());
    match File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(ConfigError(format!("cannot read the {what} {name}: {error}"))),
        Ok(length) if length as u64 > MOST_BYTES => Err(ConfigError(format!("{name} is too large to be a {what}"))),
        Ok(_) => Ok(bytes),
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<Entry>, ConfigError> {
    let (file, parsed) = (path.display(), properties::parse(&read_file(path, "configuration file")?));
    let entry = |Property { name, value, line }| Entry {
        name,
        value,
        place: Some(format!("{file}, line {line}")),
        origin: Origin::File,
    };
    Ok(parsed.map_err(|error| ConfigError(format!("{file}, {error}")))?.into_iter().map(entry).collect())
}

/// Unlike a line of a file, it has no escapes.
pub(super) fn parse_override(text: &str) -> Result<Entry, ConfigError> {
    let (name, value) = text.split_once('=').ok_or_else(|| ConfigError(format!("write -X {text} as -X key=value")))?;
    Ok(Entry {
        name: name.trim().to_owned(),
        value: value.to_owned(),
        place: Some("-X".to_owned()),
        origin: Origin::CommandLine,
    })
}
