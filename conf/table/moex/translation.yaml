title: MoEx on IWSLT14 German to English, DynamicConv
base: dataset=iwslt14
metric: bleu
rows:
  DynamicConv: aug=none
  DynamicConv + MoEx:
    overrides: aug=moex
    guess: MoEx exchanges each token's moments in the encoder's input, with λ 0.9 and p 0.5. Its
      authors released no code for translation.
published:
  - source: Wu et al. (2019), as listed by Papers with Code
    standing: second-hand
    statistic: not stated
    figures: {DynamicConv: 35.2}
notes:
  - BLEU is on tokenised, lower-case text. The last epoch is the mean of the last ten epochs' weights.
