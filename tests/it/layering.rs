//! The rules on which module may name which.

use std::fs;
use std::path::Path;

use crate::harness::files_under;

/// From the top down.
const LAYERS: [&str; 12] = [
    "cli",
    "api",
    "broker",
    "txn",
    "group",
    "coordination",
    "controller",
    "replication",
    "quorum",
    "log",
    "runtime",
    "config",
];

/// The lines of a layer's code that hold `word`, with their files.
fn uses(layer: &str, word: &str) -> Vec<String> {
    let files = files_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer));
    assert!(!files.is_empty(), "there is no src/{layer}");
    let mut found = Vec::new();
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        found.extend(code.filter(|line| line.contains(word)).map(|line| format!("{}: {line}", file.display())));
    }
    found
}

#[test]
fn imports_point_down() {
    for (position, layer) in LAYERS.iter().enumerate() {
        let grouped = uses(layer, "crate::{");
        for above in &LAYERS[..position] {
            let mut found = uses(layer, &format!("crate::{above}"));
            let names_it = |line: &&String| line.split(['{', ' ', ',', '}', ':']).any(|word| word == *above);
            found.extend(grouped.iter().filter(names_it).cloned());
            assert_eq!(found, [""; 0]);
        }
    }
}

#[test]
fn only_the_runtime_names_the_system_and_only_the_commands_name_the_client() {
    let owners = [
        ("runtime", ["glommio::", "io_uring::", "libc::", "rustix::", "unsafe {"].as_slice()),
        ("cli", &["millrace_client", "millrace_loadgen", "tokio::"]),
    ];
    for (owner, words) in owners {
        for layer in LAYERS.into_iter().filter(|&layer| layer != owner) {
            words.iter().for_each(|word| assert_eq!(uses(layer, word), [""; 0]));
        }
    }
}

/// A handler that held a shard could get past the ACLs.
#[test]
fn only_the_code_of_connections_and_logins_holds_a_shard() {
    let holders = ["mod.rs", "connection.rs", "stalls.rs", "login.rs", "sasl.rs"];
    let mut found = uses("api", "Shard");
    found.retain(|line| !holders.iter().any(|file| line.contains(&format!("/{file}: "))));
    assert_eq!(found, [""; 0]);
}
