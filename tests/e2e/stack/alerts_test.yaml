# promtool test rules tests/e2e/stack/alerts_test.yaml
rule_files: [../../../server-config/prometheus/alerts.yaml]
evaluation_interval: 30s

tests:
  - name: a compile after warm-up fires, from zero or born at one, and compiles in warm-up do not
    interval: 30s
    input_series:
      - series: llm_inference_compiles_total{host_name="first", gen_ai_request_model="m", llm_inference_stage="serving", llm_inference_compile_kind="dynamo"}
        values: 0x19 1x30
      - series: llm_inference_compiles_total{host_name="born", gen_ai_request_model="m", llm_inference_stage="serving", llm_inference_compile_kind="dynamo"}
        values: _x20 1x30
      - series: llm_inference_compiles_total{host_name="warming", gen_ai_request_model="m", llm_inference_stage="warmup", llm_inference_compile_kind="dynamo"}
        values: 0+1x50
    alert_rule_test:
      - {eval_time: 9m30s, alertname: CompileAfterWarmup}
      - eval_time: 10m
        alertname: CompileAfterWarmup
        exp_alerts:
          - exp_labels: {host_name: first, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: m on first compiled after warm-up., runbook: "docs/alerts.md#compileafterwarmup"}
          - exp_labels: {host_name: born, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: m on born compiled after warm-up., runbook: "docs/alerts.md#compileafterwarmup"}
      - {eval_time: 15m30s, alertname: CompileAfterWarmup}

  - name: a compile that never ends fires, though it is never counted
    interval: 30s
    input_series:
      - {series: 'llm_inference_compile_age_seconds{host_name="h", gen_ai_request_model="m", llm_inference_stage="serving"}', values: 0 0+30x30}
      - {series: 'llm_inference_compile_age_seconds{host_name="warming", llm_inference_stage="warmup"}', values: 0+30x30}
    alert_rule_test:
      - {eval_time: 30s, alertname: CompileAfterWarmup}
      - eval_time: 1m
        alertname: CompileAfterWarmup
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: m on h compiled after warm-up., runbook: "docs/alerts.md#compileafterwarmup"}

  - name: neither a gap in telemetry nor a restart is a compile
    interval: 30s
    input_series:
      - series: llm_inference_compiles_total{host_name="gap", llm_inference_stage="serving"}
        values: 3x19 _x30 3x10
      - series: llm_inference_compiles_total{host_name="restart", llm_inference_stage="serving"}
        values: 3x49 0x10
    alert_rule_test:
      - {eval_time: 26m, alertname: CompileAfterWarmup}

  - name: steady preemptions in both modes are a storm, and one burst is not
    interval: 30s
    input_series:
      - series: llm_inference_preemptions_total{host_name="h", gen_ai_request_model="m", llm_inference_preemption_mode="swap"}
        values: 0+3x30
      - series: llm_inference_preemptions_total{host_name="h", gen_ai_request_model="m", llm_inference_preemption_mode="recompute"}
        values: 0+3x30
      - series: llm_inference_preemptions_total{host_name="burst", llm_inference_preemption_mode="recompute"}
        values: 0x16 500x14
      - series: llm_inference_preemptions_total{host_name="few", llm_inference_preemption_mode="recompute"}
        values: 0+4x30
    alert_rule_test:
      - {eval_time: 4m, alertname: PreemptionStorm}
      - eval_time: 9m
        alertname: PreemptionStorm
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: m on h preempts 12 requests a minute., runbook: "docs/alerts.md#preemptionstorm"}

  - name: a full pool fires only if requests wait, and cached blocks are not full
    interval: 30s
    input_series:
      - {series: 'llm_inference_kv_cache_limit{host_name="h", gen_ai_request_model="m", llm_inference_tier="device"}', values: 100x20}
      - {series: 'llm_inference_kv_cache_usage{host_name="h", gen_ai_request_model="m", llm_inference_tier="device", llm_inference_kv_cache_state="active"}', values: 99 99 99 83 99 99 99 83 99 99 99 83 99 99 99 83 99 99 99 83 99}
      - {series: 'llm_inference_request_active{host_name="h", gen_ai_request_model="m", llm_inference_request_state="waiting"}', values: 4x20}
      - {series: 'llm_inference_kv_cache_limit{host_name="no queue", llm_inference_tier="device"}', values: 100x20}
      - {series: 'llm_inference_kv_cache_usage{host_name="no queue", llm_inference_tier="device", llm_inference_kv_cache_state="active"}', values: 99x20}
      - {series: 'llm_inference_request_active{host_name="no queue", llm_inference_request_state="waiting"}', values: 0x20}
      - {series: 'llm_inference_request_active{host_name="no queue", llm_inference_request_state="running"}', values: 9x20}
      - {series: 'llm_inference_kv_cache_limit{host_name="cached", llm_inference_tier="device"}', values: 100x20}
      - {series: 'llm_inference_kv_cache_usage{host_name="cached", llm_inference_tier="device", llm_inference_kv_cache_state="active"}', values: 40x20}
      - {series: 'llm_inference_kv_cache_usage{host_name="cached", llm_inference_tier="device", llm_inference_kv_cache_state="cached"}', values: 60x20}
      - {series: 'llm_inference_request_active{host_name="cached", llm_inference_request_state="waiting"}', values: 4x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: KVCacheExhausted}
      - eval_time: 9m30s
        alertname: KVCacheExhausted
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: "The KV cache of m on h is 95% full, and requests wait.", runbook: "docs/alerts.md#kvcacheexhausted"}

  - name: blocks that grow old are a leak, and a stream of short transfers is not
    interval: 30s
    input_series:
      - {series: 'llm_inference_kv_cache_retained{host_name="h", gen_ai_request_model="m"}', values: 12x20}
      - {series: 'llm_inference_kv_cache_retained_age_seconds{host_name="h", gen_ai_request_model="m"}', values: 0+30x20}
      - {series: 'llm_inference_kv_cache_retained{host_name="sending"}', values: 50x20}
      - {series: 'llm_inference_kv_cache_retained_age_seconds{host_name="sending"}', values: 2x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: KVCacheLeak}
      - eval_time: 5m30s
        alertname: KVCacheLeak
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: Finished requests still hold 12 blocks of m on h., runbook: "docs/alerts.md#kvcacheleak"}

  - name: leases that expire are an alert only past a few, and past a twentieth
    interval: 30s
    input_series:
      - {series: 'llm_inference_kv_cache_expired_leases_total{host_name="h", gen_ai_request_model="m"}', values: 0+5x20}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_count{host_name="h", gen_ai_request_model="m"}', values: 0+5x20}
      - {series: 'llm_inference_kv_cache_expired_leases_total{host_name="busy"}', values: 0+5x20}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_count{host_name="busy"}', values: 0+500x20}
      - {series: 'llm_inference_kv_cache_expired_leases_total{host_name="quiet"}', values: 0x10 1x9}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_count{host_name="quiet"}', values: 0x10 1x9}
    alert_rule_test:
      - eval_time: 8m
        alertname: KVLeasesExpiring
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: No decode node reads the prefills of m on h in time., runbook: "docs/alerts.md#kvleasesexpiring"}

  - name: a prefill node's time is its time to first token
    interval: 30s
    input_series:
      - {series: 'llm_inference_request_prefill_half_duration_seconds_bucket{host_name="p", gen_ai_request_model="m", le="2.5"}', values: 0x30}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_bucket{host_name="p", gen_ai_request_model="m", le="+Inf"}', values: 0+5x30}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_bucket{host_name="p", gen_ai_request_model="m", le="4.5"}', values: 0+5x30}
      - {series: 'llm_inference_request_prefill_half_duration_seconds_count{host_name="p", gen_ai_request_model="m"}', values: 0+5x30}
    alert_rule_test:
      - eval_time: 12m
        alertname: HighTimeToFirstToken
        exp_alerts:
          - exp_labels: {host_name: p, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: TTFT p95 of m on p is 4.4 s., runbook: "docs/alerts.md#hightimetofirsttoken"}

  - name: a stall is one alert for as long as it lasts, and one between two exports is seen too
    interval: 30s
    input_series:
      - {series: 'llm_inference_stall_age_seconds{host_name="long", gen_ai_request_model="m"}', values: 0x3 60+30x30}
      - {series: 'llm_inference_stalls_total{host_name="long", gen_ai_request_model="m", llm_inference_stall_kind="step"}', values: 0x3 1x30}
      - {series: 'llm_inference_stall_age_seconds{host_name="brief", gen_ai_request_model="m"}', values: 0x34}
      - {series: 'llm_inference_stalls_total{host_name="brief", gen_ai_request_model="m", llm_inference_stall_kind="starved"}', values: 0x3 1x30}
    alert_rule_test:
      - {eval_time: 1m30s, alertname: EngineStalled}
      - eval_time: 2m
        alertname: EngineStalled
        exp_alerts:
          - &long
            exp_labels: {host_name: long, gen_ai_request_model: m, severity: critical}
            exp_annotations: {summary: "m on long is stuck, or was in the last 5 minutes.", runbook: "docs/alerts.md#enginestalled"}
          - exp_labels: {host_name: brief, gen_ai_request_model: m, severity: critical}
            exp_annotations: {summary: "m on brief is stuck, or was in the last 5 minutes.", runbook: "docs/alerts.md#enginestalled"}
      - {eval_time: 15m, alertname: EngineStalled, exp_alerts: [*long]}

  - name: a server that was killed in its first stall fires, though it never gave an age
    interval: 30s
    input_series:
      - {series: 'llm_inference_stalls_total{host_name="killed", gen_ai_request_model="m", llm_inference_stall_kind="server"}', values: _x20 1}
    alert_rule_test:
      - eval_time: 14m
        alertname: EngineStalled
        exp_alerts:
          - exp_labels: {host_name: killed, gen_ai_request_model: m, severity: critical}
            exp_annotations: {summary: "m on killed is stuck, or was in the last 5 minutes.", runbook: "docs/alerts.md#enginestalled"}
      - {eval_time: 15m30s, alertname: EngineStalled}

  - name: a crash fires though it is the engine's last word, or its only one, and a shutdown does not
    interval: 30s
    input_series:
      - {series: 'llm_inference_crashes_total{host_name="last", gen_ai_request_model="m"}', values: 0x19 1}
      - {series: 'llm_inference_crashes_total{host_name="only", gen_ai_request_model="m"}', values: _x20 1}
      - {series: 'llm_inference_crashes_total{host_name="stopped"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m30s, alertname: EngineCrashed}
      - eval_time: 14m
        alertname: EngineCrashed
        exp_alerts:
          - exp_labels: {host_name: last, gen_ai_request_model: m, severity: critical}
            exp_annotations: {summary: m on last crashed in the last 5 minutes., runbook: "docs/alerts.md#enginecrashed"}
          - exp_labels: {host_name: only, gen_ai_request_model: m, severity: critical}
            exp_annotations: {summary: m on only crashed in the last 5 minutes., runbook: "docs/alerts.md#enginecrashed"}
      - {eval_time: 15m30s, alertname: EngineCrashed}

  - name: a hook that is not active fires
    interval: 30s
    input_series:
      - {series: 'llm_inference_hook_status{host_name="h", llm_inference_hook_name="a", llm_inference_hook_state="active"}', values: 1x9}
      - {series: 'llm_inference_hook_status{host_name="h", llm_inference_hook_name="b", llm_inference_hook_state="stopped"}', values: 1x9}
    alert_rule_test:
      - eval_time: 2m
        alertname: HookBroken
        exp_alerts:
          - exp_labels: {host_name: h, llm_inference_hook_name: b, llm_inference_hook_state: stopped, severity: warning}
            exp_annotations: {summary: "The hook b on h is in the state stopped, so some telemetry is absent.", runbook: "docs/alerts.md#hookbroken"}

  - name: a long slowdown fires with its cause, and neither short ones nor a compile do
    interval: 30s
    input_series:
      - series: llm_inference_slowdown_lost_time_seconds_total{host_name="h", gen_ai_request_model="m", llm_inference_slowdown_cause="gc"}
        values: 0x19 18x30
      - series: llm_inference_slowdown_lost_time_seconds_total{host_name="h", gen_ai_request_model="m", llm_inference_slowdown_cause="compile"}
        values: 0x19 60x30
      - series: llm_inference_slowdown_lost_time_seconds_total{host_name="h", gen_ai_request_model="m", llm_inference_slowdown_cause="host"}
        values: 0+0.3x50
    alert_rule_test:
      - {eval_time: 9m30s, alertname: EngineSlowedDown}
      - eval_time: 10m15s
        alertname: EngineSlowedDown
        exp_alerts:
          - exp_labels: {host_name: h, gen_ai_request_model: m, llm_inference_slowdown_cause: gc, severity: warning}
            exp_annotations:
              summary: m on h lost 18 s in 5 minutes to slowdowns, with the cause gc.
              runbook: docs/alerts.md#enginesloweddown
      - {eval_time: 15m30s, alertname: EngineSlowedDown}

  - name: slow first tokens fire after 5 minutes if they are over 5% of at least 20 requests, and clear again
    interval: 30s
    input_series:
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="slow", gen_ai_request_model="m", gen_ai_operation_name="chat", le="2.5"}', values: 0+80x20 1700+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="slow", gen_ai_request_model="m", gen_ai_operation_name="chat", le="5"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="slow", gen_ai_request_model="m", gen_ai_operation_name="chat", le="+Inf"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_count{host_name="slow", gen_ai_request_model="m", gen_ai_operation_name="chat"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="tail", gen_ai_request_model="m", gen_ai_operation_name="chat", le="2.5"}', values: 0+96x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="tail", gen_ai_request_model="m", gen_ai_operation_name="chat", le="5"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="tail", gen_ai_request_model="m", gen_ai_operation_name="chat", le="+Inf"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_count{host_name="tail", gen_ai_request_model="m", gen_ai_operation_name="chat"}', values: 0+100x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="quiet", gen_ai_request_model="m", gen_ai_operation_name="chat", le="2.5"}', values: 0x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="quiet", gen_ai_request_model="m", gen_ai_operation_name="chat", le="5"}', values: 0+1x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{host_name="quiet", gen_ai_request_model="m", gen_ai_operation_name="chat", le="+Inf"}', values: 0+1x41}
      - {series: 'gen_ai_server_time_to_first_token_seconds_count{host_name="quiet", gen_ai_request_model="m", gen_ai_operation_name="chat"}', values: 0+1x41}
    alert_rule_test:
      - {eval_time: 5m, alertname: HighTimeToFirstToken}
      - eval_time: 6m
        alertname: HighTimeToFirstToken
        exp_alerts:
          - exp_labels: {host_name: slow, gen_ai_request_model: m, severity: warning}
            exp_annotations: {summary: TTFT p95 of m on slow is 4.4 s., runbook: "docs/alerts.md#hightimetofirsttoken"}
      - {eval_time: 15m, alertname: HighTimeToFirstToken}
