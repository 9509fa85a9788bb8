//! `millrace acl`: who may do what.

use anyhow::{Result, bail, ensure};
use millrace_wire::access::*;

use super::client::{Brokers, Format, Output, write_json};
use super::table::write_table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add an ACL for each combination of the users, hosts, operations and resources, and print them
    Add(Selection),
    /// Remove the ACLs that `add` would add, and print them. What is left out matches anything, except --deny
    Remove(Selection),
    /// Print the ACLs that match, with the wildcards and prefixes that cover a named resource
    List(Selection),
}

#[derive(clap::Args)]
struct Selection {
    /// A user's name or a certificate's subject, or * for everybody
    #[arg(long = "user", value_name = "NAME")]
    users: Vec<String>,

    /// The same, as Kafka writes it
    #[arg(long = "principal", value_name = "User:NAME")]
    principals: Vec<String>,

    /// The client's address [default: any]
    #[arg(long = "host", value_name = "IP")]
    hosts: Vec<String>,

    /// Forbid, whatever other ACLs allow
    #[arg(long)]
    deny: bool,

    /// read, write, create, delete, alter, describe, describe-configs, alter-configs, idempotent-write or all
    #[arg(long = "operation", value_name = "NAME,...", value_delimiter = ',')]
    operations: Vec<Operation>,

    /// Write, describe and create on the topics, and write and describe on the transactional ids
    #[arg(long, conflicts_with_all = ["operations", "deny"])]
    producer: bool,

    /// Read and describe on the topics, and read on the groups
    #[arg(long, conflicts_with_all = ["operations", "deny"])]
    consumer: bool,

    /// A name, or * for all
    #[arg(long = "topic", value_name = "NAME")]
    topics: Vec<String>,

    /// A name, or * for all
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,

    /// A name, or * for all
    #[arg(long = "transactional-id", value_name = "NAME")]
    transactional_ids: Vec<String>,

    /// The cluster itself: its brokers, quorum, users, ACLs and quotas
    #[arg(long)]
    cluster: bool,

    /// The names stand for all that begin with them
    #[arg(long)]
    prefixed: bool,
}

/// A lone None if there are none.
fn each_or_any<T>(items: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
    let items: Vec<_> = items.into_iter().map(Some).collect();
    if items.is_empty() { vec![None] } else { items }
}

impl Selection {
    /// One for each combination, with "any" for what was not given.
    fn filters(&self) -> Result<Vec<AclFilter>> {
        let users = self.users.iter().map(|user| format!("{USER_PREFIX}{user}"));
        let principals = each_or_any(users.chain(self.principals.iter().cloned()));
        let permission = if self.deny { Permission::DENY } else { Permission::ALLOW };
        let mut filters = Vec::new();
        for resource in each_or_any(self.resources()) {
            let (resource_type, name) =
                (resource.map_or(ResourceType::ANY, |it| it.0), resource.map(|it| it.1.to_owned()));
            let pattern = match resource_type {
                ResourceType::CLUSTER => Pattern::LITERAL,
                _ if self.prefixed => Pattern::PREFIXED,
                ResourceType::ANY => Pattern::ANY,
                _ => Pattern::LITERAL,
            };
            let on_resource = AclFilter { resource_type, name, pattern, permission, ..AclFilter::ANY };
            for operation in self.operations_on(resource_type)? {
                for principal in &principals {
                    let filter =
                        |host| AclFilter { operation, principal: principal.clone(), host, ..on_resource.clone() };
                    filters.extend(each_or_any(self.hosts.clone()).into_iter().map(filter));
                }
            }
        }
        Ok(filters)
    }

