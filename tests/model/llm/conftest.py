import pytest

from tilecast.model.llm.checkpoints.config import read_config


@pytest.fixture
def small():
    """A config whose every side is a multiple of 128."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    return {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 128, "vocab_size": 1024, **sizes}


@pytest.fixture
def model_with(small):
    return lambda **changes: read_config(small | changes, "small", "")
