# Made by `roundhouse generate alerts`. The scrape job must be named roundhouse.
groups:
  - name: roundhouse
    rules:
      - alert: RoundhouseDown
        expr: up{job="roundhouse"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus cannot reach the server."
          description: "{{ $labels.instance }} does not answer."
          runbook: docs/runbook.md#roundhousedown
      - alert: RoundhouseCoreStuck
        expr: sum by (instance, core) (roundhouse_core_unresponsive_seconds) > 3
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A core is stuck in one turn, and its spaces and connections wait."
          description: "Time that a core is stuck on {{ $labels.instance }}, core {{ $labels.core }}: {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#roundhousecorestuck
      - alert: RoundhouseMemoryNearlyFull
        expr: (sum by (instance) (roundhouse_memory_pinned_bytes) / sum by (instance) (roundhouse_memory_limit_bytes)) > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Spaces are near the memory limit, at which writes are refused."
          description: "Memory in use on {{ $labels.instance }}: {{ $value | humanizePercentage }}."
          runbook: docs/runbook.md#roundhousememorynearlyfull
      - alert: RoundhouseDiskNearlyFull
        expr: (sum by (instance) (roundhouse_disk_used_bytes) / sum by (instance) (roundhouse_disk_size_bytes)) > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The data folder's disk is nearly full. Once it is, writes are refused."
          description: "Disk in use on {{ $labels.instance }}: {{ $value | humanizePercentage }}."
          runbook: docs/runbook.md#roundhousedisknearlyfull
      - alert: RoundhouseWalFull
        expr: sum by (instance) (roundhouse_wal_full) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A write-ahead log cannot grow, so writes are about to be refused."
          description: "WALs out of room on {{ $labels.instance }}: {{ $value }}."
          runbook: docs/runbook.md#roundhousewalfull
      - alert: RoundhouseSlowSyncs
        expr: histogram_quantile(0.99, sum by (instance, core, le) (rate(roundhouse_wal_sync_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The disk is slow to sync, and every write waits for it."
          description: "WAL sync time, p99 on {{ $labels.instance }}, core {{ $labels.core }}: {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#roundhouseslowsyncs
      - alert: RoundhouseLogBacklog
        expr: sum by (instance, category) (roundhouse_log_backlog_bytes) > 268435456
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A category's store is far behind. At its limit senders are told to try later."
          description: "Log backlog on {{ $labels.instance }}, {{ $labels.category }}: {{ $value | humanize }}B."
          runbook: docs/runbook.md#roundhouselogbacklog
      - alert: RoundhouseLogDestinationDown
        expr: sum by (instance) (roundhouse_log_destinations_down) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A store cannot write to its folder or next hop, and its messages wait here."
          description: "Log destinations down on {{ $labels.instance }}: {{ $value }}."
          runbook: docs/runbook.md#roundhouselogdestinationdown
      - alert: RoundhouseLogsRefused
        expr: sum by (instance) (roundhouse_log_out_of_room) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Logs have used their share of the disk, so all senders are told to try later."
          description: "Logs out of room on {{ $labels.instance }}: {{ $value }}."
          runbook: docs/runbook.md#roundhouselogsrefused
      - alert: RoundhouseBucketErrors
        expr: (sum by (instance, volume) (rate(roundhouse_volume_bucket_errors_total[5m])) + sum by (instance, volume) (rate(roundhouse_volume_damaged_chunks_total[5m]))) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A volume's bucket keeps failing requests, or has damaged objects."
          description: "Bucket errors on {{ $labels.instance }}, {{ $labels.volume }}: {{ $value | humanize }}/s."
          runbook: docs/runbook.md#roundhousebucketerrors
      - alert: RoundhouseReplicaLag
        expr: sum by (instance, replica) (roundhouse_replication_lag_seconds) > 30
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A replica is far behind its leader, and cannot take over without losing writes."
          description: "Replica lag on {{ $labels.instance }}, {{ $labels.replica }}: {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#roundhousereplicalag
      - alert: RoundhouseReplicationStopped
        expr: sum by (instance) (roundhouse_replication_stopped) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A leader cannot commit, or a replica has no leader. `roundhouse status` says why."
          description: "Replication stopped on {{ $labels.instance }}: {{ $value }}."
          runbook: docs/runbook.md#roundhousereplicationstopped
      - alert: RoundhouseBackupOld
        expr: sum by (instance) (roundhouse_backup_age_seconds) > 93600
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "No backup has been taken for more than a day."
          description: "Time without a backup on {{ $labels.instance }}: {{ $value | humanizeDuration }}."
          runbook: docs/runbook.md#roundhousebackupold
