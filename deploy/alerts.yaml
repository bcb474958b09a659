# Alert rules for jobs that export through collector-config.yaml. docs/alerts.md explains each one.
#
# Two facts shape them. The Collector repeats a process's last values for 5 minutes after it stops, so a live
# process is one whose gauge still changes. And a counter is born at 1 or more, which increase() does not see, so
# the rules compare with an offset and count a new series as a rise.
groups:
  - name: otel_torch
    rules:
      - alert: TorchJobStalled
        expr: |
          max by (job, pytorch_job_id) (
            pytorch_progress_age_seconds > 5 * 60 and changes(pytorch_progress_age_seconds[3m]) > 0
          )
          unless on (job, pytorch_job_id) (
            pytorch_lease_remaining_seconds > 0 and changes(pytorch_lease_remaining_seconds[3m]) > 0
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has made no progress for {{ $value | humanizeDuration }}"
          advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.

      - alert: TorchStallVerdict
        expr: |
          sum by (job, pytorch_job_id, pytorch_stall_kind) (
            pytorch_stalls_total{pytorch_stall_kind!="compiling"}
            - (pytorch_stalls_total offset 10m or pytorch_stalls_total * 0)
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "The watchdog of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) reported {{ $labels.pytorch_stall_kind }}"
          advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.

      - alert: TorchRankSilent
        expr: |
          (
            count by (job, pytorch_job_id, pytorch_rank) (last_over_time(pytorch_progress_age_seconds{pytorch_rank!=""}[30m]))
            unless count by (job, pytorch_job_id, pytorch_rank) (changes(pytorch_progress_age_seconds[3m]) > 0)
          )
          and on (job, pytorch_job_id) changes(pytorch_progress_age_seconds[3m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.pytorch_rank }} of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) has stopped reporting, and other ranks have not"
          advice: Check its host. The process was killed or stopped, holds the GIL, or cannot reach the Collector.

      - alert: TorchWaitStaysOpen
        # A counter that many threads share can stay open while its waits keep ending, so none may have ended.
        expr: |
          max by (job, pytorch_job_id, pytorch_wait_counter_name) (
            pytorch_wait_counter_age_seconds{
              pytorch_wait_counter_name!~".*(compile|Scheduler\\.|triton_autotuner|subproc_pool\\.|filelock\\.region).*"
            } > 5 * 60
            and changes(pytorch_wait_counter_age_seconds[3m]) > 0
            unless changes(pytorch_wait_counter_duration_seconds_count[3m]) > 0
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has been in {{ $labels.pytorch_wait_counter_name }} for {{ $value | humanizeDuration }}"
          advice: Look for a rank that never started, a store that cannot be reached, or a lock that a dead process holds.

      - alert: TorchRecompilesAfterWarmup
        expr: |
          max by (job, pytorch_job_id, code_function_name) (
            pytorch_compile_recompiles_total
            - (pytorch_compile_recompiles_total offset 10m or pytorch_compile_recompiles_total * 0)
            and on (job, instance) pytorch_step_duration_seconds_count offset 10m >= 10
          ) >= 2
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.code_function_name }} in {{ $labels.job }} ({{ $labels.pytorch_job_id }}) recompiled {{ $value }} times after warm-up"
          advice: Read pytorch.compile.recompile_reason on its spans in Jaeger.

      - alert: TorchRecompileLimit
        expr: |
          max by (job, pytorch_job_id) (
            pytorch_compile_duration_seconds_count{pytorch_compile_outcome="recompile_limit"}
            - (pytorch_compile_duration_seconds_count offset 30m or pytorch_compile_duration_seconds_count * 0)
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "A function in {{ $labels.job }} ({{ $labels.pytorch_job_id }}) hit the recompile limit, and is no longer compiled"
          advice: Search Jaeger for pytorch.compile.outcome=recompile_limit to see the function and the guard.

      - alert: TorchStraggler
        # The share of its time that a rank spends waiting for input, beyond the job's median.
        expr: |
          sum by (job, pytorch_job_id, pytorch_rank) (rate(pytorch_dataloader_duration_seconds_sum{pytorch_rank!=""}[5m]))
          - on (job, pytorch_job_id) group_left ()
          quantile by (job, pytorch_job_id) (0.5, rate(pytorch_dataloader_duration_seconds_sum{pytorch_rank!=""}[5m]) > 0)
          > 0.1
        for: 10m
        labels:
          severity: warning
          signal: input
        annotations:
          summary: "Rank {{ $labels.pytorch_rank }} of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) waits for input {{ $value | humanizePercentage }} of the time more than the median rank"
          advice: Check that rank's storage and its DataLoader workers.

      - alert: TorchStraggler
        # The late rank is the one that does not wait in collectives. Enqueue times say nothing about waiting.
        expr: |
          quantile by (job, pytorch_job_id) (0.5,
            sum by (job, pytorch_job_id, pytorch_rank) (
              rate(pytorch_collective_duration_seconds_sum{pytorch_collective_timing!="enqueue"}[5m])
            ) > 0
          )
          - on (job, pytorch_job_id) group_right ()
          (
            sum by (job, pytorch_job_id, pytorch_rank) (
              rate(pytorch_collective_duration_seconds_sum{pytorch_collective_timing!="enqueue"}[5m])
            ) > 0
          )
          > 0.1
          and on (job, pytorch_job_id, pytorch_rank) rate(pytorch_step_duration_seconds_count[5m]) > 0
        for: 10m
        labels:
          severity: warning
          signal: collectives
        annotations:
          summary: "The other ranks of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) wait for rank {{ $labels.pytorch_rank }} {{ $value | humanizePercentage }} of the time"
          advice: Open a kept step in Jaeger to see what that rank does while the others wait.

      - alert: TorchTelemetryDropped
        # The *_children reasons are caps on what one trace shows. The metrics still count everything.
        expr: |
          sum by (job, pytorch_job_id, reason) (
            pytorch_telemetry_dropped_total{reason!~".*_children"}
            - (pytorch_telemetry_dropped_total offset 10m or pytorch_telemetry_dropped_total * 0)
          ) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) dropped {{ $value }} items of telemetry ({{ $labels.reason }})"
          advice: Check that the Collector keeps up, or lower OTEL_TORCH_DETAIL.
