"""Apart from the platform itself, because vLLM loads this while its own platforms are half imported."""


def register():
    return "rig_platform.RigPlatform"