    fn resources(&self) -> impl Iterator<Item = (ResourceType, &str)> {
        let named = [
            (ResourceType::TOPIC, &self.topics),
            (ResourceType::GROUP, &self.groups),
            (ResourceType::TRANSACTIONAL_ID, &self.transactional_ids),
        ];
        let named = named.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| (kind, name.as_str())));
        named.chain(self.cluster.then_some((ResourceType::CLUSTER, CLUSTER_NAME)))
    }

    fn operations_on(&self, kind: ResourceType) -> Result<Vec<Operation>> {
        use Operation as O;
        if !self.producer && !self.consumer {
            return Ok(if self.operations.is_empty() { vec![O::ANY] } else { self.operations.clone() });
        }
        let roles: [(bool, ResourceType, &[O]); 4] = [
            (self.producer, ResourceType::TOPIC, &[O::WRITE, O::DESCRIBE, O::CREATE]),
            (self.producer, ResourceType::TRANSACTIONAL_ID, &[O::WRITE, O::DESCRIBE]),
            (self.consumer, ResourceType::TOPIC, &[O::READ, O::DESCRIBE]),
            (self.consumer, ResourceType::GROUP, &[O::READ]),
        ];
        let operations: Vec<_> =
            roles.iter().filter(|role| role.0 && role.1 == kind).flat_map(|role| role.2).copied().collect();
        ensure!(
            !operations.is_empty(),
            "--producer takes --topic and --transactional-id, and --consumer --topic and --group"
        );
        Ok(operations)
    }
}

fn complete(filter: AclFilter) -> Result<Acl> {
    let AclFilter { resource_type, name, pattern, principal, host, operation, permission } = filter;
    let Some(principal) = principal else { bail!("say for whom, with --user") };
    let Some(name) = name else { bail!("say on what, with --topic, --group, --transactional-id or --cluster") };
    ensure!(operation != Operation::ANY, "say what, with --operation, --producer or --consumer");
    ensure!(
        pattern != Pattern::PREFIXED || name != WILDCARD,
        "{WILDCARD} is no wildcard in a prefix: for every {resource_type}, leave out --prefixed"
    );
    let known = resource_type.operations();
    if operation != Operation::ALL && !known.contains(&operation) {
        let known: Vec<_> = known.iter().map(Operation::to_string).collect();
        bail!("a {resource_type} has no operation {operation}: use {} or all", known.join(", "));
    }
    Ok(Acl {
        resource_type,
        name,
        pattern,
        principal,
        host: host.unwrap_or(WILDCARD.to_owned()),
        operation,
        permission,
    })
}

/// Everything that bears on the resource, be it leave or a denial.
fn widen(filter: AclFilter) -> AclFilter {
    let pattern = if filter.pattern == Pattern::LITERAL { Pattern::MATCH } else { filter.pattern };
    let permission = if filter.permission == Permission::ALLOW { Permission::ANY } else { filter.permission };
    AclFilter { pattern, permission, ..filter }
}

pub fn run(Args { brokers, format, action }: Args) -> Result<()> {
    match action {
        Action::Add(selection) => {
            let mut acls = selection.filters()?.into_iter().map(complete).collect::<Result<Vec<_>>>()?;
            acls.sort();
            acls.dedup();
            brokers.administer(async |admin, output| {
                admin.create_acls(&acls).await?;
                write_acls(output, acls, format)
            })
        }
        Action::Remove(selection) => {
            let filters = selection.filters()?;
            ensure!(filters.iter().all(|it| it.principal.is_some() || it.name.is_some()), "name a user or a resource");
            brokers.administer(async |admin, output| {
                let removed = admin.delete_acls(&filters).await?;
                ensure!(!removed.is_empty(), "no ACL matches: see `millrace acl list`, and mind --deny and --prefixed");
                write_acls(output, removed, format)
            })
        }
        Action::List(selection) => {
            let filters: Vec<_> = selection.filters()?.into_iter().map(widen).collect();
            brokers.administer(async |admin, output| {
                let mut acls = admin.acls(AclFilter::ANY).await?;
                acls.retain(|acl| filters.iter().any(|filter| filter.matches(acl)));
                write_acls(output, acls, format)
            })
        }
    }
}

fn write_acls(output: &mut Output, acls: Vec<Acl>, format: Format) -> Result<()> {
    if format == Format::Json {
        return Ok(write_json(output, &serde_json::to_value(acls)?)?);
    }
    let row = |Acl { resource_type, name, pattern, principal, host, operation, permission }| {
        [
            resource_type.to_string(),
            name,
            pattern.to_string(),
            principal,
            host,
            operation.to_string(),
            permission.to_string(),
        ]
    };
    let headings = ["resource", "name", "pattern", "principal", "host", "operation", "permission"];
    Ok(write_table(output, headings, acls.into_iter().map(row))?)
}
