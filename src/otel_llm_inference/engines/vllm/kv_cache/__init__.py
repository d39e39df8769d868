"""The KV cache as a V1 scheduler sees it: block tables, pools, prefixes and copies on the host."""
