# promtool test rules deploy/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a job is stalled only while it lives, makes no progress and holds no lease
    interval: 1m
    input_series:
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="hung", instance="hung0", pytorch_rank="0"}'
        values: 0+60x20
      - series: 'pytorch_lease_remaining_seconds{job="train", pytorch_job_id="hung", instance="hung0", pytorch_rank="0"}'
        values: 0x20
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="healthy", instance="healthy0", pytorch_rank="0"}'
        values: 0.1+0.01x40
      # Rank 0 waits for rank 1, which holds a lease for 12 minutes.
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="saving", instance="saving0", pytorch_rank="0"}'
        values: 0+60x20
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="saving", instance="saving1", pytorch_rank="1"}'
        values: 0+60x20
      - series: 'pytorch_lease_remaining_seconds{job="train", pytorch_job_id="saving", instance="saving1", pytorch_rank="1"}'
        values: 720-60x12 0x8
      # The Collector repeats the last value of a job that has ended.
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="ended", instance="ended0", pytorch_rank="0"}'
        values: 400x20
    alert_rule_test:
      - {eval_time: 5m, alertname: TorchJobStalled, exp_alerts: []}
      - eval_time: 8m
        alertname: TorchJobStalled
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: hung, severity: critical}
            exp_annotations:
              summary: train (hung) has made no progress for 8m 0s
              advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.
      - eval_time: 15m
        alertname: TorchJobStalled
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: hung, severity: critical}
            exp_annotations:
              summary: train (hung) has made no progress for 15m 0s
              advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.
          - exp_labels: {job: train, pytorch_job_id: saving, severity: critical}
            exp_annotations:
              summary: train (saving) has made no progress for 15m 0s
              advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.

  - name: the first verdict alerts, and a compile notice does not
    interval: 1m
    input_series:
      - series: 'pytorch_stalls_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_stall_kind="missing_ranks"}'
        values: _x5 1x30
      - series: 'pytorch_stalls_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_stall_kind="compiling"}'
        values: _x5 1x30
    alert_rule_test:
      - {eval_time: 4m, alertname: TorchStallVerdict, exp_alerts: []}
      - eval_time: 6m
        alertname: TorchStallVerdict
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_stall_kind: missing_ranks, severity: warning}
            exp_annotations:
              summary: The watchdog of train (a) reported missing_ranks
              advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.
      - {eval_time: 20m, alertname: TorchStallVerdict, exp_alerts: []}

  - name: a rank is silent only if others go on without it
    interval: 1m
    input_series:
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0"}'
        values: 0.1+0.01x40
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="a", instance="a1", pytorch_rank="1"}'
        values: 0.1+0.01x5 0.15x4 stale
      # Both ranks end, a minute apart.
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="ended", instance="ended0", pytorch_rank="0"}'
        values: 0.1+0.01x6 0.16x4 stale
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="ended", instance="ended1", pytorch_rank="1"}'
        values: 0.1+0.01x5 0.15x4 stale
      # Rank 1 comes back as a new process.
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="restarted", instance="restarted0", pytorch_rank="0"}'
        values: 0.1+0.01x40
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="restarted", instance="restarted1", pytorch_rank="1"}'
        values: 0.1+0.01x5 0.15x4 stale
      - series: 'pytorch_progress_age_seconds{job="train", pytorch_job_id="restarted", instance="new", pytorch_rank="1"}'
        values: _x6 0.1+0.01x40
    alert_rule_test:
      - {eval_time: 7m, alertname: TorchRankSilent, exp_alerts: []}
      - eval_time: 11m
        alertname: TorchRankSilent
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_rank: "1", severity: critical}
            exp_annotations:
              summary: Rank 1 of train (a) has stopped reporting, and other ranks have not
              advice: Check its host. The process was killed or stopped, holds the GIL, or cannot reach the Collector.
      - eval_time: 25m
        alertname: TorchRankSilent
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_rank: "1", severity: critical}
            exp_annotations:
              summary: Rank 1 of train (a) has stopped reporting, and other ranks have not
              advice: Check its host. The process was killed or stopped, holds the GIL, or cannot reach the Collector.

  - name: a wait stays open
    interval: 1m
    input_series:
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.wait_counter.TCPStore__wait"}'
        values: 0+60x20
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.wait_counter.subproc_pool.running"}'
        values: 0+60x20
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.wait_counter.dynamo_compile"}'
        values: 0+60x20
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.filelock.region"}'
        values: 0+60x20
      # Overlapping waits keep this one open, but they end.
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.busy"}'
        values: 0+60x20
      - series: 'pytorch_wait_counter_duration_seconds_count{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.busy"}'
        values: 0+9x20
      - series: 'pytorch_wait_counter_age_seconds{job="train", pytorch_job_id="ended", instance="ended0", pytorch_rank="0", pytorch_wait_counter_name="pytorch.wait_counter.TCPStore__wait"}'
        values: 400x20
    alert_rule_test:
      - {eval_time: 5m, alertname: TorchWaitStaysOpen, exp_alerts: []}
      - eval_time: 8m
        alertname: TorchWaitStaysOpen
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_wait_counter_name: pytorch.wait_counter.TCPStore__wait, severity: warning}
            exp_annotations:
              summary: train (a) has been in pytorch.wait_counter.TCPStore__wait for 8m 0s
              advice: Look for a rank that never started, a store that cannot be reached, or a lock that a dead process holds.

  - name: recompiles count only after warm-up, and one is let pass
    interval: 1m
    input_series:
      - series: 'pytorch_step_duration_seconds_count{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0"}'
        values: 0 0 0 5 50+100x40
      - series: 'pytorch_compile_recompiles_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", code_function_name="early"}'
        values: _ 1 3 4x40
      - series: 'pytorch_compile_recompiles_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", code_function_name="evaluate"}'
        values: _x15 1x25
      - series: 'pytorch_compile_recompiles_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", code_function_name="late"}'
        values: _x15 3x25
    alert_rule_test:
      - {eval_time: 5m, alertname: TorchRecompilesAfterWarmup, exp_alerts: []}
      - {eval_time: 14m, alertname: TorchRecompilesAfterWarmup, exp_alerts: []}
      - eval_time: 16m
        alertname: TorchRecompilesAfterWarmup
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, code_function_name: late, severity: warning}
            exp_annotations:
              summary: late in train (a) recompiled 3 times after warm-up
              advice: Read pytorch.compile.recompile_reason on its spans in Jaeger.
      - {eval_time: 30m, alertname: TorchRecompilesAfterWarmup, exp_alerts: []}

  - name: the recompile limit alerts the first time
    interval: 1m
    input_series:
      - series: 'pytorch_compile_duration_seconds_count{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_compile_outcome="compiled"}'
        values: 1+1x50
      - series: 'pytorch_compile_duration_seconds_count{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_compile_outcome="recompile_limit"}'
        values: _x8 1x42
    alert_rule_test:
      - {eval_time: 7m, alertname: TorchRecompileLimit, exp_alerts: []}
      - eval_time: 9m
        alertname: TorchRecompileLimit
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, severity: warning}
            exp_annotations:
              summary: A function in train (a) hit the recompile limit, and is no longer compiled
              advice: Search Jaeger for pytorch.compile.outcome=recompile_limit to see the function and the guard.
      - {eval_time: 45m, alertname: TorchRecompileLimit, exp_alerts: []}

  - name: one rank waits for input
    interval: 1m
    input_series:
      - series: 'pytorch_dataloader_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0"}'
        values: 0+3x20
      - series: 'pytorch_dataloader_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a1", pytorch_rank="1"}'
        values: 0+33x20
      - series: 'pytorch_dataloader_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a2", pytorch_rank="2"}'
        values: 0+3x20
      # Slow input on every rank makes no straggler.
      - series: 'pytorch_dataloader_duration_seconds_sum{job="train", pytorch_job_id="even", instance="even0", pytorch_rank="0"}'
        values: 0+30x20
      - series: 'pytorch_dataloader_duration_seconds_sum{job="train", pytorch_job_id="even", instance="even1", pytorch_rank="1"}'
        values: 0+31x20
    alert_rule_test:
      - {eval_time: 9m, alertname: TorchStraggler, exp_alerts: []}
      - eval_time: 16m
        alertname: TorchStraggler
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_rank: "1", signal: input, severity: warning}
            exp_annotations:
              summary: Rank 1 of train (a) waits for input 50% of the time more than the median rank
              advice: Check that rank's storage and its DataLoader workers.

  - name: one rank never waits in collectives
    interval: 1m
    input_series:
      - series: 'pytorch_collective_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", pytorch_collective_timing="completion"}'
        values: 0+18x20
      - series: 'pytorch_collective_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a1", pytorch_rank="1", pytorch_collective_timing="completion"}'
        values: 0+18x20
      - series: 'pytorch_collective_duration_seconds_sum{job="train", pytorch_job_id="a", instance="a2", pytorch_rank="2", pytorch_collective_timing="completion"}'
        values: 0+3x20
      - series: 'pytorch_step_duration_seconds_count{job="train", pytorch_job_id="a", instance="a2", pytorch_rank="2"}'
        values: 0+60x20
      - series: 'pytorch_collective_duration_seconds_sum{job="train", pytorch_job_id="nccl", instance="nccl0", pytorch_rank="0", pytorch_collective_timing="enqueue"}'
        values: 0+30x20
      - series: 'pytorch_collective_duration_seconds_sum{job="train", pytorch_job_id="nccl", instance="nccl1", pytorch_rank="1", pytorch_collective_timing="enqueue"}'
        values: 0+1x20
      - series: 'pytorch_step_duration_seconds_count{job="train", pytorch_job_id="nccl", instance="nccl1", pytorch_rank="1"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 9m, alertname: TorchStraggler, exp_alerts: []}
      - eval_time: 16m
        alertname: TorchStraggler
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, pytorch_rank: "2", signal: collectives, severity: warning}
            exp_annotations:
              summary: The other ranks of train (a) wait for rank 2 25% of the time
              advice: Open a kept step in Jaeger to see what that rank does while the others wait.

  - name: telemetry is dropped
    interval: 1m
    input_series:
      - series: 'pytorch_telemetry_dropped_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", reason="export_queue_full"}'
        values: _x5 40x30
      - series: 'pytorch_telemetry_dropped_total{job="train", pytorch_job_id="a", instance="a0", pytorch_rank="0", reason="step_children"}'
        values: 0+500x35
    alert_rule_test:
      - {eval_time: 4m, alertname: TorchTelemetryDropped, exp_alerts: []}
      - eval_time: 6m
        alertname: TorchTelemetryDropped
        exp_alerts:
          - exp_labels: {job: train, pytorch_job_id: a, reason: export_queue_full, severity: info}
            exp_annotations:
              summary: train (a) dropped 40 items of telemetry (export_queue_full)
              advice: Check that the Collector keeps up, or lower OTEL_TORCH_DETAIL.
      - {eval_time: 20m, alertname: TorchTelemetryDropped, exp_alerts: []}
