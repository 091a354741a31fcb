"""`python -m tilecast.kernels`: compile every variant for this machine's GPU now, and not at first use."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tilecast.kernels.driver import device_at
from tilecast.kernels.variants import compile_variant, variants


def main() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit("There is no NVIDIA GPU to compile for.")
    capability = device_at(torch.cuda.current_device()).capability
    count = len(variants(capability))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(compile_variant, capability), range(count)))
    print(f"{count} variants are compiled, in bf16 and fp16.")


if __name__ == "__main__":
    main()
