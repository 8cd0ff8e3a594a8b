groups:
  - name: kerf
    rules:
      - alert: KerfGpuQuarantined
        expr: kerf_gpu_state{state=~"quarantined|degraded|suspect"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.gpu }} of {{ $labels.node }} has waited 30 minutes for its repair'
          description: '`kubectl kerf gpus {{ $labels.node }} -o wide` says what it waits for.'
      - alert: KerfGpuWithheld
        expr: kerf_gpu_state{state="withheld"} == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.gpu }} of {{ $labels.node }} has been drained, unbound, contested or unreadable for 6 hours'
          description: '`kubectl kerf gpus {{ $labels.node }} -o wide` says which.'
      - alert: KerfGpuRetired
        expr: kerf_gpu_state{state="retired"} == 1
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.gpu }} of {{ $labels.node }} is retired'
          description: 'See `kubectl kerf history {{ $labels.node }} {{ $labels.gpu }}`, and replace the card or ask for its repair.'
      - alert: KerfBreakerOpen
        expr: kerf_repair_breaker_open == 1
        labels: {severity: critical}
        annotations:
          summary: Many GPUs have failed together, so evictions and resets have stopped
          description: Find the common cause, then run `kubectl kerf repair` for each GPU.
      - alert: KerfControllerDown
        expr: absent(kerf_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No kerf-controller is leading, so nothing is partitioned, translated or repaired
          description: Run `kubectl kerf doctor`.
      - alert: KerfDriverDown
        expr: sum(kerf_cluster_gpus) - (count(count by (node, gpu) (kerf_gpu_in_service)) or vector(0)) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'No kerf-driver reports on {{ $value }} GPUs, so their pods can neither start nor end'
          description: Run `kubectl kerf doctor`.
      - alert: KerfPrepareFailing
        expr: increase(kerf_driver_call_duration_seconds_count{result="error"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} keeps failing to {{ $labels.operation }} claims'
          description: '`kubectl kerf explain` gives the reason for each pod that is stuck there.'
      - alert: KerfPublishFailing
        expr: increase(kerf_driver_publish_errors_total[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} cannot publish its GPUs'
          description: Its PublishFailed event has the API server's answer.
      - alert: KerfPodsCannotFit
        expr: kerf_cluster_pods_pending{cause=~"NoDriver|NoMatch|BadSelector|TooLarge"} > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: 'Pods wait for GPUs that the cluster does not have ({{ $labels.cause }})'
          description: '`kubectl kerf explain POD` says what would fit.'
