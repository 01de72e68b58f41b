name: ablate
summary: swap each stage alone into eager, then all in turn
