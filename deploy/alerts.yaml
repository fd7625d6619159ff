# Example Prometheus alerts. The thresholds are starting points; docs/telemetry.md lists the metrics.
# Every cell reports the same mesh-wide gauges, hence `max by (job)`: give each mesh a job of its own.
groups:
  - name: cellmesh
    rules:
      - alert: CellmeshCellDown
        expr: up{job=~".*cellmesh.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its peers have taken its runs, if they may."
      - alert: CellmeshStoreUnreachable
        expr: cellmesh_store_up == 0 or cellmesh_lease_held == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the store, and drives no runs."
      - alert: CellmeshStoreFilling
        expr: max by (job) (cellmesh_store_used_bytes / cellmesh_store_quota_bytes) > 0.55
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: etcd is over half full, and starts are refused from 65%. Shorten retention, or raise its quota.
      - alert: CellmeshStoreNearQuota
        expr: max by (job) (cellmesh_store_used_bytes / cellmesh_store_quota_bytes) > 0.65
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: etcd is near its quota, where starts are refused and runs that grow are held. `cellmesh doctor` says what to do.
      - alert: CellmeshLeaseLost
        expr: increase(cellmesh_lease_losses_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its lease. Check the store's latency, or raise lease_ttl."
      - alert: CellmeshCommitsSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(cellmesh_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in a hundred takes over half a second. Check the store's disk.
      - alert: CellmeshStepsStranded
        expr: sum by (job) (cellmesh_steps_stranded) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} steps fit no live cell. `cellmesh show RUN` says which rung excludes them."
      - alert: CellmeshSlotsFull
        expr: sum by (job) (cellmesh_slots_busy) / sum by (job) (cellmesh_slots) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nine slots in ten are busy. Add cells, or raise their slots.
      - alert: CellmeshRunsHeld
        expr: max by (job) (cellmesh_runs_held) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} runs need an operator: `cellmesh runs --status held`."
      - alert: CellmeshRunsFailing
        expr: |
          sum by (job, tenant, workflow) (rate(cellmesh_runs_ended_total{status="failed"}[15m]))
            / sum by (job, tenant, workflow) (rate(cellmesh_runs_ended_total[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the runs of {{ $labels.workflow }} fail."
      - alert: CellmeshArchiveBehind
        expr: max by (job) (cellmesh_archive_backlog) > 5000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sealed runs pile up in the store. Check the blob store before the store's quota is reached.
      - alert: CellmeshLedgerBehind
        expr: max by (job) (cellmesh_ledger_backlog) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Runs are not being anchored. Check that a serving cell has the ledger's key.
      - alert: CellmeshScheduleLate
        expr: max by (job) (cellmesh_schedule_delay_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A schedule is overdue. The cells' logs say why.
      - alert: CellmeshCertificateExpiring
        expr: cellmesh_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stops within 14 days, unless `cellmesh enroll` renews its certificate."
