# Alerts for Prometheus. A cluster is a job. ../metrics.md describes the metrics.
groups:
  - name: millrace-cluster
    rules:
      - alert: MillraceBrokerDown
        expr: up{job=~"millrace.*"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: "Start the broker, or look at its machine. Its partitions have fewer replicas until then."

      - alert: MillraceBrokerNotReady
        expr: millrace_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs, but is not ready"
          description: "Its /readyz says why."

      - alert: MillraceNoController
        expr: sum by (job) (millrace_controller_active) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no controller"
          description: "No failed leader is replaced. Bring back a majority of the voters."

      - alert: MillraceQuorumWithoutLeader
        expr: max by (job) (millrace_quorum_has_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The quorum of {{ $labels.job }} has no leader"
          description: "Bring back a majority of the voters, or the links between them."

      - alert: MillraceVoterDown
        expr: max by (job) ((millrace_quorum_voters - millrace_quorum_live_voters) and millrace_ready == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the voters of {{ $labels.job }} are down"
          description: "Another failure may stop the quorum. Bring them back, or replace them."

      - alert: MillraceOfflinePartitions
        expr: sum by (job) (millrace_offline_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have no leader"
          description: "`millrace cluster health` names them. Bring back a replica of each."

      - alert: MillraceUnderMinIsr
        expr: sum by (job) (millrace_under_min_isr_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} refuse acks=all"
          description: "They have fewer replicas in sync than min.insync.replicas. Bring the others back."

      - alert: MillraceUnderReplicated
        expr: sum by (job) (millrace_under_replicated_partitions) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have a replica out of sync"
          description: "Look for a broker that is down, slow or full."

      - alert: MillraceFailover
        expr: sum by (job) (increase(millrace_leader_elections_total{cause="failure"}[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Leaders of {{ $labels.job }} have failed over"
          description: "The controller's log has a line for each, with its cause."

      - alert: MillraceUncleanElection
        expr: max by (job) (increase(millrace_cluster_unclean_elections_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} may have lost acknowledged records"
          description: "A replica that was out of sync has become a leader. The controller's log names the partition."

      - alert: MillraceGroupFallingBehind
        expr: max by (job, group, topic) (millrace_group_lag_records > 10000 and deriv(millrace_group_lag_records[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The group {{ $labels.group }} is {{ $value }} records behind {{ $labels.topic }}, and losing ground"
          description: "`millrace group describe` shows its members and partitions."

      - alert: MillraceTransactionStuck
        expr: millrace_oldest_transaction_seconds > 1200
        labels: {severity: warning}
        annotations:
          summary: "A transaction on {{ $labels.instance }} has been unfinished for {{ $value | humanizeDuration }}"
          description: "It holds up read_committed consumers. `millrace txn list` shows it."

      - alert: MillraceTransactionHanging
        expr: millrace_idlest_transaction_seconds > 1200
        labels: {severity: warning}
        annotations:
          summary: "A partition on {{ $labels.instance }} has an open transaction, idle for {{ $value | humanizeDuration }}"
          description: "It holds up read_committed consumers, and may have no coordinator. See transactions.md."

      - alert: MillraceLoginsFailing
        expr: sum by (job) (increase(millrace_failed_logins_total[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Logins to {{ $labels.job }} keep failing"
          description: "The brokers' logs have the addresses."

  - name: millrace-brokers
    rules:
      - alert: MillraceDiskFull
        expr: millrace_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses records for lack of space"
          description: "Free some space, shorten a retention, or move partitions away."

      - alert: MillraceDiskFilling
        expr: millrace_disk_free_bytes / millrace_disk_size_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk left"
          description: "Add space, shorten a retention, or move partitions away."

      - alert: MillraceSlowSyncs
        expr: histogram_quantile(0.99, rate(millrace_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs of the {{ $labels.log }} log take {{ $value | humanizeDuration }} on {{ $labels.instance }}"
          description: "The disk is overloaded or failing."

      - alert: MillraceShardStalled
        expr: millrace_shard_responsive == 0 or millrace_shard_oldest_write_seconds > 5
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }}, or its disk, has stalled"
          description: "The broker leaves its partitions to the others. Look at its disk and its cores."

      - alert: MillraceShardSaturated
        expr: rate(millrace_shard_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is {{ $value | humanizePercentage }} busy"
          description: "Add shards or brokers, or spread the load over more partitions."

      - alert: MillraceDamagedReplicas
        expr: millrace_damaged_replicas > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} are damaged"
          description: "They are repaired once another replica is in sync. The broker's log names them."

      - alert: MillraceLogLinesDropped
        expr: increase(millrace_logging_dropped_lines_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has dropped log lines"
          description: "Whatever reads its standard error is slow or gone."
