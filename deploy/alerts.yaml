# Alert rules for jobs that export through collector-config.yaml or collector-fleet.yaml.
# The comment above each says when it fires, and `make docs` copies it into docs/alerts.md. The thresholds are looser
# than the report's, because a false alert costs more than a missed one. To change one, edit its case in
# alerts.test.yaml too, and run `promtool test rules deploy/alerts.test.yaml`.
#
# Three facts shape them. The Collector repeats a process's last values for 5 minutes after it stops, so a live
# process is one whose gauge still changes. And a counter is born at 1 or more, which increase() does not see, so
# the rules compare with an offset and count a new series as a rise. A new Prometheus therefore alerts once on old
# events. One long pause stays in a rate() for the whole window, so a rule about pauses that repeat waits `for`
# longer than its window.
groups:
  - name: otel_torch
    rules:
      # A job has crashed or was killed. Unless a lone process raised an exception, this needs `otel-torch watch`.
      - alert: TorchCrashed
        expr: |
          max by (job, pytorch_job_id, pytorch_finding_place) (pytorch_finding_time_seconds{pytorch_finding_kind="crash"})
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has crashed: {{ $labels.pytorch_finding_place }}"
          advice: Search Jaeger for pytorch.finding.kind=crash. The span has the cause and the cure.

      # A job has a finding which says that it does not learn.
      - alert: TorchLearnsNothing
        expr: |
          max by (job, pytorch_job_id, pytorch_finding_kind, pytorch_finding_place) (
            pytorch_finding_time_seconds{pytorch_finding_kind=~"non_finite|replicas_differ|not_updated|bad_loss|repeated_data"}
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) does not learn as it should, {{ $labels.pytorch_finding_kind }}: {{ $labels.pytorch_finding_place }}"
          advice: Search Jaeger for pytorch.finding.kind={{ $labels.pytorch_finding_kind }}. The span has the cure.

      # Any other finding has cost 5 minutes.
      - alert: TorchFinding
        expr: |
          max by (job, pytorch_job_id, pytorch_finding_kind, pytorch_finding_place) (
            pytorch_finding_time_seconds{pytorch_finding_kind!~"crash|non_finite|replicas_differ|not_updated|bad_loss|repeated_data"}
          ) > 5 * 60
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has lost {{ $value | humanizeDuration }} to {{ $labels.pytorch_finding_kind }}: {{ $labels.pytorch_finding_place }}"
          advice: Search Jaeger for pytorch.finding.kind={{ $labels.pytorch_finding_kind }}. The span has the cure.

      # A live process has made no progress for 5 minutes, with no lease and no `busy` notice. That notice comes
      # after `OTEL_TORCH_STALL_TIMEOUT`, so if you set that above 5 minutes, raise this limit too.
      - alert: TorchJobStalled
        # A busy notice is counted once, however long it holds. It holds until a verdict, from which on every rank
        # books its time as a stall.
        expr: |
          max by (job, pytorch_job_id) (
            pytorch_progress_age_seconds > 5 * 60 and changes(pytorch_progress_age_seconds[3m]) > 0
          )
          unless on (job, pytorch_job_id) (
            pytorch_lease_remaining_seconds > 0 and changes(pytorch_lease_remaining_seconds[3m]) > 0
          )
          unless on (job, pytorch_job_id) (
            pytorch_stalls_total{pytorch_stall_kind="busy"}
            unless on (job, pytorch_job_id) changes(pytorch_time_seconds_total{pytorch_time_use="stall"}[3m]) > 0
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has made no progress for {{ $value | humanizeDuration }}"
          advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.

      # The watchdog gave a verdict in the last 10 minutes. Notices do not count.
      - alert: TorchStallVerdict
        expr: |
          sum by (job, pytorch_job_id, pytorch_stall_kind) (
            pytorch_stalls_total{pytorch_stall_kind!~"compiling|busy"}
            - (pytorch_stalls_total offset 10m or pytorch_stalls_total * 0)
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "The watchdog of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) reported {{ $labels.pytorch_stall_kind }}"
          advice: Open the job's `stall` span in Jaeger for the rank at fault and its stack.

      # A rank that has trained has stopped reporting, and others of its job still report. A rank that exits minutes
      # before the others counts too.
      - alert: TorchRankSilent
        # A process that waits for a person leaves out its progress, but still reports its CPU time.
        expr: |
          (
            count by (job, pytorch_job_id, pytorch_rank) (last_over_time(pytorch_progress_age_seconds{pytorch_rank!=""}[30m]))
            unless count by (job, pytorch_job_id, pytorch_rank) (changes(pytorch_progress_age_seconds[3m]) > 0)
            unless count by (job, pytorch_job_id, pytorch_rank) (
              changes(process_cpu_time_seconds_total[3m]) > 0
              and on (job, instance) last_over_time(pytorch_progress_age_seconds[30m])
            )
          )
          and on (job, pytorch_job_id) changes(pytorch_progress_age_seconds[3m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.pytorch_rank }} of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) has stopped reporting, and other ranks have not"
          advice: Check its host. The process was killed or stopped, holds the GIL, or cannot reach the Collector.

      # One of torch's wait counters has been open for 5 minutes, and none of its waits is ending. This covers a hang
      # in `init_process_group`.
      - alert: TorchWaitStaysOpen
        # A counter that many threads share can stay open while its waits keep ending, so none may have ended.
        expr: |
          max by (job, pytorch_job_id, pytorch_wait_counter_name) (
            pytorch_wait_counter_age_seconds{
              pytorch_wait_counter_name!~".*(wait_counter\\.(compile_|\\w+_compile)|Scheduler\\.|triton_autotuner|subproc_pool\\.|filelock\\.region).*"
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

      # A function recompiled twice in 10 minutes, after the 10th step. Once is normal when evaluation starts.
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
          summary: "{{ or $labels.code_function_name `A function` }} in {{ $labels.job }} ({{ $labels.pytorch_job_id }}) recompiled {{ $value }} times after warm-up"
          advice: Read pytorch.compile.recompile_reason on its spans in Jaeger.

      # A function reached the recompile limit in the last 30 minutes.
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

      # A rank spends a tenth of its time more in the DataLoader than the median rank. Of two ranks, it must be twice
      # as late.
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

      # A rank spends a tenth of its time less in collectives than the median rank, so the others wait for it. This
      # needs torch 2.14 on gloo, or NCCL with timing on. It can name a pipeline stage that has more work by design.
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

      # In 30 minutes, a job was restarted three times, or one of its ranks failed three times. Where Kubernetes or a
      # shell loop starts the job anew, this needs a fixed `OTEL_TORCH_JOB_ID`, and misses ranks that are killed.
      - alert: TorchCrashLoop
        # A rank that is killed says nothing, but its successor has a new attempt. A job that a script or a scheduler
        # starts again stays at attempt 0, but its processes say that they failed.
        expr: |
          max by (job, pytorch_job_id) (
            count by (job, pytorch_job_id, pytorch_rank) (
              group by (job, pytorch_job_id, pytorch_rank, pytorch_job_attempt) (
                last_over_time(pytorch_lease_remaining_seconds{pytorch_job_id!=""}[30m])
              )
            ) - 1 >= 3
            or
            count by (job, pytorch_job_id, pytorch_rank) (
              last_over_time(pytorch_exits_total{pytorch_job_id!="", pytorch_exit_kind=~"exception|exit_code|aborted"}[30m])
              unless on (job, instance) last_over_time(target_info{pytorch_process_role=~"worker|launcher"}[30m])
            ) >= 3
          )
        labels:
          severity: critical
          signal: ranks
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has failed or been restarted {{ $value }} times in half an hour"
          advice: Search Jaeger for error=true. The earliest `exit` or `child exit` span of an attempt has the cause.

      # In 30 minutes, one torchrun lost a rank three times.
      - alert: TorchCrashLoop
        # For ranks that die before their first export. torchrun seldom knows the job's id, so its host is named.
        expr: |
          max by (job, host_name) (
            (pytorch_child_failures_total - (pytorch_child_failures_total offset 30m or pytorch_child_failures_total * 0))
            * on (job, instance) group_left (host_name) group by (job, instance, host_name) (target_info)
          ) >= 3
        labels:
          severity: warning
          signal: launcher
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host_name }} has lost a rank {{ $value }} times in half an hour"
          advice: Search Jaeger for error=true in that service. Its `child exit` spans have the rank and the signal.

      # Over half of the last 30 minutes went into input, compiles, checkpoints, stalls and slow steps. The first 30
      # minutes of training do not count, nor does the time between two attempts.
      - alert: TorchLowGoodput
        # Against the clock, not against the booked time: a step that is still open has booked only its pauses.
        # The use `other` is mostly evaluation, which is meant.
        expr: |
          avg by (job, pytorch_job_id) (
            sum by (job, pytorch_job_id, instance) (
              rate(pytorch_time_seconds_total{pytorch_time_use!~"productive|other"}[30m])
            )
            and on (job, instance) pytorch_step_duration_seconds_count offset 30m >= 10
            and on (job, instance) pytorch_step_duration_seconds_count
          ) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) lost {{ $value | humanizePercentage }} of the last half hour"
          advice: The dashboard's Goodput row shows what the time went into.

      # Steps that take far longer than the usual one cost over 20% of the time.
      - alert: TorchSlowSteps
        expr: |
          max by (job, pytorch_job_id) (
            rate(pytorch_time_seconds_total{pytorch_time_use="slow_steps"}[30m])
            and on (job, instance) rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) > 0.2
        for: 45m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) loses {{ $value | humanizePercentage }} of its time to steps that take far longer than the usual one"
          advice: Search Jaeger for pytorch.step.kept_because=slow. The span's pytorch.step.lines has the line.

      # Checkpoints cost over 15% of the time.
      - alert: TorchSlowCheckpoints
        expr: |
          max by (job, pytorch_job_id) (
            rate(pytorch_time_seconds_total{pytorch_time_use="checkpoint"}[30m])
            and on (job, instance) rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) > 0.15
        for: 45m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) waits for checkpoints {{ $value | humanizePercentage }} of the time"
          advice: Save less often, to a faster disk, or in the background with torch.distributed.checkpoint.async_save.

      # Starting and stopping a DataLoader's workers costs over 10% of the time.
      - alert: TorchSlowWorkerStart
        expr: |
          max by (job, pytorch_job_id) (
            sum by (job, pytorch_job_id, instance) (rate(pytorch_dataloader_workers_duration_seconds_sum[30m]))
            and on (job, instance) rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) > 0.1
        for: 45m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) waits {{ $value | humanizePercentage }} of the time for DataLoader workers to start and stop"
          advice: Pass persistent_workers=True to the DataLoader.

      # The usual step takes 1.5 times its mean in the run before, also if the batch grows by design.
      - alert: TorchSlowdown
        # The usual step now, over its mean in the run before. Productive time has no pauses and no evaluation.
        expr: |
          min by (job, pytorch_job_id) (
            (
              increase(pytorch_time_seconds_total{pytorch_time_use="productive"}[10m])
              / ignoring (pytorch_time_use) (increase(pytorch_step_duration_seconds_count[10m]) >= 10)
            ) / (
              (pytorch_time_seconds_total{pytorch_time_use="productive"} offset 10m > 0)
              / ignoring (pytorch_time_use) (pytorch_step_duration_seconds_count offset 10m >= 30)
            )
          ) > 1.5
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The usual step of {{ $labels.job }} ({{ $labels.pytorch_job_id }}) takes {{ $value | printf `%.1f` }} times as long as it used to"
          advice: Unless the batches were meant to grow, look for a list or a metric that grows with each step.

      # A process keeps growing, and the free memory will be gone within 2 hours. A leak in a DataLoader's workers is
      # not seen.
      - alert: TorchMemoryRunningOut
        # The time left comes from the free memory, since a mapped data set raises a process's usage and uses up
        # nothing. The process is named if its lowest usage rose twice running, which a spike does not do.
        expr: |
          min by (job, pytorch_job_id, pytorch_rank) (
            pytorch_memory_free_bytes / (-deriv(pytorch_memory_free_bytes[15m]) > 0) < 2 * 3600
            and min_over_time(process_memory_usage_bytes[5m]) - min_over_time(process_memory_usage_bytes[5m] offset 5m) > 1e7
            and min_over_time(process_memory_usage_bytes[5m] offset 5m) - min_over_time(process_memory_usage_bytes[5m] offset 10m) > 1e7
          )
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) keeps growing, and memory runs out in {{ $value | humanizeDuration }}"
          advice: Its latest `profile` span in Jaeger may name the variable, in pytorch.memory.hoard.

      # The container's CPU limit holds a process back over a quarter of the time.
      - alert: TorchCpuThrottled
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (
            rate(pytorch_cpu_throttled_time_seconds_total[10m])
            and rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) > 0.25
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) is held back by its container's CPU limit {{ $value | humanizePercentage }} of the time"
          advice: Raise the limit, or lower OMP_NUM_THREADS or the number of DataLoader workers.

      # On average more than one thread waits for a core, and the waiting is over half of the CPU time.
      - alert: TorchCpuContention
        # Many threads that each wait a little add up, so the wait must also be large beside the CPU time.
        # A throttled thread waits too, and has its own alert.
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (
            rate(pytorch_cpu_wait_time_seconds_total[10m])
            > 0.5 * sum without (cpu_mode) (rate(process_cpu_time_seconds_total[10m]))
            and rate(pytorch_step_duration_seconds_count[10m]) > 0
            unless rate(pytorch_cpu_throttled_time_seconds_total[10m]) > 0.25
          ) > 1
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) has {{ $value | printf `%.1f` }} threads waiting for a core, on average"
          advice: Set OMP_NUM_THREADS to the cores that one rank has, and check what else runs on its host.

      # The GPU stands idle for want of a batch over a quarter of the time. Like the other alerts for GPUs, this
      # needs `OTEL_TORCH_DEVICE=1`, and has met only a simulated card.
      - alert: TorchGpuWaitsForInput
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (
            rate(pytorch_device_input_idle_time_seconds_total[10m])
            and rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) > 0.25
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) leaves its GPU idle for want of a batch {{ $value | humanizePercentage }} of the time"
          advice: Give that rank's DataLoader more workers, do less for each sample, or read from faster storage.

      # In 10 minutes, 10 allocations did not fit until torch had waited for the GPU and emptied its cache.
      - alert: TorchGpuMemoryTight
        # A few retries are usual when evaluation begins or ends, because the tensors' sizes change.
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (increase(pytorch_device_allocation_retries_total[10m])) >= 10
        for: 20m
        labels:
          severity: warning
          signal: retries
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) had to retry {{ $value | printf `%.0f` }} allocations on its GPU in 10 minutes"
          advice: Each retry waits for the GPU and empties torch's cache. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use a smaller batch.

      # A job that goes on training has had 3 out-of-memory errors in 30 minutes.
      - alert: TorchGpuMemoryTight
        # A search for the largest batch runs out of memory on purpose, but only for a short while.
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (
            increase(pytorch_device_out_of_memory_total[30m])
            and rate(pytorch_step_duration_seconds_count[10m]) > 0
          ) >= 3
        for: 45m
        labels:
          severity: warning
          signal: out_of_memory
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) ran out of GPU memory {{ $value | printf `%.0f` }} times in half an hour"
          advice: The job catches them, so it may be skipping batches. Use a smaller batch, or limit the size of a sample.

      # The least memory that tensors hold rises by over 50 MB every 5 minutes. This misses memory that rises only
      # once an epoch.
      - alert: TorchGpuMemoryGrowing
        # The least that tensors held rose twice running. The reserved memory and the peak also rise in a healthy job,
        # with each batch that is the largest so far.
        expr: |
          max by (job, pytorch_job_id, pytorch_rank) (
            min_over_time(pytorch_device_memory_bytes{pytorch_device_memory_state="allocated"}[5m])
            - min_over_time(pytorch_device_memory_bytes{pytorch_device_memory_state="allocated"}[5m] offset 5m) > 5e7
            and min_over_time(pytorch_device_memory_bytes{pytorch_device_memory_state="allocated"}[5m] offset 5m)
            - min_over_time(pytorch_device_memory_bytes{pytorch_device_memory_state="allocated"}[5m] offset 10m) > 5e7
          )
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pytorch_rank }}Rank {{ . }} of {{ end }}{{ $labels.job }} ({{ $labels.pytorch_job_id }}) keeps growing on its GPU, by {{ $value | humanize }}B in the last 5 minutes"
          advice: Look for tensors that are kept from step to step, such as a loss that is stored without .item().

      # A probe has stopped after a fault. The job goes on, but alerts that need that probe cannot fire.
      - alert: TorchProbeFailed
        expr: |
          count by (job, pytorch_job_id, pytorch_probe_name) (pytorch_probe_failed > 0)
        labels:
          severity: info
        annotations:
          summary: "{{ with $labels.pytorch_probe_name }}The {{ . }}{{ else }}A{{ end }} probe has failed in {{ $value }} of the processes of {{ $labels.job }} ({{ $labels.pytorch_job_id }}), so some trouble may go unseen"
          advice: The job's stderr has the fault and what it costs. Run `otel-torch doctor` there.

      # The plugin lost telemetry in the last 10 minutes.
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
          summary: "{{ $labels.job }} ({{ $labels.pytorch_job_id }}) dropped {{ $value }} items of telemetry{{ with $labels.reason }} ({{ . }}){{ end }}"
          advice: Check that the Collector keeps up, or lower OTEL_TORCH_DETAIL.
