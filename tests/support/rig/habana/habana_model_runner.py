"""A stand-in for the fork's early runner: buckets of two numbers, and padding that copies the first request."""

from standin_runner import BATCH, DECODE_BLOCKS, QUERY, StandIn


class HabanaModelRunner(StandIn):
    def warmup_model(self, kv_caches):
        self.prompt_buckets, self.decode_buckets = [(BATCH, QUERY)], [(BATCH, blocks) for blocks in DECODE_BLOCKS]
        for is_prompt, buckets in (True, self.prompt_buckets), (False, self.decode_buckets):
            for bucket in buckets:
                self.warmup_scenario(*bucket, is_prompt, kv_caches)

    def profile_run(self):
        self.warmup_scenario(1, self.max_model_len, True, None)

    def warmup_scenario(self, batch_size, seq_len, is_prompt, kv_caches):
        self._check_config(batch_size, seq_len, is_prompt, True)

    def serve(self, requests):
        self.execute_model(requests, None)

    def execute_model(self, seq_group_metadata_list, kv_caches):
        real = seq_group_metadata_list
        is_prompt, (batch, query, blocks) = self.prepare(real, real[:1] * (BATCH - len(real)))
        self._check_config(batch, query if is_prompt else blocks, is_prompt, False)

    def _check_config(self, batch_size, seq_len, is_prompt, warmup_mode):
        self.seen_configs.add((batch_size, seq_len, is_prompt))
