# For `promtool test rules`: the alerts that test_monitoring.py does not provoke in real brokers. A series has a value
# for each minute. Each case looks just before its alert is due, and then when it is.
rule_files: [../../docs/monitoring/alerts.yml]
tests:
  - name: UncleanElection
    interval: 1m
    input_series:
      - {series: 'millrace_cluster_unclean_elections_total{job="bad"}', values: 0 0 1}
      - {series: 'millrace_cluster_unclean_elections_total{job="good"}', values: 3 3 3}
    promql_expr_test:
      - expr: &firing count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="MillraceUncleanElection", job="bad"}', value: 1}

  - name: GroupFallingBehind
    interval: 1m
    input_series:
      - {series: 'millrace_group_lag_records{job="bad"}', values: 20000+10x20}
      - {series: 'millrace_group_lag_records{job="good"}', values: 20000-10x20}
      - {series: 'millrace_group_lag_records{job="small"}', values: 0+10x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="MillraceGroupFallingBehind", job="bad"}', value: 1}

  - name: TransactionStuck
    interval: 1m
    input_series:
      - {series: 'millrace_oldest_transaction_seconds{instance="bad"}', values: 0+60x21}
      - {series: 'millrace_oldest_transaction_seconds{instance="good"}', values: 900x21}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="MillraceTransactionStuck", instance="bad"}', value: 1}

  - name: TransactionHanging
    interval: 1m
    input_series:
      - {series: 'millrace_idlest_transaction_seconds{instance="bad"}', values: 0+60x21}
      - {series: 'millrace_idlest_transaction_seconds{instance="good"}', values: 900x21}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="MillraceTransactionHanging", instance="bad"}', value: 1}

  - name: LoginsFailing
    interval: 1m
    input_series:
      - {series: 'millrace_failed_logins_total{job="bad"}', values: 0+10x20}
      - {series: 'millrace_failed_logins_total{job="good"}', values: 0+0.5x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="MillraceLoginsFailing", job="bad"}', value: 1}

  - name: SlowSyncs
    interval: 1m
    input_series:
      - {series: 'millrace_sync_duration_seconds_bucket{instance="bad", le="0.25"}', values: 0+90x15}
      - {series: 'millrace_sync_duration_seconds_bucket{instance="bad", le="1"}', values: 0+100x15}
      - {series: 'millrace_sync_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x15}
      - {series: 'millrace_sync_duration_seconds_bucket{instance="good", le="0.25"}', values: 0+999x15}
      - {series: 'millrace_sync_duration_seconds_bucket{instance="good", le="1"}', values: 0+1000x15}
      - {series: 'millrace_sync_duration_seconds_bucket{instance="good", le="+Inf"}', values: 0+1000x15}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="MillraceSlowSyncs", instance="bad"}', value: 1}

  - name: ShardStalled
    interval: 1m
    input_series:
      - {series: 'millrace_shard_responsive{instance="bad"}', values: 1 0 0}
      - {series: 'millrace_shard_responsive{instance="good"}', values: 1 0 1}
      - {series: 'millrace_shard_oldest_write_seconds{instance="slow"}', values: 0 6 66}
      - {series: 'millrace_shard_oldest_write_seconds{instance="good"}', values: 1 1 1}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="MillraceShardStalled", instance="bad"}', value: 1}
          - {labels: '{alertname="MillraceShardStalled", instance="slow"}', value: 1}

  - name: ShardSaturated
    interval: 1m
    input_series:
      - {series: 'millrace_shard_busy_seconds_total{instance="bad"}', values: 0+59x25}
      - {series: 'millrace_shard_busy_seconds_total{instance="good"}', values: 0+48x25}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MillraceShardSaturated", instance="bad"}', value: 1}

  - name: DamagedReplicas
    interval: 1m
    input_series:
      - {series: 'millrace_damaged_replicas{instance="bad"}', values: 1x5}
      - {series: 'millrace_damaged_replicas{instance="good"}', values: 1 1 1 0 0 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="MillraceDamagedReplicas", instance="bad"}', value: 1}

  - name: LogLinesDropped
    interval: 1m
    input_series:
      - {series: 'millrace_logging_dropped_lines_total{instance="bad"}', values: 0 0 9}
      - {series: 'millrace_logging_dropped_lines_total{instance="good"}', values: 4 4 4}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="MillraceLogLinesDropped", instance="bad"}', value: 1}
