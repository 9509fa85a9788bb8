use std::fs;

use millrace_wire::{ErrorCode, Setting};

use super::foreign::{Family, Treatment};
use super::table::Reach;
use super::*;

const VOTERS: &str = "controller.quorum.voters=2@c:9093, 0@a:9093,1@b:9093";

fn load(overrides: &[&str]) -> Result<Config, ConfigError> {
    Config::load(None, &overrides.iter().map(|text| text.to_string()).collect::<Vec<_>>())
}

fn settings(texts: &[&str]) -> Vec<Setting> {
    let pairs = texts.iter().map(|text| text.split_once('=').unwrap());
    pairs.map(|(name, value)| Setting { name: name.to_owned(), value: value.to_owned() }).collect()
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
    let show = |Listener { name, address, advertised, .. }: &Listener| format!("{name} {address} {advertised}");
    assert_eq!(config.listeners.iter().map(show).collect::<Vec<_>>(), ["INSIDE a:1 a:1", "OUTSIDE :2 nat:20"]);
    assert_eq!(config.peer_listener.to_string(), "a:3");
}

#[test]
fn a_broker_that_knows_only_addresses_joins_unless_they_are_its_own() {
    let peers = |servers: &str, advertised: &str| {
        let config = load(&[
            "listeners=PLAINTEXT://:9092,CONTROLLER://:9093",
            "controller.listener.names=CONTROLLER",
            &format!("advertised.listeners=PLAINTEXT://d:9092,{advertised}"),
            &format!("controller.quorum.bootstrap.servers={servers}"),
        ])
        .unwrap();
        let counts = (config.voters.len(), config.bootstrap_servers.len(), config.default_replication_factor);
        (counts, config.peer_advertised().to_string())
    };
    assert_eq!(peers("a:9093", ""), ((0, 1, 1), "d:9093".into()));
    assert_eq!(peers("a:9093,b:9093,nat:7", "CONTROLLER://nat:7"), ((0, 2, 3), "nat:7".into()));
    assert_eq!(peers("localhost:9094", ""), ((0, 1, 1), "d:9093".into()));
    assert_eq!(peers("localhost:9093", ""), ((1, 0, 1), "d:9093".into()));
    assert_eq!(peers("nat:7", "CONTROLLER://nat:7"), ((1, 0, 1), "nat:7".into()));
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
        (&["num.io.thread=8"], "did you mean num.io.threads?"),
        (&["controller.quorum.voter=0@a:1"], "did you mean controller.quorum.voters?"),
        (&["zookeeper.connect=z:2181"], "list them in controller.quorum.voters"),
        (&["controller.quorum.fetch.timeout.ms=9"], "use broker.session.timeout.ms"),
        (&["authorizer.class.name=a.B"], "give standard"),
        (&["super.users=User:a,User:b"], "with ; between users"),
        (&["initial.user=admin"], "give both"),
        (&["security.inter.broker.protocol=SSL"], "peer.security.protocol"),
        (&["node.id=1", "broker.id=2"], "broker.id and node.id are one setting"),
        (&["log.retention.hours=0"], "or -1 for no limit"),
        (&["log.cleaner.min.cleanable.ratio=NaN"], "from 0 to 1"),
        (&["process.roles=voter"], "broker,controller"),
        (&["group.min.session.timeout.ms=9", "group.max.session.timeout.ms=8"], "cannot be more than"),
        (&["controller.quorum.bootstrap.servers=a:9093"], "set peer.listener"),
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
        (&["listeners=PLAINTEXT://:9092,OUTSIDE://:9093"], "add OUTSIDE:PLAINTEXT"),
        (&["listeners=A://:1", "listener.security.protocol.map=A:TLS"], "give PLAINTEXT, SSL,"),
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
    for (name, advice) in
        [("log.segment.bytes", "mean segment.bytes"), ("colour", "find its name"), ("segment.ms", "give")]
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

#[test]
fn each_setting_that_means_nothing_here_gets_one_warning() {
    let config = load(&[
        "num.io.threads=8",
        "transaction.state.log.load.buffer.size=1",
        "num.io.threads=9",
        "security.inter.broker.protocol=SSL",
        "security.inter.broker.protocol=plaintext",
        "config.providers=",
    ]);
    let warnings = config.unwrap().warnings;
    let names: Vec<_> = warnings.iter().map(|warning| warning.split('"').nth(1).unwrap()).collect();
    assert_eq!(
        names,
        [
            "transaction.state.log.load.buffer.size",
            "num.io.threads",
            "security.inter.broker.protocol",
            "config.providers"
        ]
    );
}

#[test]
fn every_fault_is_reported_at_once_and_no_password_is_repeated() {
    let error = load(&["colour=red", "ssl.key.password=hunter2", "shards=0"]).unwrap_err().to_string();
    assert!(error.lines().count() == 3 && !error.contains("hunter2"), "{error}");
}

#[test]
fn the_finest_spelling_of_retention_wins_in_any_order() {
    let retention = |overrides| load(overrides).unwrap().topic_defaults.retention.map(|time| time.as_millis());
    assert_eq!(retention(&[]), Some(604_800_000));
    assert_eq!(retention(&["log.retention.hours=-1"]), None);
    assert_eq!(retention(&["log.retention.minutes=2", "log.retention.hours=1"]), Some(120_000));
    assert_eq!(retention(&["log.retention.ms=5", "log.retention.minutes=-1"]), Some(5));
    assert_eq!(retention(&["log.retention.ms=-1", "log.retention.minutes=2"]), None);
}

#[test]
fn kafkas_other_topic_settings_are_accepted_without_effect_or_refused_by_name() {
    let (config, base) = (Config::default(), TopicSettings::default());
    for (name, value) in [("compression.type", "producer"), ("flush.ms", "1"), ("segment.index.bytes", "52428800")] {
        assert_eq!(topic(&base, name, value).unwrap(), base);
    }
    for (name, value) in [("compression.type", "lz4"), ("remote.storage.enable", "true"), ("flush.ms", "soon")] {
        assert!(topic(&base, name, value).unwrap_err().message.starts_with(&format!("{name} cannot be")));
    }
    let shows_flush = |own| config.describe_topic(&settings(own), 1).iter().any(|setting| setting.name == "flush.ms");
    assert_eq!([shows_flush(&[]), shows_flush(&["flush.ms=1"])], [false, true]);
}

#[test]
fn a_topics_rules_follow_its_settings() {
    let rules = |own| TopicSettings::default().with(&settings(own)).unwrap().rules(1000);
    assert_eq!((rules(&[]).keys_required, *rules(&[]).timestamps.end()), (false, 3_601_000));
    let strict = rules(&["cleanup.policy=delete, compact", "message.timestamp.before.max.ms=10"]);
    assert_eq!((strict.keys_required, *strict.timestamps.start()), (true, 990));
    assert_eq!(rules(&["message.timestamp.type=LogAppendTime"]), Default::default());
}

#[test]
fn a_brokers_settings_override_the_clusters_which_override_the_file() {
    let file = load(&["log.retention.ms=1", "num.partitions=2", "log.segment.bytes=4096"]).unwrap();
    let (cluster, broker) = (settings(&["log.retention.ms=2", "num.partitions=3"]), settings(&["log.retention.ms=3"]));
    let live = file.live(&cluster, &broker).unwrap();
    assert_eq!(live.topic_defaults, TopicSettings { retention: Some(Duration::from_millis(3)), ..file.topic_defaults });
    assert_eq!(live.num_partitions, 3);

    let described = live.describe_topic(&settings(&["retention.ms=4"]), 1);
    let layers = &described.iter().find(|setting| setting.name == "retention.ms").unwrap().layers;
    let seen: Vec<_> = layers.iter().map(|layer| (layer.value.as_deref().unwrap(), layer.source)).collect();
    assert_eq!(seen, [("4", Source::Topic), ("3", Source::Broker), ("2", Source::Cluster), ("1", Source::File)]);
    assert!(live.describe_cluster().iter().map(|setting| setting.name).eq(["num.partitions", "log.retention.ms"]));
}

#[test]
fn every_setting_that_is_not_read_only_takes_effect_at_run_time_and_no_other_is_accepted() {
    let file = Config::default();
    for Described { name, read_only, .. } in file.describe_broker() {
        let values = ["7777", "0.25", "true", "false", "compact", "written", "LogAppendTime"];
        let attempts = values.map(|value| file.live(&[Setting { name: name.into(), value: value.into() }], &[]));
        if read_only {
            assert!(attempts.iter().all(|attempt| attempt.as_ref().is_err_and(|error| error.message.contains(name))));
        } else if name != table::LOG_DIRS_THROTTLE.row.name {
            let mut accepted = attempts.into_iter().flatten();
            assert!(accepted.any(|live| Config { given: file.given.clone(), ..live } != file), "{name}");
        }
    }
    for (setting, advice) in [("min.insync.replicas=2", "whole cluster"), ("num.io.threads=2", "no effect")] {
        assert!(file.live(&[], &settings(&[setting])).unwrap_err().message.contains(advice));
    }
}

#[test]
fn settings_are_set_and_deleted_and_lists_are_added_to_and_taken_from() {
    let change = |name: &str, operation| Alteration { name: name.to_owned(), operation };
    let policy = |old: &[&str], operation| alter(&settings(old), &[change("cleanup.policy", operation)]).unwrap();
    let both = &["cleanup.policy=delete,compact"];
    assert_eq!(policy(&[], Operation::Append("compact, delete".into())), settings(both));
    assert_eq!(policy(both, Operation::Subtract("delete,x".into())), settings(&["cleanup.policy=compact"]));
    assert_eq!(policy(&["z=1", both[0]], Operation::Delete), settings(&["z=1"]));
    assert_eq!(policy(&["z=1", both[0]], Operation::Set("".into())), settings(&["cleanup.policy=", "z=1"]));

    let code = |changes: &[Alteration]| alter(&[], changes).unwrap_err().code;
    assert_eq!(code(&[change("min.insync.replicas", Operation::Append("1".into()))]), ErrorCode::INVALID_CONFIG);
    assert_eq!(code(&[change("a", Operation::Delete), change("a", Operation::Delete)]), ErrorCode::INVALID_REQUEST);
}

#[test]
fn every_default_is_valid_and_no_setting_of_ours_is_also_ignored() {
    for row in table::rows() {
        assert_eq!(row.default.map_or(Ok(()), row.check), Ok(()), "{}", row.name);
        assert!(row.reach() == Reach::Topic || Family::of(row.name).is_none(), "{}", row.name);
    }
}

fn reference() -> String {
    let code = |text: Option<&str>| text.map(|text| format!("`{text}`")).unwrap_or_default();
    let mut text = String::from("| Setting | For a topic | Default | Live | Meaning |\n|---|---|---|---|---|\n");
    let mut topic_only = String::from("\n## Kafka's other topic settings\n\n| Name | Meaning |\n|---|---|\n");
    for row in table::rows() {
        let (name, about) = (row.name, row.about.trim());
        let alias = row.alias.map(|alias| format!(" or `{alias}`")).unwrap_or_default();
        let live = match row.reach() {
            Reach::Restart => "",
            Reach::Live => "yes",
            Reach::Cluster => "cluster",
            Reach::Topic => {
                topic_only += &format!("| `{name}` | {about} |\n");
                continue;
            }
        };
        text += &format!("| `{name}`{alias} | {} | {} | {live} | {about} |\n", code(row.topic), code(row.default));
    }
    text += &topic_only;
    text += "\n## Kafka's other broker settings\n\n| Names | At start-up | Why |\n|---|---|---|\n";
    for Family { names, treatment, advice } in foreign::FAMILIES {
        let names: Vec<_> = names.split_whitespace().map(|name| code(Some(name))).collect();
        let treatment = match treatment {
            Treatment::Ignored => "warning".to_owned(),
            Treatment::Refused { unless: [] } => "error".to_owned(),
            Treatment::Refused { unless } => format!("error, unless `{}`", unless.join("` or `")),
        };
        text += &format!("| {} | {treatment} | {advice} |\n", names.join(", "));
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
