"""A vLLM platform plugin with no device. With this folder on PYTHONPATH, the makers' wheel starts on any CPU."""

from vllm.platforms.interface import Platform, PlatformEnum


class RigPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    ray_device_key = "GPU"  # a test's Ray nodes declare some

    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "rig_worker.RigWorker"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def _nothing(cls, *_):
        pass

    update_block_size_for_backend = import_kernels = set_device = _nothing
