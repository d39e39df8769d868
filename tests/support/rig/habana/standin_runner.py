"""What our stand-ins for the Habana fork's two runners share. They borrow its names, and none of its code."""

from types import SimpleNamespace

BATCH, QUERY, BLOCK_STEP = 4, 32, 4
DECODE_BLOCKS = (4, 8, 12)


class StandIn:
    def __init__(self, config):
        self.cache_config, self.parallel_config = config.cache_config, config.parallel_config
        self.max_num_seqs = config.scheduler_config.max_num_seqs
        self.max_model_len = config.model_config.max_model_len
        self.block_size = config.cache_config.block_size
        self.seen_configs = set()
        self.calls = []  # its own log of each forward call in serving

    def _prepare_prompt(self, rows):
        return SimpleNamespace(query_lens=[row.token_chunk_size for row in rows])

    def _prepare_decode(self, rows):
        return [block for row in rows for table in row.block_tables.values() for block in table]

    def prepare(self, real, padding):
        """Returns the padded shape. As in the fork, both kinds of batch are prepared, and one is empty."""
        rows, is_prompt = real + padding, real[0].is_prompt
        lengths = self._prepare_prompt(rows if is_prompt else []).query_lens
        blocks = self._prepare_decode([] if is_prompt else rows)
        shape = (len(rows), QUERY, 0) if is_prompt else (len(rows), 1, -(-len(blocks) // BLOCK_STEP) * BLOCK_STEP)
        tokens = sum(lengths[: len(real)]) if is_prompt else len(real)
        from_padding = 0 if is_prompt else sum(len(table) for row in padding for table in row.block_tables.values())
        self.calls.append({"shape": shape, "tokens": tokens, "blocks": blocks, "from_padding": from_padding})
        return is_prompt, shape
