# A gateway in front of many engines. It is laid over the other file:
#   otelcol-contrib --config single-host.yaml --config fleet.yaml
processors:
  memory_limiter:
    limit_mib: 2048

  # Every holder becomes `other`, so the totals stay and the number of series no longer grows with traffic.
  transform/no_request_ids:
    error_mode: propagate
    metric_statements:
      - context: datapoint
        statements:
          - set(datapoint.attributes["llm_inference.request.id"], "other")
            where datapoint.attributes["llm_inference.request.id"] != nil
      - context: metric
        statements:
          - aggregate_on_attributes("sum") where metric.name == "llm_inference.kv_cache.request.usage"

  tail_sampling:
    # A start-up or a request can outlast any wait. Judged as its spans arrive, a trace is kept from the first
    # notable one, however late that comes. For the same reason, no decision to drop is cached.
    sampling_strategy: span-ingest
    decision_wait: 30s
    num_traces: 100000
    decision_cache:
      sampled_cache_size: 500000
    policies:
      # All but ordinary steps and requests: start-ups, compiles, preemptions, slowdowns, stalls, crashes and leaks,
      # and with them the requests that were preempted or waited for a compile, and the steps that stalled or
      # led up to a crash.
      - name: notable
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - IsMatch(span.name, "^llm_inference\\.")
              and not IsMatch(span.name, "^llm_inference\\.(step|request|request\\.(queue|prefill|decode|kv_transfer|kv_lease))$")
            - span.attributes["llm_inference.kv_cache.lease_expired"] == true
            - span.attributes["llm_inference.request.preemptions"] > 0
            - span.attributes["llm_inference.step.kept"] == "stall"
            - span.attributes["llm_inference.step.kept"] == "crash"
      # Requests that lost seconds to others or to a slowdown, so that `explain --jaeger` finds them.
      - name: delayed
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["llm_inference.request.time.interference"] > 2.0
            - span.attributes["llm_inference.request.time.slowdown"] > 2.0
            - span.attributes["llm_inference.request.time.queue.token_budget"] > 5.0
            - span.attributes["llm_inference.request.time.queue.batch_slots"] > 5.0
            - span.attributes["llm_inference.request.time.queue.kv_blocks"] > 5.0
            - span.attributes["llm_inference.request.time.queue.kv_transfer"] > 5.0
      - name: errors
        type: status_code
        status_code:
          status_codes: [ERROR]
      - name: the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: 5

service:
  pipelines:
    metrics:
      processors: [memory_limiter, transform/no_request_ids, batch/metrics]
    traces:
      processors: [memory_limiter, tail_sampling, batch/traces]
