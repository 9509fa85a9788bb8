//! `millrace quota`: how fast a tenant may produce and fetch.

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use millrace_wire::access::{Direction, Quota, QuotaEntity};
use serde_json::{Value, json};

use super::client::{Brokers, Format, Output, write_json};
use super::table::{or_dash, write_table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    brokers: Brokers,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Limit the bytes a second that each broker takes from a tenant, or sends to it
    Set {
        #[command(flatten)]
        tenant: Tenant,

        /// A size such as 10MB
        #[arg(long, value_name = "BYTES", value_parser = parse_rate, required_unless_present = "fetch")]
        produce: Option<u64>,

        /// A size such as 10MB
        #[arg(long, value_name = "BYTES", value_parser = parse_rate)]
        fetch: Option<u64>,
    },
    /// Print every quota, in bytes a second
    List {
        #[arg(long, value_enum, default_value_t)]
        format: Format,
    },
    /// Lift a tenant's quotas
    Delete {
        #[command(flatten)]
        tenant: Tenant,

        /// Only the one on producing
        #[arg(long)]
        produce: bool,

        /// Only the one on fetching
        #[arg(long)]
        fetch: bool,
    },
}

#[derive(clap::Args)]
struct Tenant {
    /// A user's name, or a certificate's subject
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,

    /// Each user that has no quota of its own
    #[arg(long, conflicts_with = "user")]
    default_user: bool,

    /// Each client id that has no quota of its own. --client-id names one
    #[arg(long)]
    default_client_id: bool,
}

impl Tenant {
    fn entity(self, client_id: Option<String>) -> Result<QuotaEntity> {
        let Self { user, default_user, default_client_id } = self;
        ensure!(client_id.is_none() || !default_client_id, "give --client-id or --default-client-id, not both");
        let (user, client_id) =
            (user.or(default_user.then(String::new)), client_id.or(default_client_id.then(String::new)));
        ensure!(
            user.is_some() || client_id.is_some(),
            "give --user, --default-user, --client-id or --default-client-id"
        );
        Ok(QuotaEntity { user, client_id })
    }
}

fn parse_rate(text: &str) -> Result<u64, &'static str> {
    let bytes = millrace_wire::size::parse(text.strip_suffix("/s").unwrap_or(text));
    bytes.filter(|&bytes| bytes > 0).ok_or("give the bytes of one second, such as 500000, 10MB or 1.5GiB")
}

pub fn run(Args { brokers, action }: Args) -> Result<()> {
    brokers.administer(async |admin, output| match action {
        Action::Set { tenant, produce, fetch } => {
            let mut rates = vec![(Direction::PRODUCE, produce), (Direction::FETCH, fetch)];
            rates.retain(|(_, rate)| rate.is_some());
            Ok(admin.set_quotas(&tenant.entity(brokers.client_id.clone())?, &rates).await?)
        }
        Action::Delete { tenant, produce, fetch } => {
            let (entity, quotas) = (tenant.entity(brokers.client_id.clone())?, admin.quotas().await?);
            let is_meant = |it: &&Quota| {
                it.entity == entity && (produce == fetch || produce == (it.direction == Direction::PRODUCE))
            };
            let rates: Vec<_> = quotas.iter().filter(is_meant).map(|quota| (quota.direction, None)).collect();
            ensure!(!rates.is_empty(), "there is no such quota for {entity}: see `millrace quota list`");
            Ok(admin.set_quotas(&entity, &rates).await?)
        }
        Action::List { format } => write_quotas(output, &admin.quotas().await?, format),
    })
}

fn write_quotas(output: &mut Output, quotas: &[Quota], format: Format) -> Result<()> {
    let tenants = quotas.chunk_by(|one, other| one.entity == other.entity).map(|quotas| {
        let rate = |direction| quotas.iter().find(|it| it.direction == direction).map(|it| it.bytes_per_second);
        (&quotas[0].entity, rate(Direction::PRODUCE), rate(Direction::FETCH))
    });
    if format == Format::Json {
        let described = tenants.map(|(QuotaEntity { user, client_id }, produce, fetch)| {
            json!({ "user": user, "client_id": client_id, "produce": produce, "fetch": fetch })
        });
        return Ok(write_json(output, &Value::from_iter(described))?);
    }
    let name =
        |name: &Option<String>| or_dash(name.as_deref().map(|name| if name.is_empty() { "(default)" } else { name }));
    let rows =
        tenants.map(|(it, produce, fetch)| [name(&it.user), name(&it.client_id), or_dash(produce), or_dash(fetch)]);
    Ok(write_table(output, ["user", "client id", "produce", "fetch"], rows)?)
}
