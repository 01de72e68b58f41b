name: ladder
summary: teaching kernels, named as in qkv=ladder.naive
variant: true
