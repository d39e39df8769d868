"""Requests whose prefill and decode run on different engines, and the leases on their blocks."""

import time
from typing import Any

from otel_llm_inference import launch
from otel_llm_inference.engines.vllm import identity
from otel_llm_inference.journal.events import LeasesRenewed, RequestSplit
from otel_llm_inference.patching.hook import Around, Call, Hook

# NIXL's defaults. Other connectors give up on a peer after the second.
NIXL_LEASE_SECONDS, LONG_LEASE_SECONDS = 30, 480


def is_lease_release(request: Any) -> bool:
    """A decode node makes one up, and aborts it at once, so that its connector lets a prefill node's blocks go."""
    return bool(getattr(request, "abort_immediately", False))


def split(engine: str, scheduler: Any, request: Any) -> RequestSplit | None:
    """Read it as it is added: connectors clear these flags. Without a connector they mean nothing."""
    params, config = getattr(request, "kv_transfer_params", None), scheduler.vllm_config.kv_transfer_config
    if (
        not isinstance(params, dict)
        or config is None
        or not (params.get("do_remote_decode") or params.get("do_remote_prefill"))
    ):
        return None
    connectors = [vars(config), *config.kv_connector_extra_config.get("connectors", ())]
    nixl = next((each for each in connectors if str(each.get("kv_connector")).startswith("Nixl")), None)
    options = (nixl or connectors[0]).get("kv_connector_extra_config", {})
    if params.get("do_remote_decode"):
        lease = options.get("kv_lease_duration", NIXL_LEASE_SECONDS if nixl else LONG_LEASE_SECONDS)
        return RequestSplit(engine, request.request_id, "prefill", request.request_id, float(lease))
    lease = options.get("decoder_kv_blocks_ttl", LONG_LEASE_SECONDS) if options.get("bidirectional_kv_xfer") else 0
    first = params.get("remote_request_id")
    return RequestSplit(engine, request.request_id, "decode", first if isinstance(first, str) else None, float(lease))


def _renew(call: Call) -> Around:
    yield
    ends, now = call.instance._reqs_to_send, time.perf_counter()
    if renewed := {id: ends[id] - now for id in call.first.split(",") if id in ends}:
        launch.record(LeasesRenewed(identity.introduce(call.instance.vllm_config), renewed))


_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
HOOKS = [Hook("vllm.nixl.lease", f"{_WORKER}._handle_heartbeat", _renew, optional=True)]
