#!/usr/bin/env bash
# The GPU tests, the demo, a resume of it, and the training benchmark. Run it through `make test-gpu`.
set -euo pipefail
accelerator=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export LM_DATAMODULES_CACHE="$scratch/cache" HF_HUB_OFFLINE=1

if [ "$accelerator" = cuda ]; then  # Or the tests and the benchmark would skip, and this would pass.
    "$PYTHON" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device")'
fi
"$PYTHON" -m pytest -m gpu $(grep -rl --include='test_*.py' 'mark.gpu' tests)

demo=(-m lm_datamodules fit --config demo --trainer.default_root_dir "$scratch/demo"
      --trainer.accelerator "$accelerator" --trainer.devices 1 --trainer.enable_progress_bar false)
"$PYTHON" "${demo[@]}" --trainer.max_steps 500
"$PYTHON" "${demo[@]}" --ckpt_path last 2>&1 | tee "$scratch/resumed.log"
grep --quiet "Restored all states" "$scratch/resumed.log"

mkdir "$scratch/text"
"$PYTHON" -c 'from pydoc_data.topics import topics; print(*topics.values(), sep="\n\n")' > "$scratch/text/topics.txt"
"$PYTHON" benchmarks/run.py --only gpu --repeats 1 --text "$scratch/text" --work "$scratch/benchmark"
