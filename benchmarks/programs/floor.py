"""The least that hooks cost: ours are replaced by ones on the same six methods that read nothing."""


def replace_hooks(wrapper, writes):
    """With `writes`, a step writes three records of one constant fact, as its three parts must."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from otel_llm_inference.capture import launch
    from otel_llm_inference.capture.patching import patcher
    from otel_llm_inference.capture.patching.hook import Hook
    from otel_llm_inference.capture.patching.hot import Hot
    from otel_llm_inference.engines.vllm import identity
    from otel_llm_inference.journal import events

    fact = events.BlocksMoved(identity.introduce(wrapper.vllm_config), 0, 0)
    silent = Hot(lambda instance, first: None)
    telling = Hot(lambda instance, first: launch.record(fact)) if writes else silent
    methods = {
        AsyncScheduler: {
            "schedule": telling,
            "update_from_output": telling,
            "add_request": silent,
            "_free_request": silent,
        },
        type(wrapper): {"execute_model": silent},
        type(wrapper.worker): {"sample_tokens": telling},
    }
    patcher.remove_all()
    for owner, readers in methods.items():
        target = f"{owner.__module__}:{owner.__name__}"
        patcher.apply_on_import(Hook(f"floor.{name}", f"{target}.{name}", each) for name, each in readers.items())
