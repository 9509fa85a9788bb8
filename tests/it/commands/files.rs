//! Records as JSON, segment files read offline, and a configuration file written for Kafka.

use std::fs;
use std::path::Path;

use millrace_wire::batch::Compression;

use super::*;

const BROKER: BrokerId = BrokerId(0);

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The exit status, standard output and standard error of `log ARGUMENTS PATH`.
fn log(arguments: &str, path: &Path) -> (Option<i32>, String, String) {
    let output = Command::new(BINARY).arg("log").args(arguments.split(' ')).arg(path).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn produce_takes_json_and_tombstones() {
    let (_cluster, shell) = start(1, &["num.partitions=2"]);
    let input = "\u{feff}{\"partition\":1,\"key\":\"k\",\"value\":\"v\\n\",\"timestamp\":5,\"headers\":{\"a\":null}}\r\n\r\n\
                 {\"partition\":1,\"key\":\"k\",\"value\":null}\n";
    shell.pipe("produce t --format json -H b=2", input.as_bytes()).unwrap();
    shell.pipe("produce t -p 1 -k : --null-marker NULL", b"k:NULL\nk:\n").unwrap();
    let printed = shell.text("consume t -p 1 --exit-at-end --format json");
    let records = json_lines(&printed);
    let values: Value = records.iter().map(|record| record["value"].clone()).collect();
    assert_eq!(values, json!(["v\n", null, null, ""]));
    let headers = json!([{ "key": "a", "value": null }, { "key": "b", "value": "2" }]);
    assert_eq!(
        (&records[0]["headers"], &records[0]["timestamp"], &records[2]["key"]),
        (&headers, &json!(5), &json!("k"))
    );

    shell.pipe("produce copy --format json", printed.as_bytes()).unwrap();
    assert_eq!(shell.text("consume copy --exit-at-end --format json").replace("copy", "t"), printed);

    shell.assert_fails("produce u --format json", b"{\"value\":\"a\"}\n\n{\"key\":\"k\"}\n", "line 3 was not written");
    assert_eq!(shell.text("consume u --exit-at-end"), "a\n");
    shell.assert_fails("produce u --format json -k :", b"", "leave out --key-separator");
}

#[test]
fn a_dump_shows_each_codec_and_its_records_can_be_produced_again() {
    let (mut cluster, shell) = start(1, &[]);
    let [old, new] = ["old", "new"].map(|name| cluster.create(name, 1, 1, &[]).dir(&mut cluster, BROKER, 0));
    let line = [b"k:\xff\x1b", &[b'v'; 500][..]].concat();
    for codec in Compression::ALL {
        shell.pipe(&format!("produce old -k : -H h=é --compression {codec}"), &line).unwrap();
    }
    cluster.stop_all();
    let batches = json_lines(&log("dump --format json", &old).1);
    let codecs: Value = batches.iter().map(|batch| batch["compression"].clone()).collect();
    assert_eq!(codecs, json!(["none", "gzip", "snappy", "lz4", "zstd"]));
    assert_eq!((&batches[1]["position"], &batches[4]["base_offset"]), (&batches[0]["bytes"], &json!(4)));
    assert!(log("dump", &old).1.lines().nth(3).unwrap().contains(" last_offset=3 records=1 "));
    let text = log("dump --records", &old).1;
    assert!(text.contains(r#" key="k" value="\xff\x1bvvv"#) && text.ends_with(" \"h\"=\"é\"\n"), "{text}");

    let records = log("dump --records --format json", &old);
    cluster.start_all();
    shell.pipe("produce new --format json", records.1.as_bytes()).unwrap();
    assert_eq!(shell.pipe("consume new -n 1 -k :", b"").unwrap(), [&line[..], b"\n"].concat());
    cluster.stop_all();
    assert_eq!(log("dump --records --format json", &new), records);
}

#[test]
fn verify_passes_a_sound_log_and_names_any_damage() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("t", 1, 1, &["segment.bytes=2000", "index.interval.bytes=1"]);
    (0..9).for_each(|_| topic.append(&cluster, 5, 100));
    cluster.stop_all();
    let (status, output, errors) = log("verify --format json", &cluster.broker(BROKER).data_dir());
    let counts: Value = json_lines(&output).iter().map(|report| report["records"].clone()).collect();
    assert_eq!((status, counts, errors.as_str()), (Some(0), json!([15, 15, 15]), ""));

    let dir = topic.dir(&mut cluster, BROKER, 0);
    let segment = dir.join("00000000000000000015.log");
    let sound = fs::read(&segment).unwrap();
    let batch_bytes = sound.len() / 3;
    let assert_finds = |file: &Path, damage: &dyn Fn(&mut Vec<u8>), words: &str| {
        let original = fs::read(file).unwrap();
        let mut damaged = original.clone();
        damage(&mut damaged);
        fs::write(file, damaged).unwrap();
        let (status, output, errors) = log("verify", &dir);
        assert!(status == Some(1) && errors.contains("1 of 3 segments") && errors.contains(words), "{words}: {errors}");
        assert!(output.lines().nth(1).unwrap().starts_with("DAMAGED"), "{output}");
        let dumped = log("dump --records", &dir);
        fs::write(file, original).unwrap();
        (dumped.0, dumped.1.lines().count())
    };
    let checksum = format!("at byte {batch_bytes}, offset 20: a record batch failed its checksum");
    assert_eq!(assert_finds(&segment, &|bytes| bytes[batch_bytes + 99] ^= 1, &checksum), (Some(1), 40));
    assert_finds(&segment, &|bytes| bytes[batch_bytes + 7] += 1, "should begin at offset 20");
    assert_finds(&segment, &|bytes| bytes[..8].copy_from_slice(&i64::MAX.to_be_bytes()), "no log has such an offset");
    assert_finds(&segment, &|bytes| bytes[15] = 9, "leader epoch 0 follows 9");
    assert_finds(&segment, &|bytes| bytes[8] = 0x7f, "claims to have");
    assert_finds(&segment, &|bytes| bytes[..512].fill(0), "zeros stand where");
    assert_finds(&segment, &|bytes| bytes.truncate(100), "cut short");
    assert_finds(&segment, &|bytes| bytes.truncate(2 * batch_bytes), "it once held");
    assert_finds(&segment.with_extension("index"), &|bytes| bytes[3] ^= 1, ".index is damaged");
    assert_finds(&segment.with_extension("summary"), &|bytes| bytes[40] ^= 1, ".summary");

    for extension in ["log", "summary"] {
        fs::remove_file(segment.with_extension(extension)).unwrap();
    }
    assert!(log("verify", &dir).2.contains("starts at offset 30, but the log before it ends at 15"));
    let elsewhere = scratch_dir();
    assert!(log("verify", elsewhere.path()).2.contains("there are no segments"));
    let copy = elsewhere.path().join("copy");
    assert!(log("verify", &copy).2.contains("cannot read"));
    fs::write(&copy, sound).unwrap();
    assert!(log("verify", &copy).1.ends_with("offsets 15 to 29\n"));
}

#[test]
fn a_broker_runs_on_a_file_written_for_kafka() {
    let mut cluster = Cluster::prepare(1, &[]);
    let file = cluster.broker(BROKER).config_file();
    let own = millrace::config::Config::load(Some(&file), &[]).unwrap();
    let (clients, peers, dir) = (&own.listeners[0].address, &own.peer_listener, own.log_dir.display());
    let text = format!(
        "\u{feff}# One node\nprocess.roles=broker,controller\nnode.id : 0\ncontroller.quorum.bootstrap.servers={peers}\n\
         listeners=PLAINTEXT://{clients},\\\n  CONTROLLER://{peers}\ninter.broker.listener.name=PLAINTEXT\n\
         controller.listener.names=CONTROLLER\nlistener.security.protocol.map=CONTROLLER:PLAINTEXT,SSL:SSL\n\
         num.io.threads=8\nlog.dir {dir}\nlog.retention.hours=168\nnum.network.threads=1\nshards=2\n"
    );
    fs::write(&file, text.replace('\n', "\r\n")).unwrap();
    cluster.start_all();
    cluster.create("t", 1, 1, &["flush.messages=1"]).append(&cluster, 1, 10);
    let log = cluster.broker(BROKER).log_tail();
    assert_eq!(log.matches("has no effect here").count(), 3, "{log}");
    assert!(log.contains("line 10: \"num.io.threads\" has no effect here"), "{log}");
}
