//! Settings from environment variables, and completions.

use std::process::Command;

use millrace_loadgen::cluster::Ports;

use crate::harness::{Running, Shell, Turn, eventually, scratch_dir};

fn setting(shell: &Shell, name: &str) -> String {
    shell.json("broker settings 0 --format json")[name]["value"].as_str().unwrap().to_owned()
}

#[test]
fn a_broker_runs_from_variables_alone_beside_those_of_clients_hooks_and_kubernetes() {
    let (_turn, ports, dir) = (Turn::wait(), Ports::claim().unwrap(), scratch_dir());
    let shell = Shell(format!("127.0.0.1:{}", ports.client(0)));
    let mut command = shell.command("serve -X num.partitions=3");
    command.env("MILLRACE_LISTENERS", format!("PLAINTEXT://{}", shell.0)).env("MILLRACE_LOG_DIRS", dir.path());
    command.envs([("MILLRACE_SHARDS", "1"), ("MILLRACE_NUM_PARTITIONS", "2"), ("MILLRACE_LOG", "warn")]);
    command.envs([("MILLRACE_VICTIM_ID", "0"), ("MILLRACE_PORT", "tcp://127.0.0.1:9092")]);
    let _serve = Running(command.spawn().unwrap());
    eventually("the broker", || shell.pipe("topic list", b""));
    assert_eq!([setting(&shell, "shards"), setting(&shell, "num.partitions")], ["1", "3"]);
    assert!(dir.path().join("millrace.meta").exists());
}

#[test]
fn an_empty_variable_of_a_flag_counts_as_not_set() {
    let (_turn, ports, dir) = (Turn::wait(), Ports::claim().unwrap(), scratch_dir());
    let shell = Shell(format!("127.0.0.1:{}", ports.client(0)));
    let names = ["LOG", "LOG_FORMAT", "CONFIG", "TLS_CA", "SASL_USER", "SASL_MECHANISM", "COMMAND_CONFIG"];
    let empty = names.map(|name| (format!("MILLRACE_{name}"), ""));
    let mut command = shell.command(&format!("serve -X shards=1 -X listeners=PLAINTEXT://{}", shell.0));
    let mut serve = Running(command.envs(empty.clone()).current_dir(&dir).spawn().unwrap());
    eventually("the broker", || shell.pipe("topic list", b""));
    let status = shell.command("quorum status").envs(empty).output().unwrap();
    assert!(status.stdout.ends_with(b"\n") && !String::from_utf8_lossy(&status.stdout).contains(":0"), "{status:?}");
    assert!(serve.stop().success() && serve.errors().contains(" INFO "));
}

#[test]
fn a_file_that_cannot_be_read_is_not_blamed_on_the_output() {
    let error = Shell("127.0.0.1:1".to_owned()).pipe("topic list --command-config nope", b"").unwrap_err();
    assert!(error.contains("cannot read nope") && !error.contains("standard output"), "{error}");
}

#[test]
fn a_misspelt_variable_stops_every_command_that_would_use_it_and_no_other() {
    let dir = scratch_dir();
    let run = |arguments| {
        let mut command = Shell("127.0.0.1:1".to_owned()).command(arguments);
        command.env("MILLRACE_NUM_PARTITION", "3").current_dir(&dir).output().unwrap()
    };
    for arguments in ["serve", "doctor", "cluster", "loadgen --local 1"] {
        let output = run(arguments);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains("mean MILLRACE_NUM_PARTITIONS?"), "{arguments}: {error}");
    }
    assert!(run("completions bash").status.success());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_local_clusters_brokers_take_the_variables_but_keep_their_identities() {
    let (_turn, ports, dir) = (Turn::wait(), Ports::claim().unwrap(), scratch_dir());
    let shell = Shell(format!("127.0.0.1:{}", ports.client(0)));
    let mut command = shell.command(&format!("cluster --brokers 2 --port {} -X group.max.size=7", ports.client(0)));
    command.envs([("MILLRACE_NUM_PARTITIONS", "2"), ("MILLRACE_GROUP_MAX_SIZE", "5"), ("MILLRACE_SHARDS", "1")]);
    command.envs([("MILLRACE_NODE_ID", "9"), ("MILLRACE_LOG_DIRS", "one"), ("MILLRACE_ADVERTISED_LISTENERS", "a:1")]);
    let mut cluster = Running(command.current_dir(&dir).spawn().unwrap());
    assert!(cluster.lines().next().is_some_and(|line| line.starts_with("ready")), "{}", cluster.errors());
    assert_eq!([setting(&shell, "num.partitions"), setting(&shell, "group.max.size")], ["2", "7"]);
    assert!(!dir.path().join("one").exists());
    assert!(!dir.path().join("data").exists(), "that is for `serve`, which refuses a directory with other files");
}

#[test]
fn bash_completes_commands_and_options_and_other_shells_get_a_script() {
    let shell = Shell(String::new());
    let complete = |words: &str| {
        let ask = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _millrace millrace "${COMP_WORDS[@]: -1}" "${COMP_WORDS[@]: -2:1}""#;
        let script =
            format!("{}\nCOMP_WORDS=({words}); {ask}; echo \"${{COMPREPLY[*]}}\"", shell.text("completions bash"));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, script).unwrap();
        String::from_utf8(Command::new("bash").arg(file.path()).output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("millrace top"), "topic\n");
    assert_eq!(complete("millrace topic add-partitions --br"), "--brokers\n");
    for name in ["zsh", "fish", "PowerShell"] {
        assert!(shell.text(&format!("completions {name}")).contains("exit-at-end"), "{name}");
    }
}
