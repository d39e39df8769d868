"""The worker's half of both offload connectors: every copy is done the moment it is ordered."""

from vllm.v1.outputs import KVConnectorOutput


def finish_copies(orders, truth):
    if hasattr(orders, "store_jobs"):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

        truth.stored += sum(len(job.src_spec.block_ids) for job in orders.store_jobs.values())
        truth.loaded += sum(len(job.dst_spec.block_ids) for job in orders.load_jobs.values())
        arrived = {job.req_id for job in orders.load_jobs.values()}
        done = OffloadingWorkerMetadata(dict.fromkeys([*orders.load_jobs, *orders.store_jobs], 1))
    elif hasattr(orders, "store_event"):
        from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

        truth.stored += len(orders.store_cpu_blocks)
        truth.loaded += len(orders.load_cpu_blocks)
        arrived = set(orders.load_event_to_reqs.get(orders.load_event, ()))
        done = SimpleCPUOffloadWorkerMetadata({orders.store_event: 1} if orders.store_cpu_blocks else {})
    elif hasattr(orders, "arrived"):
        arrived, done = orders.arrived, None
    else:
        return None
    return KVConnectorOutput(finished_recving=arrived or None, kv_connector_worker_meta=done)
