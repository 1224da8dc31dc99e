# A W&B sweep over MoEx's settings, judged on a held-out fifth of the training images.
#   wandb sweep examples/sweep.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID
project: featmix
program: featmix
method: bayes
run_cap: 20
metric:
  name: val/top1_error
  goal: minimize
parameters:
  aug.moex.p: {distribution: q_uniform, min: 0.25, max: 1.0, q: 0.25}
  aug.moex.lam: {distribution: uniform, min: 0.5, max: 1.0}
command:
  - ${env}
  - ${program}
  - train
  - dataset=digits
  - dataset.val_fraction=0.2
  - aug=moex
  - ${args_no_hyphens}
