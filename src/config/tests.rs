use std::fs;

use millrace_wire::{ErrorCode, Setting};

use super::*;

const VOTERS: &str = "controller.quorum.voters=2@c:9093, 0@a:9093,1@b:9093";

fn load(overrides: &[&str]) -> Result<Config, ConfigError> {
    Config::load(None, &overrides.iter().map(|text| text.to_string()).collect::<Vec<_>>())
}

fn topic(base: &TopicSettings, name: &str, value: &str) -> Result<TopicSettings, millrace_wire::Refusal> {
    base.with(&[Setting { name: name.to_owned(), value: value.to_owned() }])
}

#[test]
fn no_settings_make_a_cluster_of_one_on_loopback() {
    let config = Config::default();
    assert_eq!(config.listeners[0].advertised.to_string(), "127.0.0.1:9092");
    assert_eq!(config.voters, [(BrokerId(0), config.peer_listener.clone())]);
    assert_eq!((config.default_replication_factor, &config.metadata_log_dir), (1, &PathBuf::from("data")));
    assert_eq!(config.topic_defaults.segment_age, Duration::from_hours(168));
}

#[test]
fn overrides_win_over_the_file_and_errors_name_the_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("node.id=2\nlisteners=PLAINTEXT://b:9092\n{VOTERS}\nlog.dirs=/d\nshards=x\n")).unwrap();
    let error = Config::load(Some(file.path()), &[]).unwrap_err().to_string();
    assert!(error.starts_with(&format!("{}, line 5: shards cannot be \"x\"", file.path().display())), "{error}");
    let config = Config::load(Some(file.path()), &["broker.id=1".into(), "shards=".into()]).unwrap();
    assert_eq!((config.peer_listener.to_string().as_str(), config.shards), ("b:9093", None));
    assert_eq!((config.voters[0].0, config.default_replication_factor), (BrokerId(0), 3));
}

#[test]
fn wildcards_are_listened_on_but_never_advertised() {
    assert_eq!(
        load(&["listeners=PLAINTEXT://:1"]).unwrap().listeners[0].advertised,
        Endpoint { host: host_name(), port: 1 }
    );
    let peer =
        |id| load(&[VOTERS, id, "advertised.listeners=d:1", "peer.listener=0.0.0.0:7"]).unwrap().peer_advertised();
    assert_eq!(peer("broker.id=1").to_string(), "b:9093");
    assert_eq!(peer("broker.id=5").to_string(), "d:7");
}

#[test]
fn each_named_listener_has_its_own_advertised_address_and_one_may_be_for_peers() {
    let config = load(&[
        "listeners=inside://a:1, OUTSIDE://:2, CONTROLLER://a:3",
        "advertised.listeners=OUTSIDE://nat:20,CONTROLLER://a:3",
        "listener.security.protocol.map=INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,SSL:SSL",
        "controller.listener.names=CONTROLLER",
    ])
    .unwrap();
    let show = |Listener { name, address, advertised }: &Listener| format!("{name} {address} {advertised}");
    assert_eq!(config.listeners.iter().map(show).collect::<Vec<_>>(), ["INSIDE a:1 a:1", "OUTSIDE :2 nat:20"]);
    assert_eq!(config.peer_listener.to_string(), "a:3");
}

#[test]
fn a_cpu_list_takes_ranges() {
    assert_eq!(load(&["cpus=8, 0-2,1"]).unwrap().cpus, Cpus::List(vec![0, 1, 2, 8]));
}

