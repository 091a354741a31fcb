"""Rewrite class_defaults.toml from the config classes of the installed transformers.

    python scripts/class_defaults.py

Run it after adding an architecture. It keeps the fields that tilecast's reader names.
"""

import dataclasses
import json
import re
import tomllib
from pathlib import Path

import transformers

FOLDER = Path(__file__).parents[1] / "tilecast/model/llm/checkpoints"
READERS = ("config.py", "config_keys.py", "layer_plan.py", "layer_readers.py", "architectures.toml")
UNUSED = {
    "model_type",
    "architectures",
    "is_encoder_decoder",
    "add_cross_attention",
    "block_size",
    "expert_bias",
}


def main() -> None:
    named = {
        word for name in READERS for word in re.findall(r'"(\w+)"', (FOLDER / name).read_text())
    } - UNUSED
    lines = [
        f"# The defaults of each architecture's config class in transformers {transformers.__version__},",
        "# for the keys that a config.json leaves out. Written by scripts/class_defaults.py.",
        "",
    ]
    for name, entry in tomllib.loads((FOLDER / "architectures.toml").read_text()).items():
        known = [key for key in (f"{name}_text", name) if key in transformers.CONFIG_MAPPING]
        fields = dataclasses.fields(transformers.CONFIG_MAPPING[known[0]]) if known else ()
        pairs = [
            f"{field.name} = {json.dumps(field.default)}"
            for field in fields
            if field.name in named and isinstance(field.default, int | str)
        ]
        if pairs and "class" not in entry:
            lines.append(f"{name} = {{ {', '.join(pairs)} }}")
    (FOLDER / "class_defaults.toml").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
