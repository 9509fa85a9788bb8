//! Kafka's broker settings that the table does not have, and what becomes of each.

pub(super) struct Family {
    /// Apart by white space. `*` at the end of one stands for any ending.
    pub names: &'static str,
    pub treatment: Treatment,
    /// Why it is ignored, or what to do in place of it.
    pub advice: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Treatment {
    /// With a warning.
    Ignored,
    /// Unless its value is empty or one of these, which ask for nothing.
    Refused { unless: &'static [&'static str] },
}

impl Family {
    pub fn of(name: &str) -> Option<&'static Self> {
        let matches = |known: &str| known.strip_suffix('*').map_or(known == name, |start| name.starts_with(start));
        FAMILIES.iter().find(|family| family.names.split_whitespace().any(matches))
    }

    pub fn refuses(&self, value: &str) -> bool {
        let is_value = |harmless: &&str| harmless.eq_ignore_ascii_case(value);
        matches!(self.treatment, Treatment::Refused { unless } if !value.is_empty() && !unless.iter().any(is_value))
    }
}

pub(super) fn whole_names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().flat_map(|family| family.names.split_whitespace()).filter(|name| !name.ends_with('*'))
}

const fn ignored(advice: &'static str, names: &'static str) -> Family {
    Family { names, treatment: Treatment::Ignored, advice }
}

