# An overlay that learns several times faster: lightning fit --config demo --config modern
# It keeps the model's size. Muon needs whole matrices, so it runs on one device or under DDP.
model:
  architecture: modern
  optimizer: muon
  learning_rate: 5.0e-3
  betas: [0.8, 0.95]
  weight_decay: 0.0
  schedule: wsd
  warmup_fraction: 0.02
  final_lr_fraction: 0.0
