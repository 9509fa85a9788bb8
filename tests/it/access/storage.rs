//! Users, ACLs and quotas in the quorum: how they reach each broker, and what is never shown of them.

use std::os::unix::fs::PermissionsExt;

use millrace_wire::access::*;
use millrace_wire::client::*;
use millrace_wire::scram::{Credential, Mechanism};
use millrace_wire::{BrokerId, ErrorCode, Revision};

use super::{BROKER, allow, change, change_acls, guarded, native_guest};
use crate::harness::{Cluster, Shell, scratch_dir, wait_for};

fn guest_sees(cluster: &Cluster, broker: BrokerId) -> anyhow::Result<Vec<String>> {
    let request = MetadataRequest { all_topics: true, ..Default::default() };
    Ok(native_guest(cluster, broker).call::<MetadataResponse>(request)?.topics.into_iter().map(|it| it.name).collect())
}

#[test]
fn acls_reach_a_broker_that_was_down_and_none_serves_before_it_has_them() {
    let mut cluster = guarded(3, &[]);
    let [first, second] = ["first", "second"]
        .map(|name| allow(Operation::DESCRIBE, ResourceType::TOPIC, &cluster.create(name, 1, 3, &[]).name));
    change_acls(&cluster, &[], std::slice::from_ref(&first));
    cluster.kill(cluster.controller());
    change_acls(&cluster, &[first], &[second]);
    cluster.start_all();
    for broker in cluster.ids() {
        wait_for("the new ACLs", || guest_sees(&cluster, broker), |seen| seen == &["second"]);
    }

    // Alone it has no controller. With no ACL in its memory, its settings would let everybody in.
    cluster.kill_all();
    cluster.launch(BROKER, &[]);
    let mut guest = native_guest(&cluster, BROKER);
    guest.send(QuorumStatusRequest::default(), &[]).unwrap();
    assert!(guest.receive_any().is_err());
    cluster.start_all();
    let refused = native_guest(&cluster, BROKER).call::<QuorumStatusResponse>(QuorumStatusRequest::default());
    assert_eq!(
        refused.unwrap_err().downcast::<millrace_wire::Refusal>().unwrap().code,
        ErrorCode::CLUSTER_AUTHORIZATION_FAILED
    );
    assert_eq!(guest_sees(&cluster, BROKER).unwrap(), ["second"]);
}

#[test]
fn no_read_watch_export_or_log_shows_a_credential() {
    let mut cluster = guarded(1, &[]);
    let before = cluster.quorum_status().unwrap().revision;
    let credential = UserCredential::new("ann", &Credential::new(Mechanism::Sha512, "password", 4096));
    let server_key = credential.verifier.0.rsplit(':').next().unwrap().to_owned();
    change(&cluster, AccessChange::setting([AccessEntry::Credential(credential)]));

    let read = |path: &str| {
        cluster.call::<QuorumReadResponse>(QuorumReadRequest { path: path.into(), timeout_ms: 20_000 }).unwrap()
    };
    let names = read("/access/secrets").children;
    assert_eq!(names.len(), 2, "a credential and the decoy key");
    for path in names.iter().flat_map(|name| [format!("/access/secrets/{name}"), format!("/access/secrets/{name}//")]) {
        assert_eq!(read(&path).value.unwrap(), r#"{"hidden":true}"#);
    }
    for after_revision in [Revision(0), before] {
        let watch = QuorumWatchRequest { path: "/".into(), after_revision, max_wait_ms: 20_000 };
        let seen = format!("{:?}", cluster.call::<QuorumWatchResponse>(watch).unwrap());
        assert!(seen.contains(&names[0]) && !seen.contains(&server_key), "{seen}");
    }
    let export: QuorumExportResponse = cluster.call(QuorumExportRequest { timeout_ms: 20_000 }).unwrap();
    let export = String::from_utf8_lossy(&export.contents);
    assert!(export.contains("/access/acls/") && !export.contains("/access/secrets") && !export.contains(&server_key));
    cluster.wait_for_log_line(BROKER, "set the SCRAM-SHA-512 credential of the user");
    assert!(!cluster.broker(BROKER).log_tail().contains(&server_key));
}

#[test]
fn the_initial_user_is_created_once_and_a_new_name_lets_an_operator_back_in() {
    let dir = scratch_dir();
    let file = dir.path().join("password");
    std::fs::write(&file, "\u{feff}first password\r\n").unwrap();
    let file = format!("initial.user.password.file={}", file.display());
    let mut cluster = Cluster::prepare(
        1,
        &[
            "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT",
            "super.users=User:admin;User:rescue",
            "authorizer.class.name=standard",
            &file,
        ],
    );
    let shell = Shell(cluster.bootstrap());
    let run = |user: &str, password: &str, arguments: &str, input: &[u8]| {
        let file = dir.path().join("login");
        std::fs::write(&file, password).unwrap();
        shell.pipe(&format!("{arguments} --sasl-user {user} --sasl-password-file {}", file.display()), input)
    };
    let logs_in = |user: &str, password: &str| {
        let is_answered = |result: &Result<_, String>| {
            result.as_ref().err().is_none_or(|it| it.contains("SASL_AUTHENTICATION_FAILED"))
        };
        wait_for("an answer", || Ok(run(user, password, "user list", b"")), is_answered).is_ok()
    };
    let mut restart = |user: &str| {
        if cluster.broker(BROKER).pid().is_some() {
            cluster.stop(BROKER);
        }
        cluster.launch(BROKER, &[&format!("initial.user={user}")]);
    };

    restart("admin");
    assert!(logs_in("admin", "first password"));
    run("admin", "first password", "user set admin", b"second password\n").unwrap();
    restart("admin");
    assert!(logs_in("admin", "second password") && !logs_in("admin", "first password"));

    // A user who is not a super user has only what the ACLs give.
    run("admin", "second password", "user set ann", b"hers").unwrap();
    assert!(run("ann", "hers", "produce orders", b"1\n").unwrap_err().contains("TOPIC_AUTHORIZATION_FAILED"));
    run("admin", "second password", "acl add --user ann --producer --topic orders", b"").unwrap();
    run("ann", "hers", "produce orders", b"1\n").unwrap();

    restart("rescue");
    assert!(logs_in("rescue", "first password"));
    run("rescue", "first password", "user delete admin", b"").unwrap();
    restart("admin");
    assert!(
        logs_in("rescue", "first password")
            && !logs_in("admin", "first password")
            && !logs_in("admin", "second password")
    );
}

#[test]
fn only_its_owner_can_open_the_directory_that_holds_credentials() {
    let mut cluster = Cluster::start(1, &[]);
    let quorum = cluster.broker(BROKER).data_dir().join("quorum");
    assert_eq!(quorum.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}