const fn refused(advice: &'static str, unless: &'static [&'static str], names: &'static str) -> Family {
    Family { names, treatment: Treatment::Refused { unless }, advice }
}

/// The first that has a name decides.
pub(super) const FAMILIES: &[Family] = &[
    refused("the brokers hold the quorum themselves, so list them in controller.quorum.voters", &[], "zookeeper.*"),
    refused(
        "remove it, and use broker.session.timeout.ms to choose how soon a failure is noticed",
        &[],
        "controller.quorum.append.linger.ms controller.quorum.election.* controller.quorum.fetch.*
         controller.quorum.request.timeout.ms controller.quorum.retry.backoff.ms",
    ),
    refused("add voters with the command millrace quorum", &["false"], "controller.quorum.auto.join.enable"),
    refused("give each broker its own broker.id", &["false"], "broker.id.generation.enable"),
    refused(
        "put certificates and unencrypted keys in PEM files, and name those in ssl.keystore.location and \
         ssl.truststore.location",
        &[],
        "ssl.key.password ssl.keystore.password ssl.truststore.password ssl.keystore.key
         ssl.keystore.certificate.chain ssl.truststore.certificates",
    ),
    refused(
        "a certificate's user is always its whole subject, so write that in ACLs",
        &["DEFAULT"],
        "ssl.principal.mapping.rules principal.builder.class",
    ),
    refused(
        "TLS uses only modern cipher suites, which are not adjustable, so remove it",
        &[],
        "ssl.cipher.suites ssl.engine.factory.class ssl.provider security.providers",
    ),
    refused(
        "users come from the command millrace user, and a listener can have only the ssl. and sasl. settings of its own",
        &[],
        "sasl.jaas.config sasl.kerberos.* sasl.oauthbearer.* sasl.login.* sasl.client.* sasl.server.callback.*
         listener.name.* delegation.token.* password.encoder.*",
    ),
    refused(
        "secure the brokers' own connections with cluster.secret.file and peer.security.protocol",
        &["PLAINTEXT"],
        "security.inter.broker.protocol sasl.mechanism.inter.broker.protocol sasl.mechanism.controller.protocol",
    ),
    ignored(
        "this concerns Java's TLS",
        "ssl.protocol ssl.keymanager.algorithm ssl.trustmanager.algorithm ssl.secure.random.implementation
         ssl.endpoint.identification.algorithm ssl.allow.*",
    ),
    refused(
        "no Java class can be run, so remove it, and limit who may create and alter with ACLs",
        &[],
        "create.topic.policy.class.name alter.config.policy.class.name",
    ),
    refused("write the values out, or pass them with -X", &[], "config.providers*"),
    refused("use listeners and advertised.listeners", &[], "port host.name advertised.port advertised.host.name"),
    refused(
        "use log.message.timestamp.before.max.ms and log.message.timestamp.after.max.ms",
        &["9223372036854775807"],
        "log.message.timestamp.difference.max.ms",
    ),
    refused("drain a broker with the command millrace broker decommission", &[], "cordoned.log.dirs"),
    refused(
        "there is no tiered storage, so remove it, and choose a retention that fits the disks",
        &["false"],
        "remote.log.storage.system.enable",
    ),
    ignored(
        "each shard does all its own work, and the setting shards gives their number",
        "num.io.threads num.network.threads background.threads num.recovery.threads.per.data.dir num.replica.fetchers
         num.replica.alter.log.dirs.threads log.cleaner.threads group.coordinator.*",
    ),
    ignored(
        "the kernel sizes socket buffers, and the setting memory bounds the requests that wait",
        "socket.send.buffer.bytes socket.receive.buffer.bytes socket.listen.backlog.size queued.max.requests
         queued.max.request.bytes replica.socket.receive.buffer.bytes",
    ),
    ignored(
        "the only quotas are those of the command millrace quota, and only max.connections limits connections",
        "max.connections.per.ip max.connections.per.ip.overrides max.connection.creation.rate
         connections.max.idle.ms client.quota.callback.class quota.* controller.quota.* replication.quota.*
         alter.log.dirs.replication.quota.*",
    ),
    ignored(
        "the setting durability says when records are synced",
        "log.flush.interval.messages log.flush.interval.ms log.flush.scheduler.interval.ms
         log.flush.offset.checkpoint.interval.ms log.flush.start.offset.checkpoint.interval.ms
         replica.high.watermark.checkpoint.interval.ms",
    ),
    ignored(
        "batches are stored as their producers sent them",
        "compression.type compression.gzip.level compression.lz4.level compression.zstd.level
         offsets.topic.compression.codec log.message.format.version log.message.downconversion.enable",
    ),
    ignored(
        "brokers reach each other at their peer addresses, with a protocol of their own",
        "inter.broker.listener.name inter.broker.protocol.version control.plane.listener.name early.start.listeners
         broker.heartbeat.interval.ms initial.broker.registration.timeout.ms controller.socket.timeout.ms
         request.timeout.ms socket.connection.setup.* replica.fetch.* replica.socket.timeout.ms",
    ),
    ignored(
        "this is not adjustable",
        "log.index.size.max.bytes log.preallocate log.roll.jitter.ms log.roll.jitter.hours log.segment.delete.delay.ms
         log.initial.task.delay.ms log.dir.failure.timeout.ms log.cleaner.io.buffer.size
         log.cleaner.io.buffer.load.factor fetch.max.bytes max.decompressed.message.bytes
         max.incremental.fetch.session.cache.slots max.request.partition.size.limit producer.id.expiration.ms
         producer.id.expiration.check.interval.ms offsets.load.buffer.size offsets.commit.required.acks
         controlled.shutdown.max.retries controlled.shutdown.retry.backoff.ms leader.imbalance.per.broker.percentage
         unclean.leader.election.interval.ms reserved.broker.max.id server.max.startup.time.ms
         fetch.purgatory.* producer.purgatory.* delete.records.purgatory.* metadata.log.max.* metadata.log.segment.*
         metadata.max.* internal.metadata.* unstable.*",
    ),
    ignored(
        "transactions time out without a scan, wait without a back-off, are always verified, and have one phase",
        "transaction.abort.timed.out.transaction.cleanup.interval.ms transaction.state.log.load.buffer.size
         transaction.partition.verification.enable transaction.two.phase.commit.enable add.partitions.to.txn.*",
    ),
    ignored(
        "only the classic group protocol is served",
        "group.consumer.* group.share.* group.streams.* share.* errors.deadletterqueue.*",
    ),
    ignored(
        "there is no tiered storage",
        "remote.* log.local.retention.ms log.local.retention.bytes log.remote.* follower.fetch.last.tiered.offset.enable",
    ),
    ignored("consumers always fetch from the leader", "replica.selector.class"),
    ignored(
        "Kafka's metrics reporters are not run, and metrics.listener serves Prometheus",
        "metric.reporters metrics.num.samples metrics.sample.window.ms metrics.recording.level metrics.jmx.*
         metrics.context.* kafka.metrics.* auto.include.jmx.reporter telemetry.max.bytes controller.performance.*",
    ),
];
