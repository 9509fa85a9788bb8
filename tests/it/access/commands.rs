//! `millrace user`, `acl` and `quota`.

use serde_json::json;

use super::guarded;
use crate::harness::Shell;

#[test]
fn users_acls_and_quotas_are_set_listed_and_deleted() {
    let cluster = guarded(1, &[]);
    let shell = Shell(cluster.bootstrap());

    shell.pipe("user set a/\"n,n", b"one\n").unwrap();
    assert_eq!(shell.json("user list --format json").as_array().unwrap().len(), 2);
    shell.pipe("user set a/\"n,n --mechanism scram-sha-512 --iterations 5000", b"two\r\n").unwrap();
    assert_eq!(
        shell.json("user list --format json"),
        json!([{ "user": "a/\"n,n", "mechanism": "SCRAM-SHA-512", "iterations": 5000 }])
    );
    shell.assert_fails("user set bob", b"\n", "must be a password");
    shell.assert_fails("user set bob --iterations 1", b"x", "4096 to 16384 iterations");
    shell.text("user delete a/\"n,n");
    shell.assert_fails("user delete a/\"n,n", b"", "there is no user");

    shell.text("acl add --user ann --consumer --topic team- --group team- --prefixed");
    let denial = json!([{
        "resource_type": "topic", "name": "team-pay", "pattern": "literal", "principal": "User:ann", "host": "10.0.0.1",
        "operation": "describe-configs", "permission": "deny",
    }]);
    let arguments =
        "--principal User:ann --deny --host 10.0.0.1 --operation DescribeConfigs --topic team-pay --format json";
    assert_eq!(shell.json(&format!("acl add {arguments}")), denial);
    assert_eq!(shell.text("acl list --user ann --topic team-pay").lines().count(), 1 + 3);
    assert_eq!(shell.json("acl remove --user ann --format json").as_array().unwrap().len(), 3);
    assert_eq!(shell.json("acl list --user ann --format json"), denial);
    shell.assert_fails("acl remove --user ann", b"", "no ACL matches");
    assert_eq!(shell.json(&format!("acl remove {arguments}")), denial);
    shell.assert_fails("acl remove", b"", "name a user or a resource");
    shell.assert_fails("acl add --user ann --operation write --group g", b"", "a group has no operation write");
    shell.assert_fails("acl add --user ann --operation read --topic t --host example.com", b"", "an IP address");
    shell.assert_fails("acl add --user ann --deny --operation all --topic * --prefixed", b"", "leave out --prefixed");
    assert_eq!(shell.json("acl add --user ann --cluster --operation delete --format json")[0]["operation"], "delete");

    shell.text("quota set --user ann --produce 1MB --fetch 2MiB/s");
    shell.text("quota set --default-user --client-id app --fetch 500");
    shell.text("quota delete --user ann --produce");
    let left = json!([
        { "user": "", "client_id": "app", "produce": null, "fetch": 500 },
        { "user": "ann", "client_id": null, "produce": null, "fetch": 2 << 20 },
    ]);
    assert_eq!(shell.json("quota list --format json"), left);
    assert!(shell.text("quota list").contains("(default)  app"));
    shell.assert_fails("quota delete --user ann --produce", b"", "no such quota");
    shell.assert_fails("quota set --user ann --produce 0", b"", "bytes of one second");
}
