//! How the setting `memory` is divided. `docs/limits.md` has the same table for people.
//!
//! A part that has a setting of its own gets what that says. The rest is cut into equal units, of which each part has
//! a fixed number.

use super::values::Values;
use super::{Config, ConfigError, Listener, table};

const MIB: usize = 1 << 20;
/// The program, its stacks and the control thread.
const BASE_BYTES: usize = 32 * MIB;
const MIN_UNIT_BYTES: usize = MIB;
const DEFAULT_UNIT_BYTES: usize = 32 * MIB;
/// A connection with its smallest buffer and one small request.
const CONNECTION_BYTES: usize = 12 << 10;
/// What TLS adds to one, which is most during its handshake.
const TLS_BYTES: usize = 84 << 10;
/// The least fits what clients send by default, and the most is Kafka's default.
const REQUEST_BYTES: [usize; 2] = [6 * MIB, 100 * MIB];

/// The units that each shard has for a purpose.
#[derive(Clone, Copy)]
pub struct Share(usize);

impl Share {
    const CACHE: Self = Self(4);
    const UNANSWERED: Self = Self(2);
    const LARGE_FRAMES: Self = Self(4);
    const CONNECTIONS: Self = Self(13);
    pub const ARRIVING: Self = Self(2);
    pub const WORKING: Self = Self(2);
    pub const READING: Self = Self(2);
    pub const UNSENT: Self = Self(4);
    pub const BUFFERS: Self = Self(1);
    pub const SESSIONS: Self = Self(1);
    pub const GROUPS: Self = Self(4);
    pub const INDEXES: Self = Self(2);
    /// Besides the above: buffers for writes, replication, decompression, and what the allocator keeps.
    const ALL: Self = Self(46);
    /// Of the whole broker.
    const CLEANER: Self = Self(4);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub total_bytes: usize,
    /// How many client connections the broker has memory for.
    pub connections: usize,
    unit_bytes: usize,
    given: Given,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Given {
    total: Option<usize>,
    cache: Option<usize>,
    unanswered: Option<usize>,
    request: Option<usize>,
    cleaner: Option<usize>,
}

impl Memory {
    /// It has nothing to share out until [`Config::divide_memory`].
    pub(super) fn resolve(values: &Values) -> Result<Self, ConfigError> {
        let given = Given {
            total: values.given(&table::MEMORY)?,
            cache: values.given(&table::CACHE_BYTES)?,
            unanswered: values.given(&table::CLIENT_MEMORY_BYTES)?,
            request: values.given(&table::REQUEST_MAX_BYTES)?,
            cleaner: values.given(&table::CLEANER_BUFFER_BYTES)?,
        };
        Ok(Self { given, ..Self::default() })
    }

    pub fn bytes(&self, share: Share) -> usize {
        share.0 * self.unit_bytes
    }

