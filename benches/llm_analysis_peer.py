"""Prices layouts of a 70B model on 4096 GPUs with llm-analysis, and prints how many and the loop's seconds.

Usage: llm_analysis_peer.py wall|cpu
"""

import importlib
import itertools
import logging
import sys
import time

GPUS, GLOBAL_BATCH, SEQ_LEN, ROUNDS = 4096, 4096, 4096, 10


def main(clock_name: str) -> None:
    logging.disable(logging.CRITICAL)
    analysis, config = (importlib.import_module(f"llm_analysis.{name}") for name in ["analysis", "config"])
    model = config.get_model_config_by_name("upstage_Llama-2-70b-instruct-v2")
    gpu, dtype = config.get_gpu_config_by_name("h100-sxm-80gb"), config.get_dtype_config_by_name("w16a16e16")
    layouts = list(itertools.product([1, 2, 4, 8], [1, 2, 4, 8, 16], [1, 2, 4], analysis.DSZeRO, [0, 1, 2]))
    clock = time.process_time if clock_name == "cpu" else time.perf_counter
    start = clock()
    for tp, pp, micro_batch, zero, recompute in layouts * ROUNDS:
        parallel = config.ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=GPUS // tp // pp, sp_size=tp)
        try:
            analysis.LLMAnalysis(model, gpu, dtype, parallel).training(
                batch_size_per_gpu=micro_batch,
                global_batch_size=GLOBAL_BATCH,
                seq_len=SEQ_LEN,
                activation_recomputation=analysis.ActivationRecomputation(recompute),
                ds_zero=zero,
            )
        except AssertionError:
            pass  # It refuses a layout that does not fit. That counts as priced, in its favour.
    print(len(layouts) * ROUNDS, clock() - start)


if __name__ == "__main__":
    main(sys.argv[1])
