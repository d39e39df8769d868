"""A stand-in for RTP-LLM, which needs its C++ libraries and a GPU. Its names are those of release 0.2.0."""
