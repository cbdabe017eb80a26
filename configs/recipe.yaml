# A pre-training recipe in small: three corpora that ship with Python, a length warm-up, a capped corpus, and a
# decay phase that ramps towards code at a longer length. Needs no download.
seed_everything: 0

trainer:
  default_root_dir: runs/recipe
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 100
  check_val_every_n_epoch: null
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {every_n_train_steps: 100, save_last: true, save_on_exception: true}

model:
  layers: 3
  heads: 3
  width: 96
  learning_rate: 4.0e-3

data:
  tokenizer: bytes
  corpora:
    - name: docstrings
      source: {class_path: lm_datamodules.PythonDocsSource, init_args: {part: docstrings}}
      val_fraction: 0.08
      val_tokens: 12k

    # The smallest corpus. The cap holds it to one pass, which runs out in the decay phase.
    - name: reference
      source: {class_path: lm_datamodules.PythonDocsSource, init_args: {part: reference}}
      max_passes: 1
      val_fraction: 0.08
      val_tokens: 12k

    - name: code
      source: {class_path: lm_datamodules.PythonDocsSource, init_args: {part: code}}
      val_fraction: 0.08
      val_tokens: 12k

  stages:
    - name: stable
      tokens_per_epoch: 1.2288M
      seq_len: 128
      tokens_per_batch: 1536
      warmup_seq_len: 32
      warmup_tokens: 300k
      mix: {docstrings: 55, reference: 25, code: 20}

    - name: decay
      tokens_per_epoch: 460.8k
      seq_len: 192
      tokens_per_batch: 1536
      mix: {docstrings: [55, 15], reference: 25, code: [20, 60]}
