# A W&B sweep over Attribute Mix's settings, judged on a held-out fifth of CUB's training images.
# Trials with the same k share one mining run.
#   wandb sweep examples/sweep_attribute_mix.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID
project: featmix
program: featmix
method: bayes
run_cap: 20
metric:
  name: val/top1_error
  goal: minimize
parameters:
  aug.attribute_mix.k: {values: [2, 3]}
  aug.attribute_mix.alpha: {distribution: log_uniform_values, min: 0.2, max: 2.0}
  aug.attribute_mix.labels: {values: [all, slot]}
command:
  - ${env}
  - ${program}
  - train
  - experiment=attribute_mix/cub_small
  - dataset.val_fraction=0.2
  - ${args_no_hyphens}
