"""The entry point of the V0 rig, which vLLM loads before its platforms can be imported."""


def register():
    return "rig_v0_platform.RigPlatform"