#[test]
fn a_bad_setting_is_named_with_its_fix() {
    let cases: &[(&[&str], &str)] = &[
        (&["num.partition=3"], "did you mean num.partitions?"),
        (&["LOG_DIRS=x"], "did you mean log.dirs?"),
        (&["segment.bytes=4096"], "did you mean log.segment.bytes?"),
        (&["zookeeper.connect=z", "colour=1"], "\"colour\" is not a broker setting: remove it"),
        (&["shards"], "key=value"),
        (&["shards=0"], "shards cannot be \"0\": give a whole number from 1 to 1024"),
        (&["shards=2 # two"], "a line of its own"),
        (&["broker.id=-1"], "from 0 to"),
        (&["broker.session.timeout.ms=2s"], "milliseconds"),
        (&["delete.topic.enable=yes"], "true or false"),
        (&["durability="], "fsync or written"),
        (&["cpus=3-1"], "such as 0-3,8"),
        (&["log.dirs=/a,/b"], "RAID 0"),
        (&["log.dirs=\"/a\""], "quotes"),
        (&["log.dirs=~/a"], "write the path out"),
        (&["listeners=SSL://a:1"], "PLAINTEXT://HOST:PORT"),
        (&["listeners=PLAINTEXT://:9092,OUTSIDE://:9093"], "add OUTSIDE:PLAINTEXT"),
        (&["listeners=A://:1", "listener.security.protocol.map=A:SSL"], "would use SSL"),
        (&["listeners=a:1,b:2"], "a name of its own"),
        (&["listeners="], "none for clients"),
        (&["advertised.listeners=OUTSIDE://a:1"], "use the same names"),
        (&["advertised.listeners=PLAINTEXT://0.0.0.0:1"], "clients can dial"),
        (&["controller.quorum.voters=a:1"], "ID@HOST:PORT"),
        (&["controller.quorum.voters=0@a:1,1@b:1"], "1, 3 or 5"),
        (&["controller.quorum.voters=0@a:1,1@b:1,1@c:1"], "\"1@c:1\" an id and an address of its own"),
        (&[VOTERS, "broker.id=3"], "set peer.listener"),
        (&[VOTERS, "listeners=a:9093"], "both use port 9093"),
    ];
    for (overrides, advice) in cases {
        let error = load(overrides).unwrap_err().to_string();
        assert!(error.contains(advice), "{overrides:?}: {error}");
    }
}

#[test]
fn a_topic_overrides_only_what_it_names() {
    let base = load(&["durability=written", "log.roll.ms=5", "min.insync.replicas=3"]).unwrap().topic_defaults;
    assert_eq!(topic(&base, "segment.bytes", "4096").unwrap(), TopicSettings { segment_bytes: 4096, ..base });
    assert_eq!(topic(&base, "segment.ms", "9").unwrap().segment_age, Duration::from_millis(9));
    for (name, advice) in [("log.segment.bytes", "mean segment.bytes"), ("colour", "there are"), ("segment.ms", "give")]
    {
        let refusal = topic(&base, name, "-1").unwrap_err();
        assert!(refusal.code == ErrorCode::INVALID_CONFIG && refusal.message.contains(advice), "{refusal:?}");
    }
}

#[test]
fn min_isr_follows_the_replica_count() {
    let default = TopicSettings::default();
    assert_eq!([1, 2, 3, 5].map(|replicas| default.min_isr(replicas)), [1, 1, 2, 2]);
    let strict = topic(&default, "min.insync.replicas", "3").unwrap();
    assert_eq!([1, 2, 3, 5].map(|replicas| strict.min_isr(replicas)), [1, 2, 3, 3]);
}

fn reference() -> String {
    let code = |text: Option<&str>| text.map(|text| format!("`{text}`")).unwrap_or_default();
    let mut text = String::from("| Setting | For a topic | Default | Meaning |\n|---|---|---|---|\n");
    for (row, about) in table::ROWS.iter().zip(table::DESCRIPTIONS) {
        let alias = row.alias.map(|alias| format!(" or `{alias}`")).unwrap_or_default();
        text += &format!("| `{}`{alias} | {} | {} |{about} |\n", row.name, code(row.topic), code(row.default));
    }
    text
}

#[test]
fn the_manual_lists_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
    let page = fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let expected = page[..page.find("| Setting |").unwrap()].to_owned() + &reference();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(page == expected, "{path} is out of date: run `UPDATE_DOCS=1 cargo test --lib config`");
    }
}
