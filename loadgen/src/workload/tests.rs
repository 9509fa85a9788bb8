use clap::Parser;

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    flags: Flags,
}

fn resolve(options: &str) -> Result<(Workload, Vec<String>)> {
    Line::try_parse_from(["loadgen"].into_iter().chain(options.split_whitespace()))?.flags.resolve()
}

fn resolve_with_file(text: &str, options: &str) -> Result<(Workload, Vec<String>)> {
    let dir = tempfile::tempdir()?;
    let path = dir.path().join("mine.yaml");
    std::fs::write(&path, text)?;
    std::fs::write(dir.path().join("sample.data"), "sample")?;
    resolve(&format!("--workload {} {options}", path.display()))
}

fn complaint(outcome: Result<(Workload, Vec<String>)>) -> String {
    format!("{:#}", outcome.unwrap_err())
}

const EVERY_OPTION: &str = "--name all --topics 2 --partitions 5 --replicas 2 -c durability=written --producers 3 \
    --subscriptions 4 --consumers 6 --size 100 --keys round-robin --random-ratio 50% --payload-pool 7 --rate 900 \
    --warmup 30s --duration 2m --backlog 1GiB --backlog-drain-ratio 0.9 --acks 1 --compression zstd --batch-size 16KiB \
    --linger 5ms --delivery-timeout 9s --fault freeze-follower@20s+1s --fault kill-leader@8s --groups \
    --session-timeout 7s";

#[test]
fn transactions_come_from_options_a_file_or_chaos() {
    let shape = |it: Workload| (it.producers, it.transactional, it.transaction_size, it.abort_ratio);
    for (options, expected) in [
        ("--transactional 4 --transaction-size 7 --abort-ratio 50%", (4, 4, 7, 0.5)),
        ("--chaos 1", (3, 2, 50, 0.1)),
        ("--chaos 1 --producers 1", (1, 1, 50, 0.1)),
        ("--chaos 1 --transactional 0", (3, 0, 50, 0.1)),
    ] {
        assert_eq!(shape(resolve(options).unwrap().0), expected, "{options}");
    }
    let file = "transactionalProducers: 4\ntransactionSize: 7\nabortRatio: 0.5";
    assert_eq!(shape(resolve_with_file(file, "").unwrap().0), (4, 4, 7, 0.5));
}

