# An overlay that learns in fewer steps and less time: lightning fit --config demo --config modern
# It keeps the layers and the width. Muon needs whole matrices, so it runs on one device or under DDP.
model:
  architecture: modern
  optimizer: muon
  learning_rate: 5.0e-3
  muon_lr_factor: 5.0
  betas: [0.8, 0.95]
  weight_decay: 0.03
  schedule: wsd
  warmup_fraction: 0.02
  final_lr_fraction: 0.0
