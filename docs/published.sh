#!/bin/sh
# The commands behind every published result. Run any of them from the project's directory.
#
# A line with ## names the directory of docs/ that the commands below it fill. redraw.py draws that directory from the flags
# of its first command, with the methods of all its commands. A command reuses the runs that an earlier one has made.
# "Trials only" marks a sweep whose final runs are not published.
# Unless a comment says otherwise, "AMD EPYC" or "x86_64" in runs.csv is a Zen 3.

# ----------------------------------------- The first paper's own experiments ------------------------------------------

## reg_shortcomings/figure1
python reg_shortcomings.py --experiment figure1

## reg_shortcomings/figure2
# On a Zen 4: seeds 1 to 4 of SI and the IMMs; and single-head, SI at c = 2, K-FAC at λ = 10 and EWC's seeds 5 to 9.
# The other single-head runs that have `with_label` were on a Zen 4 that was set to round as a Zen 3.
python reg_shortcomings.py --experiment figure2 --tune
python reg_shortcomings.py --experiment figure2 --tune --method ewc kfac --seeds 0 1 2 3 4 5 6 7 8 9
python reg_shortcomings.py --experiment figure2 --tune --method si mean-imm mode-imm

## reg_shortcomings/figure3
python reg_shortcomings.py --experiment figure3 --tune
python reg_shortcomings.py --experiment figure3 --tune --method si mean-imm mode-imm  # seeds 1 to 4 on a Zen 4

## reg_shortcomings/figure4
python reg_shortcomings.py --experiment figure4 --tune  # on a Zen 5

## reg_shortcomings/figure5
python reg_shortcomings.py --experiment figure5

## reg_shortcomings/figure6
python reg_shortcomings.py --experiment figure6 --tune  # on a Zen 5

# ----------------------------------------- The second paper's own experiments -----------------------------------------

## activity_reg/table1
# The seconds in VCL's records are no benchmark.
python activity_reg.py --experiment table1 --seeds 0 1 2
python activity_reg.py --experiment table1 --method finetune expert gem vcl dar sar --seeds 0 1 2 3 4
python activity_reg.py --experiment table1 --method lwf replay --tune --seeds 0 1 2 3 4
python activity_reg.py --experiment table1 --method sar --tune  # trials only
python activity_reg.py --experiment table1 --method ewc ewc-batch si --seeds 0 1 2 3 4 5 6 7 8 9

## activity_reg/table1-vcl-100
python activity_reg.py --experiment table1 --method vcl-coreset --epochs 100 --seeds 0 1 2

## activity_reg/table1-plain
python activity_reg.py --experiment table1 --method ewc si --set implicit=false --seeds 0 1 2 3 4  # on a Zen 4

## activity_reg/figure1
# With more than 200 stored, the runs were on a Zen 5, except seeds 1 and 2 of SAR, and of GEM with 2,500.
python activity_reg.py --experiment figure1 --seeds 0 1 2
python activity_reg.py --experiment figure1 --memory 200 --seeds 0 1 2 3 4

## activity_reg/figure2
# Seed 0 of EWC and SAR was on a Zen 4. Seeds 1 and 2 were on a Zen 5, except SAR's seed 1.
python activity_reg.py --experiment figure2 --memory-batch 32 --seeds 0 1 2
python activity_reg.py --experiment figure2 --memory-batch 32 --method gem dar --seeds 3  # on a Zen 5
python activity_reg.py --experiment figure2 --memory-batch 32 --method gem dar --seeds 4 5  # on an Ice Lake

## activity_reg/figure2-whole-memory
python activity_reg.py --experiment figure2 --method finetune ewc si sar

## activity_reg/figure2-sweep
python activity_reg.py --experiment figure2 --memory-batch 32 --tasks 3 --epochs 10 --method ewc si dar sar --tune  # trials only

# ------------------------------------------------- What we have added -------------------------------------------------

## reg_shortcomings/diagnosis
python reg_shortcomings.py --experiment diagnosis --tune
python reg_shortcomings.py --experiment diagnosis --tune --method ewc kfac --seeds 0 1 2 3 4 5 6 7 8 9
python reg_shortcomings.py --experiment diagnosis --tune --method si mean-imm mode-imm

## reg_shortcomings/partial
python reg_shortcomings.py --experiment partial --tune

## reg_shortcomings/one-class
python reg_shortcomings.py --experiment one-class --tune

## reg_shortcomings/policies
python reg_shortcomings.py --experiment policies --tune

## reg_shortcomings/policies-plain
python reg_shortcomings.py --experiment policies --set implicit=false --tune 0.1 1 10 100 1000

## activity_reg/noise-permuted
# Without noise, the trials and runs that Table 1 and its sweeps lack were on a Zen 4. So were EWC's trials at 3 and 30.
python activity_reg.py --experiment noise-permuted --tune --seeds 0 1 2 3 4

## activity_reg/noise-paper-lambda
# EWC and SI with noise were on a Zen 4.
python activity_reg.py --experiment noise-paper-lambda --seeds 0 1 2 3 4

## activity_reg/table1-tuned-ewc
python activity_reg.py --experiment table1 --method ewc --tune --seeds 0 1 2 3 4

## activity_reg/weak-ewc
python activity_reg.py --experiment weak-ewc --seeds 0 1 2 3 4 5 6 7 8 9

## activity_reg/temperature
# On a Zen 5, except the runs at τ = 5 that the commands above share.
python activity_reg.py --experiment temperature --tune --seeds 0 1 2

## activity_reg/table2-small
python activity_reg.py --experiment table2-small --method finetune ewc si gem dar sar --tune --seeds 0 1 2 3 4 5 6 7 8 9

## activity_reg/noise
python activity_reg.py --experiment noise --method ewc si gem dar sar --tune --seeds 0 1 2 3 4 5 6 7 8 9

## activity_reg/noise-paper-grid
python activity_reg.py --experiment noise --method ewc --tune 1 10 100 300 --seeds 0 1 2 3 4 5 6 7 8 9

## activity_reg/table2-small-plain
python activity_reg.py --experiment table2-small --method ewc --set implicit=false --seeds 0 1 2

## activity_reg/fellowship
# With 10 and 50 stored, seeds 1 and 2 were on a Zen 4.
python activity_reg.py --experiment fellowship --tune --seeds 0 1 2

## activity_reg/defaults
python docs/defaults.py
