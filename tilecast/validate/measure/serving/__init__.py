"""Trials of the attention that serving runs: FlashAttention-3, FlashInfer and vLLM's own builds."""
