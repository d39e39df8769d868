groups:
  - name: llm-inference
    rules:
      # A compile is counted only when it ends, and is never a stall, so its age must raise the alert until then.
      # The last part is for a counter whose first sample is already above zero, which increase() cannot see.
      - alert: CompileAfterWarmup
        expr: |
          group without (llm_inference_compile_kind, llm_inference_stage) (
            increase(llm_inference_compiles_total{llm_inference_stage="serving"}[5m]) > 0
            or llm_inference_compile_age_seconds{llm_inference_stage="serving"} > 5
            or (
              last_over_time(llm_inference_compiles_total{llm_inference_stage="serving"}[5m]) > 0
              unless last_over_time(llm_inference_compiles_total{llm_inference_stage="serving"}[1h] offset 5m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} on {{ $labels.host_name }} compiled after warm-up."
          runbook: docs/alerts.md#compileafterwarmup

      # The threshold is a bound of the histogram's, so no interpolation decides. The second part is for a prefill node.
      - alert: HighTimeToFirstToken
        expr: |
          (
            histogram_quantile(0.95, sum without (gen_ai_operation_name) (
              rate(gen_ai_server_time_to_first_token_seconds_bucket[5m])
            )) > 2.5
            and sum without (gen_ai_operation_name) (increase(gen_ai_server_time_to_first_token_seconds_count[5m])) >= 20
          ) or (
            histogram_quantile(0.95, rate(llm_inference_request_prefill_half_duration_seconds_bucket[5m])) > 2.5
            and sum without () (increase(llm_inference_request_prefill_half_duration_seconds_count[5m])) >= 20
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            TTFT p95 of {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }}
            is {{ printf "%.1f" $value }} s.
          runbook: docs/alerts.md#hightimetofirsttoken

      - alert: PreemptionStorm
        expr: sum without (llm_inference_preemption_mode) (rate(llm_inference_preemptions_total[2m])) * 60 > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }}
            preempts {{ printf "%.0f" $value }} requests a minute.
          runbook: docs/alerts.md#preemptionstorm

      # Averages, because each preemption empties part of a full pool for a moment.
      - alert: KVCacheExhausted
        expr: |
          sum without (llm_inference_tier, llm_inference_kv_cache_state) (avg_over_time(
            llm_inference_kv_cache_usage{llm_inference_tier="device", llm_inference_kv_cache_state=~"active|reserved"}[2m]
          ))
          / sum without (llm_inference_tier) (avg_over_time(llm_inference_kv_cache_limit{llm_inference_tier="device"}[2m]))
          > 0.9
          and sum without (llm_inference_request_state) (avg_over_time(
            llm_inference_request_active{llm_inference_request_state=~"waiting|swapped"}[2m]
          )) >= 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The KV cache of {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }}
            is {{ humanizePercentage $value }} full, and requests wait.
          runbook: docs/alerts.md#kvcacheexhausted

      - alert: KVCacheLeak
        expr: llm_inference_kv_cache_retained > 0 and llm_inference_kv_cache_retained_age_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: >-
            Finished requests still hold {{ $value }} blocks
            of {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }}.
          runbook: docs/alerts.md#kvcacheleak

      # A few come from clients that leave between the two nodes.
      - alert: KVLeasesExpiring
        expr: |
          increase(llm_inference_kv_cache_expired_leases_total[5m]) > 2
          and increase(llm_inference_kv_cache_expired_leases_total[5m])
          / increase(llm_inference_request_prefill_half_duration_seconds_count[5m]) > 0.05
        labels: {severity: warning}
        annotations:
          summary: "No decode node reads the prefills of {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }} in time."
          runbook: docs/alerts.md#kvleasesexpiring

      # A compile has its own alert.
      - alert: EngineSlowedDown
        expr: increase(llm_inference_slowdown_lost_time_seconds_total{llm_inference_slowdown_cause!="compile"}[5m]) > 10
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.gen_ai_request_model }} on {{ $labels.host_name }} lost {{ printf "%.0f" $value }} s
            in 5 minutes to slowdowns, with the cause {{ $labels.llm_inference_slowdown_cause }}.
          runbook: docs/alerts.md#enginesloweddown

      # The counter keeps the alert up after a stall that ended, or that took the engine with it.
      # That of an API server's stalls has no series until the first, which increase() cannot see.
      - alert: EngineStalled
        expr: |
          group without (llm_inference_stall_kind) (
            llm_inference_stall_age_seconds > 0 or increase(llm_inference_stalls_total[5m]) > 0
            or (
              last_over_time(llm_inference_stalls_total{llm_inference_stall_kind="server"}[5m]) > 0
              unless last_over_time(llm_inference_stalls_total[1h] offset 5m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} on {{ $labels.host_name }} is stuck, or was in the last 5 minutes."
          runbook: docs/alerts.md#enginestalled

      # As with compiles, the first sample may already be above zero.
      - alert: EngineCrashed
        expr: |
          group without () (
            increase(llm_inference_crashes_total[5m]) > 0
            or (
              last_over_time(llm_inference_crashes_total[5m]) > 0
              unless last_over_time(llm_inference_crashes_total[1h] offset 5m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} on {{ $labels.host_name }} crashed in the last 5 minutes."
          runbook: docs/alerts.md#enginecrashed

      - alert: HookBroken
        expr: llm_inference_hook_status{llm_inference_hook_state!="active"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            The hook {{ $labels.llm_inference_hook_name }} on {{ $labels.host_name }}
            is in the state {{ $labels.llm_inference_hook_state }}, so some telemetry is absent.
          runbook: docs/alerts.md#hookbroken