    /// What only the journal holds cannot leave the cache, so its two files are no larger than the cache's share.
    pub fn journal_file_bytes(&self) -> u64 {
        (self.bytes(Share::CACHE) / 2 / MIB * MIB) as u64
    }
}

impl Config {
    /// Sizes whatever was left to follow from `memory`. `available` is what the machine and the cgroup allow.
    pub fn divide_memory(&mut self, shards: u16, available: usize) -> Result<(), ConfigError> {
        let (given, shards) = (self.memory.given, usize::from(shards));
        let (mut fixed, mut units) = (BASE_BYTES, Share::ALL.0 * shards + Share::CLEANER.0);
        for (bytes, share, copies) in [
            (given.cache, Share::CACHE, shards),
            (given.unanswered, Share::UNANSWERED, shards),
            (given.request, Share::LARGE_FRAMES, shards),
            (given.cleaner, Share::CLEANER, 1),
        ] {
            if let Some(bytes) = bytes {
                (fixed, units) = (fixed + bytes * copies, units - share.0 * copies);
            }
        }
        let least = fixed + units * MIN_UNIT_BYTES;
        // The last quarter is left to socket buffers and the page cache, which a cgroup counts too.
        let default = (available / 4 * 3).clamp(least, fixed + units * DEFAULT_UNIT_BYTES);
        let total_bytes = given.total.unwrap_or(default);
        if total_bytes < least {
            return Err(ConfigError(format!(
                "memory is {total_bytes} bytes, and {shards} shard(s) need {}MiB: give at least that, or lower shards \
                 or any of shard.cache.bytes, shard.request.memory.bytes, socket.request.max.bytes and \
                 log.cleaner.dedupe.buffer.size that is set",
                least.div_ceil(MIB)
            )));
        }

        let mut memory = Memory { total_bytes, unit_bytes: (total_bytes - fixed) / units, ..self.memory };
        let secured = self.listeners.iter().map(|Listener { tls, sasl, .. }| {
            tls.as_ref().map_or(0, |_| TLS_BYTES) + sasl.as_ref().map_or(0, |sasl| 2 * sasl.max_bytes)
        });
        memory.connections =
            memory.bytes(Share::CONNECTIONS) * shards / (CONNECTION_BYTES + secured.max().unwrap_or(0));
        let request = memory.bytes(Share::LARGE_FRAMES).clamp(REQUEST_BYTES[0], REQUEST_BYTES[1]);
        self.request_max_bytes = given.request.unwrap_or(request);
        self.cache_bytes = given.cache.unwrap_or(memory.bytes(Share::CACHE));
        self.client_memory_bytes = given.unanswered.unwrap_or(memory.bytes(Share::UNANSWERED));
        self.cleaner_buffer_bytes = given.cleaner.unwrap_or(memory.bytes(Share::CLEANER));
        self.memory = memory;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn divide(settings: &[&str], shards: u16, available: usize) -> Result<Config, ConfigError> {
        let mut config = Config::load(None, &settings.iter().map(|text| text.to_string()).collect::<Vec<_>>())?;
        config.divide_memory(shards, available).map(|()| config)
    }

    #[test]
    fn the_default_takes_what_it_can_use_and_leaves_a_quarter() {
        let roomy = divide(&[], 2, 64 * GIB).unwrap();
        assert_eq!((roomy.memory.total_bytes, roomy.request_max_bytes), (3104 * MIB, 100 * MIB));
        assert_eq!((roomy.cache_bytes, roomy.client_memory_bytes), (128 * MIB, 64 * MIB));
        let tight = divide(&[], 2, GIB).unwrap();
        assert_eq!((tight.memory.total_bytes, tight.cache_bytes / MIB), (768 * MIB, 30));
        assert_eq!(divide(&[], 2, MIB).unwrap().memory.total_bytes, 128 * MIB, "it cannot work with less");
    }

    #[test]
    fn a_part_with_a_setting_of_its_own_gets_that_out_of_the_total() {
        let cache = "shard.cache.bytes=209715200";
        let (plain, cached) = (divide(&["memory=1GiB"], 2, 0).unwrap(), divide(&["memory=1GiB", cache], 2, 0).unwrap());
        assert_eq!((cached.cache_bytes, cached.memory.total_bytes), (200 * MIB, GIB));
        assert!(cached.client_memory_bytes < plain.client_memory_bytes * 2 / 3);
        assert_eq!(divide(&[cache], 2, 64 * GIB).unwrap().client_memory_bytes, 64 * MIB, "the default grows");
        let error = divide(&["memory=1GiB", cache], 5, 0).unwrap_err().to_string();
        assert!(error.contains("5 shard(s) need 1246MiB"), "{error}");
    }

    #[test]
    fn memory_is_read_in_the_usual_spellings_and_no_other() {
        let read = |text| divide(&[&format!("memory={text}")], 1, 0).map(|config| config.memory.total_bytes);
        for text in ["536870912", "512MiB", "512 mib", "512M", "512Mi", "0.5GiB", "524288k", "536870912B"] {
            assert_eq!(read(text).unwrap(), 512 * MIB, "{text}");
        }
        assert_eq!(read("2GB").unwrap(), 2_000_000_000);
        for text in ["512", "1,5GiB", "-1", "MiB", "1e9", "512MiBs", "50%", "99999999TiB", "1.2.3G", "536.870.912"] {
            assert!(read(text).unwrap_err().to_string().contains("memory"), "{text}");
        }
    }
}
