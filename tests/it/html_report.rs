//! The load generator's HTML page and SVG chart, from a real run and from saved results.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

fn loadgen(dir: &Path, args: &str) {
    let output = Command::new(BINARY).current_dir(dir).arg("loadgen").args(args.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_run_is_drawn_at_once_and_again_from_its_json_with_others_overlaid() {
    let (_turn, scratch) = (Turn::wait(), scratch_dir());
    let dir = scratch.path();
    let read = |name| fs::read_to_string(dir.join(name)).unwrap();
    let outputs = "--json a.json --html run.html --svg run.svg";
    loadgen(
        dir,
        &format!(
            "--local 1 --dir data -X shards=1 -X cpus=none --partitions 2 --rate 500 --duration 1s --name <mine> {outputs}"
        ),
    );
    assert!(read("run.html").contains("<h1>&#60;mine&#62;</h1>") && read("run.html").contains("Audit passed"));
    assert!(read("run.svg").starts_with("<svg xmlns") && read("run.svg").contains(r#"class="line s0" d="M"#));

    fs::copy(dir.join("a.json"), dir.join("b.json")).unwrap();
    loadgen(dir, "report a.json b.json --html report.html --svg report.svg");
    loadgen(dir, "compare --base a.json --new b.json --html compare.html --svg compare.svg");
    assert!(read("report.html").contains(r#"s0">a.json<"#) && read("report.html").contains(r#"s1">b.json<"#));
    assert!(read("compare.html").contains(r#"s1">b.json<"#) && read("compare.html").contains("<th>change</th>"));
    assert!(["report.svg", "compare.svg"].iter().all(|name| read(name).contains("<title>a.json</title>")));
}
