"""Fine-tuning Hugging Face models, beside Trainer, SFTTrainer and Lightning."""

import os
import sys

HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
QUIET = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

# Every trainer gets the heap that Treadle would set up for itself. glibc reads these only as a process starts.
if not (HEAP | QUIET).keys() <= os.environ.keys():
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], HEAP | QUIET | dict(os.environ))
