//! A `server.properties` file, and its lines again as the settings that clients send for a topic or a broker.

use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use millrace::config::{Alteration, Config, Operation, alter};
use millrace_wire::Setting;

use super::Target;

pub const TARGET: Target = Target { seeds, check };

static DEFAULT: LazyLock<Config> = LazyLock::new(Config::default);

fn seeds() -> Vec<Vec<u8>> {
    let cluster = "# One of three\nbroker.id : 1\nlisteners=A://[::1]:9092,\\\n  C://b:9093\ncontroller.listener.names=C\n\
                   listener.security.protocol.map=A:PLAINTEXT\nadvertised.listeners=A://b\\u002eexample:1\n\
                   controller.quorum.voters=0@a:9093,1@b:9093,2@c:9093\ncpus=0-3,8\nmemory 1.5GiB\nnum.io.threads=8\n";
    let joining = "peer.listener=d:9093\ncontroller.quorum.bootstrap.servers=a:9093,b:9093\nshards=2\n";
    let utf16 = "\u{feff}log.dirs=/données\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let described = DEFAULT.describe_broker().into_iter().chain(DEFAULT.describe_topic(&[], 3));
    let lines = described.filter_map(|it| Some(format!("{}={}\n", it.name, it.layers[0].value.as_ref()?)));
    lines.chain([cluster, joining].map(String::from)).map(Vec::from).chain([utf16]).collect()
}

fn check(input: &[u8]) -> bool {
    thread_local!(static FILE: tempfile::NamedTempFile = tempfile::NamedTempFile::new().unwrap());
    let loaded = FILE.with(|file| {
        // Emptying the file first would make ext4 write it out each time.
        file.as_file().write_all_at(input, 0).unwrap();
        file.as_file().set_len(input.len() as u64).unwrap();
        Config::load(Some(file.path()), &[])
    });
    let is_loaded = loaded.is_ok();
    if let Ok(mut config) = loaded {
        assert!(config.listeners.iter().all(|listener| listener.advertised.port != 0));
        drop((config.describe_broker(), config.peer_advertised(), config.topic_defaults.rules(0)));
        if config.divide_memory(3, 1 << 30).is_ok() {
            assert!(3 * (config.cache_bytes + config.client_memory_bytes) < config.memory.total_bytes);
        }
    }

    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let settings: Vec<_> = pairs.map(|(name, value)| Setting { name: name.into(), value: value.into() }).collect();
    let append = |it: &Setting| Alteration { name: it.name.clone(), operation: Operation::Append(it.value.clone()) };
    drop(alter(&settings, &settings.iter().map(append).collect::<Vec<_>>()));
    let for_topic = DEFAULT.topic_defaults.with(&settings).map(|topic| topic.rules(i64::MAX));
    let for_broker = DEFAULT.live(&settings, &[]).map(|live| live.describe_topic(&settings, 3));
    is_loaded || !settings.is_empty() && (for_topic.is_ok() || for_broker.is_ok())
}