#[test]
fn every_option_reaches_the_workload_and_survives_json() {
    let workload = resolve(EVERY_OPTION).unwrap().0;
    let json = serde_json::json!({
        "name": "all", "topics": 2, "partitions": 5, "replicas": 2, "topic_settings": {"durability": "written"},
        "producers": 3, "subscriptions": 4, "consumers": 6, "size": 100, "keys": "round-robin", "random_ratio": 0.5,
        "payload_pool": 7, "payload_file": null, "rate": 900, "warmup_s": 30.0, "duration_s": 120.0,
        "backlog_bytes": 1 << 30, "backlog_drain_ratio": 0.9, "acks": "1", "compression": "zstd", "batch_bytes": 16384,
        "linger_s": 0.005, "delivery_timeout_s": 9.0, "groups": true, "session_timeout_s": 7.0,
        "prefill": false, "sticky": false, "read_back": true, "driver": "native", "client_settings": {},
        "chaos_seed": null, "transactional": 0, "transaction_size": 10, "abort_ratio": 0.1,
        "faults": [
            {"kind": "kill-leader", "at_s": 8.0, "length_s": 3.0},
            {"kind": "freeze-follower", "at_s": 20.0, "length_s": 1.0},
        ],
    });
    assert_eq!(serde_json::to_value(&workload).unwrap(), json);
    assert_eq!(serde_json::from_value::<Workload>(json).unwrap(), workload);
    assert_eq!(serde_json::from_str::<Rate>(r#""max""#).unwrap(), Rate::Max);
    assert_eq!(resolve_with_file("producerRate: 0", "").unwrap().0.rate, Rate::Max);
}

#[test]
fn a_file_with_a_bom_and_crlf_says_the_same_as_the_options() {
    let text = "\u{feff}# A comment\n---\nname: 'all' # another\ntopics: 2\npartitionsPerTopic: 5\nreplicationFactor: 2\n\
        topicConfig: [durability=written]\nproducersPerTopic: 3\nsubscriptionsPerTopic: 4\nconsumerPerSubscription: 6\n\
        messageSize: 100\nkeyDistributor: \"KEY_ROUND_ROBIN\"\nuseRandomizedPayloads: true\nrandomBytesRatio: 0.5\n\
        randomizedPayloadPoolSize: 7\npayloadFile: unused\nproducerRate: 900\nwarmupDurationMinutes: 0.5\n\
        testDurationMinutes: 2\nconsumerBacklogSizeGB: 1\nbacklogDrainRatio: 0.9\nacks: 1\ncompression: zstd\n\
        batchSize: 16KiB\nlinger: 5ms\ndeliveryTimeout: 9s\nconsumerGroups: True\nsessionTimeout: 7s\n\
        faults:\n  - kill-leader@8s\n  - freeze-follower@20s+1s";
    for ending in ["\r\n", "\r"] {
        assert_eq!(resolve_with_file(&text.replace('\n', ending), "").unwrap(), resolve(EVERY_OPTION).unwrap());
    }
}

#[test]
fn only_records_without_keys_can_be_sticky() {
    assert!(resolve("--sticky").unwrap().0.sticky);
    assert!(resolve("--sticky --keys random").unwrap_err().to_string().contains("without --keys"));
}

#[test]
fn options_override_the_file() {
    let text = "name: \"run #1\"\nproducerRate: 5\nduration: 9s\nwarmup: 1s\nfaults: [kill-leader@1s]";
    let workload = resolve_with_file(text, "--rate 7 --fault kill-follower@2s").unwrap().0;
    assert_eq!((workload.name.as_str(), workload.rate, workload.duration.as_secs()), ("run #1", Rate::new(7), 9));
    assert_eq!(workload.faults, ["kill-follower@2s".parse().unwrap()]);
}

#[test]
fn chaos_has_a_modest_rate_unless_one_is_given_and_replaces_a_files_faults() {
    let rates = ["--chaos 1", "--chaos 1 --rate 7"].map(|options| resolve(options).unwrap().0.rate);
    assert_eq!(rates, [2000, 7].map(Rate::new));
    let workload = resolve_with_file("producerRate: 5\nfaults: [kill-leader@1s]", "--chaos 9").unwrap().0;
    assert_eq!((workload.rate, workload.chaos_seed, workload.faults), (Rate::new(5), Some(9), Vec::new()));
}

#[test]
fn given_faults_keep_to_the_clock_except_around_one_that_goes_alone() {
    let faults = ["kill-leader@1s", "cut-link@9s", "wipe-leader@10s", "restart@11s", "kill-leader@20s", "kill-all@21s"];
    let faults = faults.map(|text| text.parse::<Fault>().unwrap());
    let waits: Vec<_> = (0..faults.len()).map(|index| faults[index].predecessors(&faults[..index], false)).collect();
    assert_eq!(waits, [0, 0, 2, 3, 3, 5]);
}

#[test]
fn a_payload_file_is_found_beside_the_workload_or_missed_aloud() {
    let (workload, warnings) = resolve_with_file("payloadFile: sample.data", "").unwrap();
    assert!(workload.payload_file.unwrap().ends_with("sample.data") && warnings.is_empty());
    let (workload, warnings) = resolve_with_file("payloadFile: payload/none.data", "").unwrap();
    assert!(workload.payload_file.is_none() && warnings[0].contains("payload/none.data"));
    assert_eq!(resolve("--payload-file x").unwrap().0.payload_file, Some("x".into()));
}

#[test]
fn an_unknown_field_gets_its_line_and_the_right_name() {
    for (wrong, right) in [
        ("partitions", "partitionsPerTopic"),
        ("mesageSize", "messageSize"),
        ("rate", "producerRate"),
        ("consumersPerSubscription", "consumerPerSubscription"),
    ] {
        let message = complaint(resolve_with_file(&format!("topics: 1\n{wrong}: 3"), ""));
        assert!(message.contains("mine.yaml: line 2") && message.ends_with(&format!("mean {right}?")), "{message}");
    }
}

#[test]
fn impossible_workloads_are_refused_by_name() {
    for (options, expected) in [
        ("--size 8", "--size must be 16"),
        ("--partitions 0", "--partitions must be at least 1"),
        ("--rate 0", "neither max nor"),
        ("--duration 0", "--duration"),
        ("--duration 5s --fault kill-leader@8s", "would hit nothing"),
        ("--fault kill-leader", "KIND@WHEN"),
        ("--fault maim@1s", "kill-controller"),
        ("--fault restart@1s --chaos 1", "cannot be used with"),
        ("--fault wipe-leader@1s --driver kafka", "needs the native driver"),
        ("--random-ratio 2", "0 to 1"),
        ("--backlog 1MB --subscriptions 0", "needs a subscription"),
        ("--backlog 1MB --rate max", "needs a number for --rate"),
        ("--topics 99999999999 --partitions 99999999999", "over 1000000"),
        ("--workload /no/such.yaml", "cannot read /no/such.yaml"),
    ] {
        let message = complaint(resolve(options));
        assert!(message.contains(expected), "{options}: {message}");
    }
    for (text, expected) in [("topics: many", "topics: \"many\""), ("- x", "must follow"), ("topics", "field: value")] {
        let message = complaint(resolve_with_file(text, ""));
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn the_shipped_workloads_load() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/workloads")).unwrap();
    let loaded = files.map(|file| file::load(&file.unwrap().path()).unwrap().0.check().unwrap()).count();
    assert!(loaded >= 5);
}

#[test]
fn the_drain_ratio_decides_how_much_of_a_backlog_may_stay_unread() {
    let allowance = |option| resolve(&format!("--size 1000 --backlog 1MB {option}")).unwrap().0.backlog_allowance();
    assert_eq!(["", "--backlog-drain-ratio 0.75"].map(allowance), [0, 250]);
}
