"""The front end of vLLM V1, which takes requests from a program or from the API server."""
